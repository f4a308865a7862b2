"""The loop: its steps, its stops and its end."""

import signal

import pytest

from resultbus.policies import EarlyStopping, Stop
from resultbus.trackers import InvalidValueError, MetricsLogged, ResultbusWarning, RunStopped
from support import LOSS, NAN, kept, quiet_run, readers, train

PATIENCE_1 = [{"type": "early_stopping", "patience": 1}]


def events(run, kind):
    return [event for event in run.trackers[0].events if isinstance(event, kind)]


def test_a_run_that_finishes_keeps_its_best_and_its_last_by_default():
    run, model = train([3, 1, 2, 4])
    assert (run.stop, run.best.step, run.best.value, kept(run)) == (None, 2, 1, [2, 4])
    assert model.saves == [1, 2, 4]


def test_omitted_steps_chart_per_batch_per_epoch_and_occasional_values_as_expected():
    run, _ = quiet_run()
    with run:
        for epoch in run.steps(4):
            for _ in range(2):
                run.log_metrics({"batch": 0})
            run.log_metrics({"loss": 0})
            if epoch % 2 == 0:
                run.log_metrics({"rare": 0})
    steps = {key: [step for step, _ in points] for key, points in readers.from_journal(run.dir).series.items()}
    assert steps == {"batch": list(range(1, 9)), "loss": [1, 2, 3, 4], "rare": [2, 4]}


def test_a_value_counts_at_the_loop_step_wherever_it_is_charted():
    run, _ = quiet_run(stop=PATIENCE_1, monitor=LOSS | {"reduce": "last"})
    with run:
        for epoch in run.steps(9):
            run.log_metrics({"loss": 0}, step=epoch * 100 - 50)
            run.log_metrics({"loss": abs(epoch - 2)}, step=epoch * 100)
    assert (run.best.step, run.stop.step, kept(run)) == (2, 3, [2, 3])
    assert [(event.step, event.loop_step) for event in events(run, MetricsLogged)][:2] == [(50, 1), (100, 1)]


def test_a_baseline_that_is_never_beaten_is_the_best_checkpoint():
    run, model = quiet_run()
    with run:
        run.log_metrics({"loss": 0}, step=0)
        for step in run.steps(2):
            model.weights = step
            run.log_metrics({"loss": step})
    assert (kept(run), run.restore("best").step, model.weights) == ([0, 2], 0, 0)


def test_asking_in_the_body_too_changes_nothing():
    run, model = quiet_run(stop=PATIENCE_1)
    with run:
        for step in run.steps(9):
            model.weights = step
            run.log_metrics({"loss": abs(step - 2)})
            assert run.checkpoint(step) == run.checkpoint(step)
            assert run.should_stop(step) is run.should_stop()
    assert (model.saves, len(events(run, RunStopped))) == ([1, 2, 3], 1)


def test_a_loop_of_the_users_own():
    run, model = quiet_run(stop=PATIENCE_1)
    with run:
        for step in range(9):
            model.weights = step
            run.log_metrics({"loss": abs(step - 2)}, step)
            run.checkpoint(step)
            if run.should_stop(step):
                break
        run.restore("best")
        run.log_metrics({"loss": -1}, step)
        run.checkpoint(step)
    assert (run.stop.step, run.best.step, kept(run), model.weights) == (3, 2, [2, 3], 2)


@pytest.mark.parametrize("last_value", [None, 3])
def test_in_a_loop_of_the_users_own_evaluating_restored_weights_changes_nothing_but_training_on_does(last_value):
    run, _ = quiet_run()
    with run:
        for step, value in enumerate([2, 1, last_value], start=1):
            run.log_metrics({"loss": value} if value else {}, step)
            run.checkpoint(step, force=True)
        run.restore("best")
        run.log_metrics({"loss": 0.5}, 3)
        assert (run.best, run.best_checkpoint.step) == ((2, 1), 2)
        assert run.checkpoints[-1].metrics.get("loss") == last_value
        run.log_metrics({"loss": 0.5}, 4)
        assert run.checkpoint(4) == run.best_checkpoint


def test_a_stopped_or_finished_run_trains_no_more_but_a_longer_loop_counts_on():
    run, _ = quiet_run(stop=PATIENCE_1)
    with run, pytest.warns(ResultbusWarning, match=r"steps\(2\) has no steps"):  # noqa: PT031
        trained = []
        for last in (2, 2, 9, 20):
            trained.append([step for step in run.steps(last) if not run.log_metrics({"loss": abs(step - 3)})])
    assert trained == [[1, 2], [], [3, 4], []]


def test_a_stop_requested_from_a_signal_handler_finishes_and_saves_the_step():
    run, _ = quiet_run(monitor=None)
    previous = signal.signal(signal.SIGUSR1, lambda *_: run.request_stop("by signal"))
    try:
        with run:
            for step in run.steps(9):
                if step == 3:
                    signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (run.stop.step, run.stop.reason, kept(run)) == (3, "by signal", [3])


def test_a_stop_requested_before_the_loop_or_just_before_break_is_recorded():
    early, _ = quiet_run(monitor=None)
    late, _ = quiet_run(monitor=None, checkpoints=False)
    with early, late:
        early.request_stop("no need")
        assert list(early.steps(3)) == []
        for _ in late.steps(3):
            late.request_stop("pruned")
            break
    stops = [(event.step, event.reason) for run in (early, late) for event in events(run, RunStopped)]
    assert stops == [(0, "no need"), (1, "pruned")]


def test_the_step_of_a_divergence_is_not_saved():
    run, _ = train([1, NAN, 0], stop=lambda step: Stop(step, "divergence", "NaN") if step == 2 else None)
    assert (run.stop.step, kept(run)) == (2, [1])


def test_a_stopper_that_returns_something_else_than_a_stop_is_an_error():
    with pytest.raises(TypeError, match="must return a Stop or None, got True"):
        train([1, 2], stop=lambda step: step == 1)


def test_forcing_a_checkpoint_before_break_loses_nothing():
    run, _ = quiet_run()
    with run:
        for step in run.steps(9):
            run.log_metrics({"loss": 1})
            assert run.checkpoint(step, force=True).metrics == {"loss": 1}
            break
    assert run.best_checkpoint.step == 1


def test_an_exception_saves_nothing_and_fails_the_run():
    run, _ = quiet_run()

    def loop():
        with run:
            for step in run.steps(9):
                run.log_metrics({"loss": step})
                assert step < 3

    with pytest.raises(AssertionError):
        loop()
    assert (kept(run), run.trackers[0].events[-1].status) == ([1], "failed")


def test_steps_can_be_taken_one_by_one_and_end_with_the_run():
    run, _ = quiet_run(monitor=None, checkpoints=False)
    steps = run.steps(5)
    with run:
        assert (len(steps), next(steps), next(steps)) == (5, 1, 2)
        with pytest.raises(RuntimeError, match="cannot be nested"):
            list(run.steps(9))
    assert list(steps) == []
    assert kept(run) == []


def test_after_the_end_values_are_recorded_but_the_run_cannot_start_again():
    run, _ = train([2, 1], trackers=["memory", "tensorboard"])
    run.log_metrics({"loss": 0, "test": 5})
    assert readers.from_tensorboard(run.dir / "tensorboard").series["test"] == [(3, 5)]
    assert (run.best, run.best_checkpoint.metrics) == ((2, 1), {"loss": 1})
    for again in (run.start_run, lambda: list(run.steps(9))):
        with pytest.raises(RuntimeError, match="has ended"):
            again()


def test_the_users_own_policies_can_listen_to_a_run():
    run, _ = quiet_run(checkpoints=False)
    stopper = EarlyStopping(run, "loss", mode="min", patience=2)
    with run:
        answers = [bool(run.log_metrics({"loss": step}) or stopper(step)) for step in run.steps(3)]
    assert answers == [False, False, True]


def test_without_a_monitor_the_first_metric_that_a_policy_names_defines_the_best():
    run, _ = train([2, 1, 3, 4], monitor=None, stop=[PATIENCE_1[0] | {"monitor": "loss", "mode": "min"}])
    assert (run.best_checkpoint.step, kept(run)) == (2, [2, 3])


@pytest.mark.parametrize("n", [-1, 2.5, "3", None])
def test_a_bad_number_of_steps_is_refused_at_the_call(n):
    run, _ = quiet_run(monitor=None)
    with run, pytest.raises(InvalidValueError):
        run.steps(n)


def test_a_run_that_has_ended_can_still_save_until_another_job_goes_on():
    old, _ = train([3, 2], dir="run", resume=True)
    assert old.checkpoint(3, force=True).step == 3
    train([3, 2, 1, 0], dir="run", resume=True)
    with pytest.raises(RuntimeError, match="another job has gone on"):
        old.checkpoint(5, force=True)
