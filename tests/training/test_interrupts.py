"""Ctrl-C at any line of ours, caught by the script or by a notebook, changes no decision."""

import itertools
import linecache
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest

import resultbus
from resultbus.common import interrupts
from resultbus.policies import replay
from resultbus.trackers import CheckpointDeleted, CheckpointSaved, MemoryTracker, MetricsLogged, RunStopped
from resultbus.training import restore
from support import LOSS, Model, kept, long, quiet_run, read_journal, readers

LOSSES = [5, 3, 4, 2, 2.5, 6, 7, 1]
POLICIES = {
    "monitor": LOSS | {"smooth": {"mean": 2}},
    "stop": {"type": "early_stopping", "patience": 2},
    "checkpoints": {"save": ["best", {"type": "every", "frequency": 2}], "keep": ["best", "last"]},
}
OUR_FOLDER = resultbus.__path__[0]
PARTS = 8


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell ignores it for what runs in the background."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class Interrupter:
    """Sends this process SIGINT once, on reaching the line `target`. It notes each line of ours that is reached.

    A line counts anew for each step and for each function that leads to it, since much else is under way then.
    """

    def __init__(self, target=None):
        self.lines = {}
        self.step = 0
        self._target = target
        self._only_step = target and target[0]

    def __enter__(self):
        if self._only_step in (None, self.step):  # Tracing is slow.
            sys.settrace(self._on_call)

    def __exit__(self, *_):
        sys.settrace(None)

    def _on_call(self, frame, *_):
        file = frame.f_code.co_filename
        return self._on_line if file.startswith(OUR_FOLDER) and "tests" not in file and ".venv" not in file else None

    def _on_line(self, frame, event, _):
        if event == "line" and can_get_a_signal(frame):
            line = (self.step, frame.f_back.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
            self.lines[line] = None
            if line == self._target:
                self._target = None
                signal.raise_signal(signal.SIGINT)
        return self._on_line


def some_of(lines, third, part):
    """Each line takes a whole run. The steps share most lines, so each tries a third of them, except in a soak.

    That is done in `PARTS`, of which `make test` runs the first.
    """
    return (lines if os.environ.get("HYPOTHESIS_PROFILE") == "soak" else lines[third::3])[part::PARTS]


def can_get_a_signal(frame):
    """A tracer is also called at `try:`, and between a block and its `__exit__`. Python looks for no signal there."""
    return not linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith(("with ", "try:"))


def train_through(interrupter, **checkpoints):
    """A loop of the user's own, which repeats the call that was interrupted. Returns all that it decided."""
    run, model = quiet_run(
        dir="run", trackers=["csv"], **POLICIES | {"checkpoints": POLICIES["checkpoints"] | checkpoints}
    )
    if checkpoints:
        run.register(optimizer=Model())

    def despite_interrupt(call, *arguments):
        with suppress(KeyboardInterrupt), interrupter:
            return call(*arguments)
        return call(*arguments)

    with run:
        for step, loss in enumerate(LOSSES, 1):
            model.weights = interrupter.step = step
            despite_interrupt(run.log_metrics, {"loss": loss}, step)
            despite_interrupt(run.checkpoint, step)
            if despite_interrupt(run.should_stop, step):
                break
    events = list(read_journal("run"))
    assert readers.from_csv("run/metrics.csv").series == readers.from_events(events).series
    restore("run", model=(best := Model()))
    replayed = replay("run", **POLICIES)
    outcome = {
        "run": (run.best, run.stop, kept(run), best.weights),
        "replayed": (replayed.best, replayed.stop),
        "points": sorted(set(readers.from_events(events).series["loss"])),
        "announced": [(type(e), e.step) for e in events if type(e) in (CheckpointSaved, CheckpointDeleted, RunStopped)],
    }
    shutil.rmtree("run")
    return outcome


@pytest.mark.heavy
@pytest.mark.parametrize(("third", "step"), [(0, 1), (0, 4), (1, 5), (2, 7)])
@pytest.mark.parametrize("part", [0, *map(long, range(1, PARTS))])
def test_an_interrupt_at_each_line_of_a_step(third, step, part, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # It only takes time here.
    expected = train_through(survey := Interrupter())
    assert expected["run"][1:] == (expected["replayed"][1], [5, 7], 5)
    lines = [line for line in survey.lines if line[0] == step]
    assert len(lines) > 100
    assert [line for line in some_of(lines, third, part) if train_through(Interrupter(line)) != expected] == []


@pytest.mark.heavy
@pytest.mark.parametrize("part", [0, long(1), long(2)])
def test_an_interrupt_at_each_line_of_a_background_save(part, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)

    def outcome(interrupter):
        found = train_through(interrupter, background=True, keep=[{"type": "best", "items": "model"}, "last"])
        return found | {"announced": Counter(found["announced"])}  # Their order depends on the thread.

    expected = outcome(survey := Interrupter())
    assert expected["run"][2:] == ([5, 7], 5)
    files = ("manager.py", "worker.py", "writing.py")
    lines = [line for line in survey.lines if line[0] == 6 and line[2].endswith(files)]
    assert len(lines) > 100
    assert [line for line in lines[part::3] if outcome(Interrupter(line)) != expected] == []


def test_real_signals_inside_log_calls_shift_no_value():
    run, _ = quiet_run(checkpoints=False, trackers=[])
    steps, rng, best = itertools.count(1), random.Random(0), None
    previous = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with run:
            for trial in range(1, 100):
                with suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(1e-4, 1e-3))
                    while True:
                        run.log_metrics({"loss": 5.0}, next(steps))
                run.log_metrics({"loss": -trial}, best := next(steps))
                run.log_metrics({"loss": 5.0}, next(steps))
                assert run.best == (best, -trial)
            run.should_stop()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert replay(run.dir, monitor=LOSS).best == run.best


@pytest.mark.parametrize("kind", [MetricsLogged, CheckpointSaved])
def test_a_sigterm_handler_that_saves_and_exits_finds_the_run_whole(kind):
    def save_and_exit(*_):
        run.checkpoint(step, force=True)
        sys.exit(143)

    class Signalling(MemoryTracker):
        def write(self, event):
            if type(event) is kind and event.step == 2:
                signal.raise_signal(signal.SIGTERM)

    def train_until_the_signal():
        nonlocal step
        with run:
            for step in run.steps(3):
                model.weights = step
                run.log_metrics({"loss": -step})

    previous, step = signal.signal(signal.SIGTERM, save_and_exit), 0
    run, model = quiet_run(trackers=[Signalling(), "csv"])
    try:
        with pytest.raises(SystemExit):
            train_until_the_signal()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (run.best, kept(run), restore(run.dir).step) == ((2, -2), [2], 2)
    assert readers.from_csv(run.dir / "metrics.csv").series == {"loss": [(1, -1), (2, -2)]}


@pytest.mark.parametrize("background", [False, True])
def test_a_step_that_a_signal_handler_saves_while_it_is_being_saved_has_one_checkpoint(background):
    run, model = quiet_run(monitor=None, checkpoints={"keep": "last", "background": background})
    with run:
        run.checkpoint(1, force=True)
        handlers = [lambda: run.checkpoint(2, force=True)]
        model.state_dict = lambda: {"weights": 2, "handled": bool(handlers and handlers.pop()())}
        run.checkpoint(2, force=True)
    assert kept(run) == [2]


def test_a_short_save_is_complete_before_ctrl_c_is_raised(monkeypatch):
    monkeypatch.setattr(interrupts, "_LONGEST_HOLD_SECONDS", 60)
    run, model = quiet_run(monitor=None)
    model.state_dict = lambda: {"weights": signal.raise_signal(signal.SIGINT)}
    with pytest.raises(KeyboardInterrupt), run:
        run.checkpoint(1, force=True)
    assert kept(run) == [1]


def test_a_slow_receiver_can_be_interrupted_and_the_later_ones_still_hear_the_event():
    def slow(event):
        signal.raise_signal(signal.SIGINT)
        time.sleep(200)

    run, _ = quiet_run(checkpoints=False)
    heard = []
    for receiver in (slow, heard.append):
        run.bus.subscribe(receiver, MetricsLogged)
    with run:
        with pytest.raises(KeyboardInterrupt):
            run.log_metrics({"loss": 1}, 1)
        assert (len(heard), run.best) == (1, (1, 1))


def test_a_script_that_catches_an_interrupt_in_its_last_pruning_still_ends_with_what_the_keepers_want():
    interrupts = [KeyboardInterrupt]

    def keeper(steps):
        if len(steps) == 2 and interrupts:
            raise interrupts.pop()
        return []

    run, _ = quiet_run(monitor=None, checkpoints={"keep": keeper})
    with run, suppress(KeyboardInterrupt):
        run.checkpoint(1, force=True)
        run.checkpoint(2, force=True)
    assert kept(run) == [2]


@pytest.mark.parametrize("background", [False, True])
def test_a_job_that_only_looks_at_a_killed_run_deletes_nothing(background):
    with (
        suppress(KeyboardInterrupt),
        quiet_run(dir="run", monitor=None, checkpoints={"keep": lambda steps: steps})[0] as run,
    ):
        run.checkpoint(1, force=True)
        run.checkpoint(2, force=True)
        raise KeyboardInterrupt
    with quiet_run(dir="run", resume=True, monitor=None, checkpoints={"background": background})[0] as run:
        run.restore(1)
    assert kept(run) == [1, 2]
