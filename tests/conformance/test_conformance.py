"""Every framework, on every shape of model that it can train. Each job runs in a process of its own."""

import functools
import os
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

from conformance import jobs
from conformance.subject import BOOSTERS, MEETS, SHAPES, WRAPPED, Script
from resultbus.trackers import AlertRaised, CheckpointDeleted, RunStopped
from resultbus.trackers.journal.format import read_journal
from resultbus.trackers.journal.state import RunState
from resultbus.training import export_weights, reopen, restore
from resultbus.training.frameworks.finding import FRAMEWORKS
from resultbus.training.verifying import verify
from support import long
from support.processes import KilledError, NewProcesses

pytestmark = pytest.mark.heavy

CASES = [(framework, shape) for framework, shapes in SHAPES.items() for shape in shapes]
each_model = pytest.mark.parametrize(("framework", "shape"), CASES)
each_framework = pytest.mark.parametrize("framework", SHAPES)
EACH_EPOCH = {"save": {"type": "every", "frequency": 1}, "keep": ["best", "last"]}
ALERTS = {"alert": {"type": "early_stopping", "patience": 1}}


@pytest.fixture(scope="module")
def in_new_process():
    """Calls a function of `jobs`, whose first argument is the framework."""
    processes = {}

    def call(function, framework, *arguments, **keywords):
        if framework not in processes:
            processes[framework] = NewProcesses("conformance.jobs", f"conformance.subjects.{framework}")
        return processes[framework].call(function, framework, *arguments, **keywords)

    yield call
    for each in processes.values():
        each.close()


@pytest.fixture
def train(in_new_process):
    return functools.partial(in_new_process, jobs.train)


class Unbroken(NamedTuple):
    folder: Path
    outcome: jobs.Outcome


@pytest.fixture(scope="module")
def unbroken(in_new_process, tmp_path_factory):
    """Gives the run that nothing disturbs. It is best after epoch 4, and stops after epoch 7."""

    @functools.cache
    def run(framework, shape):
        folder = tmp_path_factory.mktemp("unbroken") / "run"
        return Unbroken(folder, in_new_process(jobs.train, framework, shape, Script(), dir=os.fspath(folder), **ALERTS))

    return run


def test_every_framework_is_in_the_suite():
    assert sorted(SHAPES) == sorted(FRAMEWORKS)


@each_model
def test_the_best_weights_come_back_bit_for_bit(unbroken, framework, shape):
    outcome = unbroken(framework, shape).outcome
    assert (outcome.best, outcome.stop, outcome.warnings) == ((4, 2), (7, "early_stopping"), [])
    assert len(set(outcome.after.values())) == 7, "each epoch changes the weights"
    assert outcome.restored == {epoch: outcome.after[epoch] for epoch in (4, 5, 7)}
    assert outcome.restored_best == outcome.after[4]


@each_framework
def test_an_alert_tells_of_each_episode(unbroken, framework):
    events = list(read_journal(unbroken(framework, "plain").folder))
    last_step = next(event.step for event in events if type(event) is RunStopped)
    assert [7 * event.step / last_step for event in events if type(event) is AlertRaised] == [3, 5]


@each_model
def test_the_best_weights_come_back_in_another_process(unbroken, in_new_process, framework, shape):
    folder, outcome = unbroken(framework, shape)
    before, after = in_new_process(jobs.load_best, framework, shape, folder)
    assert before != after == outcome.after[4]


@pytest.mark.parametrize(("framework", "shape"), [case for case in CASES if case[1] in WRAPPED])
def test_weights_load_with_a_wrapper_and_without(unbroken, in_new_process, framework, shape):
    for saved, loaded in [(shape, "plain"), ("plain", shape)]:
        folder, outcome = unbroken(framework, saved)
        assert in_new_process(jobs.load_best, framework, loaded, folder)[1] == outcome.after[4], f"into {loaded}"


@each_model
def test_a_kill_and_a_resume_equal_an_unbroken_run(unbroken, train, framework, shape):
    expected = unbroken(framework, shape).outcome
    with pytest.raises(KilledError):
        train(framework, shape, Script(killed_in=4))  # The newest checkpoint is that of epoch 3.
    resumed = train(framework, shape, Script(), seed=1)
    assert resumed.after == {epoch: expected.after[epoch] for epoch in (4, 5, 6, 7)}
    assert (resumed.best, resumed.stop, resumed.warnings) == (expected.best, expected.stop, [])
    assert resumed.restored == expected.restored


@each_model
def test_fine_tuning_from_a_checkpoint_takes_its_weights_and_keeps_the_new_settings(unbroken, train, framework, shape):
    source = os.fspath(restore(unbroken(framework, shape).folder).path)
    scores, slowly = (
        tuple(range(20, 0, -1)),
        {"seed": 1, "stop": {"type": "early_stopping", "min_delta": 99, "patience": 1}},
    )

    def final(folder, learning_rate, **how):
        script = Script(scores, learning_rate, has_weights="weights_from" in how)
        outcome = train(framework, shape, script, dir=folder, **slowly, **how)
        assert (len(outcome.after), outcome.warnings) == (2, [])
        return outcome.final

    # A new optimizer on the same weights. The old one's state or learning rate would give another result.
    by_hand = final("by hand", 0.001, weights_from=source)
    assert final("tuned", 0.001, from_checkpoint=source) == by_hand
    if shape == "plain":
        assert final("faster", 0.002, from_checkpoint=source) != by_hand


@pytest.mark.parametrize(
    ("framework", "shape"),
    [case if case[1] in ("plain", "ddp", "estimator", "lora") else long(*case) for case in CASES],
)
def test_a_nan_stops_the_run_and_keeps_the_good_checkpoints(in_new_process, train, framework, shape):
    _, loss_keys = in_new_process(jobs.keys_of, framework)
    for number, key in enumerate(loss_keys):
        config = {"dir": f"run{number}", "monitor": key, "stop": "divergence", "checkpoints": EACH_EPOCH}
        outcome = train(framework, shape, Script(nan_from=4), **config)
        if outcome.error is None:
            assert (outcome.stop[1], outcome.warnings) == ("divergence", []), key
            assert 3 < outcome.stop[0] <= 4, key
            assert not outcome.final.are_finite, key
        assert outcome.best[0] <= 3 == max(outcome.restored), key
        assert all(weights.are_finite for weights in [outcome.restored_best, *outcome.restored.values()]), key


@each_framework
def test_a_monitored_key_that_is_missing_is_reported_at_the_first_evaluation(in_new_process, train, framework):
    score_key, _ = in_new_process(jobs.keys_of, framework)
    epochs, message = train(framework, "plain", Script((3.0, 2.0, 1.0)), monitor="accuracy").warnings[0]
    assert epochs == 1
    assert "'accuracy' has not been logged" in message
    assert repr(score_key) in message


@each_framework
def test_a_monitored_value_that_is_no_number_is_refused_at_the_first_evaluation(train, framework):
    outcome = train(framework, "plain", Script((np.array([0.5, 0.25, 1.0]),) * 3))
    assert outcome.error is not None
    assert len(outcome.after) <= 1
    if "monitored metric" in outcome.error:  # Or else the framework has refused the value before we could see it.
        assert "not a number" in outcome.error
        assert list(outcome.restored) == [1]


@each_framework
def test_a_stopped_run_trains_no_further_when_it_is_requeued(train, framework):
    first = train(framework, "plain", Script())
    again = train(framework, "plain", Script(), seed=1)
    assert (again.stop, again.best, again.restored) == (first.stop, first.best, first.restored)
    assert (again.final, again.warnings) == (first.final, [])


@each_framework
def test_training_again_after_the_stop_is_refused_and_leaves_the_weights_alone(train, framework):
    outcome = train(framework, "plain", Script(), again=True)
    assert outcome.final == outcome.before == outcome.restored[4 if framework == "lightgbm" else 7]
    assert "second fit" in outcome.error


def each_with(feature):
    # The oldest transformers' stopper insists on `load_best_model_at_end`, which a run refuses.
    lacks_it = feature in ("own_stopper", "own_best") and metadata.version("transformers").startswith("4.46")
    return pytest.mark.parametrize(
        "framework", [name for name in MEETS[feature] if not (lacks_it and name == "transformers")]
    )


@each_with("averaging")
def test_the_best_checkpoint_has_the_averaged_weights_that_were_scored(in_new_process, train, framework):
    key = in_new_process(jobs.keys_of, framework)[1][-1]
    outcome = train(framework, "plain", Script(averaging=True), monitor=key)
    assert outcome.restored_best != outcome.after[outcome.best[0]]
    assert in_new_process(jobs.score_of_best, framework, Path("run").absolute()) == pytest.approx(outcome.best[1])


@pytest.mark.parametrize(
    ("feature", "framework"), [(one, name) for one in ("averaging", "plateau") for name in MEETS[one]]
)
def test_a_resume_equals_an_unbroken_run_with_averaging_and_on_a_plateau(unbroken, train, feature, framework):
    expected = train(framework, "plain", Script(**{feature: True}), dir="unbroken")
    assert expected.restored != unbroken(framework, "plain").outcome.restored
    with pytest.raises(KilledError):  # One evaluation after the best.
        train(framework, "plain", Script(killed_in=6, **{feature: True}))
    resumed = train(framework, "plain", Script(**{feature: True}), seed=1)
    assert resumed.after == {epoch: expected.after[epoch] for epoch in (6, 7)}
    assert (resumed.restored, resumed.final) == (expected.restored, expected.final)


@each_with("own_stopper")
def test_the_frameworks_own_stopper_keeps_its_count_and_its_stop(train, framework):
    job = functools.partial(train, framework, "plain", stop=[], checkpoints=EACH_EPOCH)
    expected = job(Script(own_stopper=2), dir="unbroken")
    assert list(expected.after) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(KilledError):
        job(Script(own_stopper=2, killed_in=6))
    resumed = job(Script(own_stopper=2), seed=1)
    assert (resumed.after, resumed.final, resumed.warnings) == ({6: expected.after[6]}, expected.final, [])
    again = job(Script(own_stopper=2), seed=1)
    assert (again.restored, again.final, loops_in_run()) == (expected.restored, expected.final, 2)


@each_with("own_best")
def test_the_frameworks_own_best_is_the_runs(in_new_process, framework):
    after, best, theirs = in_new_process(jobs.own_best, framework, Script(own_stopper=2))
    assert (best, theirs) == (4, after[4])


@each_with("one_line")
def test_a_crash_and_a_pruning_leave_the_true_status_at_once(in_new_process, framework):
    from optuna import TrialPruned

    scripts = [Script(THREE, raises=(2, error)) for error in (MemoryError, TrialPruned, KeyboardInterrupt)]
    assert in_new_process(jobs.sweep, framework, [*scripts, Script(THREE)]) == [
        ("failed", None, []),
        ("finished", "pruned", []),
        ("killed", None, []),
        ("finished", None, []),
    ]


def state_of_run():
    return RunState.read(Path("run/journal.jsonl"))


def loops_in_run():
    return Path("run/journal.jsonl").read_text().count('"loop_started"')


@pytest.fixture
def fit(in_new_process):
    return functools.partial(in_new_process, jobs.fit)


THREE, FIVE = (3.0, 2.0, 1.0), (3.0, 2.0, 1.0, 1.0, 1.0)
# LightGBM cannot be called with no round to train.
each_that_can_idle = pytest.mark.parametrize("framework", [name for name in SHAPES if name != "lightgbm"])


@each_framework
def test_other_settings_are_refused_and_a_longer_training_is_not(fit, framework):
    fit(framework, Script(THREE))
    before = state_of_run()
    for scores in [FIVE] if framework == "lightgbm" else [THREE, FIVE]:
        refusal = fit(framework, Script(scores, learning_rate=0.25))
        assert re.search(r"(lr|learning_rate) was '?0\.05\d*'?, and is now '?0\.25", refusal)
    after = state_of_run()
    assert (after.status, after.params, after.experiment) == ("finished", before.params, before.experiment)
    assert fit(framework, Script(FIVE)) == [4, 5]


@each_framework
def test_a_new_learning_rate_that_is_allowed_takes_effect(unbroken, train, framework):
    with pytest.raises(KilledError):
        train(framework, "plain", Script(killed_in=4))
    outcome = train(framework, "plain", Script(learning_rate=0.25), may_change=["lr"])
    assert (outcome.after[4] != unbroken(framework, "plain").outcome.after[4], outcome.warnings) == (True, [])
    state = state_of_run()
    key = next(key for key in state.params if key.endswith(("lr", "learning_rate")))
    rates = [float(state.params_at(step)[key]) for step in (1, None)]
    assert rates == pytest.approx([0.05, 0.25])


@each_that_can_idle
def test_a_fit_with_nothing_left_finishes_a_run_that_was_killed_after_its_last_save(fit, framework):
    with pytest.raises(KilledError):
        fit(framework, Script(THREE), dies_afterwards=True)
    assert fit(framework, Script(THREE)) == []
    assert (state_of_run().status, loops_in_run()) == ("finished", 1)


@each_that_can_idle
def test_folds_in_one_folder_are_refused(fit, framework):
    assert "second fit" in fit(framework, Script(THREE), times=2)
    assert state_of_run().status == "finished"


@each_framework
def test_a_run_that_was_cleaned_trains_nothing_and_cannot_be_made_longer(fit, framework):
    fit(framework, Script(THREE))
    with reopen("run") as run:
        for step, path in state_of_run().checkpoints.items():
            shutil.rmtree(Path("run", path))
            run.emit(CheckpointDeleted(step, path))
    assert fit(framework, Script(THREE)) == []
    assert "was cleaned away" in fit(framework, Script(FIVE))
    assert (state_of_run().status, loops_in_run()) == ("finished", 1)


FOR_LARGE_MODELS = {"background": True, "keep": {"type": "best", "keep": 2, "items": ["model"]}}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.name != "manifest.json")


@pytest.mark.parametrize(("framework", "shape"), [case for case in CASES if case[1] in ("plain", "peft", "lora")])
def test_background_saves_and_slim_checkpoints_change_no_result(unbroken, train, in_new_process, framework, shape):
    folder, expected = unbroken(framework, shape)
    with pytest.raises(KilledError):
        train(framework, shape, Script(killed_in=6), checkpoints=FOR_LARGE_MODELS)
    resumed = train(framework, shape, Script(), seed=1, checkpoints=FOR_LARGE_MODELS)
    assert (resumed.best, resumed.stop, resumed.warnings) == (expected.best, expected.stop, [])
    assert resumed.restored == expected.restored
    assert in_new_process(jobs.load_best, framework, shape, Path("run").absolute())[1] == expected.after[4]
    assert {finding.verdict for finding in verify(Path("run"))} == {"intact"}
    if framework not in BOOSTERS:  # Its file holds nothing but the trees.
        assert size_of(restore("run").path) < size_of(restore(folder).path) - 200


@pytest.mark.parametrize(
    ("framework", "shape"),
    [case for case in CASES if case[0] not in BOOSTERS and case[1] not in ("peft", "lora", "normalized")],
)
def test_the_best_weights_can_be_had_as_safetensors(unbroken, framework, shape):
    folder, outcome = unbroken(framework, shape)
    export_weights(folder, "best.safetensors")
    found = load_file("best.safetensors")
    assert {array.tobytes() for array in found.values()} == set(outcome.after[4].data)
    assert not [key for key in found if "_orig_mod" in key or key.startswith("module.")]
