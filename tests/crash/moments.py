"""Sending SIGKILL or SIGINT at a chosen moment of one activity.

Most activities are over in microseconds, so a timer would rarely hit them. What a crash leaves behind changes only with
a call into the operating system or SQLite, so the moments are the entries to and returns from those calls.
"""

import functools
import io
import os
import signal
import socket
import sqlite3
import sys
import threading
from collections import Counter
from typing import NamedTuple

from resultbus import training
from resultbus.trackers.delivery.feed import Feed
from resultbus.training.checkpoints.manager import CheckpointManager
from resultbus.training.checkpoints.store import CheckpointStore

ACTIVITIES = {
    "starting": [(training, "start")],
    "logging": [(training.Run, "log_metrics")],
    "saving": [(CheckpointManager, "save")],
    "writing": [(CheckpointStore, "commit")],
    "pruning": [(CheckpointManager, "_prune"), (CheckpointStore, "slim"), (CheckpointStore, "delete")],
    "delivering": [(Feed, "advance")],
    "ending": [(training.Run, "_end_as")],
}
"""The functions of each. Writing and most of pruning are in another thread, and delivering is in the helper."""
_GATEWAYS = (io.FileIO, io.BufferedWriter, socket.socket, sqlite3.Connection, sqlite3.Cursor)
_WRITING_FUNCTIONS = {io.open, os.fsync, os.mkdir, os.open, os.rename, os.replace, os.rmdir, os.truncate, os.unlink}


class Moment(NamedTuple):
    activity: str
    number: int
    signal: int = signal.SIGKILL


COUNT_ONLY = Moment("", 0)


class Trap:
    """Signals this process at `moment`. With `COUNT_ONLY`, counts the moments of its `activities` instead."""

    def __init__(self, moment, before_signal, activities=ACTIVITIES, on_moment=lambda: None):
        self.counts = Counter()
        self._moment = moment
        self._before_signal = before_signal
        self._on_moment = on_moment
        for activity in activities:
            for owner, name in ACTIVITIES[activity] if moment and moment.activity in (activity, "") else ():
                setattr(owner, name, self._watched(activity, getattr(owner, name)))

    def _watched(self, activity, function):
        def on_event(frame, event, called):
            if event in ("c_call", "c_return") and (
                called in _WRITING_FUNCTIONS or isinstance(called.__self__, _GATEWAYS)
            ):
                self.counts[activity] += 1
                self._on_moment()
                if self._moment[:2] == (activity, self.counts[activity] - 1):
                    self._before_signal()
                    os.kill(os.getpid(), self._moment.signal)

        @functools.wraps(function)
        def watched(*args, **kwargs):
            outer = sys.getprofile()
            # From another thread, Ctrl-C would reach the script at any line of its own.
            if self._moment.signal == signal.SIGKILL or threading.current_thread() is threading.main_thread():
                sys.setprofile(on_event)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(outer)

        return watched
