"""Generated histories of a folder of runs: later jobs with other configs, visits, links, copies and cleanings.

Nothing here predicts what `clean` deletes. Each run's next job is played before and after it, and must do the same.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from careless.oracle import require
from careless.player import CORRECT, REFUSED, BugError, Killed
from careless.scripts import Part
from resultbus import restore, start
from resultbus.listeners import read_log, read_runs
from resultbus.trackers import ConfigError, MetricsLogged, ResultbusError
from resultbus.training import reopen
from support.cli import resultbus

SWEEPS, NAMES = ("runs/one", "runs/two"), ("a", "b", "c")


@dataclass(frozen=True, repr=False)
class Train(Part):
    dir: str = "runs/one/a"
    lr: int = 1
    may_change: bool = False
    mode: str = "min"
    steps: int = 3
    is_own: bool = False
    patience: int | None = None
    is_slim: bool = False
    saves_rarely: bool = False
    source: str | None = None
    """The run from whose last checkpoint a new run starts."""
    ends: str = "well"
    """Or it is `killed`, or `fails`, in step `ends_at`."""
    ends_at: int = 1


@dataclass(frozen=True, repr=False)
class Look(Part):
    dir: str = "runs/one/a"
    how: str = "reopen"
    """Or by a job that ends `well`, is `killed` or `fails`."""
    mode: str | None = None


@dataclass(frozen=True, repr=False)
class Duplicate(Part):
    dir: str = "runs/one/a"
    how: str = "link"
    """Or a `copy`, one of `hard links`, or one with `linked checkpoints`."""
    into: str = "runs/one"


@dataclass(frozen=True, repr=False)
class Clean(Part):
    folders: str = "runs"
    keep: int | None = None
    best_only: bool = False


@dataclass(frozen=True, repr=False)
class History(Part):
    actions: tuple[Part, ...] = ()


def write_history(pick):
    def any_run():
        return f"{pick([SWEEPS[0], *SWEEPS])}/{pick(NAMES)}"

    def rarely(*choices, usual=None):
        return pick([usual] * 3 * len(choices) + list(choices))

    def train():
        return Train(
            any_run(),
            lr=rarely(2, usual=1),
            may_change=pick([False, True]),
            mode=rarely("max", usual="min"),
            steps=pick([3, 3, 5, 6]),
            is_own=pick([False, True]),
            patience=rarely(1, 2),
            is_slim=rarely(True, usual=False),
            saves_rarely=rarely(True, usual=False),
            source=rarely(any_run()),
            ends=pick(["well", "well", "well", "killed", "fails"]),
            ends_at=pick([1, 2, 3, 5]),
        )

    def look():
        return Look(any_run(), pick(["reopen", "well", "killed", "fails"]), pick([None, "min", "max"]))

    def duplicate():
        return Duplicate(any_run(), pick(["link", "copy", "hard links", "linked checkpoints"]), pick(SWEEPS))

    def clean():
        keep = pick([None, 1, 1, 2])
        return Clean(pick(["runs", "runs/*", "runs/*/*", "runs/one", "runs/one/[ab]"]), keep, pick([False, True]))

    first = [train() for _ in range(pick([1, 2, 3, 4]))]
    later = [pick([train, train, look, duplicate, clean])() for _ in range(pick([1, 3, 6]))]
    return History((*first, *later, clean()))


def loss_of(folder, step):
    """No two are equal, so each sweep has one winner."""
    number = 3 * SWEEPS.index(str(Path(folder).parent)) + NAMES.index(Path(folder).name)
    return (5 * step + 3 * number) % 7 + number / 10 + step / 100


def row_of(folder):
    return read_runs(folder)[0] | dict.fromkeys(["age", "last", "at_best"])  # A visit may add values.


def values_of(folder):
    return [(event.step, event.metrics) for event in read_log(folder) if type(event) is MetricsLogged]


def best_weights(folder):
    weights = {}
    with suppress(ResultbusError):
        restore(folder, model=weights)
    return weights


def copy(source, target, flags="-a"):
    subprocess.run(["cp", flags, source, target], check=True)


@contextmanager
def ending(folder):
    """Gives a function that ends a job: well, by an exception, or so that its folder is as a kill would leave it."""

    def end(how):
        if how == "killed":
            copy(folder, "killed")
            raise Killed
        if how == "fails":
            raise BugError(is_caught=False)

    try:
        yield end
    except BugError:
        pass
    except Killed:
        shutil.rmtree(folder)
        Path("killed").rename(folder)


@contextmanager
def undone():
    copy("runs", "backup")
    try:
        yield
    finally:
        shutil.rmtree("runs")
        Path("backup").rename("runs")


class FolderPlayer:
    """Plays `history` in the empty `folder`."""

    def __init__(self, history, folder):
        self.history, self.folder = history, folder
        self.trace = []
        self.latest = {}
        """By run, the latest job that has trained it, or else the first."""
        self.trained = set()
        self.sources = {}
        self.cleaned = set()
        self.was_refused = False

    def play(self):
        """Say what the history came to. Raises `WrongResultError`."""
        before = Path.cwd()
        os.chdir(self.folder)
        try:
            for action in self.history.actions:
                self.trace.append(repr(action))
                if type(action) in (Train, Clean) or action.dir in self.latest:
                    getattr(self, type(action).__name__.lower())(action)
        finally:
            os.chdir(before)
        return REFUSED if self.was_refused else CORRECT

    def job(self, plan, begun):
        """Adds each step that it begins to `begun`, and returns the run."""
        keep = [{"type": "best", "items": ["model"]}, "last"] if plan.is_slim else ["best", "last"]
        config = {
            "dir": plan.dir,
            "resume": True,
            "trackers": [],
            "monitor": {"metric": "loss", "mode": plan.mode},
            "params": {"lr": plan.lr},
            "may_change": ["lr"] * plan.may_change,
            "stop": [{"type": "early_stopping", "patience": plan.patience}] if plan.patience else [],
            "checkpoints": {"keep": keep} | ({"save": {"type": "every", "frequency": 2}} if plan.saves_rarely else {}),
            "from_checkpoint": self.sources.get(plan.dir),
        }
        model = {}
        with ending(plan.dir) as end, start(config) as run:
            run.register(model=model, optimizer={})
            for step in range(run.resumed_step + 1, plan.steps + 1) if plan.is_own else run.steps(plan.steps):
                begun.append(step)
                model.update(step=step, lr=plan.lr)
                run.log_metrics({"loss": loss_of(plan.dir, step)}, step)
                if step == plan.ends_at:
                    end(plan.ends)
                if plan.is_own and run.end_step(step):
                    break
        return run

    def train(self, plan):
        is_new = plan.dir not in self.latest
        if is_new and plan.source in self.latest:
            with suppress(ResultbusError):
                source = restore(plan.source, "last")
                if (source.path / "optimizer.pkl").exists():
                    self.sources[plan.dir] = os.path.relpath(source.path)
        before = None if is_new else row_of(plan.dir)
        must_refuse = plan.dir in self.trained and plan.lr != self.latest[plan.dir].lr and not plan.may_change
        journal = None if is_new else Path(plan.dir, "journal.jsonl").read_bytes()
        jobs_that_trained = self.loops_of(plan.dir)
        try:
            self.job(plan, [])
        except ResultbusError as error:
            self.was_refused = True
            if type(error) is ConfigError and "other params" in str(error):
                require(plan.lr != self.latest[plan.dir].lr and not plan.may_change, "refused without cause", error)
                require(journal == Path(plan.dir, "journal.jsonl").read_bytes(), "a refusal writes", error)
            else:
                require(plan.dir in self.cleaned and "cleaned away" in str(error), "raises without cause", repr(error))
            require(row_of(plan.dir) == before, "a refused job changes the run", error)
            return
        require(not must_refuse, "another experiment is not refused", plan)
        row = row_of(plan.dir)
        if self.loops_of(plan.dir) > jobs_that_trained:
            self.latest[plan.dir] = plan
            self.trained.add(plan.dir)
            require(row["mode"] == plan.mode, "the monitor is not that of the training", row)
        elif plan.dir not in self.trained:
            self.latest[plan.dir] = plan
        else:
            may_complete = before["status"] in ("killed", "failed") and row["status"] in ("finished", "stopped")
            of_end = {key: row[key] for key in ("status", "reason", "step") if may_complete}
            require(row == before | of_end, "a job that trains nothing changes the run", f"{before} is now {row}")
        weights = best_weights(plan.dir)
        if weights and weights["step"] == row["best_step"]:
            require(row["params"] == {"lr": weights["lr"]}, "the best has other params", f"{row}, {weights}")

    def loops_of(self, folder):
        journal = Path(folder, "journal.jsonl")
        return journal.read_text().count('"event":"loop_started"') if journal.exists() else 0

    def look(self, plan):
        if plan.dir not in self.trained:
            return
        before = row_of(plan.dir), best_weights(plan.dir), values_of(plan.dir)
        if plan.how == "reopen":
            with reopen(plan.dir) as run:
                run.log_metrics({"test": len(self.trace)}, 1)
        else:
            config = {"dir": plan.dir, "resume": True, "trackers": []}
            config["monitor"] = plan.mode and {"metric": "loss", "mode": plan.mode}
            with ending(plan.dir) as end, start(config) as run:
                run.log_metrics({f"test/{len(self.trace)}": 0}, 1)
                end(plan.how)
        after = row_of(plan.dir), best_weights(plan.dir), values_of(plan.dir)[:-1]
        require(after == before, "a visit changes the run", f"{before} is now {after}")

    def duplicate(self, plan):
        source, target = Path(plan.dir), Path(plan.into, f"{plan.how.split()[0]}{len(self.trace)}")
        target.parent.mkdir(exist_ok=True)
        if plan.how == "link":
            target.symlink_to(os.path.relpath(source, target.parent))
            return
        copy(source, target)
        if plan.how != "copy" and (source / "checkpoints").exists():
            shutil.rmtree(target / "checkpoints")
            if plan.how == "hard links":
                copy(source / "checkpoints", target / "checkpoints", "-al")
            else:
                (target / "checkpoints").symlink_to(os.path.relpath(source / "checkpoints", target))

    def clean(self, plan):
        folders = sorted(Path().glob(plan.folders))
        if not any(Path(run).is_relative_to(folder) for run in self.latest for folder in folders):
            return
        rows = {run: row_of(run) for run in self.latest}
        weights = {run: best_weights(run) for run in self.latest}
        next_jobs = self.next_jobs()
        flags = ["--best-only"] * (plan.best_only or not plan.keep) + ["--keep", plan.keep] * bool(plan.keep)
        resultbus("clean", *folders, "--yes", *flags)
        for run, row in rows.items():
            require(row_of(run) == row, "a cleaning changes a row", run)
            if not list(Path(run).glob(f"checkpoints/step-{row['step'] or 0:08}")):
                self.cleaned.add(run)
            if not plan.keep or self.is_winner(run, rows, weights):
                require(best_weights(run) == weights[run], "a cleaning costs a winner", run)
        after = self.next_jobs()
        require(after == next_jobs, "a cleaning changes a next job", f"{next_jobs} is now {after}")

    def is_winner(self, run, rows, weights):
        """Whether no run of its sweep has saved a better step."""
        sign = 1 if rows[run]["mode"] == "min" else -1
        beside = [each for each in rows if Path(each).parent == Path(run).parent]
        rivals = [each for each in beside if rows[each]["mode"] == rows[run]["mode"]]
        scores = {each: sign * loss_of(each, weights[each]["step"]) for each in rivals if weights[each]}
        return run in scores and scores[run] == min(scores.values())

    def next_jobs(self):
        """What each run's job does if it is submitted again. One that has a source comes before that trains on."""
        outcomes = {}
        with undone():
            for folder, plan in reversed(self.latest.items()):
                begun = []
                try:
                    run = self.job(replace(plan, ends="well"), begun)
                    outcomes[folder] = begun, run.best, run.stop, row_of(folder)
                except ResultbusError as error:
                    outcomes[folder] = repr(error)
        return outcomes
