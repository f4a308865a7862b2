"""XGBoost and LightGBM with their own callbacks, their estimators, and the boosters that change earlier trees."""

import pickle

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.model_selection import cross_val_score

from resultbus.trackers import ConfigError, StepError
from resultbus.training import start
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
