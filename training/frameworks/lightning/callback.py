"""The callback through which a Lightning Trainer drives a run."""

import math
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ....common.errors import ConfigError
from ....listeners.loggers.patching import Interceptor, answering
from ....trackers.values import to_params
from ...experiment import is_of_the_job
from ..driver import LoopDriver
from ..internals import wrap_method
from . import class_named, pl, torch
from .averaging import Fingerprint, averager, copy_of_weights, final_average, fingerprint, has_other_weights, resume_swa
from .checkpoints import (
    FILE_NAME,
    go_back,
    load_with_trainer,
    load_without_trainer,
    require_way_back,
    shrink_file,
    start_from,
    write_file,
)
from .ckpt_path import SLURM_JOB_KEY, EarlyCallback
from .logger import RunLogger
from .resuming import EPOCH_FILES, EpochState

_STEPS_KEY = "resultbus_steps"
_HOW_TO_RESUME = "ckpt_path=callback.resume_path to fit()"
_LENGTH = ("trainer/max_epochs", "trainer/max_steps")
_FREE = (*_LENGTH, "trainer/num_*", "trainer/strategy", "*/foreach", "*/fused", "*/capturable", "_class_path")
# The hparams that a tuner has set for each Trainer. It may find other values in each job.
_tuned: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class RunCallback(EarlyCallback):
    """Logs what `self.log` is given, saves as Lightning does, and stops `fit`."""

    follows_any_launcher = False
    """Internal. True if the run was started in the process that trains, whoever launched that."""

    def __init__(self, driver: LoopDriver) -> None:
        super().__init__()
        self._driver = driver
        self._values = _Values(driver)
        self._steps = _StepCounter(None)
        self._has_validated = False
        self._has_batch_validated = False
        self._has_batch = False
        """Whether a batch was trained in this turn of Lightning's loop. The first turn after a resume may have none."""
        self._has_trained = False
        self._trained_weights: Fingerprint | None = None
        """Their fingerprint, from the start of a validation until its first batch."""
        self._averaged: dict[int, dict[str, Any]] = {}
        """For the latest step, if it has any: the weights that stand in for those of the module."""
        self._loaded_step: int | None = None
        """That of the run's checkpoint whose weights have been loaded since the last fit."""
        self._following = ExitStack()
        self._stage = ExitStack()
        self._sanity_check = ExitStack()

    @property
    def run(self) -> Any:
        """The run."""
        return self._driver.run

    @property
    def resume_path(self) -> Path | None:
        """The file to pass as `ckpt_path=` in a resumed run, or None."""
        return self._driver.resume_path(FILE_NAME)

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load the weights in a checkpoint's ``lightning`` folder into `model`. It needs no run and no Trainer."""
        load_without_trainer(model, folder / FILE_NAME)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stand_aside_in_trial(trainer, self):
            return
        self.meet(trainer)
        self._stand_beside_logger(trainer)
        if stage != "fit":
            return
        # No validation can end the first epoch if there is none inside it, so many projects' `min_epochs: 1` is kept.
        free_epochs = int(trainer.val_check_interval == 1 and isinstance(trainer.val_check_interval, float))
        if ((trainer.min_epochs or 0) > free_epochs or trainer.min_steps) and self._driver.has_stoppers:
            raise ConfigError("the Trainer's min_epochs and min_steps overrule a stop; use the stopper's min_steps")
        if trainer.early_stopping_callbacks:
            self._driver.warn_of_rival("Lightning's EarlyStopping")
        if self._steps.trainer is not trainer:
            self._steps = _StepCounter(trainer)
        self._epoch, self._has_trained, self._loaded_step = EpochState(trainer), False, None
        self._register(trainer, pl_module)
        for other in trainer.callbacks:
            if class_named(other, "LearningRateFinder"):
                _tuned.setdefault(trainer, set()).update(["lr", "learning_rate", other._attr_name])
            elif class_named(other, "BatchSizeFinder"):
                _tuned.setdefault(trainer, set()).add(other._batch_arg_name)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """The optimizers are built and not yet loaded. A tuner's trial never gets here."""
        tuned = _tuned.get(trainer, set()) if self.resume_path else set[str]()
        if "lr" not in tuned:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            self._driver.note_optimizers(*trainer.optimizers, *schedulers)
        of_the_job = filter(is_of_the_job, to_params(_hparams_of(trainer), None))
        of_hydra = {} if self.run.params else _config_of_hydra(trainer)
        free = [*_FREE, *of_the_job, *of_hydra]
        self._driver.log_settings(lambda: _settings_of(trainer, tuned) | of_hydra, free)
        self._driver.ask_for(trainer.max_steps if trainer.max_steps > 0 else None, *_LENGTH)
        self._follow(trainer._checkpoint_connector, "restore_training_state", after=partial(self._after_load, trainer))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._steps.trainer is trainer:
            self._steps.save(checkpoint)
        if job := os.environ.get("SLURM_JOB_ID"):  # A job keeps its id when it is requeued.
            checkpoint[SLURM_JOB_KEY] = job

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._steps.load(checkpoint)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._take_signals_back(trainer)
        for method in ("log_image", "log_text", "log_histogram", "log_table"):
            self._sanity_check.callback(wrap_method(self.run, method, answering(None)))

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._sanity_check.close()
        self._driver.forget_means()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._take_signals_back(trainer)
        self._values.pass_over(trainer)  # Whatever the sanity check or an earlier fit left there.
        self._has_validated, self._has_trained = False, True
        self._driver.apply_new_settings(self._steps.step)
        is_resuming = self._is_resuming(trainer)
        if not self._driver.begin(self._steps.step, _HOW_TO_RESUME, expected_step=self._steps.expected_step):
            _stop(trainer)  # The time ran out, or a signal came, since the checkpoint was loaded.
        if is_resuming and self.resume_path:
            self._epoch.resume(self.resume_path.parent)
            resume_swa(trainer)
        self._follow_training(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._epoch.load_metrics()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: object) -> None:
        self._has_batch = True

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: object, **__: object) -> None:
        trained, self._trained_weights = self._trained_weights, None
        if trained is None:
            return
        is_swapped = has_other_weights(pl_module, trained)
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._averaged = {self._steps.step: copy_of_weights(pl_module)} if is_swapped else {}
        elif trainer.strategy.reduce_boolean_decision(is_swapped, all=False) and self._driver.monitored_keys:
            raise ConfigError(
                f"other weights were swapped in to validate, but {type(trainer.strategy).__name__} saves the trained "
                "ones, so the best checkpoint would not be what was scored; keep the average in a submodule, and "
                "call that in `validation_step`"
            )

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, "validate")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, "test")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._stage.close()
        if not trainer.sanity_checking:
            self._values.log(trainer, self._step_of(trainer))

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._stage.close()
        self._values.log(trainer, self._step_of(trainer))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._following.close()
        self._driver.end()  # With nothing left to train, Lightning calls none of the hooks of training.
        if self._has_trained or not (self._is_resuming(trainer) and self.resume_path):
            return
        # The job that trained has left the average in the module.
        if averaging := averager(trainer, "WeightAveraging"):
            averaging.on_train_end(trainer, pl_module)
        elif averager(trainer, "StochasticWeightAveraging"):
            load_with_trainer(trainer, pl_module, self.resume_path)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._following.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and class_named(exception, "SIGTERMException"):
            exception.code = 128 + signal.SIGTERM  # Lightning gives none, which stands for success.
        for stack in (self._sanity_check, self._stage, self._following):
            stack.close()
        self._driver.abandon()

    def meet(self, trainer: Any) -> None:
        """Internal. Raises `ConfigError` for a Trainer whose processes the run is not in."""
        try:
            self._driver.require_same_ranks(trainer.world_size)
            if class_named(trainer.strategy.launcher, "_MultiProcessingLauncher") and not self.follows_any_launcher:
                raise ConfigError(
                    "this strategy trains in a new process, to which the run cannot follow; "
                    'use strategy="ddp", and launch the script with torchrun'
                )
        except ConfigError as error:
            other = "resultbus.callbacks.LightningCallback, which starts the run by itself under any launcher"
            raise ConfigError(f"{error.problem}. Or use {other}") from None
        super().meet(trainer)

    def _stand_beside_logger(self, trainer: Any) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, RunLogger) and logger.experiment is self.run:
                logger.stand_beside_callback(trainer, self._step_of)

    def _register(self, trainer: Any, pl_module: Any) -> None:
        """Make the Trainer's state part of each checkpoint, and start from the weights of `from_checkpoint`."""

        def save(folder: Path) -> None:
            write_file(trainer, folder / FILE_NAME, self._driver, self._averaged.get(self._steps.step))
            self._epoch.save(folder)

        def load(folder: Path) -> None:
            if is_registered:
                load_with_trainer(trainer, pl_module, folder / FILE_NAME)
                self._loaded_step = self.step_saved_in(folder / FILE_NAME)
            else:
                self._following.callback(start_from(trainer, folder / FILE_NAME))

        def roll_back(folder: Path) -> None:
            self._averaged = {}
            go_back(trainer, folder / FILE_NAME)

        if self._driver.allow_rollbacks(roll_back, lambda: [pl_module, *trainer.optimizers]):
            require_way_back(trainer)
        is_registered = False
        self._driver.register(save, load, all_ranks=True, training_only=[EPOCH_FILES], shrink=shrink_file)
        is_registered = True

    def _is_resuming(self, trainer: Any) -> bool:
        """Whether this fit has loaded the checkpoint from which the run resumes."""
        return bool(trainer.ckpt_path and self.resume_path and self._steps.step == self.run.resumed_step)

    def _after_load(self, trainer: Any) -> None:
        """A sharding strategy loads only after `on_fit_start`. In `on_train_start` it is too late to train nothing."""
        if self._has_trained:  # A tuner has loaded what it had put aside.
            return
        if not (trainer.ckpt_path or self._steps.step):
            self._driver.require_fresh_start(_HOW_TO_RESUME)
        if not self._driver.can_train():
            _stop(trainer)
        elif self._is_resuming(trainer) and any(_has_fired(each, trainer) for each in trainer.early_stopping_callbacks):
            trainer.should_stop = True  # Lightning still trains up to its `min_epochs`, as an unbroken fit does.

    def _follow_training(self, trainer: Any) -> None:
        """Decide at moments for which a callback has no hook.

        Its hooks come before the module's, and perhaps before other callbacks'. Those may still log, or swap averaged
        weights in or out. A batch or an epoch ends only after its last hook, with the step of a ReduceLROnPlateau.
        """
        fit_loop = trainer.fit_loop
        epoch_loop = fit_loop.epoch_loop
        self._following.enter_context(self._steps.watch_optimizers())
        self._wrap(epoch_loop, "on_run_start", self._epoch.start_epoch)
        self._wrap(epoch_loop, "on_advance_end", partial(self._end_batch, trainer))
        self._follow(epoch_loop.val_loop, "run", before=partial(self._before_validation, trainer))
        self._follow(fit_loop.epoch_progress, "increment_completed", before=partial(self._after_epoch, trainer))
        self._follow(fit_loop, "on_run_end", before=partial(self._after_training, trainer))

    def _wrap(self, owner: object, method: str, interceptor: Interceptor) -> None:
        def unless_set_aside(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_on_trial = self not in self._steps.trainer.callbacks  # As under a tuner.
            return function(*args, **kwargs) if is_on_trial else interceptor(function, args, kwargs)

        self._following.callback(wrap_method(owner, method, unless_set_aside))

    def _follow(
        self,
        owner: object,
        method: str,
        *,
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        def interceptor(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            before()
            result = function(*args, **kwargs)
            after()
            return result

        self._wrap(owner, method, interceptor)

    def _take_signals_back(self, trainer: Any) -> None:
        """Lightning's own handler ends training by an exception and without a save. It has called the run's too."""
        if signal.SIGTERM in self._driver.retake_signals():
            trainer._signal_connector.received_sigterm = False

    def _end_batch(self, trainer: Any, finish: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """In the place of `finish`, in which Lightning validates if that is due, and steps a plateau scheduler."""
        if not self._has_batch and self._is_resuming(trainer):  # All that came before the checkpoint.
            trainer.fit_loop.epoch_loop._skip_next_val = False
            return
        self._has_batch = False
        self._epoch.note_batch()
        earlier_step = self._driver.step
        self._log_batch(trainer)
        self._has_batch_validated = False
        sigterm = None
        try:
            finish(*args, **kwargs)
        except pl.utilities.exceptions.SIGTERMException as error:
            sigterm = error  # It must not cost the checkpoint of a validation that is done.
        # The last batch of an epoch waits for the epoch's own metrics, and for a state that resumes well.
        if not trainer.is_last_batch and (self._has_batch_validated or self._steps.step != earlier_step):
            self._decide_inside_epoch(trainer)
        if sigterm is not None:
            raise sigterm

    def _log_batch(self, trainer: Any) -> None:
        self._steps.count_batch()
        step = self._steps.step
        earlier_step = self._driver.step
        interval = trainer.log_every_n_steps
        if not self._driver.is_training or step == earlier_step:  # Gradients are accumulating.
            return
        self._averaged = {}
        self._driver.enter(step)
        # With several optimizers, the step may jump over a multiple of the interval.
        is_due = bool(interval) and step // interval > earlier_step // interval
        self._values.log_batch(trainer, step, everything=is_due)
        if is_due and not trainer.enable_validation and math.isinf(trainer.num_training_batches):
            self._driver.check_evaluation()  # The epoch may never end.

    def _before_validation(self, trainer: Any) -> None:
        self._steps.count_before_validation()
        self._has_validated = self._has_batch_validated = True
        # `WeightAveraging` saves its average by itself, but may update that between the validation and the save.
        averaging = averager(trainer, "WeightAveraging")
        is_saved = averaging and not averaging.should_update(epoch_idx=trainer.current_epoch)
        if self._driver.saves_checkpoints and not is_saved:
            self._trained_weights = fingerprint(trainer.lightning_module)

    def _decide_inside_epoch(self, trainer: Any) -> None:
        if self._has_batch_validated and not self._values.may_come_with_the_epoch(trainer):
            self._driver.check_evaluation()
        # A job with a higher `max_steps` can go on from here, but not from after the hooks that end the epoch.
        is_final = 0 < trainer.max_steps <= trainer.global_step
        if not self._driver.decide(self._steps.step, inside_epoch=True, final=is_final):
            return
        _stop(trainer)
        epoch_loop = trainer.fit_loop.epoch_loop
        # Lightning scores the weights at any stop. That would cost a paused run its time and its patience.
        if not (self._has_batch_validated or self._driver.is_pausing) and epoch_loop._should_check_val_epoch():
            trainer.validating = True
            epoch_loop.val_loop.run()
            trainer.training = True
            self._decide_inside_epoch(trainer)

    def _after_epoch(self, trainer: Any) -> None:
        if self._driver.is_pausing and not trainer.is_last_batch:
            self._driver.end()
            self._values.pass_over(trainer)  # The next job logs those of the whole epoch.
        self._values.log(trainer, self._steps.step, without=self._epoch.end_epoch() & self._driver.monitored_keys)
        if self._has_validated or not trainer.enable_validation:
            self._driver.check_evaluation()
        if self._driver.decide(self._steps.step):
            _stop(trainer)
        self._driver.leave()

    def _after_training(self, trainer: Any) -> None:
        """The average of `StochasticWeightAveraging` is a step of its own, since the last score is not for it."""
        was_training = self._driver.is_training and not self._driver.is_pausing
        self._driver.end()
        if was_training and self._driver.saves_checkpoints and (average := final_average(trainer)):
            self._steps.add_one()
            self._averaged = {self._steps.step: average}
            self.run.checkpoint(self._steps.step, force=True)

    def _begin_evaluation(self, trainer: Any, stage: Any) -> None:
        self._stage.enter_context(self._driver.run.stage(stage))
        if trainer.state.fn != "fit" and trainer.ckpt_path:
            self._loaded_step = self.step_saved_in(trainer.ckpt_path)

    def _step_of(self, trainer: Any) -> int:
        """That of the weights which are scored."""
        if trainer.state.fn != "fit" and self._loaded_step is not None:
            return self._loaded_step
        return self._steps.step if self._steps.trainer is trainer else trainer.global_step


def _stop(trainer: Any) -> None:
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def _has_fired(stopper: Any, trainer: Any) -> bool:
    """Whether an `EarlyStopping` has asked the loaded fit to end. Before 2.6, one that did in epoch 0 cannot tell."""
    has_fired = stopper.stopped_epoch or getattr(getattr(stopper, "stopping_reason", None), "value", 0)
    is_recent = stopper.stopped_epoch >= trainer.fit_loop.epoch_progress.current.processed - 1
    return bool(has_fired and (is_recent or trainer.min_epochs or trainer.min_steps))


def stand_aside_in_trial(trainer: Any, callback: object) -> bool:
    """Take `callback` out of a Trainer with `fast_dev_run`, for which Lightning logs and saves nothing either."""
    if trainer.fast_dev_run:
        trainer.callbacks = [other for other in trainer.callbacks if other is not callback]
    return bool(trainer.fast_dev_run)


def _hparams_of(trainer: Any) -> dict[str, Any]:
    return {**getattr(trainer.datamodule, "hparams", {}), **trainer.lightning_module.hparams}


def _config_of_hydra(trainer: Any) -> dict[str, Any]:
    """The config of the Hydra job that this is, as it was composed, without the keys that the Trainer knows better."""
    hydra: Any = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is None or not hydra.initialized() or hydra.get().output_subdir is None:
        return {}
    file = Path(hydra.get().runtime.output_dir, hydra.get().output_subdir, "config.yaml")
    omegaconf = sys.modules["omegaconf"].OmegaConf
    config = to_params(omegaconf.to_container(omegaconf.load(file)), None) if file.is_file() else {}
    known = _settings_of(trainer, ())
    return {key: value for key, value in config.items() if key not in known}


def _settings_of(trainer: Any, left_out: Collection[str]) -> dict[str, Any]:
    def without(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in left_out}

    names = (
        "max_epochs max_steps limit_train_batches accumulate_grad_batches gradient_clip_val precision num_devices "
        "num_nodes"
    )
    settings = {f"trainer/{name}": getattr(trainer, name) for name in names.split()}
    settings["trainer/strategy"] = type(trainer.strategy).__name__
    for number, optimizer in enumerate(trainer.optimizers):
        prefix = "optimizer" if number == 0 else f"optimizer_{number + 1}"
        values = {"name": type(optimizer).__name__, **without(getattr(optimizer, "defaults", {}))}
        if not any(class_named(each, "BaseFinetuning") for each in trainer.callbacks):  # That loads the groups early.
            for place, group in enumerate(_own_settings_of_groups(optimizer), 1):
                values |= {f"group_{place}/{name}": value for name, value in without(group).items()}
        settings |= {f"{prefix}/{name}": value for name, value in values.items()}
    of_user = to_params(without(_hparams_of(trainer)), None)
    return of_user | settings | of_user  # They win, and come first: the console shows only a few.


def _own_settings_of_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Each parameter group's rate and weight decay, unless the optimizer's defaults hold for all of them."""
    defaults = getattr(optimizer, "defaults", {})
    names = [name for name in ("lr", "weight_decay") if name in defaults]
    groups = [{name: each.get(f"initial_{name}", each.get(name)) for name in names} for each in optimizer.param_groups]
    return groups if any(group[name] != defaults[name] for group in groups for name in names) else []


class _StepCounter:
    """The run's step: `trainer.global_step`, plus the batches of any stretch in which Lightning counts no steps.

    Under manual optimization, Lightning counts only the steps that go through `self.optimizers()`. A module may step
    the optimizers themselves, or have none. That looks like accumulating gradients, until each optimizer has been seen
    to step without being counted, or until it is too late to wait for that.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._counted_batches = 0
        self._counts_batches = False
        self._global_step = 0
        self._batches_since_step = 0
        self._yet_to_step: set[int] = set()

    @property
    def step(self) -> int:
        return self.trainer.global_step + self._counted_batches

    @property
    def expected_step(self) -> int:
        """Where the fit is to end, or less than 1 if Lightning cannot tell."""
        trainer = self.trainer
        if trainer.lightning_module.automatic_optimization and trainer.max_epochs != -1:
            return trainer.estimated_stepping_batches
        return trainer.max_steps

    def watch_optimizers(self) -> ExitStack:
        """Begin to count. Closing the result takes the hooks off the optimizers."""
        hooks = ExitStack()
        self._note_counted_step()
        if not self.trainer.lightning_module.automatic_optimization:
            for optimizer in self.trainer.optimizers:
                if hasattr(optimizer, "register_step_post_hook"):
                    hooks.callback(optimizer.register_step_post_hook(self._note_step_of).remove)
        return hooks

    def count_batch(self) -> None:
        """Take in a batch that has been trained."""
        trainer = self.trainer
        if trainer.lightning_module.automatic_optimization:
            return
        if trainer.global_step != self._global_step:
            self._counts_batches = False
            self._note_counted_step()
            return
        self._batches_since_step += 1
        is_whole_epoch = trainer.is_last_batch and self._batches_since_step > trainer.fit_loop.batch_idx
        if self._counts_batches or not self._yet_to_step or is_whole_epoch:
            self._count_batches()

    def count_before_validation(self) -> None:
        """Make sure that a validation after some training is not taken for one before training."""
        if self.step == 0 and self._batches_since_step:
            self._count_batches()

    def add_one(self) -> None:
        """Count a step that is no batch."""
        self._counted_batches += 1

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._counted_batches:
            checkpoint[_STEPS_KEY] = (self._counted_batches, self._counts_batches)

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._counted_batches, self._counts_batches = checkpoint.get(_STEPS_KEY, (0, False))

    def _count_batches(self) -> None:
        self._counts_batches = True
        self._counted_batches += self._batches_since_step
        self._batches_since_step = 0

    def _note_counted_step(self) -> None:
        self._global_step = self.trainer.global_step
        self._batches_since_step = 0
        self._yet_to_step = set(map(id, self.trainer.optimizers))

    def _note_step_of(self, optimizer: object, *_: object) -> None:
        self._yet_to_step.discard(id(optimizer))


class _Values:
    """Finds what is new in `trainer.callback_metrics`, and logs it."""

    def __init__(self, driver: LoopDriver) -> None:
        self._driver = driver
        self._seen: dict[str, object] = {}
        self._unread: dict[str, tuple[int, object]] = {}

    def pass_over(self, trainer: Any) -> None:
        """Never log what is there now."""
        self._seen = dict(trainer.callback_metrics)

    def log(self, trainer: Any, step: int, without: Collection[str] = ()) -> None:
        """Log all that is new."""
        self._log({key: value for key, value in self._take_new(trainer).items() if key not in without}, step)

    def log_batch(self, trainer: Any, step: int, *, everything: bool) -> None:
        """Log a training step's monitored values, or `everything`. Reading a value waits for the device."""
        new = self._take_new(trainer)
        # With on_step and on_epoch there are three keys. The plain one is the epoch's, as for Lightning's monitors.
        new = {key: value for key, value in new.items() if f"{key}_step" not in new}
        if everything:
            self._log(new, step)
        else:
            self._driver.log({key: new.pop(key) for key in self._driver.followed_keys & set(new)}, step)
            self._unread |= {key: (step, value) for key, value in new.items()}

    def may_come_with_the_epoch(self, trainer: Any) -> bool:
        """Whether a monitored key may yet be logged when the epoch ends. Of an epoch without a length, none is due."""
        if math.isinf(trainer.num_training_batches):
            return False
        hooks = [owner.on_train_epoch_end for owner in (trainer.lightning_module, *trainer.callbacks)]
        if not all(getattr(hook, "__module__", "").startswith(("lightning.", "pytorch_lightning.")) for hook in hooks):
            return True
        logged = [result.meta for result in trainer.fit_loop.epoch_loop._results.values()]
        keys = {key for meta in logged if meta.on_epoch for key in (meta.name, f"{meta.name}_epoch")}
        return not keys.isdisjoint(self._driver.monitored_keys)

    def _take_new(self, trainer: Any) -> dict[str, Any]:
        # A value stays in callback_metrics until it is replaced, so only a tensor with other memory is news.
        seen = self._seen
        self._seen = dict(trainer.callback_metrics)
        return {key: value for key, value in self._seen.items() if not _is_same(seen.get(key), value)}

    def _log(self, values: dict[str, Any], step: int) -> None:
        """Log `values`, after the latest value of each key that was not read, which is charted at its own step."""
        unread = self._unread
        self._unread = {}
        for key, (own_step, value) in unread.items():
            if key not in values:
                self._driver.log({key: value}, step, charted_at=own_step)
        self._driver.log(values, step)


def _is_same(old: Any, new: Any) -> bool:
    # Lightning hands out a detached view each time. XLA tensors have no address.
    return old is new or (torch.is_tensor(old) and torch.is_tensor(new) and old.data_ptr() == new.data_ptr() != 0)
