"""Ending a step, in `run.steps` and in loops of the user's own, and the slips that are set right or refused."""

import shutil
import signal
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
from tqdm import tqdm

from resultbus.listeners import MissingMetricError, read_runs
from resultbus.policies import TimeCheckpointSchedule, replay
from resultbus.trackers import (
    CheckpointDeleted,
    LoopEnded,
    LoopStarted,
    ResultbusWarning,
    StepEnded,
    StepError,
    ValuesRecounted,
)
from resultbus.trackers.journal import format as journal_format
from resultbus.training import CheckpointError, Saver, restore, start
from support import LOSS, NAN, Clock, Model, kept, quiet_run, readers, train

PATIENCE = {"type": "early_stopping", "patience": 2}
RESUMED = {"dir": "run", "resume": True}


def by_end_step(run, step):
    return run.end_step(step)


def by_two_calls(run, step):
    run.checkpoint(step)
    return run.should_stop(step)


def by_asking(run, step):
    return run.should_stop(step)


own_loops = pytest.mark.parametrize("end", [by_end_step, by_two_calls, by_asking])


def assert_all_agree(run, best):
    """The model's weights are the step at which they were trained."""
    loaded = Model()
    assert restore(run.dir, model=loaded).step == loaded.weights == run.best_checkpoint.step == best[0]
    (row,) = read_runs(run.dir)
    replayed = replay(run.dir, **run.config)
    assert run.best == (row["best_step"], row["best_value"]) == replayed.best == best


def series(run):
    return readers.from_journal(run.dir).series


@own_loops
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("stride", [1, 1000])
@pytest.mark.parametrize("chart", [lambda step: step, lambda step: None, lambda step: 500 * step + 7])
def test_a_value_counts_for_the_step_that_ends_wherever_it_is_charted(end, first, stride, chart):
    run, model = quiet_run(stop=PATIENCE)
    with run:
        for number in range(first, 20):
            step = model.weights = number * stride
            run.log_metrics({"loss": abs(number - 3)}, chart(step))
            if end(run, step):
                break
    assert_all_agree(run, (3 * stride, 0))
    replayed = replay(run.dir, **run.config)
    assert run.stop.step == replayed.stop.step == 5 * stride
    assert kept(run) == replayed.kept_checkpoints == [3 * stride, 5 * stride]


@own_loops
def test_a_preempted_loop_saves_its_step_and_the_next_job_counts_on(end):
    for stops_at in (95, None):
        run, model = quiet_run(stop="preemption", **RESUMED)
        with run:
            for step in range(run.resumed_step + 1, 201):
                model.weights += 1
                if step % 40 == 0:
                    run.log_metrics({"loss": 1 / step if step < 150 else 1})
                if step == stops_at:
                    signal.raise_signal(signal.SIGTERM)
                if end(run, step):
                    assert kept(run) == [80, 95]
                    break
            assert read_runs(run.dir)[0]["step"] == step
    assert_all_agree(run, (120, 1 / 120))
    assert (run.restore("last").step, model.weights) == (200, 200)
    assert end is by_asking or [step for step, _ in series(run)["loss"]] == [40, 80, 120, 160, 200]


@own_loops
def test_a_loop_of_ones_own_goes_on_from_run_steps(end):
    run, model = quiet_run(stop=PATIENCE)
    with run:
        for step in run.steps(2):
            run.log_metrics({"loss": 9 - step})
        for step in range(3, 20):
            model.weights = step
            run.log_metrics({"loss": step}, step)
            if end(run, step):
                break
    assert_all_agree(run, (3, 3))
    assert run.stop.step == 5


def test_asking_ahead_of_each_step_saves_no_step_that_was_not_trained():
    run, model = quiet_run(monitor=None)
    with run:
        for step in range(1, 9):
            if run.should_stop(step):
                break
            model.weights = step
            run.log_metrics({"loss": 1}, step)
            run.checkpoint(step)
            if step == 3:
                run.request_stop()
    assert (kept(run), model.saves) == ([3], [3])


@pytest.mark.parametrize("wrap", [lambda steps: steps, lambda steps: tqdm(steps, disable=False), enumerate])
def test_break_saves_its_step_and_ends_the_loop_at_once(wrap):
    run, model = quiet_run()
    with run:
        for _ in wrap(run.steps(9)):
            model.weights += 1
            run.log_metrics({"loss": -model.weights})
            if model.weights == 2:
                break
        model.weights = "changed"
        run.log_metrics({"loss": -99})
    assert_all_agree(run, (2, -2))


@pytest.mark.parametrize("cut", [lambda steps: islice(steps, 2), lambda steps: zip("ab", steps, strict=False)])
def test_so_does_an_iterator_around_the_steps_that_runs_out(cut):
    run, model = quiet_run()
    with run:
        for _ in cut(run.steps(9)):
            model.weights += 1
            run.log_metrics({"loss": -model.weights})
        assert run.restore("best").step == 2


def test_a_save_that_fails_at_break_is_raised_by_the_runs_end():
    def fail(folder):
        raise OSError("disk full")

    run, _ = quiet_run(monitor=None)
    run.register(other=Saver(fail, id))
    for _ in run.steps(9):
        break
    with pytest.raises(OSError, match="disk full"):
        run.end_run()
    assert read_runs(run.dir)[0]["status"] == "failed"


def interrupted_at_its_best(run, model):
    with suppress(KeyboardInterrupt):
        for step in run.steps(9):
            model.weights = step
            run.log_metrics({"loss": -step})
            if step == 2:
                raise KeyboardInterrupt


@pytest.mark.parametrize("saves", [True, False])
def test_the_only_copy_of_a_best_is_not_overwritten_and_is_saved_in_the_end(saves):
    run, model = quiet_run()
    with run:
        interrupted_at_its_best(run, model)
        with pytest.raises(CheckpointError, match=r"only copy.*run.checkpoint\(2, force=True\)"):
            run.restore("best")
        if saves:
            run.checkpoint(2, force=True)
            assert run.restore("best").step == 2
    assert_all_agree(run, (2, -2))


def test_a_step_that_an_exception_cut_short_is_left_to_the_next_job():
    run, model = quiet_run(**RESUMED)
    with run, suppress(MemoryError):
        for step in run.steps(9):
            model.weights = step
            if step == 2:
                raise MemoryError
            run.log_metrics({"loss": 1})
    assert kept(run) == [1]


BATCHES = [[2, 2, 2, 2], [1, 1, 10, 10], [3, 3, 0, 0]]


def each_step(run, counts):
    if counts:
        yield from run.steps(len(BATCHES))
    else:
        for step in range(1, len(BATCHES) + 1):
            yield step
            run.end_step(step)


@pytest.mark.parametrize("counts", [True, False], ids=["run.steps", "end_step"])
@pytest.mark.parametrize("reduce", [None, "mean"])
@pytest.mark.parametrize("background", [False, True])
def test_a_step_has_one_mean_and_its_final_weights_whatever_is_saved_or_asked_during_it(counts, reduce, background):
    stop = {"type": "target", "value": 1}
    run, model = quiet_run(monitor=LOSS | {"reduce": reduce}, stop=stop, checkpoints={"background": background})
    with run:
        for step in each_step(run, counts):
            for batch, loss in enumerate(BATCHES[step - 1]):
                model.weights = step if batch == 3 else "in mid-step"
                (run.log_metrics if reduce else run.average)({"loss": loss})
                if batch == 1:
                    run.checkpoint(step, force=True)
                    assert not run.should_stop()
            assert step < 3 or kept(run)[0] == 1
    assert_all_agree(run, (3, 1.5))
    assert (run.stop, kept(run)) == (None, [3])


@pytest.mark.parametrize("counts", [True, False], ids=["run.steps", "end_step"])
def test_several_values_in_a_step_are_refused_with_the_step_saved_and_unranked(counts):
    def job(log):
        run, model = quiet_run(**RESUMED)
        with suppress(StepError), run:
            for step in each_step(run, counts):
                model.weights = step
                for loss in BATCHES[step - 1] if step > run.resumed_step else []:
                    log(run, {"loss": loss})
        return run

    refused = job(lambda run, values: run.log_metrics(values))
    assert "'loss' has 4 values in step 2" in refused.trackers[0].events[-1].error
    assert kept(refused) == [1, 2]
    assert_all_agree(refused, (1, 2))
    if counts:
        assert_all_agree(job(lambda run, values: run.average(values)), (3, 1.5))


@pytest.mark.parametrize("end", [by_end_step, by_two_calls])
def test_steps_that_are_trained_again_after_a_restore_replace_the_later_ones(end):
    keep = [{"type": "best", "keep": 2}, {"type": "last", "keep": 9}]
    run, model = quiet_run(checkpoints={"save": {"type": "every", "frequency": 1}, "keep": keep}, **RESUMED)
    copies = []
    run.bus.subscribe(lambda _: copies.append(shutil.copytree("run", f"copy-{len(copies)}")), CheckpointDeleted)
    with run:
        for step, loss in enumerate([5, 4, 0, 50, 60], start=1):
            model.weights = "spiked" if step > 2 else step
            run.log_metrics({"loss": loss}, step)
            end(run, step)
        run.restore(2)
        for step, loss in [(3, 3), (4, 2)]:
            model.weights = step
            run.log_metrics({"loss": loss}, step)
            end(run, step)
    assert_all_agree(run, (4, 2))
    assert kept(run) == [1, 2, 3, 4]
    # As after a kill, before the journal had the new checkpoint.
    with quiet_run(dir=copies[0], resume=True)[0] as resumed:
        assert (resumed.resumed_step, resumed.best, resumed.best_checkpoint.step) == (3, (3, 3), 3)


def test_checkpoints_that_a_kill_has_kept_from_being_replaced_do_not_count():
    config = {"checkpoints": {"save": {"type": "every", "frequency": 1}, "keep": {"type": "last", "keep": 9}}}
    run, model = quiet_run(**config, **RESUMED)
    with run:
        for step in (1, 2, 3):
            run.log_metrics({"loss": -step})
            run.end_step(step)
        shutil.copytree("run/checkpoints/step-00000003", "old")
        run.restore(1)
        model.weights = 2
        run.log_metrics({"loss": -1.5}, 2)
        run.end_step(2)
    Path("old").rename("run/checkpoints/step-00000003")
    assert restore("run", "last").step == 2
    again, _ = train([0, 0, 0], **config, **RESUMED)
    assert (again.resumed_step, kept(again)) == (2, [1, 2, 3])


def test_a_clock_goes_on_saving_after_a_rollback():
    clock = Clock()
    run, _ = quiet_run(monitor=None, checkpoints={"save": TimeCheckpointSchedule(10, clock=clock), "keep": "last"})
    with run:
        run.checkpoint(1, force=True)
        run.end_step(50)
        run.restore(1)
        run.end_step(2)
        clock.now = 11
        run.end_step(3)
        assert kept(run) == [3]


@pytest.mark.parametrize("end", [by_end_step, by_two_calls])
@pytest.mark.parametrize("resumes", [True, False])
def test_steps_that_start_again_without_a_restore_are_refused_and_change_nothing(end, resumes):
    def loop(losses):
        for step, loss in enumerate(losses, start=1):
            model.weights = step
            run.log_metrics({"loss": loss}, step)
            end(run, step)

    run, model = quiet_run(**RESUMED)
    loop([3, 1, 2])
    if resumes:
        run.end_run()
        run, model = quiet_run(**RESUMED)
    with pytest.raises(StepError, match="at step 1, but the run has reached step 3"), run:
        loop([0])
    assert_all_agree(run, (2, 1))


@pytest.mark.parametrize("counts", [True, False], ids=["run.steps", "end_step"])
def test_a_restore_in_mid_step_keeps_a_best_and_lets_the_patience_run_out(counts):
    run, model = quiet_run(stop=PATIENCE)
    with run:
        for step in run.steps(9) if counts else range(1, 10):
            model.weights = step
            run.log_metrics({"loss": abs(step - 2)}, step)
            if step > 1:
                run.restore("best")
            if not counts and run.end_step(step):
                break
    assert_all_agree(run, (2, 0))
    assert run.stop.step == 4


def test_a_best_that_is_logged_after_its_step_has_ended_is_refused():
    run, _ = quiet_run()
    run.end_step(1)
    run.log_metrics({"loss": 1}, 1)
    with pytest.raises(StepError, match="logged for step 1, but the step that ends is 2"), run:
        run.end_step(2)
    assert (run.best, kept(run)) == (None, [2])


@pytest.mark.parametrize("is_ended", [True, False])
def test_a_baseline_of_ones_own_loop_counts_if_it_is_saved(is_ended):
    for last in (2, 3):
        run, model = quiet_run(**RESUMED)
        with run:
            run.log_metrics({"loss": 0}, 0)
            if is_ended:
                run.end_step(0)
            for step in range(run.resumed_step + 1, last + 1):
                model.weights = step
                run.log_metrics({"loss": step})
                run.end_step(step)
    assert_all_agree(run, (0, 0) if is_ended else (1, 1))


@pytest.mark.parametrize("end", [by_end_step, lambda run, step: run.checkpoint(step)])
def test_a_stop_that_is_ignored_is_raised_with_the_step_saved(end):
    run, _ = quiet_run(monitor=None, stop={"type": "max_steps", "steps": 2})
    end(run, 1)
    end(run, 2)
    with pytest.raises(StepError, match=r"stopped at step 2 .* gone on to step 3"), run:
        end(run, 3)
    assert kept(run) == [3]


def test_a_script_that_ends_no_step_has_its_last_weights_saved_and_is_told_of_the_best():
    run, _ = quiet_run()
    for step in (1, 2, 3):
        run.log_metrics({"loss": step})
    with pytest.raises(StepError, match="the best, step 1, was never saved"):
        run.end_run()
    assert kept(run) == [3]


def test_a_checkpoint_of_a_later_step_than_that_of_run_steps_is_refused():
    run, _ = quiet_run(monitor=None)
    with run:
        for step in run.steps(1):
            with pytest.raises(StepError, match=r"got step 500, but run.steps is at step 1"):
                run.checkpoint(500 * step, force=True)


@pytest.mark.filterwarnings("ignore:the run ended without the monitored metric")
def test_another_spelling_of_the_monitor_is_refused_at_once_and_a_similar_key_at_the_end():
    monitor = {"metric": "val/loss", "mode": "min"}
    run, _ = quiet_run(monitor=monitor)
    with pytest.raises(MissingMetricError, match="'val_loss' has"), run:
        [run.log_metrics({"loss" if step == 1 else "val_loss": 1}) for step in run.steps(3)]
    assert run.restore("last").step == 2
    with pytest.raises(MissingMetricError, match="'eval/loss' has"), pytest.warns(ResultbusWarning):
        train([{"eval/loss": 1}] * 3, monitor=monitor, dir="unsure")
    assert restore("unsure", "last").step == 3


def test_with_nothing_registered_there_is_no_checkpoint_and_none_to_resume_from():
    with pytest.warns(ResultbusWarning, match="nothing is registered"), start({"trackers": []}) as run:
        list(run.steps(2))
    assert kept(run) == []
    with pytest.raises(StepError, match="no checkpoint to resume from"), start({"trackers": []} | RESUMED) as run:
        list(run.steps(2))


@pytest.mark.parametrize("key", ["loss", "train/nll"])
def test_the_last_checkpoint_from_before_a_nan_stays_while_that_lasts_also_in_the_next_job(key):
    config = {"monitor": None, "checkpoints": {"save": {"type": "every", "frequency": 2}}, **RESUMED}
    values = [{key: value, "precision": NAN} for value in [1] * 5 + [NAN] * 5 + [1]]
    assert [kept(train(values[:last], **config)[0]) for last in (8, 10, 11)] == [[4, 8], [4, 10], [11]]


def test_a_divergence_inside_all_keeps_its_weights_from_being_saved():
    stop = {"type": "all", "of": ["divergence", {"type": "max_steps", "steps": 4}]}
    run, _ = train([2, 1, NAN, NAN, NAN], stop=stop, checkpoints={"save": {"type": "every", "frequency": 1}})
    assert (run.stop.step, kept(run)) == (4, [2])


@pytest.mark.parametrize("keeper", [{"type": "modulo", "divisor": 20}, {"type": "explicit", "keep": [20, 40, 60]}])
def test_a_keeper_follows_a_jump_as_the_schedule_does_also_in_the_next_job(keeper):
    for last in (50, 75):
        run, _ = quiet_run(checkpoints={"save": {"type": "every", "frequency": 10}, "keep": keeper}, **RESUMED)
        with run:
            for step in range(run.resumed_step + 7, last, 7):
                run.log_metrics({"loss": -step}, step)
                run.end_step(step)
    assert kept(run) == replay(run.dir, **run.config).kept_checkpoints == [21, 42, 63, 70]


def test_a_score_without_a_step_is_charted_at_the_step_of_its_weights():
    run, model = quiet_run()
    with run:
        for step in run.steps(6):
            model.weights = step
            run.log_metrics({"loss": abs(step - 2)})
        run.log_metrics({"of_last": 1})
        run.restore("best")
        run.log_metrics({"of_best": 1})
        run.log_metrics({"loss": -1})
    assert {key: points[-1][0] for key, points in series(run).items()} == {"of_last": 6, "of_best": 2, "loss": 2}
    assert_all_agree(run, (2, 0))


def test_following_an_evaluator_keeps_each_checkpoint_that_waits_for_its_score():
    Path("scores.csv").write_text("step,loss\n")
    run, model = quiet_run(checkpoints={"save": {"type": "every", "frequency": 1}})
    with run:
        run.follow("scores.csv")
        for step in run.steps(9):
            model.weights = step
            if step > 5:
                with Path("scores.csv").open("a") as scores:
                    scores.write(f"{step - 5},{abs(step - 7)}\n")
    assert (run.best, kept(run)) == ((2, 0), [2, 5, 6, 7, 8, 9])


@pytest.mark.heavy
@pytest.mark.parametrize("log", ["log_metrics", "average"])
@pytest.mark.parametrize(
    ("order", "key", "is_refused"),
    [
        ("log update", "val/loss", True),
        ("log end update", "val/loss", False),
        ("update log", "val/loss", False),
        ("update log probe", "val/loss", False),
        ("log update", "train/loss", False),
    ],
)
def test_an_update_after_the_evaluation_is_refused(log, order, key, is_refused):
    import torch

    model, probe = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    run = start({"trackers": [], "monitor": {"metric": key, "mode": "min"}})
    run.register(model=model)
    actions = {
        "log": lambda step: getattr(run, log)({key: -step}),
        "end": run.end_step,
        "update": lambda step: torch.optim.SGD(model.parameters()).step(),
        "probe": lambda step: torch.optim.SGD(probe.parameters()).step(),
    }
    with suppress(StepError), run:
        for step in run.steps(2):
            for action in order.split():
                actions[action](step)
    assert (run.best, kept(run)) == ((None, [1]) if is_refused else ((2, -2), [2]))
    assert not torch.optim.Optimizer.__init__.__globals__["_global_optimizer_post_hooks"]


def test_the_report_and_tune_read_the_mean_that_a_run_went_by():
    from resultbus.listeners import MetricSelection
    from resultbus.policies.tuning.inputs import read_curves
    from support.report import drawn, shown_run

    run, _ = quiet_run(monitor=LOSS | {"reduce": "mean"})
    with run:
        for step in run.steps(3):
            for loss in BATCHES[step - 1]:
                run.log_metrics({"loss": loss})
    (curve,) = read_curves([(0, run.dir)], MetricSelection.of(LOSS), {})
    shown = [drawn(shown_run(run.dir, config), "loss") for config in (None, run.config)]
    assert [list(zip(curve.steps, curve.values, strict=True)), *shown] == [[(1, 2), (2, 5.5), (3, 1.5)]] * 3


@pytest.mark.parametrize("closing_step", [None, 0, 3, 4, 5])
def test_a_closing_score_under_the_monitored_key_is_not_the_best(closing_step):
    run, model = quiet_run()
    with run:
        for step, loss in enumerate([3, 1, 2, None, None], start=1):
            model.weights = step
            run.log_metrics({"loss": loss} if loss else {}, step)
            run.end_step(step)
        run.log_metrics({"loss": 0}, closing_step)
    assert_all_agree(run, (2, 1))
    assert (run.restore("last") and model.weights) == 5


def test_a_step_that_is_left_before_its_end_counts_if_its_value_names_it():
    run, model = quiet_run()
    with run:
        for step in range(1, 9):
            model.weights = step
            run.log_metrics({"loss": -step}, step)
            if step == 3:
                break
            run.end_step(step)
    assert_all_agree(run, (3, -3))


@pytest.mark.parametrize(("resume", "stay"), [(True, [1]), (False, [1, 3])])
def test_weights_that_a_caught_interrupt_has_left_in_mid_step_are_not_saved_as_the_step_before(resume, stay):
    run, _ = quiet_run(dir="run", resume=resume)
    with run, suppress(KeyboardInterrupt):
        for step in range(1, 9):
            if step == 3:
                signal.raise_signal(signal.SIGINT)
            run.log_metrics({"loss": step})
            run.end_step(step)
    assert kept(run) == stay


def test_a_loop_that_evaluates_first_may_end_the_restored_step_again():
    run, model = quiet_run()
    with run:
        for step, loss in [(0, 5), (5, 2), (10, 50), (5, 2), (10, 1)]:
            model.weights = step
            run.log_metrics({"loss": loss}, step)
            run.end_step(step)
            if loss == 50:
                run.restore("best")
    assert_all_agree(run, (10, 1))


def test_asking_after_each_batch_writes_no_value_twice_over():
    sizes = []
    for batches in (100, 400):
        run, _ = quiet_run(monitor=LOSS | {"reduce": "mean"}, checkpoints=False)
        with run:
            for epoch in (1, 2):
                for batch in range(batches):
                    run.log_metrics({"loss": batch % 2 + 2 - epoch}, 1000 * epoch + batch)
                    run.should_stop(epoch)
        assert run.best == replay(run.dir, **run.config).best == (2, pytest.approx(0.5))
        sizes.append((run.dir / "journal.jsonl").stat().st_size)
    assert sizes[1] < 5 * sizes[0]


def test_a_run_that_announced_no_loop_keeps_its_history_when_its_baseline_is_logged_again(monkeypatch):
    def job(losses):
        run, model = quiet_run(**RESUMED)
        with run:
            run.log_metrics({"loss": 9}, 0)
            for step, loss in enumerate(losses, start=run.resumed_step + 1):
                model.weights = step
                run.log_metrics({"loss": loss}, step)
                by_two_calls(run, step)
        return run

    with monkeypatch.context() as earlier_release:
        for kind in (LoopStarted, StepEnded, LoopEnded, ValuesRecounted):
            earlier_release.delitem(journal_format._NAMES, kind)
        job([3, 1, 2])
    assert_all_agree(job([2, 2]), (2, 1))
