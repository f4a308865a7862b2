import json
import math
import re
from bisect import bisect_right
from pathlib import Path

import numpy as np
import pytest

from resultbus.listeners import MetricSelection
from resultbus.policies import TuningError, replay, tune
from resultbus.policies.tuning.choosing import Judge
from resultbus.policies.tuning.inputs import Curve
from resultbus.policies.tuning.search import Rule, Search
from resultbus.trackers import ConfigError
from resultbus.training.config.files import parse_yaml
from support import LOSS, NAN, long, run_python, train
from support.browser import opened
from support.cli import resultbus
from support.families import TAKE_OFFS, late_starters
from support.logs import append, losses_csv, write

pytestmark = pytest.mark.heavy

LENGTH = 60


def overfitting(count, seed=0):
    """Losses that turn upwards somewhere in the first half."""
    rng, steps = np.random.default_rng(seed), np.arange(LENGTH)
    turn = rng.uniform(8, 30, (count, 1))
    return (
        1
        + 3 * np.maximum(1 - steps / turn, 0) ** 2
        + 0.01 * np.maximum(steps - turn, 0)
        + rng.normal(0, 0.005, (count, LENGTH))
    )


def late_jump(count, seed=0):
    """Losses that stall, and fall when the learning rate drops at step 40."""
    rng = np.random.default_rng(seed)
    return rng.uniform(1.9, 2.1, (count, 1)) - (np.arange(LENGTH) >= 40) + rng.normal(0, 0.003, (count, LENGTH))


def on_new_runs(stop, runs):
    """The share of training that `stop` uses, and its mean regret, by `replay`."""
    results = [replay(losses_csv(run), monitor=LOSS, stop=stop, checkpoints=False) for run in runs]
    used = np.mean([1 - result.steps_saved / LENGTH for result in results])
    return used, np.mean([result.given_up for result in results]) / np.median(runs.min(axis=1))


@pytest.mark.parametrize(("kind", "most_used"), [(overfitting, 0.4), (late_jump, 0.75)])
def test_the_rule_does_on_new_runs_what_was_expected_of_it(kind, most_used):
    tuning = tune(kind(50), LOSS)
    used, regret = on_new_runs(tuning.stop, kind(100, seed=1))
    assert (used < most_used, regret < 0.012, tuning.mean_regret <= 0.01) == (True, True, True)
    assert 1 - used == pytest.approx(tuning.training_saved, abs=0.04)
    assert tuning.mean_regret_interval[0] <= tuning.mean_regret <= tuning.mean_regret_interval[1] <= tuning.worst_regret
    assert [other.max_regret for other in tuning.trade_off] == [0.0025, 0.005, 0.01, 0.02, 0.04]
    assert tuning.trade_off[0].training_saved <= tuning.training_saved <= tuning.trade_off[-1].training_saved


def test_a_slow_starter_that_the_runs_did_not_show_is_not_stopped_while_it_sits_at_chance():
    runs = overfitting(50)
    slow = np.concatenate([np.full(10, runs[0, 0]), runs[runs.argmin(axis=1).argmin()][:-10]])
    assert on_new_runs(tune(runs, LOSS).stop, slow[None, :])[1] < 0.05


@pytest.mark.parametrize(("kind", "count"), [("thinning out", 350), *(long(kind, 974) for kind in TAKE_OFFS)])
def test_a_take_off_later_than_any_that_was_seen_is_reckoned_with(kind, count):
    runs, regrets, covered = late_starters(kind, count, length=LENGTH), [], 0
    for seed in range(10):
        known, new = np.split(np.random.default_rng(seed).permutation(runs), [50])
        selection = MetricSelection("accuracy", mode="max")
        curves = [Curve("", range(1, LENGTH + 1), run) for run in (*known, *new)]
        search = Search(curves[:50], selection, also=curves[50:])
        rule, expected = Judge(search, 0.01).within(0.01)
        regrets.append(search.outcome(rule)[1][-len(new) :].mean() / np.median(new.max(axis=1)))
        covered += expected.mean_regret_interval[0] <= regrets[-1] <= expected.mean_regret_interval[1]
    assert (np.mean(regrets) <= 0.012, covered >= 8) == (True, True), (regrets, covered)


@pytest.mark.parametrize(("failing", "is_noted"), [(0.3, False), (0.7, True)])
def test_it_says_when_the_median_best_is_that_of_a_failure(failing, is_noted):
    notes = tune(late_starters("thinning out", 50, failing, LENGTH), "accuracy", mode="max").notes
    assert any("poor scale" in note for note in notes) is is_noted


def test_runs_that_gain_to_the_end_are_not_stopped():
    runs = np.random.default_rng(0).uniform(1, 2, (30, 1)) * np.linspace(30, 1, LENGTH)
    tuning = tune(runs, "loss", mode="min")
    assert (tuning.stop, tuning.training_saved, tuning.worst_regret) == ([], 0, 0)


def test_higher_is_better_gives_the_mirrored_rule_and_the_unit_does_not_matter():
    saved = tune(runs := overfitting(30), LOSS).training_saved
    for other, mode in ((-runs, "max"), (1000 * runs, "min")):
        assert tune(other, "loss", mode=mode).training_saved == pytest.approx(saved)


def as_table(name, values, rng):
    return Curve(losses_csv(values, name, first=0), range(len(values)), values)


def as_journal(name, values, rng):
    """A live run with uneven gaps between its evaluations, in which the stoppers are asked too."""
    steps = np.cumsum(rng.integers(1, 5, len(values))).tolist()
    run, _ = train(
        [dict(zip(steps, values, strict=True)).get(step + 1) for step in range(steps[-1])], checkpoints=False
    )
    return Curve(run.dir, steps, values)


@pytest.mark.parametrize(("mode", "as_log"), [("min", as_table), ("max", as_journal)])
def test_the_arrays_stop_where_replay_stops_for_every_kind_of_rule(mode, as_log):
    rng, runs = np.random.default_rng(0), []
    for number in range(6):
        length = rng.integers(8, 25)
        values = np.round(rng.normal(0, 0.3, length) + np.linspace(2, -1, length) * (1 if mode == "min" else -1), 1)
        values[rng.integers(length, size=number % 3)] = [NAN, math.inf][: number % 3]
        runs.append(as_log(f"{number}.csv", values.tolist(), rng))
    search, kinds = Search(runs, selection := MetricSelection("loss", mode=mode)), set()
    for trigger in [*range(0, 60, 4), *rng.integers(len(search.trigger_stops), size=250).tolist()]:
        limit = int(rng.integers(len(search.limit_stops))) * (trigger % 2)
        stop = search.entries(rule := Rule(trigger, limit, on_divergence=trigger % 7 == 0))
        kinds |= set(re.findall(r"\w+", json.dumps(stop)))
        for run, index, loss in zip(runs, search.stops(rule), search.outcome(rule)[1], strict=False):
            replayed = replay(run.name, monitor=selection, stop=stop, checkpoints=False)
            assert bisect_right(run.steps, replayed.last_step - replayed.steps_saved) == index + 1, stop
            assert replayed.given_up in (None, loss)
    assert kinds >= {"target", "all", "min_delta", "min_relative_delta", "min_steps", "max_steps", "divergence"}
    assert kinds >= {"mean", "median", "ema"}


@pytest.mark.parametrize("gap", [1, 3])
def test_a_rule_from_logs_that_count_from_zero_does_not_stop_a_live_run_short_of_a_drop(gap):
    runs = late_jump(30) + np.linspace(0, 3, 30)[:, None]
    tuning = tune([{gap * number - 1: value for number, value in enumerate(run, 1)} for run in runs], LOSS)
    assert "count from 0" in tuning.notes[0]
    for run in runs[:10]:
        live, _ = train([step for value in run for step in [*[None] * (gap - 1), value]], stop=tuning.stop)
        assert (live.best.value < run[0] - 0.9, live.stop.step < 45 * gap) == (True, True)


def test_a_sweep_with_crashes_and_restarts_is_tuned_on_the_rest():
    logs = [losses_csv(run, f"{number}.csv") for number, run in enumerate(overfitting(33))]
    append(logs[0], "".join(f"{step},1.0{step}\n" for step in range(1, 20)))
    append(logs[1], "59,3\n60,3\n")
    tuning = tune([*logs, write("empty.csv", ""), write("crashed.csv", "epoch,lr\n1,1\n")], LOSS)
    assert (tuning.runs, [note.partition(":")[0] for note in tuning.notes[:3]]) == (
        32,
        [
            "Left out 1 that go back to an earlier step, which replaces most of their values",
            "Left out 2 that cannot be read",
            "1 repeat steps, of which the last values count (see `replay`)",
        ],
    )


@pytest.mark.parametrize(
    ("runs", "note"),
    [
        (-overfitting(30), "Check that the mode 'min' is right"),
        (overfitting(30) + 1000, "gives up much of what the runs learn"),
        ([*overfitting(10), *([3, 2 + n / 99, NAN] for n in range(20))], "Most runs end in NaN"),
    ],
)
def test_a_rule_that_is_probably_not_what_was_wanted_comes_with_a_note(runs, note):
    assert note in " ".join(tune(runs, LOSS).notes)


def test_nearly_half_of_the_runs_at_zero_or_huge_values_do_no_harm():
    runs = 5 - overfitting(40)
    for changed, value in ((np.s_[20, :3], -1e60), (np.s_[:19], 0)):
        odd = runs.copy()
        odd[changed] = value
        with np.errstate(all="raise", under="ignore"):
            assert tune(odd, "accuracy", mode="max").training_saved > 0.5


def test_the_worst_regret_covers_the_printed_rule_on_the_runs_that_were_given():
    runs = overfitting(8, seed=2)
    tuning = tune(dict(zip("abcdefgh", runs, strict=True)), LOSS)
    own = [replay(losses_csv(run), monitor=LOSS, stop=tuning.stop).given_up for run in runs]
    assert tuning.worst_regret >= max(own) / np.median(runs.min(axis=1)) - 1e-12


def test_runs_that_go_to_nan_for_good_add_a_stopper_and_those_without_a_value_are_left_out():
    runs = overfitting(30)
    runs[:5, 3:], runs[5] = NAN, NAN
    tuning = tune(runs, LOSS)
    assert (tuning.stop[-1], tuning.runs) == ({"type": "divergence"}, 29)
    assert tuning.notes[0] == "Left out 1 that have no finite value: run 5"
    runs[6, 2] = NAN
    assert {"type": "divergence"} not in tune(runs, LOSS).stop


def test_runs_that_were_cut_short_or_copied_are_left_out_and_unequal_lengths_are_noted():
    runs = list(late_jump(30))
    stopped, _ = train(runs[0].tolist(), stop={"type": "early_stopping", "patience": 2})
    tuning = tune([*runs, *late_jump(2, seed=1)[:, :20], runs[1], stopped.dir], LOSS)
    assert (tuning.stop, tuning.runs) == (tune(runs, LOSS).stop, 30)
    assert [note.partition(":")[0] for note in tuning.notes[:3]] == [
        "Left out 1 that were stopped early, and so hide what came next",
        "Left out 1 that repeat another",
        "Left out 2 that end well before the usual step 60, and so look cut short",
    ]
    unequal = [
        {10 * step: value for step, value in enumerate(run[: 35 + 25 * (n % 2)], 1)}
        for n, run in enumerate(overfitting(30))
    ]
    assert tune(unequal, LOSS).notes[0].startswith("The runs end between step 350 and 600")


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (overfitting(4), "tuning needs at least 5 runs that ran to their end, and there are 4"),
        ([[1, 2]] * 9, "there are 0. Left out 9 that have fewer than 3 evaluations"),
        ([run[: run.argmin() + 6] for run in overfitting(20)], "20 of the 20 runs end 5 evaluations after their best"),
        ([run[: run.argmin() + 9] for run in late_jump(20) + np.linspace(0, 0.05, LENGTH)], "end 8 evaluations after"),
        ([np.where(np.arange(LENGTH) < run.argmin() + 6, run, NAN) for run in overfitting(20)], "end 5 evaluations"),
        ([[n + 1, 0, 0] for n in range(9)], "the median best is 0"),
    ],
)
def test_runs_that_cannot_tell_get_a_clear_message(runs, message):
    with pytest.raises(TuningError, match=message):
        tune(runs, LOSS)


def test_few_runs_are_called_few_and_bad_arguments_are_refused():
    assert tune(overfitting(6), LOSS).notes[0].startswith("6 runs are few")
    with pytest.raises(ConfigError, match=r"^max_regret: should be less than 1"):
        tune(overfitting(6), LOSS, max_regret=5)
    with pytest.raises(ConfigError, match=r"^runs.0: expected a log, or a run's values"):
        tune([1.5, 2.5], LOSS)
    with pytest.raises(ConfigError, match="step must be a whole number"):
        tune([{0.5: 1}], LOSS)
    assert [other.max_regret for other in tune(overfitting(6), LOSS, max_regret=0.5).trade_off] == [0.125, 0.25, 0.5]
    with pytest.raises(ConfigError, match="the search chooses `smooth`"):
        tune(overfitting(6), LOSS | {"smooth": {"mean": 2}})


def test_numpy_is_needed_only_to_tune():
    script = """
        import sys
        sys.modules["numpy"] = None
        import resultbus.cli.replay, resultbus.cli.tune
        resultbus.policies.tune([[3, 2, n] for n in range(9)], "loss", mode="min")
    """
    assert 'pip install "resultbus[tune]"' in run_python(script, returncode=1).stderr


FLAGS = ["--monitor", "loss", "--mode", "min"]


def test_the_command_prints_a_config_that_stops_a_live_run_as_it_stops_a_replay():
    runs = overfitting(30)
    logs = [losses_csv(run, f"<b>{number}.csv") for number, run in enumerate(runs)]
    out = resultbus("tune", *logs, *FLAGS, "-o", "tune.html").out
    answer = json.loads(resultbus("tune", *logs, *FLAGS, "--json").out)
    assert parse_yaml(out) == {"monitor": LOSS, "stop": answer["stop"]}
    assert f"Training saved  {answer['training_saved']:.1%} (90% sure:" in out
    assert "0.01 (chosen)" in out
    Path("tuned.yaml").write_text(out)
    replayed = json.loads(resultbus("replay", logs[0], "--config", "tuned.yaml", "--json").out)
    assert train(runs[0].tolist(), **parse_yaml(out))[0].stop.step == replayed["stop_step"] < LENGTH

    page = opened("tune.html")
    (line, chosen), curves = page["charts"]
    assert line["y"] == pytest.approx([100 * other["training_saved"] for other in answer["trade_off"]])
    assert (chosen["symbol"], chosen["x"]) == ("star", pytest.approx([100 * answer["mean_regret"]]))
    assert (len(curves), parse_yaml(page["code"][0]), page["elements"]) == (60, parse_yaml(out), 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (FLAGS, "tuning needs at least 5 runs"),
        ([], "--monitor: missing"),
        ([*FLAGS, "--max-regret", 1], "--max-regret: expected a share"),
        (["--monitor", "los", "--mode", "min"], "log.csv: has no metric 'los'"),
    ],
)
def test_the_command_exits_2_on_bad_input(flags, message):
    assert resultbus("tune", losses_csv([3, 2, 1]), *flags, status=2).err.startswith(f"resultbus: {message}")
