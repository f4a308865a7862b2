"""A round: give a run up to three faults, let it finish, and compare all it left with the unbroken run.

It passes if:

- after each kill, the journal, TensorBoard and the CSV table hold every value whose log call had returned;
- a helper that is left to finish delivers each point and marks the run as killed, and no helper is left behind;
- the weights, the decisions, the logged texts and the kept checkpoints equal the unbroken run's, bit for bit;
- `verify` finds just the checkpoints that were damaged;
- each backend has the unbroken run's points, and MLflow has one finished run with each of the journal's points once.

After a power cut, MLflow may have points that the journal has lost, or a second run, and may lack a text.
"""

import math
import multiprocessing
import pickle
import random
import re
import shutil
import signal
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

from resultbus.common.manifest import Manifest
from resultbus.trackers import MetricsLogged, RunStarted
from resultbus.trackers.journal.state import RunState
from resultbus.training.verifying import verify
from support import contents, read_journal, readers, wait_for

from .disk import change_a_byte_in, cut_power
from .helpers import Helpers
from .job import FIRST_LOOP, SCRIPTS, config, job, recovers, two_loops
from .moments import ACTIVITIES, COUNT_ONLY, GOING_BACK, Moment

SCENARIOS = 24
BY_TIMER, INTERRUPT, CHANGED_BYTES, POWER_CUT = "at any time", "caught interrupt", "changed bytes", "power cut"
HELPER_ALONE, ORPHAN = "the helper alone", "the helper finishes"
KINDS = [*ACTIVITIES, BY_TIMER, INTERRUPT, CHANGED_BYTES, POWER_CUT, HELPER_ALONE, ORPHAN]
"""A kill in each activity and at any time, Ctrl-C, two faults of the disk that follow a kill, and two for the helper.

A kill in delivering takes both processes. After the others, the helper is killed too, or else meets the next job.
"""
IN_ROLLBACK = "of them in a rollback"
_MAY_HIT_A_ROLLBACK = ("logging", "saving", "writing", INTERRUPT, CHANGED_BYTES, POWER_CUT, ORPHAN)
_REPORTED_AFTER = {
    HELPER_ALONE: "is started again",
    "delivering": "is started again",
    CHANGED_BYTES: "no longer has the checksum",
    POWER_CUT: "power cut|skipped a damaged line|so it is not uploaded to MLflow",
}

# Importing takes seconds and a job a fraction of one, so each is forked from a process that has done only that.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "crash.job",
        "torch._dynamo",
        "tensorboard.plugins.hparams.metadata",
        "crash.helpers",
    ]
)


class CrashTest:
    """Even scenarios deliver to an SQLite file, in which the kill can hit a transaction, and odd ones to the server."""

    def __init__(self, empty_database, server_uri):
        self._empty_database = empty_database
        self._server_uri = server_uri
        self._unbroken = {}

    def scenario_of(self, seed):
        return seed % SCENARIOS

    def round(self, seed):
        """Returns how many faults of each kind hit. The seed's own kind comes first."""
        rng, scenario = random.Random(seed), self.scenario_of(seed)
        with tempfile.TemporaryDirectory() as folder:
            expected, moments, seconds = self.unbroken_run(scenario)
            run = self._new_run(scenario, Path(folder))
            for kind in [KINDS[seed % len(KINDS)], *rng.choices(KINDS, k=rng.randint(0, 2))]:
                # A resumed job has less left to do.
                share = rng.random() * (0.4 if run.faults and kind not in ("starting", "ending") else 1)
                activity = kind if kind in ACTIVITIES else rng.choice(["logging", "saving", "writing", "pruning"])
                activity = "delivering" if kind == HELPER_ALONE else activity
                if moments[GOING_BACK] and kind in _MAY_HIT_A_ROLLBACK and rng.random() < 0.6:
                    activity = GOING_BACK
                moment = Moment(activity, int(share * moments[activity]))
                if kind == BY_TIMER:
                    has_hit = run.job(kill_after=share * seconds)
                else:
                    moment = moment._replace(signal=signal.SIGINT) if kind == INTERRUPT else moment
                    has_hit = run.job(moment, spares_job=kind == HELPER_ALONE)
                if kind == ORPHAN:
                    has_hit = has_hit and run.check_what_the_helper_finishes()
                elif rng.random() < 0.5:
                    run.helpers[-1].switch_off()
                if has_hit and kind in (CHANGED_BYTES, POWER_CUT):
                    for helpers in run.helpers:
                        helpers.switch_off()
                    has_hit = run.change_bytes(rng) if kind == CHANGED_BYTES else run.cut_power(rng)
                run.faults[kind] += has_hit
                run.faults[IN_ROLLBACK] += has_hit and activity == GOING_BACK
                if rng.random() < 0.2:
                    run.move()
            assert not run.job()
            results = run.results()
            assert results == expected, (run.faults, _differences(results, expected))
        return +run.faults

    def unbroken_run(self, scenario):
        if scenario not in self._unbroken:
            with tempfile.TemporaryDirectory() as folder:
                run = self._new_run(scenario, Path(folder))
                assert not run.job(COUNT_ONLY)
                # Counting is slow, and takes about as long again as the job.
                moments = run.outcome()[1] + Counter(delivering=run.helpers[-1].count_moments())
                assert len(run.outcome()[0]["rollbacks"]) >= 3 * recovers(scenario)
                self._unbroken[scenario] = run.results(), moments, run.seconds / 2
        return self._unbroken[scenario]

    def _new_run(self, scenario, folder):
        uri = self._server_uri if scenario % 2 else f"sqlite:///{shutil.copy(self._empty_database, folder)}"
        return _Run(scenario, folder, uri)


class _Run:
    def __init__(self, scenario, folder, uri):
        self._scenario, self._folder, self._uri = scenario, folder, uri
        self._experiment = uuid.uuid4().hex
        self._dir = folder / "run"
        self._damaged = {}
        self.faults = Counter()
        self.helpers = []

    def job(self, moment=None, kill_after=None, spares_job=False):
        """Run a job and say whether it got its signal. Either way, each local file must have all it acknowledged."""
        acknowledged, was_signalled = processes.RawValue("i"), processes.RawValue("b")
        settings = config(self._scenario, self._dir, self._uri, self._experiment)
        self.helpers.append(helpers := Helpers.below(self._folder, moment, kills_job=not spares_job))
        arguments = (settings, moment, helpers, acknowledged, was_signalled, self._folder / "outcome")
        process = processes.Process(target=job, args=arguments)
        process.start()
        began = time.monotonic()
        process.join(120 if kill_after is None else kill_after)
        hangs = kill_after is None and process.is_alive()
        process.kill()
        process.join()
        self.seconds = time.monotonic() - began
        assert not hangs
        assert process.exitcode in (0, -signal.SIGKILL)
        if acknowledged.value:
            self._check_values_of_last_job(acknowledged.value)
        if process.exitcode == 0:
            helpers.wait()
        return process.exitcode != 0 or bool(was_signalled.value) or helpers.has_hit()

    def check_what_the_helper_finishes(self):
        """After the job alone was killed. Returns whether the run was left without an end."""
        wait_for(self.helpers[-1].have_started)
        self.helpers[-1].wait()
        state = RunState.read(self._dir / "journal.jsonl")
        if state.status != "running" or state.is_visited or self.faults[POWER_CUT]:
            return False
        remote = self._run_in_mlflow()
        logged = comparable(readers.from_journal(self._dir).series)
        stored = remote.info.status, comparable(readers.from_mlflow(self._uri, remote.info.run_id).series)
        assert stored == ("KILLED", logged), (stored, logged)
        return True

    def move(self):
        if self._dir.exists():
            self._dir = self._dir.rename(self._folder / uuid.uuid4().hex)

    def cut_power(self, rng):
        return cut_power(self._dir, self._folder / "synced.txt", rng)

    def change_bytes(self, rng):
        """Damage the newest checkpoint, if there is a whole one to fall back on, and say whether there was."""
        intact = sorted(path for path in self._dir.glob("checkpoints/step-*") if path.name not in self._damaged)
        # Further back, that script would restore a best of its first loop that has been deleted since.
        too_early = FIRST_LOOP if SCRIPTS[self._scenario % len(SCRIPTS)] is two_loops else 0
        if len(intact) < 2 or int(intact[-2].name.split("-")[1]) <= too_early or Manifest.read(intact[-2]).is_slim:
            return False
        change_a_byte_in(intact[-1], rng)
        self._damaged[intact[-1].name] = list(contents(intact[-1]).values())
        return True

    def outcome(self):
        return pickle.loads((self._folder / "outcome").read_bytes())

    def results(self):
        """All that must equal the unbroken run's. A step that is done again gives its points again, hence the sets."""
        for helpers in self.helpers:
            helpers.wait()
        expected = [pattern for kind, pattern in _REPORTED_AFTER.items() if self.faults[kind]]
        for line in (self._folder / "reports.txt").read_text().splitlines():
            assert any(re.search(pattern, line) for pattern in expected), line
        assert {each.path.name for each in verify(self._dir) if each.verdict != "intact"} == self._damaged.keys()
        for name, files in self._damaged.items():
            assert list(contents(self._dir / "checkpoints" / name).values()) == files, "it is left alone"

        series = {
            "journal": readers.from_journal(self._dir).series,
            "tensorboard": readers.from_tensorboard(self._dir / "tensorboard").series,
            "csv": readers.from_csv(self._dir / "metrics.csv").series,
        }
        remote = self._run_in_mlflow()
        series["mlflow"] = readers.from_mlflow(self._uri, remote.info.run_id).series
        if not self.faults[POWER_CUT]:  # MLflow may have got points that the journal then lost.
            assert comparable(series["mlflow"]) == comparable(series["journal"]), "each once"
        tags = ("best_step", "best_value", "best_checkpoint", "checkpoints", "stop_step")
        on_disk = (path.name for path in (self._dir / "checkpoints").iterdir() if path.name not in self._damaged)
        return self.outcome()[0] | {
            "media": readers.media(self._dir),
            "on disk": sorted(map(_without_suffixes, on_disk)),
            "points": {backend: comparable(of, set) for backend, of in series.items()},
            "in mlflow": [
                remote.info.status,
                *(_without_suffixes(remote.data.tags.get(f"resultbus.{tag}", "")) for tag in tags),
            ],
        }

    def _run_in_mlflow(self):
        runs = readers.runs_of(self._uri, self._experiment)
        assert len(runs) == 1 or self.faults[POWER_CUT], "before the first save, a power cut can take the run's id"
        (own,) = (run for run in runs if run.data.tags["resultbus.id"].startswith(next(read_journal(self._dir)).id))
        return own

    def _check_values_of_last_job(self, acknowledged):
        points = []
        for event in read_journal(self._dir):
            if type(event) is RunStarted:
                points.clear()
            elif type(event) is MetricsLogged:
                points += [(key, event.step) for key in event.metrics if not key.startswith("recover/")]
        assert acknowledged <= len(points) <= acknowledged + 2, "the call that was under way has up to two values"
        # Without the purges, so that what a resume has taken off the charts still counts.
        events = readers.accumulator(self._dir / "tensorboard", purge_orphaned_data=False)
        in_tensorboard = Counter((tag, each.step) for tag in events.Tags()["scalars"] for each in events.Scalars(tag))
        table = readers.from_csv(self._dir / "metrics.csv").series
        in_table = Counter((key, step) for key, of_key in table.items() for step, _ in of_key)
        assert in_tensorboard >= Counter(points[:acknowledged]) <= in_table


def comparable(series, collect=sorted):
    """A NaN is equal to nothing, so an infinity stands in for it."""
    return {
        key: collect((step, math.inf if math.isnan(value) else value) for step, value in points)
        for key, points in series.items()
    }


def _differences(found, expected):
    if type(found) is dict is type(expected) and found.keys() == expected.keys():
        return {key: _differences(of, expected[key]) for key, of in found.items() if of != expected[key]}
    return (sorted(found - expected), sorted(expected - found)) if type(found) is set else (found, expected)


def _without_suffixes(text):
    """A step whose name a damaged checkpoint has is saved as ``step-00000007-2``."""
    return re.sub(r"(step-\d+)-\d+", r"\1", text)
