"""The stopper `blowup`, on generated curves and on real ones."""

import csv
import json
import math
import random
import re

import pytest

from resultbus.policies import Blowup, replay
from resultbus.trackers import MemoryTracker, SteppedBack
from support import INF, LOSS, NAN, first_stop, kept, quiet_run, train
from support.cli import resultbus
from support.logs import shared, write

OF_BATCHES = {"type": "blowup", "monitor": {"metric": "train/loss", "mode": "min"}}


def noisy(count, level=3.0, noise=0.05, seed=0):
    generator = random.Random(seed)
    return [generator.gauss(level, noise) for _ in range(count)]


def stop_on(values, steps=None, mode="min", **settings):
    return first_stop(lambda tracker: Blowup(tracker, "loss", mode=mode, **settings), values, steps)


def answers(stopper, tracker, values, first_step=1):
    """After each value: the stop, and the earliest onset of any later one."""
    for step, value in enumerate(values, first_step):
        tracker.log_metrics({"loss": value}, step)
        yield stopper(step), stopper.possible_onsets(step).start


def answers_on(values, **settings):
    return list(answers(Blowup(tracker := MemoryTracker(), LOSS, **settings), tracker, values))


JUMP = [*noisy(100), *noisy(100, 4.5)]
SLOW_RISE = [value + max(step - 300, 0) * 0.003 for step, value in enumerate(noisy(900), 1)]


@pytest.mark.parametrize(
    ("mode", "scale", "shift"), [("min", 1, 0), ("max", -1, 5), ("min", 1, -3), ("min", 1, -6), ("min", 1e-12, 0)]
)
def test_a_jump_that_lasts_is_found_at_any_level(mode, scale, shift):
    stop = stop_on([scale * value + shift for value in JUMP], mode=mode)
    assert (stop.step, stop.onset, stop.reason, stop.resumable) == (161, 101, "blowup", False)


def test_the_message_gives_the_figures():
    assert stop_on([0.9] * 20 + [0.1] * 70, mode="max").message == (
        "loss has been getting worse since step 21. It was 0.1 at step 81, against 0.9 ± 0 before."
    )


@pytest.mark.parametrize(("every", "settings", "values"), [(5, {}, 13), (200, {}, 10), (1, {"patience_steps": 0}, 10)])
def test_it_waits_for_ten_values_and_for_its_patience(every, settings, values):
    assert stop_on(JUMP, range(every, 201 * every, every), **settings).step == (100 + values) * every


@pytest.mark.parametrize("place", range(200, 216))
def test_a_jump_is_found_on_a_curve_that_is_still_falling(place):
    values = [value - 0.005 * step + 1.5 * (step >= place) for step, value in enumerate(noisy(300, 4, 0.02), 1)]
    assert stop_on(values).step == place + 60


@pytest.mark.parametrize("place", [24, 40, 45, 60, 75])
def test_the_first_steep_descent_is_not_taken_for_noise(place):
    values = [value + 5 * 0.6**step + (step >= place) for step, value in enumerate(noisy(200, 0.3, 0.03), 1)]
    assert stop_on(values).step == place + 60


def test_the_onset_of_a_slow_rise_is_not_late():
    stop = stop_on(SLOW_RISE)
    assert 200 < stop.onset <= 301
    assert stop.step < 600


def test_a_nan_at_the_end_of_a_rise_has_the_onset_of_the_rise():
    stop = stop_on([*SLOW_RISE[:420], NAN])
    assert (stop.step, stop.onset <= 301) == (421, True)
    assert stop.message == f"loss was nan at step 421. The trouble began at step {stop.onset}."


def wandering(count):
    height = 0
    for step, push in enumerate(noisy(count, 0, 0.025, seed=1)):
        height = 0.99 * height + push * min(step / 2000, 1)
        yield 3 + height


HEALTHY = {
    "a spike of 60 steps": [*noisy(100), *[30] * 60, *noisy(100)],
    "many spikes": [*noisy(100), *([9] * 20 + noisy(30)) * 10],
    "constant": [2.0] * 300,
    "zero": [0.0] * 300,
    "one digit up": [2.0] * 200 + [2.1] * 200,
    "rounded, and for a while at zero": [0.0, 0.01] * 50 + [0.0] * 200 + [0.01] * 200,
    "zero at first": [0.0] * 20 + noisy(1000, 0, 1),
    "falling to zero": [math.exp(value - step / 100) for step, value in enumerate(noisy(2000, 0, 1))],
    "slow noise that it has had time to learn": list(wandering(5000)),
    "few values": [1, 100, 10000],
    "huge": [1.7e308, -1.7e308, 1.7e308] * 100,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_goes_on(name):
    assert stop_on(HEALTHY[name]) is None


@pytest.mark.parametrize(
    ("values", "settings", "step", "onset"),
    [
        ([NAN], {}, 1, 1),
        ([3, -INF], {}, 2, 2),
        ([*noisy(100), INF], {}, 101, 101),
        ([NAN, 3, NAN], {"min_steps": 2}, 3, 3),
        ([3, NAN, NAN, 3, 3, NAN, INF, NAN], {"tolerate_non_finite": 2}, 8, 6),
    ],
)
def test_a_value_that_is_not_finite_stops_it_at_once(values, settings, step, onset):
    stop = stop_on(values, **settings)
    assert (stop.step, stop.onset) == (step, onset)


def test_it_says_stop_until_the_curve_is_back_and_then_finds_the_next():
    stops = [stop for stop, _ in answers_on([*noisy(100), *noisy(3000, 4.5), *JUMP])]
    assert {stop and stop.onset for stop in stops[160:3100]} == {101}
    assert not any(stops[3110:3260])
    assert stops[3260].onset == 3201


@pytest.mark.parametrize("values", [JUMP, SLOW_RISE, [3, 2, NAN], [*wandering(600), *[9] * 70]])
def test_no_stop_names_an_onset_that_was_ruled_out(values):
    stops, earliest = zip(*answers_on(values), strict=True)
    assert list(earliest) == sorted(earliest)
    assert stops[-1].onset >= earliest[-1]


def test_the_earliest_onset_keeps_up_even_with_a_curve_that_rises_too_slowly_to_tell():
    lags = [step - earliest for step, (_, earliest) in enumerate(answers_on(noisy(3000)), 1)]
    assert max(lags) < 400
    stop, earliest = answers_on([3 + step * 1e-5 for step in range(5000)])[-1]
    assert (stop, earliest > 2800) == (None, True)


@pytest.mark.parametrize("count", [150, 4500])
def test_values_that_are_taken_back_leave_no_trace(count):
    def later_answers(trouble):
        stopper = Blowup(tracker := MemoryTracker(), LOSS)
        list(answers(stopper, tracker, [*noisy(count), *trouble]))
        tracker.emit(SteppedBack(count + 1))
        return list(answers(stopper, tracker, JUMP, first_step=count + 5000))

    expected = later_answers([])
    assert later_answers(noisy(50, 1)) == later_answers([*noisy(4000, 1), NAN]) == expected
    assert expected[-1][0].onset == count + 5100


def test_it_goes_on_from_its_state_with_several_values_in_a_step():
    def log(tracker, values, step):
        for value in values:
            tracker.log_metrics({"loss": value}, step)

    old, new = Blowup(before := MemoryTracker(), LOSS), Blowup(after := MemoryTracker(), LOSS)
    log(before, JUMP[:100], 1)
    log(before, JUMP[100:150], 2)
    new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert new(2) is None
    log(after, JUMP[150:], 3)
    assert new(3).onset == 2


def batch_losses(epoch):
    return noisy(100, 3 if epoch < 4 else 6, seed=epoch)


def test_each_batch_of_an_epoch_is_judged_and_the_loss_does_not_become_the_monitor():
    run, _ = quiet_run(monitor=None, stop=OF_BATCHES, trackers=["journal"])
    with run:
        for epoch in run.steps(9):
            for loss in batch_losses(epoch):
                run.log_metrics({"train/loss": loss})
    assert (run.stop.step, run.best) == (4, None)
    assert "since step 4." in run.stop.message
    stop = replay(run.dir, stop=OF_BATCHES).stop
    assert (stop.step, stop.onset, stop.message) == (4, 4, run.stop.message)


@pytest.mark.parametrize("charted_at", [lambda _, __: None, lambda epoch, batch: 100 * epoch + batch])
def test_in_a_loop_of_ones_own_the_onset_is_a_step_of_that_loop(charted_at):
    run, _ = quiet_run(monitor=None, stop=OF_BATCHES, trackers=["journal"])
    with run:
        for epoch in range(1, 9):
            for batch, loss in enumerate(batch_losses(epoch)):
                run.log_metrics({"train/loss": loss}, charted_at(epoch, batch))
            run.end_step(epoch)
            if run.stop:
                break
    assert (run.stop.step, re.findall(r"step (\d+)", run.stop.message)) == (4, ["4", "4"])
    assert replay(run.dir, stop=OF_BATCHES).stop.message == run.stop.message


def test_one_nan_among_an_epochs_batches_keeps_it_from_being_saved():
    stop = OF_BATCHES | {"check_every": 3}
    run, _ = quiet_run(monitor=None, stop=stop, checkpoints={"save": {"type": "every", "frequency": 1}})
    with run:
        for epoch in run.steps(2):
            for loss in [NAN if epoch == 2 else 3, *noisy(100)]:
                run.log_metrics({"train/loss": loss})
    assert (run.stop.reason, kept(run)) == ("blowup", [1])


def test_a_run_that_blew_up_is_not_saved_and_does_not_train_on_when_it_is_requeued():
    config = {"dir": "run", "resume": True, "trackers": ["journal"], "stop": "blowup"}
    run, _ = train(JUMP, **config)
    assert (run.stop.step, run.stop.reason, max(kept(run)) <= 100) == (161, "blowup", True)
    again, model = train(noisy(200), **config)
    assert (again.stop.reason, model.saves, model.weights <= 100) == ("blowup", [], True)


@pytest.mark.parametrize("stop", ["blowup", {"type": "any", "of": ["blowup"]}])
@pytest.mark.parametrize("values", [[*noisy(300), *noisy(100, 4.5)], SLOW_RISE])
def test_the_saves_during_a_rise_do_not_push_out_the_last_checkpoint_before_it(stop, values):
    config = {"stop": stop, "checkpoints": {"save": {"type": "every", "frequency": 20}, "keep": "last"}}
    run, _ = train([value - (step == 20) for step, value in enumerate(values, 1)], trackers=["journal"], **config)
    assert any(100 < step <= 300 for step in kept(run))
    assert len(kept(run)) <= 8  # Those under suspicion are thinned.
    assert replay(run.dir, monitor=LOSS, **config).kept_checkpoints == kept(run)


def test_the_commands_have_a_flag_for_it():
    write("log.csv", "step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(JUMP, 1)))
    flags = ["--monitor", "loss", "--mode", "min", "--blowup"]
    assert json.loads(resultbus("replay", "log.csv", *flags, "--json").out)["stop_step"] == 161
    watched = resultbus("watch", "log.csv", *flags, "--stop-file", "STOP")
    assert "stop at step 161; blowup" in watched.out + watched.err


def real_curve(name):
    rows = list(csv.DictReader((shared("spikes") / f"{name}.csv").read_text().splitlines()))
    return [float(row["loss"]) for row in rows], [int(row["step"]) for row in rows]


LANGUAGE_MODELS = ["mixtral_a", "mixtral_b", "bert", "gpt2_1b_noisy", "gpt2_llmc"]


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, "resnet_cifar", "ebm_mnist"])
def test_a_real_curve_that_is_healthy_or_has_brief_spikes_goes_on(name):
    assert stop_on(*real_curve(name)) is None


@pytest.mark.parametrize(("name", "step", "onset"), [("tinystories_nan", 430, 430), ("golf_lasting", 105600, 103800)])
def test_real_trouble_is_found(name, step, onset):
    stop = stop_on(*real_curve(name))
    assert (stop.step, stop.onset) == (step, onset)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.parametrize("over", [1, 500])
def test_a_rise_of_a_half_that_is_added_to_a_real_curve_is_found(name, over):
    values, steps = real_curve(name)
    risen = [value * (1 + min(max(index - 1999, 0) / over, 1) / 2) for index, value in enumerate(values[:2600])]
    stop = stop_on(risen, steps[:2600])
    assert stop.onset <= steps[2000] < stop.step
