"""XGBoost and LightGBM with their own callbacks, their estimators, and the boosters that change earlier trees."""

import pickle
import signal
import time

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.model_selection import cross_val_score

from resultbus.listeners import read_log
from resultbus.trackers import CheckpointSaved, ConfigError, StepError
from resultbus.training import start
from resultbus.training.checkpoints import holding
from resultbus.training.checkpoints.store import CheckpointStore
from resultbus.training.verifying import verify
from support import kept
from support.frameworks import as_if_requeued

pytestmark = pytest.mark.heavy

INPUTS = np.random.default_rng(0).normal(size=(400, 5))
TARGETS = INPUTS[:, 0] + np.random.default_rng(1).normal(size=400)
TRAINING, VALIDATION = (INPUTS[:200], TARGETS[:200]), (INPUTS[200:], TARGETS[200:])
KEYS = {"xgboost": "validation_0/rmse", "lightgbm": "valid_0/rmse"}
PATIENT = {"type": "early_stopping", "patience": 5}
each_library = pytest.mark.parametrize("name", KEYS)


def new_run(name, **config):
    as_if_requeued()
    return start(
        {"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": KEYS[name], "mode": "min"}} | config
    )


def fit(run, name, rounds, others=(), trees=None, **settings):
    callback = run.callback(name)
    settings |= {"n_estimators": rounds, "n_jobs": 1, "learning_rate": 0.1}
    trees, callbacks = trees or callback.resume_path, [*others, callback]
    if name == "xgboost":
        model = xgboost.XGBRegressor(callbacks=callbacks, max_depth=3, **settings)
        return model.fit(*TRAINING, eval_set=[VALIDATION], xgb_model=trees, verbose=False)
    model = lightgbm.LGBMRegressor(metric="rmse", verbose=-1, **settings)
    return model.fit(*TRAINING, eval_set=[VALIDATION], init_model=trees, callbacks=callbacks)


def score(model):
    return pytest.approx(np.sqrt(np.square(model.predict(VALIDATION[0]) - VALIDATION[1]).mean()), rel=1e-5)


def after_round(name, last, act):
    """A callback of the user's own, which calls `act` after the round `last`."""

    class OfXGBoost(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, *_):
            return model.num_boosted_rounds() == last and act()

    def of_lightgbm(env):
        if env.iteration + 1 == last and act():
            raise lightgbm.callback.EarlyStopException(0, env.evaluation_result_list)

    return OfXGBoost() if name == "xgboost" else of_lightgbm


KINDS = [
    ("xgboost", {}),
    ("xgboost", {"booster": "dart", "rate_drop": 0.3}),
    ("lightgbm", {}),
    ("lightgbm", {"boosting_type": "dart", "drop_rate": 0.3}),
]


@pytest.mark.parametrize(("name", "settings"), KINDS)
def test_after_early_stopping_an_estimator_names_the_runs_best_and_predicts_with_it(name, settings):
    with new_run(name, stop=PATIENT) as run:
        model = fit(run, name, 200, **settings)
    assert run.best.step == run.stop.step - 5
    assert run.best.step == (model.best_iteration + 1 if name == "xgboost" else model.best_iteration_)
    assert run.best.value == (model.best_score if name == "xgboost" else model.best_score_["valid_0"]["rmse"])
    assert run.best.value == score(model)
    assert run.best.value == score(pickle.loads(pickle.dumps(model)))


@each_library
@pytest.mark.parametrize("stop", [[], PATIENT])
@pytest.mark.parametrize("rounds", [8, 200])
def test_an_estimators_history_has_the_last_round(name, stop, rounds):
    with new_run(name, stop=stop) as run:
        model = fit(run, name, rounds, early_stopping_rounds=7)
    (history,) = model.evals_result_.values()
    assert len(history["rmse"]) == kept(run)[-1]


def test_an_estimator_resumes_on_a_data_frame_and_its_best_knows_the_categories():
    pd = pytest.importorskip("pandas")

    def frame(inputs, categories):
        signs = pd.Categorical(np.where(inputs[:, 0] > 0, "up", "down"), categories)
        return pd.DataFrame({"noise": inputs[:, 1], "sign": signs})

    training, validation = (frame(inputs, ["up", "down"]) for inputs in (TRAINING[0], VALIDATION[0]))
    for rounds in (2, 20):
        with new_run("xgboost") as run:
            callback = run.callback("xgboost")
            model = xgboost.XGBRegressor(n_estimators=rounds, n_jobs=1, enable_categorical=True, callbacks=[callback])
            model.fit(training, TRAINING[1], eval_set=[(validation, VALIDATION[1])], xgb_model=callback.resume_path)
    assert run.resumed_step < run.best.step < kept(run)[-1] == 22
    run.restore("best")
    if hasattr(xgboost.Booster, "get_categories"):  # From 3.1 on, a booster recodes them.
        validation = frame(VALIDATION[0], ["down", "up"])
    error = np.sqrt(np.square(model.predict(validation) - VALIDATION[1]).mean())
    assert error == pytest.approx(run.best.value, rel=1e-5)


@each_library
def test_a_fit_that_the_users_own_callback_has_ended_is_saved_and_goes_on(name):
    with new_run(name) as run:
        fit(run, name, 9, [after_round(name, 4, lambda: True)], early_stopping_rounds=50)
    with new_run(name) as run:
        fit(run, name, 5, early_stopping_rounds=50)
    assert (run.resumed_step, kept(run)) == (4, [9])


@each_library
def test_a_second_phase_goes_on_after_the_frameworks_own_stop(name):
    with new_run(name) as run:
        first = fit(run, name, 200, early_stopping_rounds=2)
        stopped_at = kept(run)[-1]
        fit(run, name, 2, trees=first.get_booster() if name == "xgboost" else first.booster_, early_stopping_rounds=2)
    assert kept(run)[-1] == stopped_at + 2 < 200


def test_a_second_fold_is_refused_and_not_scored_as_nan():
    with new_run("xgboost") as run:
        model = xgboost.XGBRegressor(n_estimators=3, n_jobs=1, callbacks=[run.callback("xgboost")])
        with pytest.raises(StepError, match="Give each fold, seed or trial a run"):
            cross_val_score(model, *TRAINING, cv=2, params={"eval_set": [VALIDATION], "verbose": False})
        with pytest.raises(ConfigError, match="the callback was pickled"):
            pickle.loads(pickle.dumps(model)).fit(*TRAINING)


@pytest.fixture
def pause(monkeypatch):
    """Sets how long the runs that are started from now on hold a save. It is an hour at first."""

    def set_to(seconds):
        monkeypatch.setattr(holding, "_SHORTEST_PAUSE_SECONDS", seconds)

    monkeypatch.setattr(holding, "_PAUSE_IN_SAVES", 0)
    set_to(3600)
    return set_to


def saves_of(run):
    steps = []
    run.bus.subscribe(lambda event: steps.append(event.step), CheckpointSaved)
    return steps


def contents(run, name):
    """What each checkpoint holds, but for its place in the journal."""
    return {
        each.step: (dict(each.metrics), [file.read_bytes() for file in sorted(each.path.glob(f"{name}/*"))])
        for each in run.checkpoints
    }


def raising(error):
    def act():
        raise error

    return act


HELD = [
    *[(name, settings, {}) for name, settings in KINDS],
    ("xgboost", {"num_parallel_tree": 2, "early_stopping_rounds": 50}, {"keep": {"type": "best", "keep": 3}}),
    ("lightgbm", {"early_stopping_rounds": 50}, {"keep": {"type": "modulo", "divisor": 4}, "background": True}),
]


@pytest.mark.parametrize(("name", "settings", "checkpoints"), HELD)
def test_quick_rounds_write_only_the_checkpoints_that_stay_and_those_are_the_same(pause, name, settings, checkpoints):
    found = []
    for seconds in (3600, 0):
        pause(seconds)
        with new_run(name, dir=f"run{seconds}", stop=PATIENT, checkpoints=checkpoints) as run:
            saves = saves_of(run)
            fit(run, name, 200, **settings)
        assert (saves == kept(run)) == bool(seconds)
        assert {finding.verdict for finding in verify(run.dir)} == {"intact"}
        found.append((run.best_checkpoint.step, contents(run, name)))
    assert found[0] == found[1]


@each_library
@pytest.mark.parametrize("error", [MemoryError(), KeyboardInterrupt(), SystemExit(143)], ids=repr)
def test_a_best_that_is_held_is_written_after_an_exception_and_the_run_resumes_from_it(pause, name, error):
    def draws(last, act=lambda: False):
        return [
            *(after_round(name, each, lambda: np.random.random() > 1) for each in range(last)),
            after_round(name, last, act),
        ]

    np.random.seed(0)
    with new_run(name, dir="unbroken") as unbroken:
        fit(unbroken, name, 60, draws(61))
    expected = np.random.random()
    np.random.seed(0)
    with pytest.raises(type(error)), new_run(name) as run:
        fit(run, name, 60, draws(unbroken.best.step + 4, raising(error)))
    assert kept(run) == [unbroken.best.step]
    with new_run(name) as run:
        fit(run, name, 60 - run.resumed_step, draws(61))
    if name == "xgboost":  # LightGBM trains a round before it first calls the callback, which loads the generators.
        assert np.random.random() == expected
    assert (run.best, kept(run)) == (unbroken.best, kept(unbroken))
    assert [each.step for each in read_log("run") if KEYS[name] in getattr(each, "metrics", ())] == [*range(1, 61)]


@each_library
def test_a_signal_writes_the_best_that_is_held_and_the_last_round(pause, name):
    with new_run(name, stop="preemption") as run:
        saves = saves_of(run)
        fit(run, name, 200, [after_round(name, 60, lambda: signal.raise_signal(signal.SIGTERM))])
        assert saves == [run.best.step, 60]


@each_library
def test_a_best_is_written_when_the_pause_is_over_and_a_scheduled_save_at_once(pause, name):
    pause(0.5)
    with new_run(name, checkpoints={"save": ["best", {"type": "explicit", "steps": [2]}]}) as run:
        saves, seen = saves_of(run), {}
        look = [after_round(name, each, lambda each=each: seen.update({each: [*saves]})) for each in (3, 61)]
        fit(run, name, 70, [*look, after_round(name, 60, lambda: time.sleep(0.5))])
    assert (seen[3][-1], seen[61][-1]) == (2, run.best.step)


@each_library
def test_a_script_that_catches_an_exception_restores_the_best(pause, name):
    with new_run(name) as run:
        with pytest.raises(MemoryError):
            fit(run, name, 200, [after_round(name, 60, raising(MemoryError()))])
        assert run.restore("best").step == run.best.step < 59


def test_a_best_that_is_held_is_written_if_the_save_of_its_successor_fails(pause, monkeypatch):
    rename = CheckpointStore._rename

    def refuse_the_last(store, source, target):
        if target.path.name.endswith("09"):
            raise OSError("no room")
        rename(store, source, target)

    monkeypatch.setattr(CheckpointStore, "_rename", refuse_the_last)
    with pytest.raises(OSError, match="no room"), new_run("lightgbm") as run:
        fit(run, "lightgbm", 9)
    assert kept(run) == [8]
    assert {finding.verdict for finding in verify(run.dir)} == {"intact"}


def test_a_run_with_an_item_that_cannot_be_held_saves_each_best_at_once(pause):
    with new_run("xgboost") as run:
        run.register(counts={})
        saves = saves_of(run)
        fit(run, "xgboost", 4)
    assert saves == [1, 2, 3, 4]
