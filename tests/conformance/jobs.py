"""The scripts that the suite runs, each in a process of its own."""

import importlib
import os
import signal
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resultbus.listeners import MissingMetricError
from resultbus.trackers import ResultbusError, ResultbusWarning, StepError
from resultbus.trackers.journal.state import RunState
from resultbus.training import restore, start


class Weights(NamedTuple):
    """Equal only if every bit is."""

    data: tuple[bytes, ...]
    are_finite: bool


class Outcome(NamedTuple):
    """What a job has left. Its steps are given as epochs."""

    stop: tuple | None
    best: tuple | None
    after: dict
    """The weights after each epoch that this job trained."""
    before: Weights
    final: Weights
    restored: dict
    """What `run.restore` loads for the epoch of each kept checkpoint."""
    restored_best: Weights | None
    warnings: list
    """Each of our warnings, with the number of epochs that had been trained then."""
    error: str | None
    """One of the subject's `own_errors`, if that ended training, or the refusal of a second one."""


def subject_of(framework):
    return importlib.import_module(f"conformance.subjects.{framework}").SUBJECT


def train(framework, shape, script, *, seed=0, weights_from=None, again=False, monitor=None, **config):
    """A whole job. `weights_from` is a checkpoint that the script loads by itself. With `again` it trains twice."""
    subject = subject_of(framework)
    model = subject.build(shape, seed)
    if weights_from:
        restore(weights_from, model=model)
    defaults = {
        "dir": "run",
        "resume": True,
        "trackers": [],
        "monitor": {"metric": monitor or subject.score_key, "mode": "min"},
        "stop": {"type": "early_stopping", "patience": 3},
        "checkpoints": {"keep": {"type": "best", "keep": 2}},
    }
    error = None
    with _our_warnings(script) as said, start(defaults | config) as run:
        before = _frozen(subject.weights(model))
        try:
            model = subject.train(run, model, script)
        except MissingMetricError as refusal:
            error = str(refusal)
        except Exception as raised:
            if (error := next((part for part in subject.own_errors if part in repr(raised)), None)) is None:
                raise
        if again:
            before, script.has_weights = _frozen(subject.weights(model)), True
            try:
                model = subject.train(run, model, script)
            except StepError as refusal:
                error = str(refusal)
    final = _frozen(subject.weights(model))

    def epoch(step):
        return step / subject.steps_per_epoch

    def restored(which):
        run.restore(which)
        return _frozen(subject.weights(model))

    return Outcome(
        run.stop and (epoch(run.stop.step), run.stop.reason),
        run.best and (epoch(run.best.step), run.best.value),
        {number: _frozen(weights) for number, weights in script.weights_after.items()},
        before,
        final,
        {epoch(checkpoint.step): restored(checkpoint) for checkpoint in run.checkpoints},
        run.best_checkpoint and restored("best"),
        said,
        error,
    )


def fit(framework, script, *, times=1, dies_afterwards=False):
    """A job with no stopper that only trains, in each of `times` runs. Returns the epochs trained, or its refusal."""
    subject = subject_of(framework)
    try:
        for _ in range(times):
            with start({"dir": "run", "resume": True, "trackers": []}) as run:
                subject.train(run, subject.build("plain", 0), script)
                if dies_afterwards:
                    os.kill(os.getpid(), signal.SIGKILL)
    except ResultbusError as refusal:
        return str(refusal)
    return list(script.weights_after)


def own_best(framework, script):
    """A job with no stopper of the run's. Returns the epochs trained, the best epoch, and the framework's own best."""
    subject = subject_of(framework)
    monitor = {"metric": subject.score_key, "mode": "min"}
    with start({"dir": "run", "resume": True, "trackers": [], "monitor": monitor}) as run:
        model = subject.train(run, subject.build("plain", 0), script)
    after = {epoch: _frozen(weights) for epoch, weights in script.weights_after.items()}
    return after, run.best.step / subject.steps_per_epoch, _frozen(subject.own_best(model))


def score_of_best(framework, folder):
    """Evaluates the best checkpoint in a new model."""
    subject = subject_of(framework)
    model = subject.build("plain", seed=1)
    restore(folder, model=model)
    return subject.evaluate(model)


def sweep(framework, scripts):
    """Catches each trial's exception. Returns each run's status and stop, as its journal has them right then."""
    subject, found = subject_of(framework), []
    for number, script in enumerate(scripts):
        config = {"dir": f"run{number}", "trackers": [], "monitor": {"metric": subject.score_key, "mode": "min"}}
        # Lightning turns a KeyboardInterrupt into an exit.
        with _our_warnings(script) as said, suppress((script.raises[1], SystemExit) if script.raises else ()):
            subject.train_in_one_line(config, subject.build("plain", 0), script)
        state = RunState.read(Path(f"run{number}/journal.jsonl"))
        found.append((state.status, state.stop and state.stop.reason, said))
    return found


def load_best(framework, shape, folder):
    """What a script for inference does. Returns the weights before and after."""
    subject = subject_of(framework)
    model = subject.build(shape, seed=1)
    before = _frozen(subject.weights(model))
    restore(folder, model=model)
    return before, _frozen(subject.weights(model))


def keys_of(framework):
    subject = subject_of(framework)
    return subject.score_key, subject.loss_keys


def _frozen(arrays):
    return Weights(tuple(array.tobytes() for array in arrays), all(np.isfinite(array).all() for array in arrays))


@contextmanager
def _our_warnings(script):
    said = []

    def note(message, category, *_):
        if issubclass(category, ResultbusWarning):
            said.append((len(script.weights_after), str(message)))

    with warnings.catch_warnings():
        warnings.simplefilter("always", ResultbusWarning)
        warnings.showwarning = note
        yield said
