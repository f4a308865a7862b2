"""Helpers that several test files share."""

import subprocess
import sys
import textwrap
import time
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

from resultbus.trackers import MemoryTracker, MetricsLogged
from resultbus.trackers.journal.format import read_journal as read_journal
from resultbus.training import start
from warm_python import warm_python_for

ROOT = Path(__file__).parents[2]
NAN = float("nan")
INF = float("inf")
LOSS = {"metric": "loss", "mode": "min"}


class Model:
    """The smallest thing that can be registered. Its weights say at which step it was trained last."""

    def __init__(self):
        self.weights = 0
        self.saves = []

    def state_dict(self):
        self.saves.append(self.weights)
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def quiet_run(**config):
    """A started run with a model registered, and that model."""
    run, model = start({"dir": "runs/<autoindex>", "trackers": ["memory"], "monitor": LOSS} | config), Model()
    run.register(model=model)
    return run, model


def train(values, **config):
    """A whole run that logs `values`, one per step: a loss, a dict of metrics, or None for no evaluation."""
    run, model = quiet_run(**config)
    with run:
        for step in run.steps(len(values)):
            model.weights = step
            if (value := values[step - 1]) is not None:
                run.log_metrics(value if isinstance(value, dict) else {"loss": value})
    return run, model


def kept(run):
    """The steps of the run's checkpoints, after checking that the disk agrees."""
    steps = [checkpoint.step for checkpoint in run.checkpoints]
    assert sorted(path.name for path in run.dir.glob("checkpoints/*")) == [f"step-{step:08}" for step in steps]
    return steps


def first_stop(make_stopper, values, steps=None):
    """Log `values` as "loss" until the stopper says stop. Returns that Stop, or None."""
    tracker = MemoryTracker()
    stopper = make_stopper(tracker)
    for step, value in zip(steps or range(1, len(values) + 1), values, strict=True):
        tracker.log_metrics({"loss": value}, step)
        if stop := stopper(step):
            return stop
    return None


def python_command(script, python=sys.executable):
    return [python, "-c", textwrap.dedent(script)]


def run_python(script, returncode=0, *, warm=False, **options):
    """A `warm` one begins with torch and more imported, so it cannot show what a script imports."""
    command = python_command(script, warm_python_for(script) if warm else sys.executable)
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == returncode, result.stderr
    return result


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def heard_on(tracker):
    """A list that gets the step and the metrics of each event on the tracker's bus."""
    heard = []
    tracker.bus.subscribe(lambda event: heard.append((event.step, event.metrics)), MetricsLogged)
    return heard


def log_points(tracker, steps):
    for step in steps:
        tracker.log_metrics({"loss": step}, step)


def points(steps):
    """What `log_points` logs, as the readers give it."""
    return {"loss": [(step, step) for step in steps]}


def contents(folder):
    """Each file below `folder` with its bytes, but for locks."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def change_a_byte(path, where=0.5):
    """Flip one bit at that share of the file, whose size stays."""
    data = bytearray(Path(path).read_bytes())
    data[int(len(data) * where)] ^= 1
    Path(path).write_bytes(data)


def long(*values):
    """A case for `parametrize` that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def skip_before(package, version, reason):
    """For `make compat`: skip a test of what `package` has only from `version` on. A missing package still fails."""
    if Version(metadata.version(package)) < Version(version):
        pytest.skip(f"{package} before {version}: {reason}")
