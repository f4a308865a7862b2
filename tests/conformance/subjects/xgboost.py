import json

import numpy as np
import xgboost

from conformance.subject import Subject

INPUTS = np.random.default_rng(0).normal(size=(64, 3))
TARGETS = INPUTS[:, 0] * INPUTS[:, 1] + INPUTS[:, 2]


def booster_of(model):
    return model if isinstance(model, xgboost.Booster) else model._Booster if hasattr(model, "_Booster") else None


class XGBoost(Subject):
    score_key = "validation_0/score"
    loss_keys = ("validation_0/rmse",)
    own_errors = ("0-dimensional arrays", "length-1 arrays", "size-1 arrays")

    def build(self, shape, seed):
        return xgboost.XGBRegressor(n_jobs=1) if shape == "estimator" else xgboost.Booster()

    def weights(self, model):
        booster = booster_of(model)
        try:
            trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
        except (AttributeError, xgboost.core.XGBoostError):  # It has not been trained.
            return []
        return [np.array(tree["split_conditions"], dtype="float32") for tree in trees]

    def own_best(self, model):
        return self.weights(model[: model.best_iteration + 1])

    def train(self, run, model, script):
        callback, epoch = run.callback("xgboost"), [run.resumed_step + 1]

        class Scripted(xgboost.callback.TrainingCallback):
            def __hash__(self):
                return 0  # XGBoost 2 keeps its callbacks in a set, and this one has to come first.

            def after_iteration(self, booster, *_):
                script.write_held_saves(run, epoch[0])
                script.epoch_trained(epoch[0], SUBJECT.weights(booster))
                epoch[0] += 1
                return False

        def gradients(targets, predictions):
            # XGBoost takes a gradient of NaN for none. An infinite one does ruin the model.
            return predictions - targets + (np.inf if script.is_nan(epoch[0]) else 0), np.ones_like(targets)

        def score(*_):
            return script.scores[epoch[0] - 1]

        rounds = len(script.scores) - run.resumed_step
        trees = callback.resume_path or (booster_of(model) if script.has_weights else None)
        settings = {"learning_rate": script.learning_rate}
        if isinstance(model, xgboost.XGBRegressor):
            model = xgboost.XGBRegressor(
                n_estimators=rounds,
                n_jobs=1,
                objective=gradients,
                eval_metric=score,
                callbacks=[Scripted(), callback],
                **settings,
            )
            return model.fit(INPUTS, TARGETS, eval_set=[(INPUTS, TARGETS)], xgb_model=trees)
        data = xgboost.DMatrix(INPUTS, TARGETS)
        return xgboost.train(
            settings | {"nthread": 1},
            data,
            rounds,
            evals=[(data, "validation_0")],
            obj=lambda predictions, _: gradients(TARGETS, predictions),
            custom_metric=lambda *_: ("score", score()),
            callbacks=[Scripted(), callback],
            xgb_model=trees,
            early_stopping_rounds=script.own_stopper,
        )


SUBJECT = XGBoost()
