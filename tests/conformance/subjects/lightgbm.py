import re

import lightgbm
import numpy as np

from conformance.subject import Subject

INPUTS = np.random.default_rng(0).normal(size=(200, 3))
TARGETS = INPUTS[:, 0] * INPUTS[:, 1] + INPUTS[:, 2]
QUIET = {"verbose": -1, "n_jobs": 1}


def booster_of(model):
    return model if isinstance(model, lightgbm.Booster) else model.booster_


class LightGBM(Subject):
    score_key = "valid_0/score"
    loss_keys = ("valid_0/loss",)

    def build(self, shape, seed):
        """LightGBM has no empty model to load into."""
        model = lightgbm.LGBMRegressor(n_estimators=1, **QUIET).fit(INPUTS, TARGETS + seed + 1)
        return model if shape == "estimator" else model.booster_

    def weights(self, model):
        leaves = re.findall(r"^leaf_value=(.*)$", booster_of(model).model_to_string(-1), re.MULTILINE)
        return [np.array(line.split(), dtype="float64") for line in leaves]

    def own_best(self, model):
        return self.weights(model)[: model.best_iteration]

    def train(self, run, model, script):
        callback, epoch, booster = run.callback("lightgbm"), [run.resumed_step], []
        trains = run.stop is None and (script.has_weights or run.resumed_step < 7)

        def before_round(env):
            booster[:], epoch[0] = [env.model], epoch[0] + 1

        def scores(*_):
            # LightGBM finds no split for a gradient of NaN, so the leaves have to be ruined by hand.
            for leaf in range(len(SUBJECT.weights(booster[0])[-1]) * script.is_nan(epoch[0])):
                booster[0].set_leaf_output(booster[0].num_trees() - 1, leaf, np.nan)
            if trains:  # Or else the callback takes this round back.
                script.write_held_saves(run, epoch[0])
                script.epoch_trained(epoch[0], SUBJECT.weights(booster[0]))
            loss = np.square(booster[0].predict(INPUTS) - TARGETS).mean()
            return [("score", script.scores[epoch[0] - 1], False), ("loss", loss, False)]

        before_round.before_iteration = True
        rounds = len(script.scores) - run.resumed_step
        if not rounds:  # LightGBM refuses that.
            return model
        trees = callback.resume_path or (booster_of(model) if script.has_weights else None)
        settings = {"learning_rate": script.learning_rate, **QUIET}
        if script.own_stopper:
            settings |= {"early_stopping_round": script.own_stopper, "first_metric_only": True, "metric": "None"}
        common = {"init_model": trees, "callbacks": [before_round, callback]}
        if isinstance(model, lightgbm.LGBMRegressor):
            model = lightgbm.LGBMRegressor(n_estimators=rounds, **settings)
            return model.fit(
                INPUTS, TARGETS, eval_set=[(INPUTS[:50], TARGETS[:50])], eval_metric=lambda a, b: scores(), **common
            )
        data = lightgbm.Dataset(INPUTS, TARGETS)
        return lightgbm.train(settings, data, rounds, [data.create_valid(INPUTS, TARGETS)], feval=scores, **common)


SUBJECT = LightGBM()
