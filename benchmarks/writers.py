"""The ways to log ten floats that are compared: ours, the peers and the floors.

A writer is a context manager of a folder. It yields a function of the values and the step, and when it is left,
everything is stored.
"""

import functools
import logging
import os
import random
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import blinker
from pydantic_core import to_json
from rounds import print_table

from resultbus.policies import EarlyStopping
from resultbus.trackers import JournalTracker
from resultbus.training import start

Log = Callable[[dict[str, float], int], object]
Writer = Callable[[Path], AbstractContextManager[Log]]

# These runs never ask whether to stop, since only their log calls are measured.
warnings.filterwarnings("ignore", "the run could not stop")

KEYS = ["loss", *(f"metric_{number}" for number in range(9))]
NEVER = 10**9


class Cost(NamedTuple):
    """Seconds per call."""

    in_caller: float
    until_stored: float


@functools.cache
def samples(count: int) -> list[dict[str, float]]:
    """Values with all their digits, as training gives them."""
    rng = random.Random(0)
    return [{key: rng.random() for key in KEYS} for _ in range(count)]


def cost(writer: Writer, calls: int) -> Cost:
    """Opening the writer is not timed. Closing it is part of `until_stored`."""
    values = samples(calls)
    with tempfile.TemporaryDirectory() as folder:
        with writer(Path(folder)) as log:
            began = time.perf_counter()
            for step, metrics in enumerate(values, 1):
                log(metrics, step)
            returned = time.perf_counter()
        return Cost((returned - began) / calls, (time.perf_counter() - began) / calls)


def paced_cost(writer: Writer, calls: int, pause: float) -> float:
    """Seconds in the caller, if it sleeps for `pause` between calls, as it would wait for a GPU."""
    seconds = 0.0
    with tempfile.TemporaryDirectory() as folder, writer(Path(folder)) as log:
        for step, metrics in enumerate(samples(calls), 1):
            time.sleep(pause)
            began = time.perf_counter()
            log(metrics, step)
            seconds += time.perf_counter() - began
    return seconds / calls


def print_costs(title: str, rounds: list[dict[str, Cost]], figure: str, peer: str) -> None:
    """Print one of the two figures of each cost."""
    print_table(title, [{name: getattr(cost, figure) for name, cost in costs.items()} for costs in rounds], peer)


def run_config(folder: Path, *trackers: Any, monitor: str = "loss") -> dict[str, Any]:
    """A run with early stopping and the default checkpoint policies, all of which read a value of every call."""
    return {
        "dir": folder / "run",
        "trackers": trackers,
        "monitor": {"metric": monitor, "mode": "min"},
        "stop": {"type": "early_stopping", "patience": NEVER},
    }


@contextmanager
def floor(folder: Path) -> Generator[Log]:
    """The least that a journal and a bus can cost: copy, encode, one write, one send."""
    signal = blinker.Signal()
    signal.connect(lambda sender, event: None, weak=False)
    file = os.open(folder / "floor.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def log(metrics: dict[str, float], step: int) -> None:
        event = {"time": time.time(), "metrics": dict(metrics), "step": step}
        os.write(file, to_json(event) + b"\n")
        signal.send(None, event=event)

    yield log
    os.close(file)


@contextmanager
def journal(folder: Path, *, ask: bool = False) -> Generator[Log]:
    """A journal, its bus, and early stopping."""
    with JournalTracker(folder / "journal.jsonl") as tracker:
        should_stop = EarlyStopping(tracker, "loss", NEVER, mode="min")
        yield (
            (lambda metrics, step: tracker.log_metrics(metrics, step) or should_stop(step))
            if ask
            else tracker.log_metrics
        )


@contextmanager
def run(folder: Path, *trackers: str, prefix: str | None = None, ask: bool = False) -> Generator[Log]:
    """A whole run, from its first delivery to its end."""
    configs = [{"type": name, "tracking_uri": new_store(folder)} if name == "mlflow" else name for name in trackers]
    with start(run_config(folder, *configs, monitor=f"{prefix}/loss" if prefix else "loss")) as started:
        _require(started.flush())
        if ask:
            warnings.filterwarnings("ignore", "nothing is registered")  # So that no save is timed.
            yield lambda metrics, step: started.log_metrics(metrics, step) or started.end_step(step)
        else:
            yield functools.partial(started.log_metrics, prefix=prefix) if prefix else started.log_metrics
        _require(started.flush(timeout=600))


@contextmanager
def summary_writer(folder: Path) -> Generator[Log]:
    """One `add_scalar` of torch's writer per value."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder / "tensorboard") as writer:
        yield lambda metrics, step: [writer.add_scalar(key, value, step) for key, value in metrics.items()]


@contextmanager
def local_trackio(folder: Path) -> Generator[Log]:
    """`trackio.log` into its SQLite file, without its server, its system metrics and its record of the code."""
    trackio, _ = _offline_trackio()
    with redirect_stdout(None):
        trackio.init(folder.name, auto_log_cpu=False, auto_log_gpu=False, capture_console=False)
        yield trackio.log
        trackio.finish()


@functools.cache
def _offline_trackio() -> tuple[Any, tempfile.TemporaryDirectory[str]]:
    """It reads its settings once, as it is imported. The user's own could name a server."""
    folder = tempfile.TemporaryDirectory()
    for name in [name for name in os.environ if name.startswith("TRACKIO_")]:
        del os.environ[name]
    os.environ.update(TRACKIO_DIR=folder.name, TRACKIO_RECORD_PROVENANCE="0")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import trackio

    return trackio, folder


@contextmanager
def fluent_mlflow(folder: Path, *, synchronous: bool = True) -> Generator[Log]:
    """`mlflow.log_metrics`."""
    import mlflow

    mlflow.set_tracking_uri(new_store(folder))
    with mlflow.start_run():
        yield lambda metrics, step: mlflow.log_metrics(metrics, step, synchronous=synchronous)


@contextmanager
def full_batches(folder: Path) -> Generator[Log]:
    """The least that MLflow can cost: `log_batch` with the 1,000 values that one request takes."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient(new_store(folder))
    run_id = client.create_run("0").info.run_id
    batch: list[Metric] = []

    def log(metrics: dict[str, float], step: int) -> None:
        batch.extend(Metric(key, value, round(time.time() * 1000), step) for key, value in metrics.items())
        if len(batch) >= 1000:
            client.log_batch(run_id, batch)
            batch.clear()

    yield log
    client.log_batch(run_id, batch)


def new_store(folder: Path) -> str:
    """The URI of an empty SQLite store in `folder`."""
    return f"sqlite:///{shutil.copy(Path(_empty_store().name, 'mlflow.db'), folder)}"


@functools.cache
def _empty_store() -> tempfile.TemporaryDirectory[str]:
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    folder = tempfile.TemporaryDirectory()
    MlflowClient(f"sqlite:///{folder.name}/mlflow.db")
    return folder


def _require(is_stored: bool) -> None:
    if not is_stored:
        raise RuntimeError("a backend did not store everything, so the figures would mean nothing")
