"""The tracker that sends a message when a run ends."""

import importlib
import logging
import os
import queue
import threading
from contextlib import suppress
from typing import Any, get_args

from ...common.durations import format_duration, to_seconds
from ...common.errors import ConfigError, JournalError, needs_extra, report, unknown
from ...common.secrets import HIDDEN
from ...common.settings.checks import Duration, Texts, as_list, checked
from ..base import ResultTracker
from ..events import CheckpointSaved, Event, JobDescribed, RunEnded, RunStarted, StepEnded
from ..journal.format import JOURNAL_NAME, skim
from ..journal.state import Outcome, RunState

_VARIABLE = "APPRISE_URLS"
_THREAD_NAME = "resultbus-notify"
_OUTCOMES: tuple[str, ...] = get_args(Outcome)
_IN_WORDS = {"paused": "is paused", "killed": "was killed"}
_COLOURS = {"finished": "success", "stopped": "success", "paused": "info", "failed": "failure", "killed": "warning"}


class NotifyTracker(ResultTracker):
    """Sends one message through Apprise when a run ends, with the reason, the best and the folder.

    `urls` are Apprise's, and default to ``APPRISE_URLS``. They are stored nowhere. `when` names the outcomes that are
    worth a message. The end of the run waits up to `give_up_after` for it to be sent, and the loop never does.
    """

    secret_settings = ("urls",)
    _takes_masked = ("urls",)  # They then come from the variable.

    @checked
    def __init__(self, urls: Texts | None = None, *, when: Texts = _OUTCOMES, give_up_after: Duration = 10) -> None:
        super().__init__()
        self._when: list[str] = as_list(when)
        if misspelt := [name for name in self._when if name not in _OUTCOMES]:
            raise ConfigError(unknown("outcome", misspelt[0], _OUTCOMES), "when")
        self._give_up_after = to_seconds(give_up_after)
        with needs_extra("notify"):
            library: Any = importlib.import_module("apprise")
        # With a timeout, or for several services at once, Apprise sends from a pool of threads. Those cannot start
        # while Python exits, and what they log could not be told from the rest.
        self._apprise = library.Apprise(asset=library.AppriseAsset(service_timeout=0, async_mode=False))
        logging.getLogger("apprise").addFilter(_is_not_ours)
        self._add_urls(urls)
        self._state = RunState()
        self._earlier_end: object = None
        self._messages: queue.SimpleQueue[dict[str, str] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def write(self, event: Event) -> None:
        self._state.note(event)
        if type(event) is RunStarted:
            self._earlier_end = _last_end_in(event)
            # Now, since no thread can start while Python exits.
            self._messages = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._send, args=[self._messages], name=_THREAD_NAME, daemon=True)
            self._thread.start()
        elif type(event) is JobDescribed and not len(self._apprise):  # A run that is only reopened has no job.
            report(f"a stored config does not have the URLs to notify, so nothing is sent; set {_VARIABLE}")
        elif type(event) in (StepEnded, CheckpointSaved):
            self._earlier_end = None  # This job has trained, so its end is news.
        elif type(event) is RunEnded:
            state = self._state
            is_reopened = state.job is None and state.started is not None and state.started.dir is not None
            is_due = state.outcome in self._when and self._earlier_end != _end_of(state) and not is_reopened
            self._messages.put(self._message(event) if is_due else None)

    def release(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.join(self._give_up_after)
            if thread.is_alive():
                report(f"the notification was not sent within {format_duration(self._give_up_after)}")

    def _add_urls(self, given: Any) -> None:
        is_from_record = given is not None and as_list(given) == [HIDDEN]
        urls = as_list(os.environ.get(_VARIABLE, "").split() if given is None or is_from_record else given)
        if not urls and not is_from_record:
            raise ConfigError(
                f"missing; give Apprise's URLs, such as slack://... or json://..., or set {_VARIABLE}", "urls"
            )
        logging.getLogger("apprise").addFilter(_never)  # It would log the URL that it cannot read.
        try:
            for number, url in enumerate(urls):
                if not self._apprise.add(url):
                    raise ConfigError(
                        "Apprise cannot read this URL, which is not shown since it may hold a token", "urls", number
                    )
        finally:
            logging.getLogger("apprise").removeFilter(_never)

    def _message(self, ended: RunEnded) -> dict[str, str]:
        state = self._state
        outcome = self._state.outcome
        folder = state.started.dir if state.started else None
        last = state.stop or state.loop_ended
        name = state.name or (folder.name if folder else "")
        title = f"Run {name} ".replace("  ", " ") + _IN_WORDS.get(outcome, outcome)
        lines = [title + (f" at step {last.step}." if last and last.step is not None else ".")]
        if ended.error:
            lines.append(f"Error: {ended.error}")
        if state.stop:
            lines.append(f"Reason: {state.stop.reason}. {state.stop.message}")
        if state.standing and state.best:
            lines.append(f"Best: {state.standing.metric} {state.best[1]:.6g} at step {state.best[0]}")
        if folder:
            lines.append(f"Folder: {folder} on {state.job.host}" if state.job else f"Folder: {folder}")
        return {"title": title, "body": "\n".join(lines), "notify_type": _COLOURS[outcome], "body_format": "text"}

    def _send(self, messages: queue.SimpleQueue[dict[str, str] | None]) -> None:
        message = messages.get()
        if message is None:
            return
        for service in self._apprise:
            is_sent = False
            with suppress(Exception):  # Its text may hold the URL.
                is_sent = type(self._apprise)(service).notify(**message)
            if not is_sent:
                report(f"the notification could not be sent through {service.service_name}")


def _end_of(state: RunState) -> object:
    """Two ends of a run with no training between them are the same news if this is."""
    return state.outcome, state.ended.error if state.ended else None


def _last_end_in(run: RunStarted) -> object:
    """That of the run's latest job that has ended."""
    state = RunState()
    last = None
    with suppress(OSError, JournalError):
        for event, _ in skim(run.dir / JOURNAL_NAME) if run.dir else ():
            if type(event) is RunStarted:  # The job's own end counts, even if it has left the run as it was.
                state = RunState()
            state.note(event)
            if type(event) is RunEnded:
                last = _end_of(state)
            elif type(event) is CheckpointSaved:  # A later job has trained, and was killed before it could tell.
                last = None
    return last


def _is_not_ours(record: logging.LogRecord) -> bool:
    """Apprise logs the addresses that it calls, and the script's log may go to a file."""
    return record.threadName != _THREAD_NAME


def _never(record: logging.LogRecord) -> bool:
    return False
