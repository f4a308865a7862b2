"""Keras's own callbacks and averages over several fits and jobs, and the ways in which a fit can crash."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras.callbacks import EarlyStopping, LambdaCallback, SwapEMAWeights

from resultbus.callbacks import KerasCallback
from resultbus.trackers import ConfigError, StepError
from resultbus.trackers.journal.state import RunState
from resultbus.training import restore, start
from support.frameworks import as_if_requeued

pytestmark = pytest.mark.heavy

INPUTS = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)
CONFIG = {"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": "val_loss", "mode": "min"}}


def new_model(seed=0, loss="mse", **options):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.1, **options), loss)
    return model


def fit(model, *callbacks, epochs=3, **options):
    options = {"x": INPUTS, "y": INPUTS, "validation_data": (INPUTS, INPUTS), "shuffle": False} | options
    return model.fit(batch_size=4, epochs=epochs, verbose=0, callbacks=list(callbacks), **options).epoch


def numbers(model):
    return [each.tolist() for each in model.get_weights()]


def soon():
    return EarlyStopping(min_delta=99, patience=2)


def crash_in(epoch):
    return LambdaCallback(on_epoch_begin=lambda now, _: 1 / (now != epoch))


def test_a_second_phase_goes_on_after_keras_has_stopped_the_first_and_each_can_be_requeued():
    def job(folder, crashes=None):
        as_if_requeued()
        model, config = new_model(), CONFIG | {"dir": folder}
        phases = [fit(model, KerasCallback(config), soon(), crash_in(crashes), epochs=9) for _ in range(2)]
        return phases, numbers(model)

    phases, unbroken = job("unbroken")
    assert phases == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ZeroDivisionError):
        job("run", crashes=5)
    assert [job("run"), job("run")] == [([[], [5]], unbroken), ([[], []], unbroken)]


def test_a_fold_after_keras_has_stopped_is_refused_and_the_run_stays_finished():
    fit(new_model(), KerasCallback(CONFIG), soon(), epochs=9)
    with pytest.raises(StepError, match="second fit"):
        fit(new_model(), KerasCallback(CONFIG), soon(), epochs=9)
    assert RunState.read(Path("run/journal.jsonl")).status == "finished"


@pytest.mark.parametrize("swaps", [None, False, True], ids=["no swap", "to evaluate", "on epoch"])
def test_averages_go_on_after_the_last_epoch_and_after_the_users_own_time_limit(swaps):
    def job(folder, epochs, last=None):
        as_if_requeued()
        model = new_model(use_ema=True, ema_momentum=0.5)
        limit = LambdaCallback(on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == last))
        swap = [] if swaps is None else [SwapEMAWeights(swap_on_epoch=swaps)]
        fit(model, *swap, callback := KerasCallback(CONFIG | {"dir": folder}), limit, soon_never, epochs=epochs)
        return numbers(model), callback.run.best

    soon_never = EarlyStopping(patience=99)
    job("run", 1)
    job("run", 4, last=1)
    _, best = resumed = job("run", 4)
    assert resumed == job("unbroken", 4)
    restore("run", model=(model := new_model(1)))
    assert model.evaluate(INPUTS, INPUTS, verbose=0) == pytest.approx(best.value)


def test_the_averages_start_from_the_weights_that_are_loaded():
    fit(new_model(use_ema=True), SwapEMAWeights(), source := KerasCallback(CONFIG))
    model, scores = new_model(1, use_ema=True), []

    def evaluate(*_):
        scores.append(model.evaluate(INPUTS, INPUTS, verbose=0, callbacks=[SwapEMAWeights()]))

    tuning = KerasCallback(CONFIG | {"dir": "tuned", "from_checkpoint": source.run.best_checkpoint})
    fit(model, tuning, SwapEMAWeights(), LambdaCallback(on_train_begin=evaluate), epochs=2)
    tuning.run.restore(source.run.best_checkpoint)
    evaluate()
    assert scores == pytest.approx([source.run.best.value] * 2)


def batches():
    yield from [(INPUTS, INPUTS)] * 3
    raise ZeroDivisionError


@pytest.mark.parametrize("place", ["data", "loss", "validation", "on_train_begin", "on_train_batch_end"])
def test_a_crash_anywhere_ends_the_run_at_once_and_leaves_the_model_unpatched(place):
    has_begun = []
    model = new_model(loss=lambda a, b: keras.losses.huber(a, b) * (1 / (place != "loss" or not has_begun)))
    hooks = {"on_epoch_begin": lambda *_: has_begun.append(True)}
    hooks |= {place: lambda *_, **__: 1 / 0} if place.startswith("on_") else {}
    options = {"data": {"x": batches(), "y": None}, "validation": {"validation_data": batches()}}.get(place, {})
    with pytest.raises(ZeroDivisionError):
        fit(model, KerasCallback(CONFIG | {"monitor": None}), LambdaCallback(**hooks), **options)
    state = RunState.read(Path("run/journal.jsonl"))
    assert (state.status, "ZeroDivisionError" in state.ended.error) == ("failed", True)
    assert not {"evaluate", "_should_eval"} & vars(model).keys()


def test_an_error_that_a_callback_catches_ends_nothing():
    def evaluate(*_):
        with pytest.raises(ZeroDivisionError):
            model.evaluate(batches(), verbose=0)

    fit(model := new_model(), LambdaCallback(on_epoch_end=evaluate), callback := KerasCallback(CONFIG))
    assert (RunState.read(Path("run/journal.jsonl")).status, callback.run.best.step) == ("finished", 3)


def test_a_release_without_what_the_callback_relies_on_is_refused_when_that_is_built(monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", lambda self, callbacks: None)
    with start({"trackers": []}) as run, pytest.raises(ConfigError, match="keras has no epoch_iterator"):
        run.callback("keras")
