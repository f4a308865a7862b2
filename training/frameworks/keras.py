"""The callbacks for Keras, and its part of a checkpoint. A step is an epoch, counted from 1.

Keras's weights file has no state of the dropout layers' generators. It also holds a LoRA layer only merged into one
matrix, and loading it sets both factors to zero, where they get no gradient and so never train again. So both get a
file of their own. Under `SwapEMAWeights` the weights file has the averages, since those were scored, and the weights
that were being trained get a file of their own too.
"""

import atexit
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ...common.errors import ConfigError
from ...common.plain import plain_parts
from ...common.versions import check_version
from ...listeners.loggers.patching import intercept
from ...trackers.events import RunEnded
from ..config.layers import Overrides
from ..run import Run
from .driver import LoopDriver
from .finding import import_framework
from .fits import FITS_FILE, Fit
from .internals import require_internals, variables_of_caller, wrap_method
from .own_run import Config, OwnRun

keras = import_framework("keras")
h5py = import_framework("h5py")
numpy = import_framework("numpy")

_WEIGHTS_FILE = "model.weights.h5"
_LORA_FILE = "lora.npz"
_GENERATORS_FILE = "generators.npz"
_TRAINED_FILE = "trained.npz"
_BEST_FILE = "early_stopping_{}.npz"
_TRAINING_ONLY = (_GENERATORS_FILE, _TRAINED_FILE, _BEST_FILE.format("*"), FITS_FILE)
_HOW_TO_RESUME = "initial_epoch to fit(), after model.load_weights(callback.resume_path) in a resumed run"
# What Keras's own callbacks have counted, and forget between two jobs.
_COUNTS = {
    keras.callbacks.EarlyStopping: "wait best best_epoch stopped_epoch",
    keras.callbacks.ReduceLROnPlateau: "wait best cooldown_counter",
    keras.callbacks.ModelCheckpoint: "best",
}
_HOOKS = ("on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end", "on_train_end")
_LENGTH = "keras/epochs"
_FREE = (_LENGTH, "*/config/name", "*/build_config", "*/shared_object_id")


class _Rate:
    """An optimizer's learning rate, in the shape in which the run follows that of a torch optimizer."""

    ndim = 0

    def __init__(self, optimizer: Any) -> None:
        self.is_as_built = not int(optimizer.iterations)
        """False if it had been loaded or trained before the run first saw it."""
        self.param_groups = [{"lr": self}]
        self._variable = optimizer.learning_rate

    def tolist(self) -> float:
        return float(keras.ops.convert_to_numpy(self._variable))

    def fill_(self, rate: float) -> None:
        self._variable.assign(rate)


_rates: WeakKeyDictionary[Any, _Rate] = WeakKeyDictionary()


def _require_support() -> None:
    check_version("keras", keras.__version__)
    needs = {
        keras.Model: "_initial_epoch _flatten_layers _should_eval train_function",
        keras.Model.fit: "callbacks epoch_iterator",
        keras.callbacks.CallbackList: " ".join(["callbacks", *_HOOKS]),
        keras.optimizers.Optimizer: "_learning_rate _trainable_variables _model_variables_moving_average "
        "load_own_variables",
    }
    require_internals("keras", needs | _COUNTS)


class RunCallback(keras.callbacks.Callback):
    """Logs each epoch's metrics, saves the weights and the optimizer's state, and stops `fit`."""

    def __init__(self, driver: LoopDriver) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        _require_support()
        self._driver = driver
        self._is_first_epoch = False
        self._awaits_validation = False
        self._averaging: tuple[list[Any], list[Any]] | None = None
        """While the callbacks end an epoch and may swap them: the weights that were trained, and their averages."""
        self._stage = ExitStack()
        self._during_fit = ExitStack()
        self._until_the_end = ExitStack()
        self._until_the_end.callback(self._during_fit.close)
        self._until_the_end.enter_context(driver.run.bus.subscribe(lambda _: self._until_the_end.close(), RunEnded))
        self._is_loaded_by_script = self._is_watching = False

    @property
    def resume_path(self) -> Path | None:
        """The file to pass to `model.load_weights` in a resumed run, or None."""
        path = self._driver.resume_path(_WEIGHTS_FILE)
        if path is not None and not self._is_loaded_by_script:
            # That load overwrites the rate that the script has asked for, before `fit` shows its model to a callback.
            self._is_loaded_by_script = True
            owner = next(kind for kind in keras.optimizers.Optimizer.__mro__ if "load_own_variables" in vars(kind))
            self._until_the_end.callback(intercept(owner, "load_own_variables", self._note_rate_before_load))
        return path

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load the weights alone. The optimizer keeps its rate and its state, but its averages start from them."""
        _load_weights(model, folder)
        _restart_averages(model)

    def on_train_begin(self, logs: object = None) -> None:
        self.begin_fit(self, lambda _: None)

    def begin_fit(self, listed: Any, on_error: Callable[[BaseException], object], *, resumes: bool = False) -> None:
        """Internal. `listed` is the callback that `fit` was given. If this one `resumes`, the script does not."""
        self._keras_model, self._epochs, self._on_error = listed.model, listed.params["epochs"], on_error
        self._during_fit.close()
        with self._watching():
            self._join_fit(listed)
            self._prepare(listed.params.get("steps"), resumes=resumes)

    def _prepare(self, steps: int | None, *, resumes: bool) -> None:
        model, driver = self._keras_model, self._driver
        rates = self._note_rates(_optimizers(model))
        folder = driver.resume_path() if driver.step == driver.run.resumed_step else None
        if folder and resumes:
            self._during_fit.callback(setattr, model, "_initial_epoch", None)
            _load_whole(model, folder)
            model._initial_epoch = driver.step  # As Keras's own BackupAndRestore does it.
        free = [*_FREE, *([] if all(rate.is_as_built for rate in rates) else ["*/learning_rate"])]
        if driver.is_new(_LENGTH, self._epochs):  # A schedule's length usually follows from it.
            free += ["*/decay_steps", "*/warmup_steps", "*/boundaries"]
        driver.log_settings(partial(self._settings, rates, steps), free)
        driver.ask_for(self._epochs, _LENGTH)
        of_callbacks = [(type(each).__name__, each.monitor, getattr(each, "patience", 0)) for each in self._counting]
        phase = [type(model.optimizer).__name__, [*rates.values()], len(model.trainable_weights), steps, of_callbacks]
        self._fit = Fit(driver, model, phase, self._epochs)
        driver.register(self._save, partial(self.load_weights, model), training_only=_TRAINING_ONLY, shrink=_shrink)
        if folder:
            _assign(_lora_weights(model), folder / _LORA_FILE)
            _assign(_generator_states(model), folder / _GENERATORS_FILE)
            driver.apply_new_settings(driver.step)
        self._is_first_epoch = True
        self._awaits_validation = False
        if self._fit.has_ended:
            driver.skip_fit(_HOW_TO_RESUME, driver.step)
        if self._fit.has_ended or not driver.can_train():
            # `stop_training` is first looked at after a batch.
            self._during_fit.callback(setattr, model, "_initial_epoch", None)
            model._initial_epoch = self._epochs
            if folder:  # Nothing shows whether the script has.
                _load_weights(model, folder)
        if model.optimizer is not None and not int(model.optimizer.iterations):
            _restart_averages(model)  # `fit` ends by putting them in the model, and in a new optimizer they are zero.

    def _join_fit(self, listed: Any) -> None:
        """Find the other callbacks, and stand behind those that count, since a checkpoint needs their last word.

        Keras tells no callback of an exception, so each part of this `fit` that runs the user's code is watched.
        """
        of_fit, model = variables_of_caller(keras.Model.fit), self._keras_model
        holder = variables_of_caller(keras.callbacks.CallbackList.on_train_begin).get("self")
        others: list[Any] = [] if holder is None else holder.callbacks
        self._counting: list[Any] = [each for each in others if isinstance(each, tuple(_COUNTS))]
        self._swaps = any(isinstance(each, keras.callbacks.SwapEMAWeights) for each in others)
        if holder is not None and listed in others:
            place = max(map(others.index, [listed, *self._counting]))
            holder.callbacks = [each for each in others if each is not listed]
            holder.callbacks.insert(place, listed)

        def wrap(owner: object, name: str, interceptor: Any) -> None:
            self._during_fit.callback(wrap_method(owner, name, interceptor))

        wrap(model, "_should_eval", self._note_validation_freq)
        if holder is not None:
            wrap(holder, "on_epoch_end", self._end_epoch_of_all)
            for hook in _HOOKS:
                wrap(holder, hook, self._watch)
        for other in others:  # The holder's own `on_train_begin` is under way already.
            wrap(other, "on_train_begin", self._watch)
        if of_fit:
            wrap(model, "evaluate", self._watch)
            wrap(of_fit["epoch_iterator"], "catch_stop_iteration", self._watch_batches)
            if keras.backend.backend() == "torch":  # On the others, it is called among the batches.
                wrap(model, "train_function", self._watch)

    @contextmanager
    def _watching(self) -> Generator[None]:
        is_outermost, self._is_watching = not self._is_watching, True
        try:
            yield
        except BaseException as error:
            if is_outermost:  # Or else a callback may yet catch it.
                self._during_fit.close()
                self._stage.close()
                self._driver.abandon()
                self._on_error(error)
            raise
        finally:
            self._is_watching = not is_outermost

    def _watch(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._watching():
            return function(*args, **kwargs)

    @contextmanager
    def _watch_batches(self, catching: Callable[..., Any], *_: object) -> Generator[None]:
        with self._watching(), catching():
            yield

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if self._is_first_epoch:
            self._is_first_epoch = False
            self._keras_model.stop_training = not self._driver.begin(epoch, _HOW_TO_RESUME, expected_step=self._epochs)
            self._resume_callbacks()
            if self._swaps and self._fit.is_latest and self._fit.folder:
                _assign(_averaged(self._keras_model)[0], self._fit.folder / _TRAINED_FILE)
        self._driver.enter(epoch + 1)

    def _end_epoch_of_all(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._swaps:
            weights, averages = _averaged(self._keras_model)
            self._averaging = _copies(weights), _copies(averages)
        try:
            function(*args, **kwargs)
            # A later callback may have stopped. By on_train_end, Keras may have put other weights into the model.
            if self._keras_model.stop_training:
                self._driver.end()
        finally:
            self._averaging = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._driver.log(logs or {}, epoch + 1)
        if not self._awaits_validation:
            self._driver.check_evaluation()
        if self._driver.decide(epoch + 1, final=self._keras_model.stop_training or epoch + 1 == self._epochs):
            self._keras_model.stop_training = True
        self._driver.leave()

    def on_test_begin(self, logs: object = None) -> None:
        self._stage.close()  # Keras tells nobody if the last one raised.
        self._stage.enter_context(self._driver.run.stage("validate" if self._driver.is_training else "test"))

    def on_test_end(self, logs: object = None) -> None:
        self._stage.close()

    def on_train_end(self, logs: object = None) -> None:
        if self._is_first_epoch and self._fit.states:  # End as the fit did, in which an earlier job has trained.
            self._resume_callbacks()
            for callback in self._counting:
                callback.on_train_end(logs)
        self._driver.end()
        self._fit.end()
        self._during_fit.close()

    def _save(self, folder: Path) -> None:
        model = self._keras_model
        weights, averages = _averaged(model) if self._swaps else ([], [])
        before = _copies(weights), _copies(averages)
        trained, scored = self._averaging or before
        try:
            _set(weights + averages, scored + scored)
            model.save_weights(folder / _WEIGHTS_FILE)
            _save_arrays(folder / _LORA_FILE, _lora_weights(model))
        finally:
            _set(weights + averages, before[0] + before[1])
        _save_arrays(folder / _TRAINED_FILE, trained)
        _save_arrays(folder / _GENERATORS_FILE, _generator_states(model))
        states: list[dict[str, Any]] = []
        for number, callback in enumerate(self._counting):
            names = next(names for kind, names in _COUNTS.items() if isinstance(callback, kind))
            states.append({name: getattr(callback, name) for name in names.split()})
            _save_arrays(folder / _BEST_FILE.format(number), getattr(callback, "best_weights", None) or [])
        self._fit.save(folder, states, has_ended=any(state.get("stopped_epoch") for state in states))

    def _resume_callbacks(self) -> None:
        """Not in `on_train_begin`, where they reset themselves."""
        for number, (callback, state) in enumerate(zip(self._counting, self._fit.states, strict=False)):
            callback.__dict__.update(state)
            if self._fit.folder and (file := self._fit.folder / _BEST_FILE.format(number)).exists():
                callback.best_weights = _read_arrays(self._keras_model.weights, file)

    def _settings(self, rates: Mapping[_Rate, float], steps: int | None) -> dict[str, Any]:
        optimizer = self._keras_model.optimizer
        # Keras tells a callback nothing else of the data or the batch size.
        of_fit = {_LENGTH: self._epochs, "keras/steps_per_epoch": steps}
        if optimizer is None:
            return of_fit | {"optimizer": None}
        config = optimizer.get_config() | {"name": type(optimizer).__name__}
        if (rate := _rate_of(optimizer)) and rate in rates:
            of_inner = config["inner_optimizer"]["config"] if "inner_optimizer" in config else config
            of_inner["learning_rate"] = rates[rate]
        return of_fit | {"optimizer": config}

    def _note_rates(self, optimizers: Iterable[Any]) -> dict[_Rate, float]:
        """Each rate that a checkpoint holds, with the value that it was built with."""
        rates = list(dict.fromkeys(filter(None, map(_rate_of, optimizers))))
        return dict(zip(rates, self._driver.note_optimizers(*rates), strict=True))

    def _note_rate_before_load(self, load: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_rates(args[:1])
        return load(*args, **kwargs)

    def _note_validation_freq(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keras asks this only if it has validation data. So it tells a later validation from none at all."""
        is_due = function(*args, **kwargs)
        self._awaits_validation = not is_due
        return is_due


class KerasCallback(keras.callbacks.Callback):
    """Makes each `fit` a run of `config`, which is whatever `start` takes. With ``resume: true`` it resumes too."""

    def __init__(self, config: Config = None, overrides: Overrides | None = None) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        _require_support()
        self._own = OwnRun(config, overrides)
        self._inner: Any = None
        self._is_fitting = False

    @property
    def run(self) -> Run[Any] | None:
        """The run, once `fit` has begun. It stays after its end, for `run.restore` and the like."""
        return self._own.run

    def on_train_begin(self, logs: object = None) -> None:
        if self._is_fitting:
            self._end_unfinished()
        self._inner = self._own.open().callback("keras")
        self._is_fitting = True
        atexit.register(self._end_unfinished)
        self._inner.begin_fit(self, self._end, resumes=True)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._inner.on_epoch_begin(epoch, logs)

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._inner.on_epoch_end(epoch, logs)

    def on_test_begin(self, logs: object = None) -> None:
        if self._is_fitting:
            self._inner.on_test_begin(logs)

    def on_test_end(self, logs: object = None) -> None:
        if self._is_fitting:
            self._inner.on_test_end(logs)

    def on_train_end(self, logs: object = None) -> None:
        self._inner.on_train_end(logs)
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._is_fitting = False
        atexit.unregister(self._end_unfinished)
        self._own.end(error)

    def _end_unfinished(self) -> None:
        """For an exception in Keras's own lines between the parts that are watched, such as Ctrl-C."""
        self._end(getattr(sys, "last_value", None) or RuntimeError("fit() has not returned"))


def _rate_of(optimizer: Any) -> _Rate | None:
    """None for a schedule, which is part of the script and of no checkpoint."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer not in _rates and isinstance(getattr(optimizer, "_learning_rate", None), keras.Variable):
        _rates[optimizer] = _Rate(optimizer)
    return _rates.get(optimizer)


def _load_whole(model: Any, folder: Path) -> None:
    if not model.built:
        raise ConfigError("the run resumes, but the model has no weights to load into yet; build it before fit()")
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    model.load_weights(folder / _WEIGHTS_FILE)


def _load_weights(model: Any, folder: Path) -> None:
    factors = [each for each in _lora_weights(model) if each.name.startswith("lora_") and each.name.endswith("_a")]
    first_factors = _copies(factors)
    model.load_weights(folder / _WEIGHTS_FILE, objects_to_skip=list(_optimizers(model)))
    if not _assign(_lora_weights(model), folder / _LORA_FILE):
        _set(factors, first_factors)  # The second factors are zero now, so these change nothing that is computed.


def _averaged(model: Any) -> tuple[list[Any], list[Any]]:
    """The weights of which the model's optimizer keeps a moving average, and those averages."""
    outer = getattr(model, "optimizer", None)
    outer = getattr(outer, "inner_optimizer", outer)
    pairs = [
        pair
        for optimizer in getattr(outer, "optimizers", [outer])
        if getattr(optimizer, "use_ema", False) and optimizer.built
        for pair in zip(optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True)
        if pair[1] is not None
    ]
    return [weight for weight, _ in pairs], [average for _, average in pairs]


def _restart_averages(model: Any) -> None:
    weights, averages = _averaged(model)
    _set(averages, _copies(weights))


def _shrink(folder: Path, smaller: Path) -> None:
    """Write the weights file again, without the optimizer that the model was compiled with."""
    with h5py.File(folder / _WEIGHTS_FILE, "r") as whole, h5py.File(smaller / _WEIGHTS_FILE, "w") as part:
        part.attrs.update(whole.attrs)
        for name in whole:
            if name != "optimizer":
                whole.copy(name, part)


def _copies(variables: list[Any]) -> list[Any]:
    return [numpy.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def _set(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _save_arrays(file: Path, variables: list[Any]) -> None:
    if variables:
        numpy.savez(file, *map(keras.ops.convert_to_numpy, variables))


def _read_arrays(variables: list[Any], file: Path) -> list[Any] | None:
    """The values in `file`, if that exists and is of a model with just such `variables`."""
    if not file.exists():
        return None
    with numpy.load(file) as arrays:
        values = list(arrays.values())
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        return None
    # NumPy stores bfloat16 as raw bytes.
    pairs = zip(variables, values, strict=True)
    return [value.view(variable.dtype) if value.dtype.kind == "V" else value for variable, value in pairs]


def _assign(variables: list[Any], file: Path) -> bool:
    """Give `variables` the values in `file`, and say whether it has them."""
    values = _read_arrays(variables, file)
    if values is not None:
        _set(variables, values)
    return values is not None


def _lora_weights(model: Any) -> list[Any]:
    layers = (layer for layer in model._flatten_layers() if getattr(layer, "lora_enabled", False))
    return [variable for layer in layers for variable in layer.weights]


def _generator_states(model: Any) -> list[Any]:
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


def _optimizers(model: Any) -> Iterator[Any]:
    """A model with a training step of its own, such as a GAN, may hold several, and so may the models inside it."""
    for layer in model._flatten_layers():
        for value in layer.__dict__.values():
            yield from (each for each in plain_parts(value) or [value] if isinstance(each, keras.optimizers.Optimizer))
