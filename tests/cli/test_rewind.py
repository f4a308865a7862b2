"""After `rewind`, everything that reads the run agrees with its next job, and nothing is lost."""

import io
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from resultbus.listeners import read_metrics, read_runs
from resultbus.policies import replay
from resultbus.trackers import ConfigError, MirrorUpdated, RunRewound
from resultbus.training import follow_checkpoints, reopen, restore
from resultbus.training.checkpoints.store import CheckpointStore
from support import LOSS, NAN, Model, change_a_byte, contents, quiet_run, read_journal, readers
from support.cli import resultbus
from support.ranks import launch

EVEN = {"save": {"type": "every", "frequency": 2}, "keep": {"type": "last", "keep": 9}}
FIRST = [9, 8, 7, 6, 5, 1, 3, 4]
SECOND = [None] * 4 + [5.5, 4.5, 3.5, 3.75]
JOURNAL = Path("run/journal.jsonl")


def job(losses, *, is_own=False, at=None, **config):
    """`at` has something to do in some steps. Returns the weights that the job has found, and what it has trained."""
    run, model = quiet_run(**{"dir": "run", "resume": True, "checkpoints": EVEN} | config)
    found, trained = model.weights, []
    with suppress(ZeroDivisionError), run:
        for step in range(run.resumed_step + 1, len(losses) + 1) if is_own else run.steps(len(losses)):
            (at or {}).get(step, id)(run)
            trained.append(step)
            model.weights = (step, losses[step - 1])
            run.log_metrics({"loss": losses[step - 1]}, step)
            if is_own and run.end_step(step):
                break
    return found, trained


def fail(_):
    raise ZeroDivisionError


def rewind(step, run="run", status=0):
    outcome = resultbus("rewind", run, "--to", step, "--yes", status=status)
    return outcome.err if status else outcome.out


def on_disk():
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in Path("run/checkpoints").iterdir())


def weights_of(source, which="best"):
    restore(source, which, model=(model := Model()))
    return model.weights


def curve_of(log, key="loss"):
    table = read_metrics(log)
    return list(table[table.key == key].value)


def as_read(run="run"):
    (row,) = read_runs(run)
    standing = [row[key] for key in ("status", "reason", "step", "best_step", "best_value", "last")]
    return standing, curve_of(run), weights_of(run), weights_of(run, "last")


@pytest.mark.parametrize("is_own", [False, True], ids=["run.steps", "run.end_step"])
def test_readers_backends_and_the_next_job_agree(is_own):
    trackers = ["csv", "tensorboard"]
    job(FIRST, is_own=is_own, trackers=trackers)
    assert rewind(4).splitlines() == [
        "What was logged after step 4, up to step 8, becomes void.",
        "The best, 1 at step 6, becomes void.",
        "The best is then 6 at step 4.",
        "The next job deletes the checkpoints of these steps, once it has saved one of its own: 8.",
        "run/checkpoints/step-00000006 stays, though the run no longer counts it.",
        "Rewound. A job with `resume: true` goes on after step 4.",
    ]
    assert as_read() == (["paused", "rewound", 4, 4, 6, {"loss": 6}], FIRST[:4], (4, 6), (4, 6))
    assert on_disk() == ["2", "4", "6", "8"]
    resultbus("report", "run", "--output", "report.html")
    resultbus("export", "run", "--to", "journal", "--output", "copy.jsonl")
    assert curve_of("copy.jsonl") == FIRST[:4]
    Path("stop.yaml").write_text("monitor: {metric: loss, mode: min}\nstop: {type: target, value: 2}")
    assert "target" not in resultbus("replay", "run", "--config", "stop.yaml", "--json").out

    assert job(SECOND, is_own=is_own, trackers=trackers) == ((4, 6), [5, 6, 7, 8])
    curve = FIRST[:4] + SECOND[4:]
    assert as_read() == (["finished", None, 8, 7, 3.5, {"loss": 3.75}], curve, (8, 3.75), (8, 3.75))
    assert readers.from_csv("run/metrics.csv").series["loss"] == list(enumerate(curve, 1))
    assert readers.from_tensorboard("run/tensorboard").series["loss"] == list(enumerate(curve, 1))
    assert on_disk() == ["2", "4", "5", "6", "6-2", "8"]
    resultbus("clean", "run", "--best-only", "--yes")
    assert weights_of("run/checkpoints/step-00000006") == (6, 1)
    resultbus("verify", "run")


@pytest.mark.parametrize("ends", ["finished", "failed"])
def test_a_rewind_to_the_last_checkpoint_undoes_the_others_also_after_a_visit(ends):
    job([*FIRST, 5, 5], at={10: fail} if ends == "failed" else {}, trackers=["csv"])
    with reopen("run") as reopened:
        reopened.log_metrics({"test": 0.5})
    before, table = as_read(), readers.from_csv("run/metrics.csv").series
    rewind(2)
    quiet_run(dir="run", resume=True, checkpoints=EVEN, trackers=["csv"])[0].end_run()
    assert rewind(4).startswith("This undoes the rewind to step 2.")
    assert as_read()[1] == FIRST[:4]
    last = 10 if ends == "finished" else 8
    assert rewind(last) == "This undoes the rewind to step 4.\nUndone.\n"
    assert (as_read(), readers.from_csv("run/metrics.csv").series) == (before, table)
    assert "nothing to rewind" in rewind(last)
    assert job([*FIRST, 5, 5])[1] == list(range(last + 1, 11))
    assert on_disk() == ["10", "2", "4", "6", "8"]


def test_a_job_that_dies_before_its_first_save_leaves_the_rewind_in_force_and_final():
    job(FIRST)
    rewind(4)
    assert job(SECOND, at={5: fail}) == ((4, 6), [])
    assert "These steps have a whole checkpoint: 2, 4" in rewind(8, status=2)
    rewind(2)
    assert job([*FIRST[:2], 7.5])[0] == (2, 8)
    assert on_disk() == ["2", "3", "4", "6"]  # Each of the last two was the best at a rewind.


def test_one_background_save_replaces_the_later_checkpoints(monkeypatch):
    job(FIRST)
    rewind(2)
    may_complete, complete = threading.Event(), CheckpointStore._complete
    monkeypatch.setattr(CheckpointStore, "_complete", lambda *given: (may_complete.wait(2), complete(*given))[1])
    run, model = quiet_run(dir="run", resume=True, checkpoints={"save": [], "background": True})
    with run:
        for model.weights in run.steps(5):
            run.log_metrics({"loss": 9})
            if model.weights == 5:
                may_complete.set()
    assert model.saves == [3, 5]


def test_a_kill_while_it_writes_leaves_the_run_as_it_was():
    job(FIRST)
    before, size = as_read(), JOURNAL.stat().st_size
    rewind(4)
    assert [type(event) for event in read_journal("run")].count(RunRewound) == 1
    os.truncate(JOURNAL, (size + JOURNAL.stat().st_size) // 2)
    assert as_read() == before
    rewind(4)
    assert job(SECOND)[1] == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("losses", "step", "config"),
    [
        ([9, 8, 7, 6, NAN, 1], 4, {"stop": "divergence"}),
        ([9, 8, 7, 6, 7, 8, 9], 4, {"stop": {"type": "early_stopping", "patience": 2}}),
        (FIRST, 4, {"at": {4: lambda run: run.request_stop("enough")}}),
        (FIRST, 4, {"at": {4: lambda run: (run.dir / "STOP").touch()}}),
    ],
    ids=["diverged", "early", "requested", "STOP"],
)
def test_a_run_that_had_stopped_trains_again(losses, step, config):
    job(losses, **config)
    stop = config.get("stop", [])
    assert job(SECOND, stop=stop)[1] == []
    assert "The stop at step" in rewind(step)
    assert job(SECOND, stop=stop)[1] == [5, 6, 7, 8]


def test_a_stop_that_is_requested_after_it_holds():
    job(FIRST)
    rewind(4)
    job(SECOND, at={6: lambda run: run.request_stop("enough")})
    assert job(SECOND)[1] == []


def test_a_cleaned_run_goes_on_from_its_best():
    job(FIRST)
    resultbus("clean", "run", "--best-only", "--yes")
    before = as_read()
    rewind(6)
    rewind(8)
    assert (as_read(), job(FIRST)[1]) == (before, [])
    rewind(6)
    assert job(SECOND) == ((6, 1), [7, 8])


def test_it_changes_nothing_unless_the_answer_is_yes(monkeypatch):
    job(FIRST)
    before = contents("run")
    assert "becomes void" in resultbus("rewind", "run", "--to", 4, "--dry-run").out
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "Nothing was changed" in resultbus("rewind", "run", "--to", 4, status=1).out
    assert contents("run") == before
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "Rewound" in resultbus("rewind", "run", "--to", 4).out


def test_it_refuses_a_run_that_has_gone_on_while_the_question_stood(monkeypatch):
    job(FIRST)
    monkeypatch.setattr("resultbus.cli.checkpoints._confirms", lambda _: job([*FIRST, 0.5]))
    assert "has changed meanwhile" in resultbus("rewind", "run", "--to", 4, status=2).err


def test_it_refuses_a_live_run_and_a_step_that_training_cannot_go_on_from():
    assert "is not a run folder" in rewind(1, status=2)
    keep = [{"type": "modulo", "divisor": 2, "items": ["model"]}, {"type": "last", "keep": 3}]
    run, _ = quiet_run(dir="run", checkpoints=EVEN | {"keep": keep})
    run.register(optimizer=Model())
    with run:
        for step in run.steps(8):
            run.log_metrics({"loss": FIRST[step - 1]})
        assert "a job is running" in rewind(4, status=2)
    change_a_byte(next(Path("run/checkpoints/step-00000004").glob("optimizer*")))
    before = contents("run")
    assert rewind(3, status=2).endswith("it has no checkpoint. These steps have a whole checkpoint: 4, 6, 8\n")
    assert "is slim" in rewind(2, status=2)
    assert rewind(4, status=2).endswith("the checksum that was saved. These steps have a whole checkpoint: 6, 8\n")
    assert contents("run") == before


@pytest.mark.parametrize("by_url", [False, True])
def test_a_job_on_another_machine_follows_it_and_the_bucket_loses_no_best(s3, by_url):
    job(FIRST, mirror=s3.url)
    before = as_read(s3.url)
    rewind(2, s3.url if by_url else "run")
    shutil.rmtree("run")
    assert as_read(s3.url)[1:] == (FIRST[:2], (2, 8), (2, 8))
    rewind(8, s3.url)
    assert as_read(s3.url) == before
    rewind(4, s3.url)
    assert job(SECOND, mirror=s3.url) == ((4, 6), [5, 6, 7, 8])
    assert as_read(s3.url) == as_read()
    assert weights_of(f"{s3.url}/checkpoints/step-00000006") == (6, 1)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_a_framework_trains_the_same_steps_again(name):
    from resultbus.training import start
    from support import frameworks

    def fit():
        frameworks.as_if_requeued()
        monitor = {"metric": frameworks.KEYS[name], "mode": "min"}
        with start({"dir": "run", "resume": True, "trackers": [], "monitor": monitor, "checkpoints": EVEN}) as run:
            return getattr(frameworks, name)(run.callback(name), [5.0, 4.0, 3.0, 2.0]).weights_at

    first = fit()
    rewind(2)
    assert fit() == {step: first[step] for step in (3, 4)}
    assert curve_of("run", frameworks.KEYS[name]) == [5, 4, 3, 2]


@pytest.mark.heavy
def test_a_framework_that_loads_a_later_checkpoint_by_itself_is_refused():
    from support.lightning import Net, loader, new_run, trainer_with, whole_run

    later = whole_run(Net(), {"checkpoints": EVEN}, max_epochs=2).best_checkpoint.path / "lightning/model.ckpt"
    rewind(4)
    with pytest.raises(ConfigError, match="is at step 4, but lightning starts from step 8"), new_run() as run:
        trainer_with(run.callback("lightning")).fit(Net(), loader(), loader(), ckpt_path=later)
    assert "Undone" in rewind(8)


@pytest.mark.heavy
def test_all_ranks_go_on_from_there():
    script = f"""
        with start({{"dir": "run", "resume": True, "trackers": [], "checkpoints": {EVEN}}}) as run:
            run.register(part=PerRank(model := Model()))
            say(found=model.weights)
            for step in run.steps(6):
                model.weights = [RANK, step]
    """
    launch(script)
    rewind(2)
    assert launch(script) == [{"found": [0, 2]}, {"found": [1, 2]}]
    assert on_disk() == ["2", "3", "4", "6"]


@pytest.mark.parametrize(("step", "remaining"), [(2, []), (4, [4]), (6, [4])], ids=["before", "at", "after"])
def test_only_the_rollbacks_after_its_step_become_void_and_give_their_attempts_back(step, remaining):
    recover = {"recover": {"when": "divergence", "attempts": 2, "lr_factor": 1}}

    def rollbacks():
        return [each.step for each in replay("run", monitor=LOSS, **recover).rollbacks]

    job([9, 8, 8.5, NAN, 7, 6, NAN, 5], **recover)
    assert rollbacks() == [4, 7]
    assert "no longer count as attempts" in rewind(step)
    assert rollbacks() == remaining
    found, trained = job([None] * step + [4.0] * (8 - step) + [NAN, 3], **recover)
    assert (found, trained) == ((6, 6) if step == 6 else (2, 8), list(range(step + 1, 11)))
    assert (rollbacks(), as_read()[0][:3]) == ([*remaining, 9], ["finished", None, 10])


def test_a_mirror_offers_no_void_checkpoint_to_an_evaluator_or_as_its_newest(s3):
    job(FIRST, mirror=s3.url)
    rewind(2)
    earlier = len([*read_journal("run")])
    job([None, None, 5.5, 4.5], mirror=s3.url, at={3: lambda run: run.flush()})
    assert [each.step for each in follow_checkpoints(s3.url)] == [2, 3, 4]
    assert {event.step for event in [*read_journal("run")][earlier:] if type(event) is MirrorUpdated} <= {2, 3, 4}
