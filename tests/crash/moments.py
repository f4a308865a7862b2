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
from resultbus.training.rollbacks import Rollbacks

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
GOING_BACK = "going back"
"""Any activity of the job, from the start of a rollback until its checkpoint is complete."""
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
        self._is_going_back = False
        for activity in activities:
            for owner, name in ACTIVITIES[activity] if moment and moment.activity in (activity, "", GOING_BACK) else ():
                setattr(owner, name, self._watched(activity, getattr(owner, name)))
        if moment and moment.activity in ("", GOING_BACK):
            self._watch_rollbacks()

    def _watch_rollbacks(self):
        carry_out, commit = self._watched(GOING_BACK, Rollbacks.carry_out), CheckpointStore.commit

        def begin(*args):
            self._is_going_back = True
            return carry_out(*args)

        def end(*args):
            was_going_back = self._is_going_back
            place = commit(*args)
            if was_going_back:
                self._is_going_back = False
            return place

        Rollbacks.carry_out, CheckpointStore.commit = begin, end

    def _watched(self, activity, function):
        def on_event(frame, event, called):
            if event in ("c_call", "c_return") and (
                called in _WRITING_FUNCTIONS or isinstance(called.__self__, _GATEWAYS)
            ):
                under_way = {activity, GOING_BACK} if self._is_going_back else {activity}
                self.counts.update(under_way)
                self._on_moment()
                if any(self._moment[:2] == (each, self.counts[each] - 1) for each in under_way):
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
