import subprocess
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import LogError
from resultbus.listeners.logs import mlflow as mlflow_logs
from resultbus.trackers import ResultbusWarning, RunStopped
from resultbus.training import follow_checkpoints
from support import ROOT, Model, kept, quiet_run, read_journal, readers, train, wait_for
from support.logs import append, losses_csv, series
from support.ranks import launch
from warm_python import warm_python_for

pytestmark = pytest.mark.heavy

EACH_STEP = {"save": {"type": "every", "frequency": 1}, "pending": 2}
CONFIG = {"dir": "run", "checkpoints": EACH_STEP, "stop": {"type": "early_stopping", "patience": 2}}
LOSSES = [None, 5, 1, 3, 4, 0, 6, 7, 8, 9]


def score(step):
    append("scores.csv", "step,loss\n" * (not Path("scores.csv").exists()) + f"{step},{LOSSES[step]}\n")


def test_a_trainer_stops_and_ranks_by_values_that_count_at_their_own_step():
    run, model = quiet_run(**CONFIG)
    with run, SummaryWriter("scores") as writer:
        run.follow("scores")
        for step in run.steps(9):
            model.weights = step
            if step > 2:
                writer.add_scalar("loss", LOSSES[step - 2], step - 2)
                writer.flush()
    assert (run.stop.step, run.best, kept(run)) == (6, (2, 1), [2, 5, 6])
    assert (run.restore("best").metrics, model.weights) == ({"loss": 1}, 2)
    assert readers.from_journal("run").series == series("scores")


def test_with_wait_the_last_scores_still_rank_and_without_it_they_are_only_recorded():
    for wait, best, stay in ((60, (5, 0), [5]), (None, (2, 1), [2, 4, 5])):
        Path("scores.csv").unlink(missing_ok=True)
        run, _ = quiet_run(checkpoints=EACH_STEP)
        late = threading.Timer(0.3, lambda: [score(4), score(5)])
        with run:
            run.follow("scores.csv", wait=wait)
            for step in run.steps(5):
                score(step) if step < 4 else late.start() if step == 5 else None
            late.join()
        assert (run.best, kept(run), len(readers.from_journal(run.dir).series["loss"])) == (best, stay, 5)


def test_the_wait_ends_when_the_evaluator_is_silent_also_in_a_loop_of_the_users_own():
    run, _ = quiet_run(**CONFIG)
    with run:
        run.follow("scores.csv", wait=0.2)
        for step in (1, 2):
            run.checkpoint(step)
        score(1)
        with pytest.warns(ResultbusWarning, match="no score for the checkpoint of step 2"):
            assert run.restore("best").step == 1


def test_a_resumed_run_gets_the_scores_that_came_meanwhile_and_none_twice():
    for last in (3, 9):
        run, _ = quiet_run(**CONFIG, resume=True)
        with run:
            run.follow("scores.csv")
            for step in run.steps(last):
                score(step - 1) if step not in (1, 4) else None
        score(3) if last == 3 else None
    assert (run.stop.step, run.best) == (5, (2, 1))
    assert readers.from_journal("run").series == {"loss": [(step, LOSSES[step]) for step in range(1, 5)]}


def test_what_an_earlier_run_left_in_the_log_stops_nothing(reports):
    with SummaryWriter("scores") as writer:
        for step in (1, 2, 3):
            writer.add_scalar("loss", step, step)
    losses_csv([1, 2, 3], "scores.csv")
    run, _ = quiet_run(**CONFIG)
    with pytest.raises(LogError, match="has values from before this run, and no times"):
        run.follow("scores.csv")
    run.follow("scores")
    assert list(run.steps(4)) == [1, 2, 3, 4]
    with pytest.warns(ResultbusWarning, match="ended without the monitored metric"):
        run.end_run()
    assert reports() == ["resultbus: scores has values from before this run, which are ignored"]


def test_an_mlflow_run_is_followed_by_its_name_in_the_background_through_an_outage(
    gateway, server_uri, experiment, monkeypatch, reports
):
    monkeypatch.setattr(mlflow_logs, "SETTLING_SECONDS", 0)
    run, _ = quiet_run(**CONFIG | {"monitor": {"metric": "val/loss", "mode": "min"}})
    threads = {thread.name for thread in threading.enumerate()}
    with run:
        gateway.thawed.clear()
        run.follow(f"{gateway.uri}#{experiment}", prefix="val", wait=60)
        client = readers.client(server_uri)
        run_id = client.create_run("0", run_name=experiment).info.run_id
        for step in run.steps(3):
            client.log_metric(run_id, "loss", LOSSES[step], step=step)
            if step == 3:  # The loop has not waited for the server that hangs.
                gateway.thawed.set()
    assert (run.best, kept(run)) == ((2, 1), [2, 3])
    assert "resultbus-follow" not in {thread.name for thread in threading.enumerate()} - threads


def test_a_log_that_goes_bad_is_reported_and_one_that_is_bad_at_once_is_raised(reports):
    run, _ = quiet_run(**CONFIG)
    with run:
        run.follow("scores.csv")
        for step in run.steps(3):
            score(1) if step == 1 else append("scores.csv", "2,oops\n")
        with pytest.raises(LogError, match="'oops' is no number"):
            run.follow("scores.csv")
    assert "the run goes on, but misses values" in reports()[0]


def test_a_config_that_cannot_rank_late_scores_is_warned_of(reports):
    run, _ = quiet_run(checkpoints={"save": "best"})
    with pytest.warns(ResultbusWarning) as warned, run:
        run.follow("scores.csv")
    assert "add a schedule" in str(warned[0].message)
    assert "scores.csv: does not exist" in reports()[0]


def test_the_checkpoint_that_an_evaluator_is_busy_with_outlasts_the_pending_ones():
    run, model = quiet_run(dir="run", checkpoints=EACH_STEP | {"pending": 1})
    checkpoints = follow_checkpoints("run", model=(copy := Model()))
    with run:
        run.follow("scores.csv")
        for step in run.steps(6):
            model.weights = step
            if step == 3:
                assert (next(checkpoints).step, copy.weights) == (2, 2)
            if step == 6:
                score(2)
    assert (kept(run), run.best_checkpoint.step) == ([2, 6], 2)
    assert ([checkpoint.step for checkpoint in checkpoints], copy.weights) == ([6], 6)


def test_a_best_score_that_comes_after_its_checkpoint_has_gone_is_warned_of():
    run, _ = quiet_run(**CONFIG)
    with run:
        run.follow("scores.csv")
        for step in range(1, 5):
            run.checkpoint(step)
        score(1)
        with pytest.warns(ResultbusWarning, match="step 1 scored best after its checkpoint was deleted"):
            run.should_stop(4)


def test_the_evaluator_waits_for_a_run_that_has_not_begun_or_only_pauses():
    with pytest.raises(TimeoutError, match="has had no new checkpoint"):
        next(follow_checkpoints("run", timeout=0.01))
    paused = {"type": "timer", "duration": 0.3, "scope": "job"}
    run, _ = quiet_run(dir="run", monitor=None, stop=paused)
    with run:
        for _ in run.steps(9):
            time.sleep(0.3)
    with pytest.raises(TimeoutError):
        list(follow_checkpoints("run", timeout=0.01))
    train([None] * 3, dir="run", resume=True, monitor=None)
    assert [checkpoint.step for checkpoint in follow_checkpoints("run", after=1)] == [3]


@pytest.mark.parametrize("resume", [True, False])
def test_after_a_failure_the_evaluator_waits_only_for_a_run_that_can_be_resumed(resume):
    run, _ = quiet_run(dir="run", monitor=None, resume=resume)
    run.end_run(success=False)
    with pytest.raises(TimeoutError) if resume else nullcontext():
        assert list(follow_checkpoints("run", timeout=0.01)) == []


def test_all_ranks_stop_and_restore_by_the_followed_log():
    script = f"""
        import threading
        from resultbus.training import start
        def score(step):
            if run.is_main:
                open("scores.csv", "a").write("step,loss\\n" * (step == 1) + f"{{step}},{{{LOSSES}[step]}}\\n")
        with start({CONFIG | {"trackers": [], "monitor": {"metric": "loss", "mode": "min"}}}) as run:
            run.register(random=__import__("random"))
            run.follow("scores.csv", wait=60)
            for step in run.steps(9):
                step > 1 and score(step - 1)
                step == 5 and threading.Timer(0.3, score, [5]).start()
        assert (run.stop.step, run.best, run.restore("best").step) == (5, (5, 0), 5)
    """
    launch(script)


def test_a_trainer_and_an_evaluator_run_as_two_processes():
    python = warm_python_for("torch")
    with subprocess.Popen([python, ROOT / "examples/evaluator.py"]) as evaluator:
        try:
            wait_for(Path("runs/followed_scores").exists)
            subprocess.run([python, ROOT / "examples/trainer.py"], check=True, timeout=200)
            assert evaluator.wait(60) == 0
        finally:
            evaluator.kill()
    scores = series("runs/followed_scores")["val/loss"]
    (stop,) = (event for event in read_journal("runs/followed") if isinstance(event, RunStopped))
    best_step, _ = min(scores, key=lambda point: point[1])
    assert (stop.reason, scores[-1][0]) == ("early_stopping", stop.step)
    assert sorted(path.name for path in Path("runs/followed/checkpoints").iterdir()) == sorted(
        {f"step-{step:08}" for step in (best_step, stop.step)}
    )
