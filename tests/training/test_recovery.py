"""`recover`: going back to a checkpoint and training on, in our own loops."""

import math
import random
from pathlib import Path

import pytest

from resultbus.policies import replay
from resultbus.trackers import ConfigError, MemoryTracker, RolledBack
from resultbus.training import Saver, restore, start
from support.cli import resultbus

NAN = {"type": "divergence", "monitor": {"metric": "train/loss", "mode": "min"}}
BLOWUP = {"type": "blowup", "monitor": {"metric": "train/loss", "mode": "min"}}
VAL = {"metric": "val/loss", "mode": "min"}


class Killed(BaseException):
    pass


class Model:
    """Its weights are the steps that it has learnt from."""

    def __init__(self):
        self.steps, self.harm = [], 0.0

    def state_dict(self):
        return {"steps": list(self.steps), "harm": self.harm}

    def load_state_dict(self, state):
        self.steps, self.harm = list(state["steps"]), state["harm"]


def every(frequency, **more):
    return {"save": {"type": "every", "frequency": frequency}} | more


def config_with(when=NAN, checkpoints=None, recover=None, **more):
    recover = {"when": when, "lr_factor": 1} | (recover or {})
    base = {"dir": "run", "resume": True, "trackers": [MemoryTracker()], "checkpoints": checkpoints or every(5)}
    return base | {"recover": recover} | more


def train(config, last, harms=(), scores=None, *, is_own=False, killed_at=None, log_every=1):
    """`harms` has what a step adds to the loss for good. `scores` gives the evaluation of a step."""
    model, harms = Model(), dict(harms)
    with start(config) as run:
        run.register(model=model)
        for step in range(run.resumed_step + 1, last + 1) if is_own else run.steps(last):
            if step == killed_at:
                raise Killed
            model.steps.append(step)
            model.harm += harms.get(step, 0)
            if step % log_every == 0:
                run.log_metrics({"train/loss": 2 + random.Random(step).gauss(0, 0.02) + model.harm}, step)
            if scores and (score := scores(step, model)) is not None:
                run.log_metrics({"val/loss": score}, step)
            if is_own and run.end_step(step):
                break
    return run, model


def rollbacks(config):
    return [(each.step, each.target) for each in replay("run", **config).rollbacks]


def steps_kept(run):
    return [checkpoint.step for checkpoint in run.checkpoints]


def assert_replay_agrees(run, config):
    replayed = replay("run", **config)
    assert (replayed.stop, replayed.next_rollback, replayed.best) == (run.stop, None, run.best)
    assert replayed.kept_checkpoints == steps_kept(run)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("is_own", [False, True])
def test_after_a_nan_the_weights_go_back_and_the_step_goes_on(is_own, background):
    config = config_with(checkpoints=every(5, background=background), stop=NAN)
    run, model = train(config, 30, {18: math.nan}, is_own=is_own)
    assert run.stop is None
    assert model.steps == [*range(1, 16), *range(19, 31)]
    tracker = config["trackers"][0]
    assert [step for step, _ in tracker.history("train/loss")] == list(range(1, 31))
    assert tracker.history("recover/attempt") == [(18, 1)]
    [event] = [each for each in tracker.events if type(each) is RolledBack]
    assert (event.step, event.target, event.reason, event.attempt) == (18, 15, "divergence", 1)
    assert_replay_agrees(run, config)


def test_a_lasting_jump_finds_a_checkpoint_that_no_keeper_wanted():
    config = config_with(BLOWUP, every(1))
    run, model = train(config, 300, {150: 1.0})
    [(step, target)] = rollbacks(config)
    assert 150 < step < 250
    assert 150 - (step - 150) <= target < 150
    assert (model.harm, run.stop) == (0, None)
    assert len(run.checkpoints) < 15
    assert_replay_agrees(run, config)


def test_a_run_that_only_stops_at_a_blowup_keeps_a_checkpoint_from_before_it():
    config = config_with(checkpoints=every(5), stop=BLOWUP) | {"recover": None}
    run, _ = train(config, 300, {150: 1.0})
    assert run.stop.reason == "blowup"
    assert max(step for step in steps_kept(run) if step < 150) > 100
    assert_replay_agrees(run, config)


@pytest.mark.parametrize("comes_back", [True, False])
def test_after_a_rollback_to_early_weights_the_loss_has_to_come_back(comes_back):
    config = config_with(BLOWUP, every(1000), {"attempts": 1})
    model = Model()
    with start(config) as run:
        run.register(model=model)
        for step in run.steps(600):
            model.steps.append(step)
            is_blown = step == 150 or (step > 150 and not comes_back)
            model.harm = model.harm or is_blown
            learnt = 0 if model.harm else min(len(model.steps) / 100, 1)
            run.log_metrics({"train/loss": 3 - learnt + random.Random(step).gauss(0, 0.02)})
    assert rollbacks(config) == [(210, 1)]
    assert (run.stop and (run.stop.step, run.stop.onset)) == (None if comes_back else (354, 211))
    assert_replay_agrees(run, config)


def test_with_the_default_schedules_an_early_rollback_loses_little():
    config = config_with(checkpoints={"keep": "last"})
    train(config, 120, {100: math.nan})
    [(_, target)] = rollbacks(config)
    assert 75 <= target < 100


def test_a_checkpoint_after_the_last_good_value_is_not_trusted():
    config = config_with(checkpoints=every(2))
    _, model = train(config, 30, {13: math.nan}, log_every=10)
    assert (rollbacks(config), model.harm) == ([(20, 10)], 0)


def test_if_the_trouble_is_back_at_once_it_goes_further_back():
    config = config_with(checkpoints=every(5))
    model = Model()
    with start(config) as run:
        run.register(model=model)
        for step in run.steps(20):
            run.log_metrics({"train/loss": math.nan if 10 in model.steps else 1.0})  # The loss comes before the update.
            model.steps.append(step)
    assert (rollbacks(config), run.stop) == ([(11, 10), (12, 5)], None)


def test_with_no_attempt_left_it_stops_and_stays_stopped():
    config = config_with(recover={"attempts": 2})
    harms = dict.fromkeys([8, 13, 18], math.nan)
    run, _ = train(config, 30, harms)
    assert (run.stop.step, run.stop.reason) == (18, "divergence")
    assert run.stop.message.endswith("No attempt is left, after 2 rollbacks.")
    assert max(steps_kept(run)) == 15
    assert_replay_agrees(run, config)
    again, model = train(config, 30)
    assert (again.stop.step, max(model.steps)) == (18, 15)


def test_a_first_epoch_that_blows_up_goes_back_to_the_start():
    with pytest.raises(Killed):
        train(config_with(), 5, killed_at=1)
    run, model = train(config_with(), 5, {1: math.nan})
    assert (run.stop, model.steps) == (None, [2, 3, 4, 5])
    assert_replay_agrees(run, config_with())


def test_without_a_checkpoint_from_before_it_stops():
    run, _ = train(config_with(), 5, {1: math.nan}, is_own=True)
    assert run.stop.message.endswith("There is no checkpoint from before step 1 to go back to.")


def test_a_rollback_at_the_last_step_leaves_sound_weights():
    run, model = train(config_with(), 12, {12: math.nan})
    saved = Model()
    restore("run", "last", model=saved)
    assert (run.stop, model.steps, saved.steps) == (None, [*range(1, 11)], [*range(1, 11)])


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("killed_at", [13, 14, 17, 19, 24])
def test_a_resumed_run_goes_back_as_an_unbroken_one(killed_at, is_own):
    config = config_with(recover={"attempts": 2})
    harms = dict.fromkeys([13, 18, 27], math.nan)
    with pytest.raises(Killed):
        train(config, 30, harms, killed_at=killed_at, is_own=is_own)
    run, model = train(config, 30, harms, is_own=is_own)
    assert rollbacks(config) == [(13, 10), (18, 15)]
    assert (run.stop.step, model.steps) == (27, [*range(1, 11), 14, 15, *range(19, 28)])


def test_a_best_after_the_onset_stays_the_best_but_is_no_target():
    config = config_with(BLOWUP, {"keep": "last"}, monitor=VAL)
    scores = {100: 2.0, 160: 1.0, 180: 3.0, 280: 1.5}
    run, model = train(config, 300, {150: 1.0}, lambda step, _: scores.get(step))
    [event] = replay("run", **config).rollbacks
    assert (event.target < 150, event.void_from, model.harm) == (True, 161, 0)
    assert run.best == (160, 1.0)
    assert restore("run", model=model).step == 160 == model.steps[-1]
    assert_replay_agrees(run, config)
    again, _ = train(config, 310)
    assert (again.best, again.best_checkpoint.step) == ((160, 1.0), 160)


@pytest.mark.parametrize("patience", [{"patience": 3}, {"patience_steps": 3}])
def test_on_a_plateau_it_goes_back_to_the_best_with_all_its_patience(patience):
    config = config_with({"type": "early_stopping", **patience}, recover={"attempts": 2}, monitor=VAL)
    run, model = train(config, 30, scores=lambda step, _: {4: 1.0, 9: 0.5}.get(step, 10 / step + 1))
    assert rollbacks(config) == [(7, 4), (12, 9)]
    assert (run.stop.step, run.stop.reason, run.best) == (15, "early_stopping", (9, 0.5))
    assert model.steps == [1, 2, 3, 4, 8, 9, 13, 14, 15]
    assert_replay_agrees(run, config)


def test_a_plateau_of_tiny_gains_stays_at_its_best_and_uses_an_attempt():
    config = config_with({"type": "early_stopping", "patience": 3, "min_delta": 0.1}, monitor=VAL)
    run, model = train(config, 30, scores=lambda step, _: 1 - step / 1000)
    assert rollbacks(config) == [(4, 4), (7, 7), (10, 10)]
    assert (run.stop.step, model.steps, run.best_checkpoint.step) == (13, list(range(1, 14)), 13)


def test_a_slim_best_does_not_take_the_place_of_a_target():
    keep = [{"type": "best", "keep": 9, "items": ["model"]}]
    config = config_with(checkpoints=every(1, keep=keep), monitor=VAL)
    model, state = Model(), Model()
    with start(config) as run:
        run.register(model=model, optimizer=state)
        for step in run.steps(12):
            state.steps.append(step)
            run.log_metrics({"train/loss": math.nan if step == 9 else 1.0, "val/loss": 1 / step})
    assert state.steps == [*range(1, 9), 10, 11, 12]


def test_a_damaged_target_is_passed_over(reports):
    config = config_with()
    model = Model()
    with start(config) as run:
        run.register(model=model)
        for step in run.steps(14):
            model.steps.append(step)
            if step == 12:
                Path("run/checkpoints/step-00000010/model.pkl").write_bytes(b"x")
            run.log_metrics({"train/loss": math.nan if step == 12 else 1.0})
    assert model.steps == [1, 2, 3, 4, 5, 13, 14]
    assert "cannot go back to the checkpoint of step 10" in reports()[0]


def test_a_question_in_mid_step_leaves_the_trouble_to_the_rollback():
    with start(config_with(stop=NAN)) as run:
        run.register(model=Model())
        for step in run.steps(9):
            run.log_metrics({"train/loss": math.nan if step == 7 else 1.0})
            assert run.should_stop() is None
    assert run.stop is None


def test_replay_tells_where_an_old_log_would_first_have_gone_back():
    rows = (f"{step},{2 + random.Random(step).gauss(0, 0.02) + (step >= 150)}" for step in range(1, 400))
    Path("old.csv").write_text("\n".join(["step,train/loss", *rows]))
    Path("run.yaml").write_text("recover: {when: {type: blowup, monitor: {metric: train/loss, mode: min}}}")
    replayed = replay("old.csv", recover={"when": BLOWUP})
    assert (replayed.stop, replayed.rollbacks) == (None, [])
    assert 100 < replayed.next_rollback.target < 150 < replayed.next_rollback.step
    shown = resultbus("replay", "old.csv", "--config", "run.yaml").out
    assert f"at step {replayed.next_rollback.step}, to the weights of step {replayed.next_rollback.target}" in shown


def test_replay_without_recover_stops_where_the_run_went_back():
    train(config_with(), 30, {18: math.nan})
    assert replay("run", stop=NAN).stop.step == 18


@pytest.mark.parametrize(
    ("changes", "items", "message"),
    [
        ({"checkpoints": False}, {}, "recover: needs checkpoints"),
        ({"recover": {"when": {"type": "timer", "duration": 5}}}, {}, "recover.when: going back cannot undo"),
        ({"recover": {"when": []}}, {}, "recover.when"),
        (
            {"monitor": VAL, "stop": {"type": "early_stopping", "patience": 2}}
            | {"recover": {"when": {"type": "early_stopping", "patience": 3}}},
            {},
            "recover.when: the early_stopping under `stop` has less patience",
        ),
        ({"recover": {"when": "blowup"}}, {}, "recover.when.0.monitor: missing"),
        ({"recover": {"when": NAN, "lr_factor": 2}}, {}, "recover.lr_factor"),
        ({"recover": {"when": NAN}}, {"model": Model()}, "recover.lr_factor: scales the `lr` of a registered torch"),
        ({}, {"counts": {"tokens": 0}}, "recover: has no weights to go back to"),
        ({}, {"model": Model(), "rest": Saver(print, print)}, "recover.items: missing; 'rest' may hold weights"),
        ({"recover": {"when": NAN, "items": "net"}}, {"model": Model()}, "has 'net', but only model are registered"),
    ],
)
def test_what_could_not_recover_is_refused_before_the_first_step(changes, items, message):
    def begin():
        with start(config_with() | changes) as run:
            run.register(**items)
            next(run.steps(1))

    with pytest.raises(ConfigError, match=message):
        begin()


def harmed_score(step, model):
    return 1 / len(model.steps) + model.harm if step % 10 == 0 else None


@pytest.mark.parametrize("killed_at", [None, 195])
@pytest.mark.parametrize("patience", [{"patience": 1}, {"patience": 3}, {"patience_steps": 20}])
def test_early_stopping_waits_until_blowup_is_sure(patience, killed_at):
    config = config_with(BLOWUP, monitor=VAL, stop={"type": "early_stopping", **patience})
    if killed_at:
        with pytest.raises(Killed):
            train(config, 300, {155: 1.0}, harmed_score, killed_at=killed_at)
    run, model = train(config, 300, {155: 1.0}, harmed_score)
    assert (rollbacks(config), run.stop, model.harm, run.best.step) == ([(215, 150)], None, 0, 300)
    assert_replay_agrees(run, config)


def test_early_stopping_does_not_wait_for_a_rollback_that_has_no_attempt_left():
    config = config_with(BLOWUP, recover={"attempts": 1}, monitor=VAL, stop={"type": "early_stopping", "patience": 3})
    run, _ = train(config, 400, {55: math.nan, 255: 1.0}, harmed_score)
    assert (run.stop.reason, run.stop.step) == ("early_stopping", 280)


def test_a_hard_batch_at_the_end_of_each_epoch_puts_early_stopping_off_only_once():
    config = config_with(BLOWUP, monitor=VAL, stop={"type": "early_stopping", "patience": 3})
    with start(config) as run:
        run.register(model=Model())
        for _ in run.steps(30):
            for loss in [2.0] * 30 + [5.0]:
                run.log_metrics({"train/loss": loss})
            run.log_metrics({"val/loss": 1.0})
    assert (run.stop.reason, run.stop.step) == ("early_stopping", 5)
    assert_replay_agrees(run, config)


@pytest.mark.parametrize("harm", [1.0, math.nan])
def test_replay_follows_a_loop_that_logs_its_loss_after_the_end_of_the_step(harm):
    config, model = config_with(BLOWUP, stop=NAN), Model()
    with start(config) as run:
        run.register(model=model)
        for step in range(301):
            assert not run.end_step(step)
            model.harm += harm if step == 152 else 0
            run.log_metrics({"train/loss": 2 + random.Random(step).gauss(0, 0.02) + model.harm}, step)
    assert (len(rollbacks(config)), model.harm) == (1, 0)
    assert_replay_agrees(run, config)
