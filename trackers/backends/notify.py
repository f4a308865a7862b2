"""The tracker that sends a message when a run ends, and for each alert and rollback."""

import importlib
import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from ...common.anchor import Following
from ...common.durations import format_duration, to_seconds
from ...common.errors import ConfigError, JournalError, needs_extra, report, unknown
from ...common.secrets import HIDDEN
from ...common.settings.checks import Duration, Texts, as_list, checked
from ..base import ResultTracker
from ..delivery.commissions import Commission
from ..delivery.errands import Errand, found_in_helper
from ..events import AlertRaised, CheckpointSaved, Event, JobDescribed, RolledBack, RunEnded, RunStarted, StepEnded
from ..journal.format import FREQUENT, JOURNAL_NAME, skim
from ..journal.state import Outcome, RunState
from ..journal.summary import Glance

Message = dict[str, str]
"""The arguments of Apprise's `notify`."""

_VARIABLE = "APPRISE_URLS"
_NEWS: dict[type[Event], str] = {AlertRaised: "alert", RolledBack: "rollback"}
_OCCASIONS: tuple[str, ...] = (*get_args(Outcome), *_NEWS.values())
_IN_WORDS = {"paused": "is paused", "killed": "was killed"}
_COLOURS = {"finished": "success", "stopped": "success", "paused": "info", "failed": "failure", "killed": "warning"}


class NotifyTracker(ResultTracker):
    """Sends a message through Apprise when a run ends, with the reason and the best, and for each alert and rollback.

    `urls` are Apprise's, and default to ``APPRISE_URLS``. They are stored nowhere. `when` names what is worth a
    message: outcomes, ``alert`` and ``rollback``. The end of the run waits up to `give_up_after` for them, and the loop
    never does. The helper process sends them, also for a job that hangs or is killed outright.
    """

    secret_settings = ("urls",)
    _takes_masked = ("urls",)  # They then come from the variable.

    @checked
    def __init__(self, urls: Texts | None = None, *, when: Texts = _OCCASIONS, give_up_after: Duration = 10) -> None:
        super().__init__()
        self._when: list[str] = as_list(when)
        if misspelt := [name for name in self._when if name not in _OCCASIONS]:
            raise ConfigError(unknown("occasion", misspelt[0], _OCCASIONS), "when")
        self._give_up_after = to_seconds(give_up_after)
        self._urls = _checked_urls(urls)
        self._state = RunState()
        self._earlier_end: object = None
        self._due: Message | None = None
        self._errand: _Notifying | None = None
        self._commission: Commission[int] | None = None

    def write(self, event: Event) -> None:
        self._state.note(event)
        if type(event) in (RunEnded, *_NEWS) and self._commission and (run := self._state.started) and run.dir:
            self._state.started = replace(run, dir=self._commission.anchor.path)  # It may have been moved.
        if type(event) is RunStarted:
            self._earlier_end = _last_end_in(event)
            if event.dir is None and self._urls:
                self._hand_over(event, None)
        elif type(event) is JobDescribed and self._state.started and self._commission is None:
            # A run that is only reopened has no job.
            if not self._urls:
                report(f"a stored config does not have the URLs to notify, so nothing is sent; set {_VARIABLE}")
            elif (started := self._state.started).dir is not None:
                self._hand_over(started, event)
        elif type(event) is RolledBack or (type(event) is AlertRaised and not event.is_told):
            if self._commission and self._errand and _NEWS[type(event)] in self._when:
                where = _folder_line(self._state.started and self._state.started.dir, self._state.job)
                message = _news(event, _run_in_words(self._state), where)
                self._errand.news.append(message)
                self._commission.tell(_Notifying.announce, message)
        elif type(event) in (StepEnded, CheckpointSaved):
            self._earlier_end = None  # This job has trained, so its end is news.
        elif (
            type(event) is RunEnded and self._state.outcome in self._when and self._earlier_end != _end_of(self._state)
        ):
            self._due = _message(self._state, event.error)

    def _hand_over(self, started: RunStarted, job: JobDescribed | None) -> None:
        folder = started.dir
        where = _folder_line(folder, job)
        errand = _Notifying(self._urls, self._when, self._give_up_after, started, _run_in_words(self._state), where)
        self._errand, self._commission = errand, Commission(errand, folder, errand.note_sent)

    def release(self) -> None:
        commission, self._commission = self._commission, None
        message, self._due = self._due, None
        has_unsent_news = self._errand is not None and self._errand.sent < len(self._errand.news)
        if commission is not None:
            try:
                if message is not None:
                    # In its order, so that it comes before whatever the helper would say if this job is killed now.
                    commission.tell(_Notifying.start_sending, message)
                    if not commission.confirms(_Notifying.send, message):
                        self._report_delay()
                elif has_unsent_news and not commission.confirms(_Notifying.await_news, self._give_up_after):
                    self._report_delay()
            finally:
                commission.close(timeout=0)

    def _report_delay(self) -> None:
        report(f"the notification was not sent within {format_duration(self._give_up_after)}")


@dataclass
class _Notifying(Errand[int]):
    """Sends the job's `news` in their order, and then its last message, or one of its own if it is killed outright.

    The status is how many of the news have been `sent`. `run` and `where` are the run and its folder in words.
    """

    urls: list[str]
    when: list[str]
    give_up_after: float
    started: RunStarted
    run: str
    where: list[str]
    news: list[Message] = field(default_factory=list[Message])
    sent: int = 0
    _sending: threading.Thread | None = None
    _folder = Following()

    def begin(self, folder: Path, job_is_gone: threading.Event) -> None:
        self._folder = folder
        self._sender = ThreadPoolExecutor(1)
        self._latest: list[Future[None]] = []
        for message in self.news[self.sent :]:
            self.announce(message)
        if "alert" in self.when:
            found_in_helper.connect(self._hear_of_stall)

    def status(self) -> int:
        return self.sent

    def note_sent(self, count: int) -> None:
        """In the job, so that the next helper does not send them again."""
        self.sent = count

    def announce(self, message: Message) -> None:
        def send() -> None:
            _send(_apprise_for(self.urls), message)
            self.sent += 1

        self._latest = [self._sender.submit(send)]

    def await_news(self, seconds: float) -> bool:
        """Returns whether all have been sent in time."""
        return not wait(self._latest, seconds).not_done

    def _hear_of_stall(self, run_id: str, event: AlertRaised) -> None:
        if run_id == self.started.id:
            message = _news(event, self.run, self.where)
            threading.Thread(target=lambda: _send(_apprise_for(self.urls), message), daemon=True).start()

    def start_sending(self, message: Message) -> threading.Thread:
        """Only the first message is sent."""
        if self._sending is None:
            apprise = _apprise_for(self.urls)

            def send() -> None:
                self.await_news(self.give_up_after / 2)  # They come first, but must not crowd this one out.
                _send(apprise, message)

            self._sending = threading.Thread(target=send, daemon=True)
            self._sending.start()
        return self._sending

    def send(self, message: Message) -> bool:
        """Returns whether each service has answered in time."""
        sending = self.start_sending(message)
        sending.join(self.give_up_after)
        return not sending.is_alive() and self.await_news(0)

    def carry_on_alone(self) -> None:
        if self._sending is not None:
            self._sending.join(self.give_up_after)
            return
        seen = Glance(RunState(self.started, name=self.started.name))
        if self.started.dir is not None:
            seen = Glance()
            for event, position in skim(self._folder / JOURNAL_NAME, latest=FREQUENT):
                seen.note(event, position)
        state = seen.state
        if state.started is not None and self.started.dir is not None:
            state.started = replace(state.started, dir=self._folder)  # The journal names that of the first job.
        if state.is_visited:
            state.status, state.stop, state.ended = "running", None, None
        if state.outcome in self.when:
            self.send(_message(state, state.ended and state.ended.error, seen.step))
        else:
            self.await_news(self.give_up_after)

    def close(self) -> None:
        found_in_helper.disconnect(self._hear_of_stall)
        self._sender.shutdown(wait=False)


def _checked_urls(given: Any) -> list[str]:
    is_from_record = given is not None and as_list(given) == [HIDDEN]
    urls = as_list(os.environ.get(_VARIABLE, "").split() if given is None or is_from_record else given)
    if not urls and not is_from_record:
        raise ConfigError(
            f"missing; give Apprise's URLs, such as slack://... or json://..., or set {_VARIABLE}", "urls"
        )
    _apprise_for(urls)
    return urls


def _apprise_for(urls: list[str]) -> Any:
    with needs_extra("notify"):
        library: Any = importlib.import_module("apprise")
    apprise = library.Apprise()
    logging.getLogger("apprise").addFilter(_never)  # It would log the URL that it cannot read.
    try:
        for number, url in enumerate(urls):
            if not apprise.add(url):
                problem = "Apprise cannot read this URL, which is not shown since it may hold a token"
                raise ConfigError(problem, "urls", number)
    finally:
        logging.getLogger("apprise").removeFilter(_never)
    return apprise


def _message(state: RunState, error: str | None, step: int | None = None) -> Message:
    """`step` is for a run that has neither stopped nor ended its loop."""
    outcome = state.outcome
    folder = state.started.dir if state.started else None
    last = state.stop or state.loop_ended
    step = last.step if last else step
    title = f"{_run_in_words(state)} {_IN_WORDS.get(outcome, outcome)}"
    lines = [title + ("." if step is None else f" at step {step}.")]
    if error:
        lines.append(f"Error: {error}")
    if state.stop:
        lines.append(f"Reason: {state.stop.reason}. {state.stop.message}")
    if state.standing and state.best:
        lines.append(f"Best: {state.standing.metric} {state.best[1]:.6g} at step {state.best[0]}")
    lines += _folder_line(folder, state.job)
    return {"title": title, "body": "\n".join(lines), "notify_type": _COLOURS[outcome], "body_format": "text"}


def _news(event: AlertRaised | RolledBack, run: str, where: list[str]) -> Message:
    what = "has gone back" if type(event) is RolledBack else "has an alert"
    body = "\n".join([event.in_words(), *where])
    return {"title": f"{run} {what}: {event.reason}", "body": body, "notify_type": "warning", "body_format": "text"}


def _run_in_words(state: RunState) -> str:
    folder = state.started.dir if state.started else None
    return f"Run {state.name or (folder.name if folder else '')}".rstrip()


def _folder_line(folder: Path | None, job: JobDescribed | None) -> list[str]:
    return [f"Folder: {folder} on {job.host}" if job else f"Folder: {folder}"] if folder else []


def _send(apprise: Any, message: Message) -> None:
    failed: list[str] = []
    for service in apprise:
        is_sent = False
        with suppress(Exception):  # Its text may hold the URL.
            is_sent = type(apprise)(service).notify(**message)
        if not is_sent:
            failed.append(service.service_name)
    for name in failed:  # Only now, since a report may have to wait for a job that hangs.
        report(f"the notification could not be sent through {name}")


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


def _never(record: logging.LogRecord) -> bool:
    return False
