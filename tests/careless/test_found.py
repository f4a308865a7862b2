"""Each fault that the generated scripts have found, as the shortest script that shows it."""

import math
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from resultbus import restore, start
from resultbus.listeners import read_runs
from resultbus.policies import replay
from resultbus.trackers import MetricsLogged, ResultbusWarning, RolledBack, StepError
from resultbus.training import CheckpointError
from support.cli import resultbus

MONITOR = {"metric": "loss", "mode": "min"}
PATIENCE_1 = {"type": "early_stopping", "patience": 1}


@contextmanager
def training(**config):
    """A run whose model is the dict `run.model`."""
    with start({"dir": "run", "trackers": [], "monitor": MONITOR} | config) as run:
        run.model = {"weights": 0}
        run.register(model=run.model)
        yield run


def train(run, step, *values):
    run.model["weights"] = step
    for value in values:
        run.log_metrics({"loss": value}, step=step)


def own_loop(run, values, first=1):
    for step, value in enumerate(values, first):
        train(run, step, value)
        if run.end_step(step):
            break


def best_weights():
    model = {}
    restore("run", model=model)
    return model["weights"]


def kept(run):
    return [checkpoint.step for checkpoint in run.checkpoints]


@contextmanager
def killed_at_copy():
    """Gives a function that stands for the kill. Afterwards the folder is as it was at that call."""
    yield lambda: shutil.copytree("run", "frozen")
    shutil.rmtree("run")
    shutil.move("frozen", "run")


# Stops


def test_a_baseline_that_is_not_saved_stops_no_first_step():
    with training(stop=PATIENCE_1) as run:
        run.log_metrics({"loss": 1}, step=0)
        train(run, 1, 2)
        assert (run.should_stop(), run.end_step(1), run.best) == (None, None, (1, 2))


def test_a_nan_in_a_step_that_was_left_stops_the_run_at_that_step_and_not_after_the_restore():
    with training(stop="divergence") as run:
        own_loop(run, [1])
        train(run, 2, math.nan)
        run.restore("best")
        assert (run.stop.step, run.stop.reason) == (2, "divergence")
    assert replay("run", **run.config).stop == run.stop


@pytest.mark.parametrize("step", [None, 2])
def test_a_test_score_after_the_stop_decides_nothing(step):
    with training(stop=PATIENCE_1) as run:
        own_loop(run, [1, 2])
        run.log_metrics({"loss": 0}, step=step)
    assert (run.best, best_weights()) == ((1, 1), 1)


@pytest.mark.parametrize("values", [[0, 0], []])
def test_a_run_that_has_stopped_stays_stopped_in_the_next_job(values):
    with training(stop=PATIENCE_1, resume=True) as run:
        own_loop(run, [1, 2])
    with training(stop=PATIENCE_1, resume=True) as run:
        own_loop(run, values, first=3)
    assert (run.stop.step, run.best, kept(run)) == (2, (1, 1), [1, 2])


def test_ending_the_step_in_which_a_stop_was_found_does_not_ignore_it():
    with training() as run:
        own_loop(run, [2])
        train(run, 2, 1)
        run.request_stop()
        assert run.should_stop()
        assert run.end_step(2)
    assert best_weights() == 2


def test_a_question_in_mid_step_does_not_count_batches_as_evaluations():
    with training(stop=PATIENCE_1) as run:
        own_loop(run, [2])
        for batch in (101, 102):
            run.log_metrics({"loss": 1}, step=batch)
        assert not run.should_stop()
        assert not run.end_step(2)


def test_a_question_without_a_step_saves_the_step_that_stops():
    with training(stop=PATIENCE_1) as run:
        train(run, 1, 1)
        run.should_stop(1)
        train(run, 2, 2)
        assert run.should_stop()
    assert (run.best, kept(run)) == ((1, 1), [1, 2])


def test_a_run_stops_at_the_step_that_a_save_has_named_though_it_was_not_ended():
    with training(stop=PATIENCE_1) as run:
        own_loop(run, [1])
        train(run, 2, 2)
        run.checkpoint(2, force=True)
    assert run.stop.step == 2


def test_a_stop_on_the_value_of_a_rescued_step_is_replayed():
    with training(stop=PATIENCE_1) as run:
        with suppress(ZeroDivisionError):
            for step in run.steps(3):
                train(run, step, step)
                assert 1 / (2 - step)
        run.checkpoint(2, force=True)
        assert not list(run.steps(3))
    assert replay("run", **run.config).stop == run.stop


# Restores


def test_a_value_without_a_step_after_a_restore_replaces_no_earlier_one():
    with training() as run:
        own_loop(run, [1])
        run.restore("last")
        run.log_metrics({"loss": 2})
        run.end_step(2)
    assert run.best == (1, 1)


def test_the_save_before_a_restore_does_not_delete_what_is_to_be_restored():
    with training() as run:
        own_loop(run, [2])
        train(run, 2, 1)
        assert run.restore("last").step == 1
    assert (best_weights(), kept(run)) == (2, [2])


def test_a_restore_in_mid_step_refuses_several_values():
    with training() as run:
        own_loop(run, [2])
        train(run, 2, 9, 1)
        with pytest.raises(StepError, match="2 values in step 2"):
            run.restore("best")
    assert (run.best, best_weights()) == ((1, 2), 1)


def test_restored_weights_are_not_ranked_by_the_value_of_those_that_they_replace():
    with training(
        checkpoints={"keep": [{"type": "best", "keep": 2}], "save": {"type": "every", "frequency": 1}}
    ) as run:
        for step in run.steps(4):
            train(run, step, [1, 3, 2, 4][step - 1])
            if step == 3:
                run.restore("best")
    assert kept(run) == [1, 2, 4]


def test_a_mean_that_is_trained_again_starts_anew():
    with training() as run:
        train(run, 1, 2)
        run.checkpoint(1)
        run.average({"loss": 9})
        run.should_stop(3)
        run.restore("best")
        run.checkpoint(2)
        run.average({"loss": 1})
        run.should_stop(3)
    assert run.best == (3, 1)


def test_a_save_does_not_split_the_mean_of_the_last_step_when_that_is_trained_again():
    with training() as run:
        own_loop(run, [4, 5])
        run.restore("best")
        for value in (1, 5):
            run.average({"loss": value})
            run.checkpoint(2)
        run.end_step(2)
    assert run.best == (2, 3)


def test_the_steps_after_a_restore_in_mid_step_do_not_replace_its_value():
    with training() as run:
        for step in (10, 20):
            own_loop(run, [4], first=step)
        train(run, 22)
        run.average({"loss": 1})
        run.restore("best")
        own_loop(run, [2, 3], first=23)
    assert (run.best.value, best_weights()) == (1, 22)


@pytest.mark.parametrize("restores", [False, True])
def test_run_steps_counts_on_after_a_step_that_was_left(restores):
    with training() as run:
        own_loop(run, [2])
        train(run, 2, 1)
        if restores:
            run.restore("best")
        for step in run.steps(3):
            train(run, step, 3)
    assert (run.best, best_weights()) == ((2, 1), 2)


def test_a_rollback_does_not_bring_back_a_best_whose_checkpoint_is_gone():
    every_step = {"save": ["best", {"type": "every", "frequency": 1}], "keep": [{"type": "last", "keep": 2}]}
    with training(checkpoints=every_step) as run:
        own_loop(run, [2, 5, 1])
        run.restore(2)
        own_loop(run, [6, 4, 7], first=3)
    assert (run.best, best_weights()) == ((4, 4), 4)
    assert replay("run", **run.config).best == run.best


def test_a_step_that_an_exception_cut_short_can_be_trained_again_without_end_step():
    with training() as run:
        with suppress(ZeroDivisionError):
            for step in run.steps(2):
                train(run, step, 2 / (2 - step))
        run.restore("last")
        train(run, 2, 1)
        run.checkpoint(2)
    assert (run.best, best_weights()) == ((2, 1), 2)


# Values that are partial, or taken back


@pytest.mark.parametrize("call", ["checkpoint", "should_stop"])
def test_a_mean_stays_whole_if_its_step_is_ended_twice(call):
    with training() as run:
        train(run, 1, 2)
        run.should_stop(1)
        train(run, 2)
        for value in (1, 5):
            run.average({"loss": value})
            getattr(run, call)(2)
        assert (run.best, best_weights()) == ((1, 2), 1)


def test_a_refused_step_that_was_saved_in_mid_step_costs_no_best_and_has_no_score():
    with training(resume=True) as run, pytest.raises(StepError, match="2 values"):  # noqa: PT012
        for step in run.steps(2):
            train(run, step, *{1: [3], 2: [2, 1]}[step])
            run.checkpoint(step, force=True)
    assert best_weights() == 1
    with training(resume=True) as run:
        assert run.best == (1, 3)


def test_all_values_after_a_save_make_its_score_in_the_next_job():
    config = {"monitor": MONITOR | {"reduce": "mean"}, "resume": True}
    with killed_at_copy() as kill, training(**config) as run:
        for step in run.steps(1):
            run.checkpoint(step, force=True)
            train(run, step, 1, 5)
            kill()
    with training(**config) as run:
        own_loop(run, [2], first=2)
    assert (run.best, best_weights()) == ((2, 2), 2)


def test_an_exception_takes_back_a_value_that_came_after_a_save_in_mid_step():
    with suppress(ZeroDivisionError), training() as run:
        for step in run.steps(2):
            run.checkpoint(step, force=True)
            train(run, step, -step)
            assert 1 / (2 - step)
    assert (run.best, best_weights()) == ((1, -1), 1)


def test_a_step_that_was_cut_short_is_saved_even_after_a_loop_without_steps():
    with training() as run:
        with suppress(ZeroDivisionError):
            for step in run.steps(1):
                train(run, step, 1)
                assert 1 / 0
        with pytest.warns(ResultbusWarning, match="has no steps"):
            assert not list(run.steps(1))
    assert (run.best, best_weights()) == ((1, 1), 1)


def test_a_baseline_that_was_not_saved_is_not_left_as_the_best():
    with training() as run:
        run.log_metrics({"loss": 2}, step=0)
        train(run, 1, 3, 1)
        with pytest.raises(StepError):
            run.end_step(1)
    assert run.best is None


def test_a_late_score_that_only_a_refused_step_has_beaten_is_not_left_as_the_best():
    with training() as run:
        run.end_step(1)
        run.log_metrics({"loss": 2}, step=1)
        train(run, 2, 3, 1)
        with pytest.raises(StepError, match="2 values"):
            run.end_step(2)
    assert run.best is None


def test_batches_without_a_step_are_one_step_even_if_they_count_up_to_it():
    with training(monitor=MONITOR | {"reduce": "mean"}) as run:
        for value in (1, 5):
            run.log_metrics({"loss": value})
        run.end_step(2)
    assert run.best == (2, 3)


def test_several_values_in_the_first_step_are_replayed():
    with training(monitor=MONITOR | {"reduce": "last"}, checkpoints=False) as run:
        run.log_metrics({"loss": 9}, step=0)
        train(run, 1, 1, 5)
        run.end_step(1)
    assert replay("run", **run.config).best == run.best == (1, 5)


def test_a_step_that_goes_back_leaves_no_value():
    with training() as run:
        own_loop(run, [2])
        run.end_step(2)
        train(run, 1, 0)
        with pytest.raises(StepError, match="has reached step 2"):
            run.end_step(1)
    assert run.best == (1, 2)


@pytest.mark.filterwarnings("ignore:the run ended without the monitored metric")
def test_a_job_that_starts_afresh_does_not_list_the_void_best():
    with suppress(ZeroDivisionError), training(resume=True, checkpoints={"save": "every"}) as run:
        own_loop(run, [1])
        assert 1 / 0
    with training(resume=True) as run:
        list(run.steps(1))
    assert read_runs("run")[0]["best_step"] is None


# NaN


@pytest.mark.parametrize("forces", [False, True])
def test_a_mean_that_is_nan_keeps_the_last_sound_checkpoint(forces):
    with training(monitor=None) as run:
        list(run.steps(1))
        for step in run.steps(2):
            run.average({"loss": math.nan})
            if not forces:
                break
            run.checkpoint(step, force=True)
    assert kept(run) == [1, 2]


def test_a_closing_score_does_not_take_the_value_of_a_rescued_step_along():
    with training() as run:
        for _ in run.steps(1):
            run.log_metrics({"loss": 3})
        with suppress(ZeroDivisionError):
            for _ in run.steps(2):
                run.log_metrics({"loss": 1})
                assert 1 / 0
        run.checkpoint(2, force=True)
        run.end_step(3)
        run.log_metrics({"loss": 0})
    assert (run.best, run.best_checkpoint.step) == ((2, 1), 2)


# Rollbacks

ON_NAN = {"when": {"type": "divergence", "monitor": {"metric": "error", "mode": "min"}}, "lr_factor": 1}
ON_PLATEAU = {"when": PATIENCE_1, "lr_factor": 1}
EACH_STEP = {"save": {"type": "every", "frequency": 1}}


def rollbacks(run):
    replayed = replay("run", **run.config)
    assert (replayed.best, replayed.stop, replayed.next_rollback) == (run.best, run.stop, None)
    return [(each.step, each.target, each.attempt) for each in replayed.rollbacks]


def test_a_nan_that_is_charted_by_batch_is_gone_back_from():
    with training(recover=ON_NAN) as run:
        for step, loss in enumerate([1.0, math.nan], 1):
            train(run, step, loss)
            run.log_metrics({"error": loss}, step=100 * step)
            run.end_step(step)
        assert (run.model["weights"], run.stop) == (1, None)


def test_a_plateau_leads_back_to_a_best_in_whose_step_a_loss_has_overflowed():
    with training(recover=ON_PLATEAU) as run:
        for step in run.steps(3):
            run.log_metrics({"nll": math.inf if step == 2 else 1.0})
            train(run, step, 1 if step == 2 else 5)
    assert rollbacks(run) == [(3, 2, 1)]


def test_a_checkpoint_after_the_last_good_loss_is_tried_before_giving_up():
    with training(recover=ON_NAN) as run:
        for step in range(1, 4):
            if step != 2:
                run.log_metrics({"error": math.nan if step == 3 else 1.0}, step)
            train(run, step, 1 if step == 2 else math.nan)
            run.end_step(step)
    assert (rollbacks(run), run.stop) == ([(3, 2, 1)], None)


def test_replay_does_not_go_back_to_a_baseline_that_a_loop_of_ones_own_has_not_saved():
    with training(recover=ON_NAN, checkpoints=EACH_STEP) as run:
        train(run, 0, 1)
        run.log_metrics({"error": math.nan}, step=1)
        own_loop(run, [2])
    assert (rollbacks(run), run.stop.step) == ([], 1)


def test_steps_that_are_trained_again_give_their_attempts_back():
    with training(recover=ON_PLATEAU | {"attempts": 1}) as run:
        own_loop(run, [1, 2])
        run.end_step(3)
        run.restore(1)
        own_loop(run, [3, 4], first=2)
    assert (rollbacks(run), run.stop.step) == ([(2, 1, 1)], 3)


def test_replay_counts_a_score_that_follows_the_rollback_of_its_step():
    with training(recover=ON_NAN) as run:
        for step, loss in enumerate([1.0, math.nan], 1):
            run.log_metrics({"error": loss}, step=step)
            run.checkpoint(step)
            train(run, step, 1 / step)
            run.should_stop(step)
    assert (rollbacks(run), run.best) == ([(2, 1, 1)], (2, 0.5))


def test_a_kill_between_a_save_in_mid_step_and_its_rollback_does_not_stop_the_run():
    config = {"recover": ON_PLATEAU, "stop": PATIENCE_1, "resume": True}
    with killed_at_copy() as kill, training(**config) as run:
        own_loop(run, [1])
        train(run, 2, 2)
        run.checkpoint(2, force=True)
        kill()
    with training(**config) as run:
        own_loop(run, [3], first=3)
    assert (rollbacks(run), run.stop) == ([(3, 1, 1)], None)


def test_a_checkpoint_that_a_kill_has_left_over_from_a_rollback_is_deleted_without_another_save():
    config = {"recover": ON_PLATEAU, "resume": True, "checkpoints": {"save": {"type": "explicit", "steps": [2]}}}
    with training(**config) as run:
        own_loop(run, [1])
        run.end_step(2)
        shutil.copytree("run/checkpoints/step-00000002", "void")
        own_loop(run, [2], first=3)
    shutil.move("void", "run/checkpoints/step-00000002")
    with training(**config) as run:
        run.end_step(4)
        assert kept(run) == [1, 3]
    assert not Path("run/checkpoints/step-00000002").exists()


def test_ctrl_c_at_a_rollback_leaves_none_of_it_undone():
    heard = []
    with training(recover=ON_PLATEAU) as run:
        run.bus.subscribe(lambda _: signal.raise_signal(signal.SIGINT), RolledBack)
        run.bus.subscribe(lambda event: heard.extend(event.metrics), MetricsLogged)
        with pytest.raises(KeyboardInterrupt):
            own_loop(run, [1, 2])
        run.log_metrics({"loss": 1.5}, step=2)  # With the void value, the step would have two.
        run.end_step(2)
    assert ("recover/attempt" in heard, kept(run)) == (True, [1, 2])


def test_a_cleaning_leaves_an_unfinished_run_what_it_may_have_to_go_back_to():
    config = {"recover": ON_NAN, "resume": True, "checkpoints": EACH_STEP}
    with killed_at_copy() as kill, training(**config) as run:
        for step in run.steps(3):
            if step < 3:
                run.log_metrics({"error": 1.0})
            train(run, step, step)
        kill()
    resultbus("clean", "run", "--best-only", "--yes")
    with training(**config) as run:
        for _ in run.steps(4):
            run.log_metrics({"error": math.nan})
    assert rollbacks(run) == [(4, 2, 1)]


def test_a_step_that_is_refused_after_a_rollback_leaves_the_target_its_score():
    with training(recover=ON_PLATEAU) as run:
        own_loop(run, [1, 2])
        run.log_metrics({"loss": 0.5}, step=1)
        with pytest.raises(StepError, match="has reached step 2"):
            run.end_step(1)
    assert run.best == (1, 1)


def test_replay_knows_the_start_that_a_killed_job_has_saved():
    with killed_at_copy() as kill, training(recover=ON_PLATEAU, resume=True) as run:
        train(run, 0, 1.0)
        for _ in run.steps(1):
            kill()
    with training(recover=ON_PLATEAU, resume=True) as run:
        own_loop(run, [2.0])
    assert rollbacks(run) == [(1, 0, 1)]


def test_a_best_that_is_trained_again_without_a_score_is_no_best():
    with training(checkpoints=EACH_STEP | {"keep": {"type": "last", "keep": 2}}) as run:
        run.end_step(1)
        own_loop(run, [1.0], first=2)
        run.restore(1)
        train(run, 2)
        run.end_step(2)
    with pytest.raises(CheckpointError, match="ranked no checkpoint"):
        best_weights()


def test_the_weights_that_a_rollback_loads_get_no_score_of_a_step_that_was_saved_before_its_evaluation():
    with training(recover=ON_NAN) as run:
        for step in run.steps(2):
            train(run, step)
            run.checkpoint(step, force=True)
            run.log_metrics({"loss": 1 / step, "error": math.nan if step == 2 else 1})
    assert (run.best, best_weights(), rollbacks(run)) == ((1, 1), 1, [(2, 1, 1)])
