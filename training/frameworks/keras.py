"""The callbacks for Keras, and its part of a checkpoint. A step is an epoch, counted from 1.

Keras's weights file has no state of the dropout layers' generators. It also holds a LoRA layer only merged into one
matrix, and loading it sets both factors to zero, where they get no gradient and so never train again. So both get a
file of their own.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ...common.errors import ConfigError
from ...common.plain import plain_parts
from ...common.versions import check_version
from ...listeners.loggers.patching import answering, intercept, intercept_method
from ...trackers.events import RunEnded
from ..config.layers import Overrides
from ..run import Run
from .driver import LoopDriver
from .finding import import_framework
from .own_run import Config, OwnRun

keras = import_framework("keras")
h5py = import_framework("h5py")
numpy = import_framework("numpy")

_WEIGHTS_FILE = "model.weights.h5"
_LORA_FILE = "lora.npz"
_GENERATORS_FILE = "generators.npz"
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


class RunCallback(keras.callbacks.Callback):
    """Logs each epoch's metrics, saves the weights and the optimizer's state, and stops `fit`."""

    def __init__(self, driver: LoopDriver) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        check_version("keras", keras.__version__)
        self._driver = driver
        self._is_first_epoch = False
        self._awaits_validation = False
        self._stage = ExitStack()
        self._during_fit = ExitStack()
        driver.run.bus.subscribe(lambda _: self._during_fit.close(), RunEnded)  # Keras tells nobody of an exception.
        if self.resume_path is not None:  # The script loads that before `fit` shows its model to a callback.
            owner = next(kind for kind in keras.optimizers.Optimizer.__mro__ if "load_own_variables" in vars(kind))
            undo = ExitStack()
            undo.callback(intercept(owner, "load_own_variables", self._note_rate_before_load))
            undo.enter_context(driver.run.bus.subscribe(lambda _: undo.close(), RunEnded))

    @property
    def resume_path(self) -> Path | None:
        """The file to pass to `model.load_weights` in a resumed run, or None."""
        return self._driver.resume_path(_WEIGHTS_FILE)

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load the weights alone. The optimizer keeps its state, of which the learning rate is a part."""
        factors = [variable for variable in _lora_weights(model) if variable.name.startswith("lora_")]
        first_factors = [(each, keras.ops.copy(each)) for each in factors if each.name.endswith("_a")]
        model.load_weights(folder / _WEIGHTS_FILE, objects_to_skip=list(_optimizers(model)))
        if not _assign(_lora_weights(model), folder / _LORA_FILE):
            # The second factors are zero now, so the first change nothing that the model computes.
            for variable, value in first_factors:
                variable.assign(value)

    def on_train_begin(self, logs: object = None) -> None:
        model: Any = self.model  # pyright: ignore[reportUnknownMemberType]
        self._keras_model = model
        self._during_fit.close()
        rates = self._note_rates(_optimizers(model))
        free = [*_FREE, *([] if all(rate.is_as_built for rate in rates) else ["*/learning_rate"])]
        if self._driver.is_new(_LENGTH, self._epochs):  # A schedule's length usually follows from it.
            free += ["*/decay_steps", "*/warmup_steps", "*/boundaries"]
        self._driver.log_settings(partial(self._settings, rates), free)
        self._driver.ask_for(self._epochs, _LENGTH)
        save = partial(_save_model, model)
        load = partial(self.load_weights, model)
        self._driver.register(save, load, training_only=[_GENERATORS_FILE], shrink=_shrink)
        folder = self._driver.resume_path()
        folder = folder if self._driver.step == self._driver.run.resumed_step else None
        if folder:
            _complete_resume(model, folder)
            self._driver.apply_new_settings(self._driver.step)
        self._is_first_epoch = True
        self._awaits_validation = False
        self._during_fit.callback(intercept_method(model, "_should_eval", self._note_validation_freq))
        if not self._driver.can_train():
            self._skip_all_epochs(model)
            if folder:  # Nothing shows whether the script has.
                load(folder)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if self._is_first_epoch:
            self._is_first_epoch = False
            how = "initial_epoch to fit(), after model.load_weights(callback.resume_path) in a resumed run"
            self._keras_model.stop_training = not self._driver.begin(epoch, how)
        self._driver.enter(epoch + 1)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._driver.log(logs or {}, epoch + 1)
        if not self._awaits_validation:
            self._driver.check_evaluation()
        # Saved now if it may be the last: by on_train_end, Keras's EarlyStopping may have put other weights back.
        if self._driver.decide(epoch + 1, final=self._keras_model.stop_training or epoch + 1 == self._epochs):
            self._keras_model.stop_training = True
        self._driver.leave()

    def on_test_begin(self, logs: object = None) -> None:
        self._stage.close()  # Keras tells nobody if the last one raised.
        self._stage.enter_context(self._driver.run.stage("validate" if self._driver.is_training else "test"))

    def on_test_end(self, logs: object = None) -> None:
        self._stage.close()

    def on_train_end(self, logs: object = None) -> None:
        self._during_fit.close()
        self._driver.end()

    @property
    def _epochs(self) -> int:
        params: dict[str, Any] = self.params  # pyright: ignore[reportUnknownMemberType]
        return params["epochs"]

    def _settings(self, rates: Mapping[_Rate, float]) -> dict[str, Any]:
        optimizer = self._keras_model.optimizer
        params: dict[str, Any] = self.params  # pyright: ignore[reportUnknownMemberType]
        # Keras tells a callback nothing else of the data or the batch size.
        of_fit = {_LENGTH: self._epochs, "keras/steps_per_epoch": params.get("steps")}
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

    def _skip_all_epochs(self, model: Any) -> None:
        # `stop_training` is first looked at after a batch. This is how Keras's own BackupAndRestore skips epochs.
        self._during_fit.callback(setattr, model, "_initial_epoch", None)
        model._initial_epoch = self._epochs
        optimizer = model.optimizer
        if getattr(optimizer, "use_ema", False) and not int(optimizer.iterations):
            # `fit` ends by replacing the weights with their averages, which in a new optimizer are zero.
            self._during_fit.callback(intercept_method(optimizer, "finalize_variable_values", answering(None)))


class KerasCallback(keras.callbacks.Callback):
    """Makes each `fit` a run of `config`, which is whatever `start` takes. With ``resume: true`` it resumes too.

    Keras tells no callback of an exception. Such a run ends as failed when the script does, or at the next `fit`.
    """

    def __init__(self, config: Config = None, overrides: Overrides | None = None) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        self._own = OwnRun(config, overrides)
        self._inner: Any = None
        self._is_fitting = False

    @property
    def run(self) -> Run[Any] | None:
        """The run, once `fit` has begun. It stays after its end, for `run.restore` and the like."""
        return self._own.run

    def on_train_begin(self, logs: object = None) -> None:
        if self._is_fitting:
            self._own.end(RuntimeError("fit() has not returned"))
        with self._ending_on_error():
            self._begin(logs)

    def _begin(self, logs: object) -> None:
        given: Any = self
        model = given.model
        run = self._own.open()
        self._inner = run.callback("keras")
        self._is_fitting = True
        self._inner.set_model(model)
        self._inner.set_params(given.params)
        if (path := self._inner.resume_path) is not None:
            if not model.built:
                raise ConfigError(
                    "the run resumes, but the model has no weights to load into yet; build it before fit()"
                )
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(path)
            model._initial_epoch = run.resumed_step  # As Keras's own BackupAndRestore does it.
        self._inner.on_train_begin(logs)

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
        given: Any = self
        given.model._initial_epoch = None
        self._is_fitting = False
        with self._ending_on_error():
            self._inner.on_train_end(logs)
        self._own.end()

    @contextmanager
    def _ending_on_error(self) -> Generator[None]:
        """After a refusal the script may go on, and must find the folder free."""
        try:
            yield
        except BaseException as error:
            given: Any = self
            given.model._initial_epoch = None
            self._is_fitting = False
            self._own.end(error)
            raise


def _rate_of(optimizer: Any) -> _Rate | None:
    """None for a schedule, which is part of the script and of no checkpoint."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer not in _rates and isinstance(getattr(optimizer, "_learning_rate", None), keras.Variable):
        _rates[optimizer] = _Rate(optimizer)
    return _rates.get(optimizer)


def _save_model(model: Any, folder: Path) -> None:
    """Write the weights, the optimizer's state, and what those leave out."""
    model.save_weights(folder / _WEIGHTS_FILE)
    for name, variables in [(_LORA_FILE, _lora_weights(model)), (_GENERATORS_FILE, _generator_states(model))]:
        if variables:
            numpy.savez(folder / name, *map(keras.ops.convert_to_numpy, variables))


def _shrink(folder: Path, smaller: Path) -> None:
    """Write the weights file again, without the optimizer that the model was compiled with."""
    with h5py.File(folder / _WEIGHTS_FILE, "r") as whole, h5py.File(smaller / _WEIGHTS_FILE, "w") as part:
        part.attrs.update(whole.attrs)
        for name in whole:
            if name != "optimizer":
                whole.copy(name, part)


def _complete_resume(model: Any, folder: Path) -> None:
    """Load what the script's own `model.load_weights(callback.resume_path)` has left out."""
    _assign(_lora_weights(model), folder / _LORA_FILE)
    _assign(_generator_states(model), folder / _GENERATORS_FILE)


def _assign(variables: list[Any], file: Path) -> bool:
    """Give `variables` the values in `file`, if that exists and is of a model with just such variables."""
    if not file.exists():
        return False
    with numpy.load(file) as arrays:
        values = list(arrays.values())
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        return False
    for variable, value in zip(variables, values, strict=True):
        # NumPy stores bfloat16 as raw bytes.
        variable.assign(value.view(variable.dtype) if value.dtype.kind == "V" else value)
    return True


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
