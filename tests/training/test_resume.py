import shutil
import signal
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resultbus.trackers import ConfigError, JournalError
from resultbus.training import CheckpointError, start
from support import LOSS, NAN, Model, kept, quiet_run, readers, run_python

EVERY_STEP = {"save": {"type": "every", "frequency": 1}}


class CrashError(Exception):
    pass


def patience(count):
    return {"type": "early_stopping", "patience": count}


def job(values, crash_at=None, **config):
    """One job of a run. At `crash_at` it logs a wonderful value and dies. Returns the run and its steps."""
    run, model = quiet_run(**{"dir": "run", "resume": True} | config)
    trained = []
    with suppress(CrashError), run:
        for step in run.steps(len(values)):
            assert model.weights == step - 1
            model.weights = step
            trained.append(step)
            run.log_metrics({"batch": step})
            run.log_metrics({"batch": step})
            run.log_metrics({"loss": -99 if step == crash_at else values[step - 1]})
            if step == crash_at:
                raise CrashError
    return run, trained


def test_the_patience_survives_a_restart():
    job([1, 2, 2, 2, 0], crash_at=4, stop=patience(3), checkpoints=EVERY_STEP)
    run, trained = job([1, 2, 2, 2, 0], stop=patience(3), checkpoints=EVERY_STEP)
    assert (run.resumed_from.step, trained, run.stop.step, run.best) == (3, [4], 4, (1, 1))
    assert readers.from_journal(run.dir).series["batch"][-2:] == [(7, 4), (8, 4)]


def test_a_stopped_run_that_is_requeued_trains_no_further_step_unless_the_config_has_changed():
    job([1, 2, 3, 4, 5], stop=patience(2))
    requeued, trained = job([1, 2, 3, 4, 5], stop=patience(2))
    assert (trained, requeued.stop.step) == ([], 3)
    assert job([1, 2, 3, 4, 5], stop=patience(3))[1] == [4]


def test_a_finished_run_and_one_that_was_asked_to_stop_train_no_more():
    job([2, 1], dir="finished")
    assert job([2, 1], dir="finished")[1] == []
    with quiet_run(dir="asked")[0] as run:
        for _ in run.steps(9):
            run.log_metrics({"loss": 1})
            run.request_stop("enough")
    again, trained = job([1] * 9, dir="asked")
    assert (trained, again.stop.reason) == ([], "enough")


def test_killed_while_writing_a_checkpoint_it_resumes_from_the_one_before():
    script = """
        import os, signal
        from resultbus.training import Saver, start

        with start({"dir": "run", "checkpoints": {"save": "every"}}) as run:
            run.register(state=Saver(lambda _: step == 20 and os.kill(os.getpid(), signal.SIGKILL), print))
            for step in run.steps(30):
                pass
    """
    run_python(script, -signal.SIGKILL)
    with Path("run/journal.jsonl").open("ab") as journal:
        journal.write(b'{"event":"torn')
    with start({"dir": "run", "resume": True, "trackers": []}) as run:
        assert (run.resumed_from.step, kept(run)) == (10, [10])
        with pytest.raises(CheckpointError, match="holds 'state', but nothing is registered"):
            list(run.steps(30))


def test_the_best_checkpoint_of_an_earlier_job_stays_best_also_after_a_move():
    job([0.2])
    shutil.copytree("run/checkpoints/step-00000001", "run/checkpoints/step-00000001.mine")
    Path("run").rename("moved")
    run, _ = job([0.2, 0.9], dir="moved")
    assert run.restore("best").path == Path("moved/checkpoints/step-00000001").absolute()
    job([0.2, 0.9, 0.1], dir="moved")
    assert sorted(path.name for path in Path("moved/checkpoints").iterdir()) == ["step-00000001.mine", "step-00000003"]


def test_a_baseline_that_each_job_logs_before_its_loop_replaces_nothing():
    for last in (1, 2, 3, 9):
        run, _ = quiet_run(dir="run", resume=True, stop=patience(3))
        with run:
            run.log_metrics({"loss": 50}, step=0)
            for step in run.steps(last):
                run.log_metrics({"loss": step})
    assert (run.best, run.stop.step) == ((1, 1), 4)


def test_a_baseline_without_a_step_is_no_evaluation_of_a_resumed_run():
    config = {"dir": "run", "resume": True, "stop": patience(3), "checkpoints": EVERY_STEP}
    values = [5, 6, 7, 4, 3]
    for last in (3, 5):
        run, _ = quiet_run(**config)
        with run:
            run.log_metrics({"loss": 50})
            for step in run.steps(last):
                run.log_metrics({"loss": values[step - 1]})
    assert (run.best, run.stop) == ((5, 3), None)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("crash_before", range(2, 7))
def test_a_loop_of_ones_own_that_saves_first_and_evaluates_later_keeps_its_best(lag, crash_before):
    values = [5, 4, 1, 6, 7, 8]
    for last in (crash_before - 1, 6):
        run, _ = quiet_run(dir="run", resume=True, checkpoints=EVERY_STEP | {"pending": 2})
        with run:
            run.log_metrics({"loss": 50}, step=0)
            for step in range(run.resumed_step + 1, last + 1):
                run.checkpoint(step)
                if step > lag:
                    run.log_metrics({"loss": values[step - lag - 1]}, step - lag)
            run.restore("last")
            run.log_metrics({"loss": -99}, last)
    assert (run.best, run.best_checkpoint.step) == ((3, 1), 3)


@pytest.mark.parametrize("crash_at", range(2, 8))
def test_what_a_script_does_between_two_loops_happens_once_wherever_it_is_resumed(crash_at):
    def two_phases(folder, crash_at=None):
        (run, model), optimizer, rng = quiet_run(dir=folder, resume=True, checkpoints=EVERY_STEP), Model(), Random(0)

        def train_until(last):
            for step in run.steps(last):
                model.weights += rng.random()
                optimizer.weights += 1
                run.log_metrics({"loss": step})
                if step == crash_at:
                    raise CrashError

        with suppress(CrashError), run:
            run.register(optimizer=optimizer, rng=rng)
            train_until(3)
            run.restore("best")
            model.weights *= rng.random()
            optimizer = Model()
            optimizer.weights = 100
            run.register(optimizer=optimizer)
            train_until(6)
        return model.weights, optimizer.weights

    two_phases("broken", crash_at)
    assert two_phases("broken") == two_phases("unbroken")


def test_a_script_in_two_phases_resumes_in_its_second():
    for last in (3, 4):
        (run, _), extra = quiet_run(dir="run", resume=True, monitor=None), Model()
        with run:
            first_phase = list(run.steps(2))
            run.register(extra=extra)
            for _ in run.steps(last):
                extra.weights += 1
    assert (first_phase, extra.weights) == ([], 2)


def test_without_a_checkpoint_it_starts_afresh():
    job([1, 2], crash_at=1)
    run, trained = job([1, 2])
    assert (run.resumed_from, trained, run.best) == (None, [1, 2], (1, 1))


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 6) | st.just(NAN), min_size=4, max_size=12),
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.sampled_from(["best", ["best", {"type": "every", "frequency": 3}]]),
)
def test_a_run_that_crashes_and_resumes_decides_like_an_unbroken_one(tmp_path_factory, values, crashes, save):
    config = {"stop": patience(3), "checkpoints": {"save": save, "keep": {"type": "best", "keep": 2}}}
    folder = tmp_path_factory.mktemp("runs")
    unbroken, _ = job(values, dir=folder / "unbroken", **config)
    for crash_at in [*crashes, None]:
        run, _ = job(values, crash_at, dir=folder / "broken", **config)
    assert (run.stop, run.best, kept(run)) == (unbroken.stop, unbroken.best, kept(unbroken))


def test_the_same_mlflow_run_and_tensorboard_folder_go_on(sqlite_uri):
    trackers = ["tensorboard", {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "e"}]
    job([3, 2, 1], crash_at=3, trackers=trackers)
    trackers[1]["run_name"] = "second job"
    job([3, 2, 1], trackers=trackers)
    (stored,) = readers.runs_of(sqlite_uri, "e")
    points = [(1, 3), (2, 2), (3, -99), (3, 1)]
    assert readers.from_mlflow(sqlite_uri, stored.info.run_id).series["loss"] == points
    assert readers.from_tensorboard("run/tensorboard").series["loss"] == [(1, 3), (2, 2), (3, 1)]
    assert (stored.info.status, stored.data.tags["resultbus.error"]) == ("FINISHED", "")
    (void,) = (text for key, text in stored.data.tags.items() if key.startswith("resultbus.void."))
    assert "after step 2" in void


def test_what_cannot_be_resumed_is_refused_and_left_alone():
    for number in (9, 10):
        Path(f"runs/run_{number}").mkdir(parents=True)
    with pytest.raises(ConfigError, match="cannot be combined with <autoindex>; name that folder, such as runs/run_10"):
        start({"resume": True})
    with start({"dir": "held", "trackers": []}), pytest.raises(ConfigError, match="this process has a run open"):
        start({"dir": "held", "resume": True, "monitor": LOSS})
    before = Path("held/config.yaml").read_text()
    Path("held/journal.jsonl").write_text('{"format":"resultbus-journal","version":2}\n')
    with pytest.raises(JournalError, match="format 2"):
        start({"dir": "held", "resume": True})
    assert Path("held/config.yaml").read_text() == before


def test_params_of_an_earlier_job_stay_in_tensorboard():
    job([1], trackers="tensorboard", params={"first": 1, "both": 1})
    job([1, 2], trackers="tensorboard", params={"both": 2}, may_change="*")
    assert readers.hparams("run/tensorboard").items() >= {"first": 1, "both": 2}.items()


def test_todays_monitor_ranks_the_earlier_values_and_checkpoints():
    job([1, 3, 2], checkpoints=EVERY_STEP | {"keep": {"type": "last", "keep": 3}})
    run, _ = job([1, 3, 2, 0], monitor=LOSS | {"mode": "max"})
    assert (run.best, kept(run)) == ((2, 3), [1, 2, 4])  # Step 1 was the earlier monitor's best.


@pytest.mark.filterwarnings("ignore:the run ended without the monitored metric")
@pytest.mark.filterwarnings("ignore:the monitored metric 'loss' never got past")
@pytest.mark.parametrize("monitor", [LOSS | {"metric": "los"}, LOSS | {"warmup_steps": 50}, None], ids=str)
def test_a_monitor_that_ranks_nothing_does_not_cost_the_earlier_best(monitor):
    job([1, 2])
    for values in ([1, 2, 3], [1, 2, 3, 4]):
        job(values, monitor=monitor)
    run, _ = job([1, 2, 3, 4, 5])
    assert kept(run) == [1, 5]


def test_a_partial_checkpoint_is_removed_also_if_a_power_cut_has_taken_the_whole_journal(tmp_path):
    (tmp_path / "run/checkpoints/.partial-00000001-0a0a0a0a").mkdir(parents=True)
    (tmp_path / "run/journal.jsonl").touch()
    with quiet_run(dir="run", resume=True, monitor=None)[0] as run:
        assert kept(run) == []
