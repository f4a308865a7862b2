"""What the conformance suite leaves out of Keras: other optimizers, its own metrics, and LoRA."""

import keras
import numpy as np
import pytest

from resultbus.callbacks import KerasCallback
from resultbus.listeners import MissingMetricError
from resultbus.training import start
from support import LOSS

pytestmark = pytest.mark.heavy

INPUTS = np.linspace(-1, 1, 36, dtype="float32").reshape(12, 3)
TARGETS = np.eye(3, dtype="float32")[np.arange(12) % 3]


def new_model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(3, "softmax")])


def fit(model, optimizer, metrics=None, fit_options=None, **config):
    model.compile(optimizer, "categorical_crossentropy", metrics=metrics)
    with start({"trackers": [], "monitor": LOSS} | config) as run:
        options = {"validation_data": (INPUTS, TARGETS), "epochs": 2, "verbose": 0} | (fit_options or {})
        model.fit(INPUTS, TARGETS, callbacks=[run.callback("keras")], **options)
    return run


@pytest.mark.parametrize(
    "wrap", [lambda optimizer: optimizer, keras.optimizers.LossScaleOptimizer], ids=["plain", "loss scale"]
)
def test_fine_tuning_keeps_the_new_optimizers_rate_and_count(wrap):
    base = fit(new_model(), wrap(keras.optimizers.Adam(0.5)))
    fit(new_model(), wrap(adam := keras.optimizers.Adam(2**-10)), from_checkpoint=base.checkpoints[-1])
    assert (float(adam.learning_rate), int(adam.iterations)) == (2**-10, 2)


def test_lora_that_is_turned_on_for_fine_tuning_starts_from_the_base_and_trains():
    base = fit(trained := new_model(), "adam")
    (tuned := new_model()).layers[0].enable_lora(1)
    began_with = []
    on_begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: began_with.append(tuned.predict(INPUTS)))
    tuned.compile("adam", "categorical_crossentropy")
    with start({"trackers": [], "from_checkpoint": base.checkpoints[-1]}) as run:
        tuned.fit(INPUTS, TARGETS, verbose=0, callbacks=[run.callback("keras"), on_begin])
    assert np.array_equal(began_with[0], trained.predict(INPUTS))
    assert keras.ops.any(tuned.layers[0].lora_kernel_b != 0)


def test_a_score_for_each_class_is_refused_as_an_array():
    with pytest.raises(MissingMetricError, match=r"'val_f1_score' .*not a number.*such as the mean"):
        fit(new_model(), "adam", [keras.metrics.F1Score()], monitor={"metric": "val_f1_score", "mode": "max"})


def test_a_validation_that_comes_later_is_not_called_missing():
    run = fit(new_model(), "adam", fit_options={"validation_freq": 2}, monitor=LOSS | {"metric": "val_loss"})
    assert run.best.step == 2


def test_a_model_without_an_optimizer_resumes():
    class Counting(keras.Sequential):
        def train_step(self, data):
            self.weights[0].assign_add(keras.ops.ones_like(self.weights[0]))
            return {"loss": 1.0}

    for epochs in (1, 2):
        model = Counting([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer="zeros")])
        model.compile(optimizer=None)
        callback = KerasCallback({"dir": "run", "resume": True, "trackers": []})
        model.fit(INPUTS, TARGETS, epochs=epochs, verbose=0, callbacks=[callback])
    assert np.array_equal(model.get_weights()[0], np.full((3, 3), 2))
