"""A round with a mirror: machines are lost with their disks, the store goes down, and a frozen job wakes up.

What the bucket holds changes only with a request. So the moments are the requests of one kind, each before the store
gets it and after the store has done it.

After each fault the bucket must verify, and have what `flush` last confirmed. At the end the run must equal an unbroken
one without a mirror, and the bucket must have no object left over.
"""

import os
import pickle
import random
import re
import shutil
import signal
import tempfile
import threading
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

from resultbus.trackers.journal.state import RunState
from support import read_journal, readers, wait_for
from support.buckets import S3Gateway
from support.cli import resultbus

from .helpers import Helpers
from .job import config, job
from .rounds import SCENARIOS, comparable, processes

LOST_DURING = {"lost in an upload": "upload", "lost in a commit": "commit", "lost in a deletion": "delete"}
OUTAGE, LOST_IN_OUTAGE, FROZEN = "outage", "lost in an outage", "frozen job"
HELPER_ALONE, JOB_ALONE = "the helper alone", "the job alone"
KINDS = [*LOST_DURING, OUTAGE, LOST_IN_OUTAGE, FROZEN, HELPER_ALONE, JOB_ALONE]
_LEASE_SECONDS = 0.6
_EXPECTED_REPORTS = re.compile(
    "which has not said that it ended|an earlier job ended before its checkpoints|has taken over"
    "|is gone from .*; it (goes on after|starts afresh|begins)|delivery to s3:|objects that are no longer needed"
    "|is started again"
    # A void step's file may have gone with its machine. Verifying the bucket finds any that is missing and counts.
    "|is missing or no longer has the checksum that was logged, so it is not uploaded to MLflow"
)


class MirrorCrashTest:
    """It compares with the unbroken runs of `crash_test`, which have no mirror."""

    def __init__(self, crash_test, server_uri, store_port):
        self._crash_test = crash_test
        self._server_uri = server_uri
        self._store_port = store_port
        self._requests = {}

    def scenario_of(self, seed):
        return seed // len(KINDS) % SCENARIOS

    def round(self, seed):
        """Returns how many faults of each kind hit. The seed's own kind comes first."""
        rng, scenario = random.Random(seed), self.scenario_of(seed)
        requests = self._requests_of(scenario)
        with tempfile.TemporaryDirectory() as folder, S3Gateway(self._store_port) as s3:
            run = _MirroredRun(scenario, Path(folder), self._server_uri, s3)
            for kind in [KINDS[seed % len(KINDS)], *rng.choices(KINDS, k=rng.randint(0, 2))]:
                of_kind = LOST_DURING.get(kind) or rng.choice(["upload", "commit", "delete"])
                # A resumed job has less left to do.
                moment = _Moment(of_kind, int(rng.random() * requests[of_kind] * (0.4 if run.faults else 0.8)), rng)
                if kind in (OUTAGE, LOST_IN_OUTAGE):
                    run.faults[kind] += run.take_store_down(moment, kills=kind == LOST_IN_OUTAGE)
                else:
                    faults = {FROZEN: run.freeze, HELPER_ALONE: run.kill_helper, JOB_ALONE: run.kill_job}
                    run.faults[kind] += faults.get(kind, run.lose_machine)(moment)
            run.finish_and_compare(self._crash_test.unbroken_run(scenario)[0])
        return +run.faults

    def _requests_of(self, scenario):
        if scenario not in self._requests:
            with tempfile.TemporaryDirectory() as folder, S3Gateway(self._store_port) as s3:
                run = _MirroredRun(scenario, Path(folder), self._server_uri, s3)
                run.finish_and_compare(self._crash_test.unbroken_run(scenario)[0])
                self._requests[scenario] = Counter(request.kind for request in s3.requests)
        return self._requests[scenario]


class _Moment:
    """The request of this `kind` and `number` from now on, before or after the store has seen it."""

    def __init__(self, kind, number, rng):
        self.rng = rng
        self.has_come = threading.Event()
        self._kind, self._left = kind, number
        self._hook = rng.choice(["before", "after"])
        self._turn = threading.Lock()

    def arm(self, s3, action, counts=lambda: True):
        """`action` is called then, and gives the gateway's answer. A request is counted only if `counts` is true."""

        def hook(request):
            with self._turn:
                if request.kind != self._kind or not counts():
                    return None
                self._left -= 1
                if self._left != -1:
                    return None
            self.has_come.set()
            return action()

        setattr(s3, self._hook, hook)


class _Machine:
    """One job, on a disk of its own."""

    def __init__(self, folder, settings, s3):
        self.folder = folder
        self.dir = folder / "run"
        folder.mkdir()
        self._acknowledged = processes.RawValue("i")
        counters = self._acknowledged, processes.RawValue("b")
        self.helpers = Helpers.below(folder)
        arguments = (settings | {"dir": self.dir}, None, self.helpers, *counters, folder / "outcome", s3.server_port)
        self._process = processes.Process(target=job, args=arguments)

    def start(self):
        self._process.start()

    def is_training(self):
        return self._acknowledged.value > 0

    def has_ended_its_run(self):
        return any('"event":"run_ended"' in line for line in self.lines_of("run/journal.jsonl")[-1:])

    def send(self, number):
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, number)

    def switch_off(self):
        self.send(signal.SIGSTOP)
        self.helpers.switch_off()
        self.send(signal.SIGKILL)

    def wait(self, until=None):
        """Wait until the job has ended, or the event is set. Returns whether it was killed."""
        for _ in range(12_000):
            self._process.join(0.01)
            if self._process.exitcode is not None or (until and until.is_set()):
                assert self._process.exitcode in (None, 0, -signal.SIGKILL)
                return bool(self._process.exitcode)
        self._process.kill()
        raise AssertionError("the job hangs")

    def results(self):
        return pickle.loads((self.folder / "outcome").read_bytes())[0]

    def lines_of(self, name):
        return path.read_text().splitlines() if (path := self.folder / name).exists() else []


class _MirroredRun:
    def __init__(self, scenario, folder, uri, s3):
        self._folder, self._uri, self._s3 = folder, uri, s3
        self._experiment = uuid.uuid4().hex
        mirror = {"url": s3.url, "lease": _LEASE_SECONDS}
        self._settings = config(scenario, None, uri, self._experiment) | {"mirror": mirror}
        self._confirmed_step, self._confirmed_journal = 0, b""
        self.faults = Counter()

    def lose_machine(self, moment):
        """Kill a job at `moment`, and wipe its disk. Its last request may still arrive."""
        machine = self._new_machine()

        def kill():
            machine.switch_off()
            return moment.rng.choice([None, 403])

        moment.arm(self._s3, kill)
        machine.start()
        return self._see_off(machine)

    def kill_helper(self, moment):
        """The job goes on, and has to end as if nothing had happened."""
        machine, hits = self._new_machine(), []

        def kill():
            hits.append(machine.helpers.kill())
            return moment.rng.choice([None, 403])

        # After its run, the job restores each checkpoint for us to compare. A refusal then rightly raises.
        moment.arm(self._s3, kill, counts=lambda: machine.is_training() and not machine.has_ended_its_run())
        machine.start()
        assert not self._see_off(machine)
        return any(hits)

    def kill_job(self, moment):
        """Its helper copies the rest, or meets a job on another machine. That one must not have to wait."""
        machine = self._new_machine()
        moment.arm(self._s3, lambda: machine.send(signal.SIGKILL), counts=machine.is_training)
        machine.start()
        if not machine.wait():
            return self._see_off(machine)
        self._s3.come_back()
        if moment.rng.random() < 0.5:
            wait_for(lambda: self._s3.head().writer is None)
            self._note_confirmed(machine)
            (successor := self._new_machine()).start()
            successor.wait()
            assert not any("has not said that it ended" in line for line in successor.lines_of("reports.txt"))
            machine.helpers.wait()
            return not self._see_off(successor)
        machine.helpers.wait()
        journal = (machine.dir / "journal.jsonl").read_bytes()
        assert (self._s3.journal(), self._s3.head().writer) == (journal[: journal.rindex(b"\n") + 1], None)
        kept = RunState.read(machine.dir / "journal.jsonl").checkpoints
        assert not kept or max(kept) in self._s3.steps()
        return self._see_off(machine)

    def take_store_down(self, moment, *, kills):
        """Refuse some requests from `moment` on. The job is killed at the last of them, or gets over it."""
        machine, refused = self._new_machine(), iter(range(moment.rng.randint(1, 6), -1, -1))
        status = moment.rng.choice([403, 500, 503])

        def refuse(request=None):
            # After its run, the job restores each checkpoint for us to compare. In an outage that rightly raises.
            if request is not None and request.kind == "download" and machine.has_ended_its_run():
                return None
            if next(refused, 0):
                self._s3.before = refuse
            elif kills:
                machine.switch_off()
            else:
                self._s3.come_back()
            return status

        moment.arm(self._s3, refuse, counts=machine.is_training)  # In `start` it is an error, which has its tests.
        machine.start()
        was_killed = self._see_off(machine)
        return was_killed if kills else moment.has_come.is_set()

    def freeze(self, moment):
        """Freeze a job with a request on its way. Both go on when another job has taken over, or when that is done."""
        frozen, successor, thawed = self._new_machine(), self._new_machine(), threading.Event()

        def stand_still():
            frozen.send(signal.SIGSTOP)
            thawed.wait()

        moment.arm(self._s3, stand_still, counts=frozen.is_training)
        frozen.start()
        try:
            frozen.wait(until=moment.has_come)
            if not moment.has_come.is_set():
                return self._see_off(frozen)
            self._note_confirmed(frozen)
            takeover = _Moment("commit", moment.rng.choice([2, 4, 8, 1000]), moment.rng)
            frozen_job = self._s3.head().job
            self._s3.come_back()
            self._s3.after = lambda request: self._count_once_taken_over(request, frozen_job, takeover)
            successor.start()
            successor.wait(until=takeover.has_come)
        finally:
            thawed.set()
            frozen.send(signal.SIGCONT)
        assert not frozen.wait()
        assert not self._see_off(successor)
        # A job that stood still when all had arrived, just before it let the bucket go, has rightly confirmed it.
        _, has_confirmed = frozen.results()["job"]
        if has_confirmed:
            problem = "its flush must not confirm what the bucket will never get"
            assert self._s3.journal().startswith((frozen.dir / "journal.jsonl").read_bytes()), problem
            assert max(frozen.results()["checkpoints"]) in self._s3.steps(), problem
        assert self._s3.head().job == frozen_job + 1
        return True

    def finish_and_compare(self, expected):
        """Run a job to its end on an empty disk, and compare all that it and the bucket have with an unbroken run's."""
        machine = self._new_machine()
        machine.start()
        assert not machine.wait()
        results = machine.results()
        self._check_bucket(machine)
        for name in ("rollbacks", "weights", "stop", "best"):
            assert results[name] == expected[name], (name, results[name], expected[name], self.faults)
        # A kept checkpoint that was neither the newest nor the best may have been lost with its machine.
        weights = {step: digest for step, (digest, _) in results["checkpoints"].items()}
        assert {results["best"].step, max(expected["checkpoints"])} <= weights.keys() == set(self._s3.steps())
        assert all(weights[step] == of[0] for step, of in expected["checkpoints"].items() if step in weights)

        assert readers.media(machine.dir) == readers.media(self._s3.url) == expected["media"]

        remote, *others = readers.runs_of(self._uri, self._experiment)
        assert not others, (
            [(run.data.tags["resultbus.id"], run.info.status) for run in (remote, *others)],
            self.faults,
        )
        assert remote.data.tags["resultbus.id"].startswith(next(read_journal(machine.dir)).id)
        assert remote.info.status == "FINISHED"
        assert remote.data.tags.get("resultbus.stop_reason") != "superseded"
        for backend, series in {
            "journal": readers.from_journal(machine.dir).series,
            "tensorboard": readers.from_tensorboard(machine.dir / "tensorboard").series,
            "csv": readers.from_csv(machine.dir / "metrics.csv").series,
            "mlflow": readers.from_mlflow(self._uri, remote.info.run_id).series,
        }.items():
            assert comparable(series, set) == expected["points"][backend], backend
        left_over = [key for key in self._s3.all_keys() - self._s3.named_keys() if not key.startswith("media/")]
        assert not left_over, (left_over, self._s3.head().job)

    def _new_machine(self):
        return _Machine(self._folder / uuid.uuid4().hex, self._settings, self._s3)

    def _count_once_taken_over(self, request, frozen_job, takeover):
        if request.kind == "commit" and b'"job": %d,' % (frozen_job + 1) in request.body:
            takeover.arm(self._s3, lambda: None)

    def _see_off(self, machine):
        """Wait for the job, check the bucket and wipe the disk. Returns whether the job was killed."""
        was_killed = machine.wait()
        self._s3.come_back()
        machine.helpers.wait()
        self._check_bucket(machine)
        shutil.rmtree(machine.folder)
        return was_killed

    def _check_bucket(self, machine):
        for line in machine.lines_of("reports.txt"):
            assert _EXPECTED_REPORTS.search(line), line
        if (machine.folder / "outcome").exists():
            resumed_step, is_whole = machine.results()["job"]
            assert resumed_step >= self._confirmed_step
            assert is_whole
            assert self._s3.journal() == (machine.dir / "journal.jsonl").read_bytes()
        self._note_confirmed(machine)
        if self._confirmed_journal:
            assert self._s3.journal().startswith(self._confirmed_journal)
            assert max(self._s3.steps(), default=0) >= self._confirmed_step
            assert "intact" in resultbus("verify", self._s3.url).out

    def _note_confirmed(self, machine):
        for line in machine.lines_of("confirmed.txt")[-1:]:
            self._confirmed_step, size = map(int, line.split())
            self._confirmed_journal = (machine.dir / "journal.jsonl").read_bytes()[:size]
