"""`clean` costs no winner and no future job."""

import errno
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from resultbus.common.append_file import AppendFile
from resultbus.listeners import read_runs
from resultbus.trackers import CheckpointDeleted
from resultbus.trackers.journal.tracker import JournalTracker
from resultbus.training import follow_checkpoints, reopen, restore
from resultbus.training.checkpoints.store import CheckpointStore
from support import Model, contents, quiet_run, read_journal, train
from support.cli import resultbus
from support.logs import write

EVERY = {"save": {"type": "every", "frequency": 1}}
KEEP_ALL = EVERY | {"keep": {"type": "last", "keep": 9}}
SLIM = EVERY | {"keep": [{"type": "best", "items": ["model"]}, "last"]}
LOSSES = [5, 2, 3, 4, 6, 7]
LOOPS = pytest.mark.parametrize("is_own", [False, True], ids=["run.steps", "run.end_step"])


class PowerCut(BaseException):
    pass


def clean(*words, status=0):
    return resultbus("clean", *words, "--yes", status=status).out


def steps_in(run):
    return [int(path.name[5:13]) for path in sorted(Path(run).glob("checkpoints/step-*"))]


def survivors(folder="runs"):
    return {path.parents[1].relative_to(folder).as_posix() for path in Path(folder).rglob("checkpoints/step-*")}


def job(*, is_own=False, ends=None, ends_at=4, **config):
    """A job of `runs/a` that `ends` in that way. Returns the step and weights that it found, and what it trained."""
    run, model = quiet_run(**{"dir": "runs/a", "checkpoints": KEEP_ALL} | config)
    run.register(optimizer=Model())
    found, trained = (run.resumed_step, model.weights), []
    with suppress(ZeroDivisionError, KeyboardInterrupt), run:
        for step in range(run.resumed_step + 1, len(LOSSES) + 1) if is_own else run.steps(len(LOSSES)):
            how = ends if step == ends_at else None
            if how == "killed":
                shutil.copytree(run.dir, "frozen")
            elif how in ("failed", "interrupted"):
                raise ZeroDivisionError if how == "failed" else KeyboardInterrupt
            elif how == "paused":
                signal.raise_signal(signal.SIGUSR1)
            elif how == "STOP":
                (run.dir / "STOP").touch()
            elif how == "request":
                run.request_stop("enough")
            trained.append(step)
            model.weights = step
            run.log_metrics({"loss": float("nan") if how == "diverged" else LOSSES[step - 1]}, step)
            if how == "break" or (is_own and run.end_step(step)):
                break
    (run.dir / "STOP").unlink(missing_ok=True)
    if ends == "killed":
        shutil.rmtree(run.dir)
        Path("frozen").rename(run.dir)
    return found, trained


def row(run="runs/a"):
    found = read_runs(run)[0]
    return found | {"age": None, "last": repr(found["last"])}  # As text, NaN equals itself.


def copy(flags, source, target):
    subprocess.run(["cp", flags, Path(source).absolute(), target], check=True)


# Who competes


def test_each_sweep_keeps_its_own_winners():
    for name, loss in {"mnist/1": 1, "mnist/2": 2, "cifar/1": 8, "cifar/2": 7}.items():
        train([loss], dir=f"runs/{name}")
    train([9], dir="runs/mnist/smooth", monitor={"metric": "loss", "mode": "min", "smooth": {"mean": 3}})
    clean("runs", "--keep", 1)
    assert survivors() == {"mnist/1", "cifar/2", "mnist/smooth"}


def test_each_fold_keeps_its_winner_and_the_setting_that_is_best_on_average():
    for lr, losses in {"a": [1, 19], "b": [2, 12], "c": [9, 11], "d": [3, 13], "one fold": [4]}.items():
        for fold, loss in enumerate(losses):
            train([loss], dir=f"runs/{lr}{fold}", params={"lr": lr, "fold": fold})
    out = clean("runs", "--keep", 1)
    assert survivors() == {"a0", "c1", "b0", "b1"}
    assert (out.count("winner for fold=1"), out.count("the best on average")) == (1, 2)
    assert "nothing to delete" in clean("runs", "--keep", 1)


@pytest.mark.parametrize("key", ["drop_path", "nhid", "target_update", "batch_size_per_gpu", "model_name_or_path"])
def test_a_setting_whose_name_ends_like_a_jobs_fact_is_a_setting(key):
    for value, losses in {"a": [1, 9], "b": [2, 2], "c": [9, 1]}.items():
        for fold, loss in enumerate(losses):
            facts = dict.fromkeys(["output_dir", "runId", "SLURM_JOB_ID", "start_time"], f"{value}{fold}")
            train([loss], dir=f"runs/{value}{fold}", params={key: value, "fold": fold} | facts)
    clean("runs", "--keep", 1)
    assert survivors() == {"a0", "c1", "b0", "b1"}


def test_seeds_compete_but_a_lucky_one_does_not_cost_the_best_setting():
    for lr, losses in {"a": [1, 9], "b": [3, 2], "c": [4, 5]}.items():
        for seed, loss in enumerate(losses):
            train([loss], dir=f"runs/{lr}{seed}", params={"lr": lr, "seed": seed})
    for _ in range(2):
        clean("runs", "--keep", 1)
        assert survivors() == {"a0", "b1"}


def test_the_params_that_halving_is_told_to_keep_apart_are_like_folds():
    for site, loss in [("x", 1), ("x", 2), ("y", 3), ("y", 4)]:
        train([loss], params={"site": site}, stop={"type": "halving", "max_steps": 99, "same": ["site"]})
    clean("runs", "--keep", 1)
    assert survivors() == {"1", "3"}


def test_only_the_runs_that_are_named_compete():
    for loss in (1, 2, 3, 4):
        train([loss])
    clean("runs/4", "--keep", 1)
    clean("runs/2", "runs/3", "--keep", 1)
    assert survivors() == {"1", "2", "4"}


@pytest.mark.parametrize("flags", ["-r", "-al", "-rs"])
@pytest.mark.parametrize("name", ["0", "9"])
def test_a_copy_shares_the_place_of_its_original(flags, name, reports):
    for loss in (1, 2, 3):
        train([loss, 9])
    copy(flags, "runs/1", f"runs/{name}")
    clean("runs", "--keep", 2, "--best-only")
    assert survivors() == {"1", "2", name}
    assert restore("runs/1", model=Model()).step == restore(f"runs/{name}", model=Model()).step == 1
    for run in ("1", "2", "3", name)[: 3 if flags == "-rs" else 4]:  # No job takes a lock through a link.
        assert train([0, 0], dir=f"runs/{run}", resume=True)[0].resumed_step == 2
    assert ["runs/3 were cleaned away" in message for message in reports()] == [True]


# The next job


@pytest.mark.parametrize(
    ("ends", "is_own"),
    [*product(["killed", "failed", "interrupted", "paused", "STOP"], [False, True]), ("break", False)],
)
@pytest.mark.parametrize("checkpoints", [KEEP_ALL, SLIM], ids=["whole", "slim"])
def test_an_unfinished_run_goes_on_though_its_config_did_not_say_resume(ends, is_own, checkpoints):
    config = {"is_own": is_own, "checkpoints": checkpoints, "stop": "preemption"}
    train([1], dir="runs/better")
    job(ends=ends, **config)
    last = steps_in("runs/a")[-1]
    assert "unfinished" in clean("runs", "--keep", 1)
    assert f"2: best; {last}: the next job goes on from it" in clean("runs", "--keep", 1, "--best-only")
    assert steps_in("runs/a") == [2, last]
    assert job(resume=True, **config) == ((last, last), list(range(last + 1, 7)))
    assert restore("runs/a", model=Model()).step == 2


def test_an_unfinished_run_takes_no_place():
    job(ends="killed")
    train([8], dir="runs/b")
    train([9], dir="runs/c")
    clean("runs", "--keep", 1)
    assert survivors() == {"a", "b"}


def test_a_run_that_has_lost_its_last_checkpoint_goes_on_as_it_would_have(reports):
    train([1], dir="runs/better")
    job()
    shutil.rmtree("runs/a/checkpoints/step-00000006")
    clean("runs", "--keep", 1, "--best-only")
    assert job(resume=True) == ((5, 5), [6])
    assert "is gone" in reports()[0]


def test_an_unfinished_run_whose_last_checkpoint_is_damaged_keeps_those_before_it(reports):
    job(ends="killed", ends_at=5)
    (path := Path("runs/a/checkpoints/step-00000004/optimizer.pkl")).write_bytes(bytes(path.stat().st_size))
    assert "is damaged" in clean("runs", "--best-only")
    assert job(resume=True) == ((3, 3), [4, 5, 6])
    assert "passed over" in reports()[0]


@LOOPS
@pytest.mark.parametrize("flags", [["--keep", 1], ["--best-only"]], ids=str)
@pytest.mark.parametrize(
    ("ends", "config"),
    [
        (None, {}),
        (None, {"checkpoints": SLIM}),
        (None, {"stop": {"type": "early_stopping", "patience": 2}}),
        ("request", {}),
        ("diverged", {"stop": "divergence"}),
    ],
    ids=str,
)
def test_a_complete_run_stays_complete(ends, config, flags, is_own, reports):
    train([1], dir="runs/better")
    job(ends=ends, is_own=is_own, **config)
    shutil.copytree("runs/a", "untouched")
    before = row()
    clean("runs", *flags)
    assert steps_in("runs/a") == ([2] if flags == ["--best-only"] else [])
    (step, _), trained = job(dir="untouched", resume=True, is_own=is_own, **config)
    for _ in range(2):
        assert job(resume=True, is_own=is_own, **config) == ((step, 2 if steps_in("runs/a") else 0), trained)
        assert row() == before
    assert all("its earlier loss stays" in message or "stays untrained" in message for message in reports())


@LOOPS
@pytest.mark.parametrize("where", ["delete", "write", "rmtree"])
@pytest.mark.parametrize("calls", [1, 4, 5])
def test_a_cleaning_that_is_killed_leaves_a_complete_run_complete(where, calls, is_own, reports):
    train([1], dir="runs/better")
    job(is_own=is_own)
    before = row()
    owner = {"delete": CheckpointStore, "write": JournalTracker, "rmtree": shutil}[where]
    original, left = getattr(owner, where), iter(range(calls))

    def until_the_cut(*arguments):
        if next(left, None) is None:
            raise PowerCut
        original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, where, until_the_cut)
        with pytest.raises(PowerCut):
            clean("runs", "--keep", 1)
    shutil.copytree("runs/a", "interrupted")
    assert job(dir="interrupted", resume=True, is_own=is_own)[1] == []
    clean("runs", "--keep", 1)
    assert list(Path("runs/a/checkpoints").iterdir()) == []
    assert (job(resume=True, is_own=is_own), row()) == (((6, 0), []), before)
    assert all("stays untrained" in message for message in reports())


@pytest.mark.parametrize(("room_after", "left"), [(2, []), (9, [6])])
def test_on_a_full_disk_the_last_checkpoint_goes_only_once_the_journal_says_so(room_after, left, reports):
    train([1], dir="runs/better")
    job()
    write_backlog = AppendFile._write_backlog

    def if_there_is_room(file):
        if 6 - len(steps_in("runs/a")) < room_after:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_backlog(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AppendFile, "_write_backlog", if_there_is_room)
        clean("runs", "--keep", 1, status=len(left))
    assert "No space left" in reports()[0]
    assert steps_in("runs/a") == left
    assert job(resume=True)[1] == []
    assert ["stays untrained" in message for message in reports()] == [True] * (not left)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "ends", "checkpoints"),
    [
        (["--keep", 1], None, KEEP_ALL),
        (["--best-only"], None, KEEP_ALL),
        (["--best-only"], None, SLIM),
        (["--keep", 1, "--best-only"], "failed", KEEP_ALL),
    ],
)
def test_after_a_sync_a_job_on_another_machine_does_what_it_would_have(s3, flags, ends, checkpoints):
    config = {"mirror": {"url": s3.url, "lease": 0.4}, "resume": True, "checkpoints": checkpoints}
    train([1], dir="runs/better")
    job(ends=ends, **config)
    clean("runs", *flags)
    resultbus("sync", "runs/a")
    (step, _), trained = job(dir="elsewhere", **config)
    assert (step, trained) == ((3, [4, 5, 6]) if ends else (6, []))
    assert restore("elsewhere", model=Model()).step == 2


def test_the_best_by_an_earlier_monitor_stays_with_the_best():
    train([2, 1, 3], dir="runs/a", checkpoints=KEEP_ALL)
    train([2, 1, 3, 9, 4], dir="runs/a", checkpoints=KEEP_ALL, resume=True, monitor={"metric": "loss", "mode": "max"})
    assert "2: best by an earlier monitor; 4: best" in clean("runs", "--best-only")


# Links, copies and shared folders


@pytest.mark.parametrize("link", ["best", "runs/best", "runs/2/best", "runs/2/checkpoints/best"])
@pytest.mark.parametrize("inside", ["", "model.pkl"])
def test_a_checkpoint_that_a_link_leads_to_stays(link, inside):
    train([1])
    train([2, 3])
    Path(link).symlink_to(Path("runs/2/checkpoints/step-00000001", inside).absolute())
    Path("runs/latest").symlink_to("2")
    assert f"{link} links to it" in clean("runs", "--keep", 1)
    assert steps_in("runs/2") == [1]


@pytest.mark.parametrize("moved", ["", "checkpoints", "checkpoints/step-00000001"])
def test_nothing_is_deleted_outside_the_folders_that_are_named(moved):
    train([1, 2], dir="runs/a")
    train([2, 1], dir="runs/b", checkpoints=KEEP_ALL)
    Path("outside").mkdir()
    link = Path("runs/b", moved)
    link.symlink_to(link.rename("outside/moved").absolute())
    before = contents("outside")
    clean("runs", "--best-only")
    assert (contents("outside"), steps_in("runs/a"), steps_in("runs/b")) == (before, [1], [1, 2])
    clean("runs", "outside", "--best-only")
    assert steps_in("runs/b") == ([1, 2] if "step" in moved else [2])


def test_of_two_runs_that_share_a_folder_each_loses_only_its_own():
    Path("runs/shared").mkdir(parents=True)
    for name, losses in {"a": [2, 3], "b": [1, 4]}.items():
        Path("runs", name).mkdir()
        Path("runs", name, "checkpoints").symlink_to("../shared")
        train(losses, dir=f"runs/{name}")
    Path("runs/shared/.partial-of-a-live-run").mkdir()
    clean("runs", "--keep", 1)
    left = sorted(path.name for path in Path("runs/shared").iterdir())
    assert left == [".partial-of-a-live-run", "step-00000001-2", "step-00000002-2"]
    assert restore("runs/b", model=Model()).metrics == {"loss": 1}


@pytest.mark.parametrize("how", ["files", "folder"])
def test_a_copy_beside_the_sweep_keeps_what_it_links_to(how):
    train([1])
    train([2, 3])
    copy("-rs" if how == "files" else "-r", "runs/2", "copy")
    if how == "folder":
        shutil.rmtree("copy/checkpoints")
        Path("copy/checkpoints").symlink_to("../runs/2/checkpoints")
    assert "copy" in clean("runs", "--keep", 1)
    assert restore("copy", "last", model=Model()).step == 2
    shutil.rmtree("copy")
    clean("runs", "--keep", 1)
    assert survivors() == {"1"}


@pytest.mark.parametrize("target", ["runs/copy", "backup"])
def test_a_file_with_hard_links_is_freed_with_the_last_of_them(target, reports):
    train([1])
    train([2])
    size = resultbus("clean", "runs", "--keep", 1, "--dry-run").out.splitlines()[-1].split(", ")[1]
    copy("-al", "runs/2", target)
    assert clean("runs", "--keep", 1).splitlines()[-1].split(", ")[1] == ("0 bytes." if target == "backup" else size)
    assert survivors() == {"1"}
    assert sum(type(event) is CheckpointDeleted for event in read_journal("runs/2")) == 1
    assert train([0], dir=target, resume=True)[0].resumed_step == 1
    assert ["stays untrained" in message for message in reports()] == [True] * (target != "backup")


# What others need


def start_from(source, folder="runs/tuned"):
    """A run that fails before it has a checkpoint of its own."""
    run, _ = quiet_run(dir=folder, from_checkpoint=source, monitor=None)
    run.end_run(success=False)


@pytest.mark.parametrize(("named", "folder"), [("runs", "runs/base/tuned"), ("runs/base/a", "runs/tuned/1")])
@pytest.mark.parametrize("source", ["a/checkpoints/step-00000003", "link/checkpoints/step-00000003/manifest.json"])
@pytest.mark.parametrize("project_is", ["there", "moved", "copied"])
def test_the_source_of_a_run_without_a_checkpoint_stays(named, folder, source, project_is, monkeypatch, tmp_path):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    job(dir="runs/base/a")
    Path("runs/base/link").symlink_to("a")
    start_from(f"runs/base/{source}", folder)
    if project_is != "there":
        monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "other", symlinks=True))
    if project_is == "moved":
        shutil.rmtree(tmp_path / "project")
    assert f"3: {folder} starts from it" in clean(named, "--best-only")
    assert steps_in("runs/base/a") == [2, 3]
    assert job(dir=folder, from_checkpoint=f"runs/base/{source}", resume=True)[0] == (0, 3)
    clean(named, "--best-only")
    assert steps_in("runs/base/a") == [2]
    assert job(dir=folder, from_checkpoint=f"runs/base/{source}", resume=True)[1] == []


@pytest.mark.parametrize("is_absolute", [False, True])
def test_so_does_that_of_a_run_whose_release_recorded_no_experiment(is_absolute):
    job()
    start_from("runs/a/checkpoints/step-00000003", str(Path("runs/tuned").absolute()) if is_absolute else "runs/tuned")
    journal = Path("runs/tuned/journal.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    older = [line for line in lines if not line.startswith('{"event":"experiment')]
    assert older != lines
    journal.write_text("".join(older))
    Path("project").mkdir()
    Path("runs").rename("project/runs")
    clean("project", "--best-only")
    assert steps_in("project/runs/a") == [2, 3]


@pytest.mark.heavy
def test_so_does_one_that_is_named_by_its_url(s3):
    job(mirror={"url": s3.url, "lease": 0.4})
    start_from(f"{s3.url}/checkpoints/step-00000003")
    clean("runs", "--best-only")
    assert steps_in("runs/a") == [2, 3]


def test_so_does_that_of_a_run_that_starts_while_the_question_stands(monkeypatch):
    class SlowAnswer:
        def readline(self):
            start_from("runs/a/checkpoints/step-00000003")
            return "y"

    job()
    monkeypatch.setattr("sys.stdin", SlowAnswer())
    assert "Deleted 4 checkpoints" in resultbus("clean", "runs", "--best-only").out
    assert steps_in("runs/a") == [2, 3]


@pytest.mark.parametrize("how", ["job", "reopen"])
def test_a_run_that_is_open_for_a_test_is_live(how):
    train([1], dir="runs/better")
    train([2, 3], dir="runs/a")
    with reopen("runs/a") if how == "reopen" else quiet_run(dir="runs/a", resume=True)[0]:
        assert "left alone: running" in clean("runs", "--keep", 1)
    assert steps_in("runs/a") == [1, 2]


@pytest.mark.parametrize("pending", [0, 3])
def test_what_an_evaluator_has_yet_to_score_stays(pending):
    train([1], dir="runs/better")
    run, _ = quiet_run(dir="runs/a", checkpoints=EVERY | {"pending": pending})
    with run:
        run.follow("scores.csv")
        for step in run.steps(4):
            if step == 3:
                write("scores.csv", "step,loss\n1,5\n2,6\n")
    assert "an evaluator has yet to score it" in clean("runs", "--keep", 1)
    assert steps_in("runs/a") == [3, 4]


def test_so_does_what_it_has_yet_to_get_to_in_a_run_with_scores_of_its_own():
    job()
    evaluator = follow_checkpoints("runs/a", after=3, model=Model())
    assert next(evaluator).step == 4
    clean("runs", "--best-only")
    assert [checkpoint.step for checkpoint in evaluator] == [5, 6]
    clean("runs", "--best-only")
    assert steps_in("runs/a") == [2]


def test_a_last_step_that_was_not_evaluated_waits_for_nobody():
    train([1, None], dir="runs/a")
    clean("runs", "--best-only")
    assert steps_in("runs/a") == [1]


def test_folds_that_only_their_folders_name_keep_a_winner_each():
    for fold in range(2):
        train([fold], dir=f"runs/fold{fold}")
    clean("runs", "--keep", 1)
    assert len(list(Path("runs").glob("*/checkpoints/step-*"))) == 2
