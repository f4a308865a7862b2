"""The callback, which takes the run through the Trainer's steps.

With `logging_nan_inf_filter`, which is on by default, the Trainer counts a NaN loss as about 0.0 and leaves NaN batches
out of `eval_loss`. So a broken model looks better than any other. But turning the filter off would stop healthy runs:
an overflow under fp16, or a batch without labels, gives one NaN loss and does the weights no harm. So the weights
decide whether training has diverged, and single NaN losses are only kept from lowering the mean.
"""

import json
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ....common.errors import ConfigError
from ....common.manifest import CheckpointError
from ....common.plain import param_text, to_plain
from ....trackers.events import CheckpointRestored, LoopEnded
from ...checkpoints.pretrained import changed_by_training
from ...checkpoints.wrappers import without_wrappers
from ..driver import LoopDriver
from ..internals import wrap_method
from . import hooks, torch, transformers
from .companions import Companions
from .weights import load_weights

_TRAINING_KEYS = frozenset({"loss", "grad_norm", "learning_rate"})
_COUNTS = ("epoch", "num_input_tokens_seen")
# Under fp16 a model can be beyond help while its weights are finite, because each update is skipped.
_MOST_STEPS_WITHOUT_LOSS = 10
# The labels of a model with a thousand classes are no setting, and MLflow would refuse them.
_LONGEST_VALUE = 6000
_LENGTH = ("num_train_epochs", "max_steps")
# How long, where and how verbosely it trains. The last two lines have what the libraries derive, or change by use.
_FREE = """
    num_train_epochs max_steps *output_dir resume_from_checkpoint ignore_data_skip restore_callback_states_* do_*
    run_name project report_to log_* logging_* disable_tqdm debug skip_memory_metrics include_* trackio_* hub_* push_*
    eval_* *_eval_* *_eval evaluation_strategy prediction_loss_only predict_with_generate generation_* save_* *_jit_*
    metric_for_best_model greater_is_better load_best_model_at_end auto_find_batch_size ray_scope
    use_cpu no_cuda use_mps_device use_ipex local_rank ddp_* fsdp* deepspeed* parallelism_config tp_size tpu_* mp_* tf32
    accelerator_config torch_compile* torchdynamo torch_empty_cache_steps *_checkpointing* use_liger_kernel liger_*
    dataloader_*_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context
    average_tokens_across_devices transformers_version architectures auto_map dtype torch_dtype use_cache problem_type
    _attn_* _commit_hash _n_gpu peft/*/peft_version peft/*/inference_mode peft/*/auto_mapping
"""


class RunCallback(hooks.WrappingCallback):
    """Logs what the Trainer logs, has it save into the run's checkpoints, and stops it."""

    def __init__(self, driver: LoopDriver) -> None:
        super().__init__()
        self._driver = driver
        self._monitor = driver._policies.monitor  # pyright: ignore[reportPrivateUsage]
        self._trainer: Any = None
        """The one whose `train` is under way."""
        self._companions = Companions()
        self._is_registered = False
        self._saves = hooks.Saves(driver.run.dir, driver.run.is_main)
        self._losses = _BatchLosses(hides_nan=False)
        self._logs_each_loss = "loss" in driver.blowup_keys and not transformers.utils.is_torch_xla_available()
        """Whether the run gets each step's `loss` in place of the Trainer's mean, which by default is of 500 steps."""
        self._weights: _WeightCheck | None = None
        self._offset = self._offset_of_checkpoint()
        """How many steps the run is ahead of the Trainer, which counts anew when it lowers the batch size."""
        self._awaited_logs: set[str] = set()
        self._awaits_epoch_end = False
        self._is_undecided = False
        self._is_evaluating = False
        self._has_begun = False
        self._is_idle = False
        self._during_training = ExitStack()
        self._restored_step: int | None = None
        """That of the checkpoint whose weights have been loaded since the last training."""
        driver.run.bus.subscribe(lambda _: self._saves.close(), LoopEnded)
        driver.run.bus.subscribe(self._note_restore, CheckpointRestored)

    @property
    def resume_path(self) -> str | None:
        """The folder to pass as `resume_from_checkpoint=` in a resumed run, or None."""
        path = self._driver.resume_path()
        return None if path is None else str(path)

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load the `transformers` folder of a checkpoint into `model`. Raises `CheckpointError` unless all fits."""
        load_weights(model, Path(folder))

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_init_end(args, state, control)
        self._check_arguments(args)

    def _check_arguments(self, args: Any) -> None:
        self._driver.require_same_ranks(args.world_size)
        self._driver.require_name_of_loss("loss")
        if not self._driver.saves_checkpoints:
            return
        if args.load_best_model_at_end:
            raise ConfigError('load_best_model_at_end picks among the Trainer\'s checkpoints; use run.restore("best")')
        if args.save_strategy == "best":
            raise ConfigError('save_strategy="best" overrules the run\'s saves; use save_strategy="no"')
        if args.save_only_model and self._driver.run.config["resume"]:
            raise ConfigError("save_only_model leaves nothing to resume from; give a keeper `items: [model]` instead")
        if args.save_strategy != "no":
            message = f'the Trainer also saves and rotates checkpoints in {args.output_dir}; use save_strategy="no"'
            self._driver.run.warn_once("save_strategy", message)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        trainer = self._trainer
        if trainer is None:
            raise RuntimeError(self._BYPASSED)
        if _early_stoppers(trainer):
            self._driver.warn_of_rival("EarlyStoppingCallback")
        if args.eval_strategy == "no":
            advice = 'set eval_strategy="epoch" or "steps" in the TrainingArguments'
            self._driver.expect_no_evaluation("eval", advice, is_sure=_is_unextended(self._trainer))
        if self._has_begun:  # Twice in one `train`: memory ran out, and it goes on from the weights that it has.
            self._offset = self._driver.step - state.global_step
        self._has_begun = True
        self._driver.log_settings(partial(_settings_of, args, model), _free_settings(args, model))
        self._driver.ask_for(state.max_steps + self._offset, *_LENGTH)
        self._driver.note_optimizers(kwargs.get("optimizer"), kwargs.get("lr_scheduler"))
        self._driver.apply_new_settings(self._step(state))
        self._saves.clear_leftovers(self._trainer)
        if not self._is_registered:  # A subclass may have a loop of its own.
            self._register(trainer)
        how = "resume_from_checkpoint=callback.resume_path to train()"
        # Resumed at max_steps inside an epoch, the Trainer does one more step.
        is_finished = state.global_step >= state.max_steps
        if _resume_early_stoppers(trainer):
            self._driver.ask_for(self._step(state))  # However long this training is set to be.
            is_finished = True
        if state.global_step and (folder := self._driver.resume_path()):
            if not (is_finished or self._driver.run.stop or any(folder.glob("rng_state*"))):
                raise CheckpointError(f"{folder} was saved with save_only_model; start a run with `from_checkpoint`")
            hooks.resume_unlogged_loss(trainer, folder)
        last_step = state.max_steps + self._offset
        self._is_idle = not self._driver.begin(self._step(state), how, is_finished=is_finished, expected_step=last_step)
        control.should_training_stop = self._is_idle
        self._losses = _BatchLosses(hides_nan=args.logging_nan_inf_filter)
        self._weights = _WeightCheck(model, args, self._driver.monitored_keys)
        self._awaited_logs = self._logs_to_await(args)
        self._follow(trainer)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._awaited_logs:  # Only now have all evaluation sets, and all other callbacks, had their turn.
            self._driver.check_evaluation()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.enter(self._step(state))
        loss = self._losses.end_step()
        if not self._losses.is_latest_finite and args.world_size == 1:  # Other ranks know nothing of this loss.
            self._look_at_weights()
        if self._logs_each_loss and loss is not None and self._weights is not None and self._driver.is_training:
            self._driver.log({"loss": loss, **self._weights.marks(["loss"])}, self._step(state))
        self._is_undecided = True
        # The last step of an epoch waits for on_epoch_end, where an evaluation may follow.
        self._awaits_epoch_end = float(state.epoch).is_integer()
        if not (control.should_log or control.should_evaluate or self._awaits_epoch_end):
            self._decide(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._awaits_epoch_end = False
        if self._is_idle:
            control.should_log = control.should_evaluate = control.should_save = False
        elif self._driver.is_pausing and self._saves.folder is None and not float(state.epoch).is_integer():
            # The Trainer takes a stop for the end of the epoch. That would cost a paused run its time and its patience.
            control.should_log = control.should_evaluate = False
            self._driver.end(save=False)
        if not control.should_evaluate:
            self._decide(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if self._is_idle and "train_loss" in logs:
            return  # The summary of no training, with a loss of 0.0.
        if args.world_size == 1 and self._weights is not None and self._weights.matter_to(logs):
            self._look_at_weights()
        if "loss" in logs:
            self._awaited_logs -= {"training", "any"}
        self._log(logs, state)
        # Of several ranks, one may log on its own. Only the log that a step's decision waits for is on all of them.
        is_on_all_ranks = self._is_undecided or args.world_size == 1
        if is_on_all_ranks and not (control.should_evaluate or self._awaits_epoch_end):
            self._decide(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._awaited_logs -= {"evaluation", "any"}
        self._decide(args, state, control)  # The metrics came through on_log.

    def on_predict(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **kwargs: Any) -> None:
        self._log(metrics, state)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            if self._saves.folder is not None:
                self._companions.save(self._trainer, self._saves.folder)
                hooks.save_unlogged_loss(self._trainer, self._saves.folder)
                self._driver.run.checkpoint(self._step(state), force=True)
        finally:
            self._saves.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._during_training.close()
        self._driver.end(save=False)
        self._driver.latest_folder()  # Waits for a background save.
        if self._monitor and (best := self._driver.run.best_checkpoint):
            state.best_model_checkpoint = str(best.location / "transformers")
            state.best_metric, state.best_global_step = best.metrics.get(self._monitor.key), best.step

    def _step(self, state: Any) -> int:
        return state.global_step + self._offset

    def _offset_of_checkpoint(self) -> int:
        path = self._driver.resume_path("trainer_state.json")
        if path is None or not path.is_file():
            return 0
        return self._driver.run.resumed_step - json.loads(path.read_text("utf-8"))["global_step"]

    def _logs_to_await(self, args: Any) -> set[str]:
        """What the Trainer has to log before a monitored key can be called missing."""
        logs = {"any" if args.eval_strategy == "no" else "evaluation"}
        if args.logging_strategy != "no" and self._driver.monitored_keys & _TRAINING_KEYS:
            logs.add("training")
        return logs

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        evaluate, predict = partial(self._score, "validate"), partial(self._score, "test")
        return {"train": self._train, "evaluate": evaluate, "predict": predict}

    def _score(self, stage: Any, trainer: Any, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._driver.run
        if not self._is_registered and run.resumed_from is not None and self.resume_path is None:
            self._register(trainer)  # A baseline is to be that of `from_checkpoint`.
        with run.stage(stage):
            return score(*args, **kwargs)

    def _train(self, trainer: Any, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._driver.run
        if trainer.hp_search_backend is not None and kwargs.get("trial") is not None:
            raise ConfigError(
                "hyperparameter_search trains many models, but a run is one training; "
                "search without the callback, or write the objective yourself and call start() in it for each trial"
            )
        self._check_arguments(trainer.args)
        self._require_same_best(trainer)
        if run.stop is not None and self._driver.step > run.resumed_step and not self._driver.can_train():
            # Even getting ready would change the weights, by loading a checkpoint or by calling `model_init`.
            summary = {"train_runtime": 0.0, "train_loss": math.nan}
            return transformers.trainer_utils.TrainOutput(trainer.state.global_step, math.nan, summary)
        with ExitStack() as undo:
            self._trainer = trainer
            undo.callback(self._after_train)
            undo.enter_context(hooks.resuming_exactly(trainer))
            undo.callback(wrap_method(trainer, "_inner_training_loop", self._prepare))
            for name in ("create_scheduler", "_load_optimizer_and_scheduler"):  # DeepSpeed loads between the two.
                undo.callback(wrap_method(trainer, name, self._note_optimizer))
            return train(*args, **kwargs)

    def _require_same_best(self, trainer: Any) -> None:
        """`metric_for_best_model` must be the monitor, unless a scheduler or a stopper has another use for it."""
        args, monitor = trainer.args, self._monitor
        schedules_by_it = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy") or trainer.lr_scheduler
        if not (monitor and args.metric_for_best_model) or schedules_by_it or _early_stoppers(trainer):
            return
        theirs = "eval_" + args.metric_for_best_model.removeprefix("eval_"), "max" if args.greater_is_better else "min"
        if self._driver.saves_checkpoints and theirs != (monitor.key, monitor.mode):
            raise ConfigError(
                f"the Trainer takes the {theirs[1]} of {theirs[0]!r} for the best, but the run the {monitor.mode} of "
                f"{monitor.key!r}; remove metric_for_best_model, or make it and greater_is_better agree"
            )

    def _prepare(self, loop: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Here `model_init` has made the model, and nothing has yet wrapped it, sharded it or copied its weights."""
        trainer = self._trainer
        self._register(trainer)
        if folder := self._driver.resume_path():
            self._companions.resume(trainer, folder)
        if trainer.is_deepspeed_enabled and self._driver.saves_checkpoints:
            zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
            zero.setdefault("stage3_gather_16bit_weights_on_model_save", True)  # Or else it saves only shards.
        return loop(*call, **kwargs)

    def _note_optimizer(self, method: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._driver.note_optimizers(self._trainer.optimizer, self._trainer.lr_scheduler)
        result = method(*call, **kwargs)
        self._driver.note_optimizers(self._trainer.optimizer, self._trainer.lr_scheduler)
        return result

    def _register(self, trainer: Any) -> None:
        """Make the Trainer's save part of each checkpoint. That loads `from_checkpoint`, until training has begun."""
        model, starting, trainer_if_alive = trainer.model, [trainer], weakref.ref(trainer)

        def load(folder: Path) -> None:
            # Like from_pretrained, another run's checkpoint may give just the base of a model with a new head.
            is_foreign = not folder.resolve().is_relative_to(self._driver.run.dir.resolve())
            partly = is_foreign and hasattr(without_wrappers(model), "from_pretrained")
            with hooks.replacing_weights(trainer_if_alive()):
                for each in self._companions.models_to_start(*starting) if starting else [model]:
                    load_weights(each, folder, partly=partly)

        if self._driver.allow_rollbacks(self._go_back, lambda: [self._trainer.model, self._trainer.optimizer]):
            hooks.require_way_back(trainer)
        self._driver.register(self._saves.collect, load, training_only=hooks.TRAINING_ONLY)
        starting.clear()
        self._is_registered = True

    def _go_back(self, folder: Path) -> None:
        trainer = self._trainer
        hooks.go_back(trainer, folder)
        self._companions.resume(trainer, folder)
        self._losses.forget()
        self._weights = _WeightCheck(trainer.model, trainer.args, self._driver.monitored_keys)

    def _after_train(self) -> None:
        """Tidy up, also after an exception, of which the Trainer tells its callbacks nothing."""
        trainer, self._trainer, self._restored_step = self._trainer, None, None
        self._has_begun = self._is_idle = False
        self._during_training.close()
        self._saves.close()
        self._saves.clear_leftovers(trainer)
        self._driver.abandon()

    def _follow(self, trainer: Any) -> None:
        """Until training ends, hook into what the Trainer tells no callback of."""
        undo = self._during_training
        undo.close()
        undo.callback(wrap_method(trainer.callback_handler, "call_event", self._after_all_callbacks))
        undo.callback(wrap_method(trainer, "_evaluate", self._evaluate))
        if self._is_idle:
            undo.enter_context(hooks.without_batches(trainer))
        elif self._logs_each_loss or (self._losses.hides_nan and not transformers.utils.is_torch_xla_available()):
            undo.callback(wrap_method(trainer, "training_step", self._losses.intercept))

    def _evaluate(self, evaluate: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Decide after the last of several evaluation sets. Each one looks like a whole evaluation to a callback."""
        trainer = self._trainer
        if kwargs.get("skip_scheduler") and trainer.state.global_step:
            return {}  # `eval_on_start` in a resumed job. It would use up the patience of EarlyStoppingCallback.
        self._is_evaluating = True
        try:
            metrics = evaluate(*call, **kwargs)
        finally:
            self._is_evaluating = False
        self._decide(trainer.args, trainer.state, trainer.control)
        return metrics

    def _after_all_callbacks(self, function: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A callback that comes after this one may ask for an evaluation, or end training, which needs a save."""
        control = function(*call, **kwargs)
        event, args, state, *_ = call
        is_look_due = control.should_evaluate or (control.should_log and args.world_size > 1)
        if event in ("on_step_end", "on_epoch_end") and is_look_due:
            self._look_at_weights()  # All ranks are here, which they need not be in on_log.
        is_last_hook = event in ("on_epoch_end", "on_evaluate", "on_log") and not control.should_evaluate
        if control.should_training_stop and is_last_hook and not self._awaits_epoch_end:
            self._decide(args, state, control)
        return control

    def _look_at_weights(self) -> bool:
        """Whether the weights have diverged in the step under way. All ranks must call it."""
        if self._weights is None or not self._driver.is_training:
            return False
        self._weights.look(self._driver.step)
        return self._weights.has_diverged

    def _log(self, logs: Any, state: Any) -> None:
        if self._weights is not None and self._driver.is_training:
            if self._logs_each_loss:
                logs = {key: value for key, value in logs.items() if key != "loss"}
            logs = {**self._losses.corrected(logs), **self._weights.marks(logs)}
        restored_step = self._restored_step if self._trainer is None else None
        if restored_step is not None:  # The Trainer's counts are still those of its last step.
            logs = {key: value for key, value in logs.items() if key not in _COUNTS}
        self._driver.log(logs, self._step(state), charted_at=restored_step)

    def _note_restore(self, event: CheckpointRestored) -> None:
        self._restored_step = event.step

    def _decide(self, args: Any, state: Any, control: Any) -> None:
        if not self._driver.is_training or self._is_evaluating or self._weights is None:
            return
        self._is_undecided = False
        inside_epoch = not float(state.epoch or 0).is_integer()
        plan = partial(self._driver.plan, final=control.should_training_stop, inside_epoch=inside_epoch)
        is_due = plan() and not self._look_at_weights()
        if self._weights.has_diverged:
            if marks := self._weights.missing_marks():
                self._driver.log(marks, self._step(state))
            is_due = plan() and not self._weights.has_diverged  # It may have gone back.
        if self._driver.run.stop is not None:
            control.should_training_stop = True
        elif self._weights.has_diverged:
            problem = f"the weights are not finite at step {self._driver.step}, so they are neither saved nor ranked"
            self._driver.run.warn_once("diverged", f"{problem}; `stop: divergence` ends such a run at once")
        if is_due and self._saves.folder is None:
            self._saves.ask(self._trainer, args, state, control)


def _early_stoppers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, transformers.EarlyStoppingCallback)]


def _resume_early_stoppers(trainer: Any) -> bool:
    """Give each its count, which the Trainer saves but by default does not load. Returns whether one has run out."""
    stoppers = _early_stoppers(trainer) if trainer.state.global_step else []
    for stopper in stoppers:
        name = stopper.__class__.__name__
        saved: Any = trainer.state.stateful_callbacks.setdefault(name, stopper.state())
        namesakes = [each for each in stoppers if each.__class__.__name__ == name]
        # For several of one class, each save adds their states to a list.
        own = saved if "attributes" in saved else saved[namesakes.index(stopper) - len(namesakes)]
        stopper.early_stopping_patience_counter = own["attributes"]["early_stopping_patience_counter"]
    return any(each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers)


def _settings_of(args: Any, model: Any) -> dict[str, Any]:
    """The arguments and the model's config, under the keys of ``report_to="mlflow"``, and any adapter's."""
    model = without_wrappers(model)
    config = getattr(model, "config", None)
    of_model: dict[str, Any] = config.to_dict() if config and hasattr(config, "to_dict") else {}
    of_training: dict[str, Any] = args.to_dict()
    given = of_training | of_model | of_training  # The arguments win, and come first: the console shows only a few.
    texts = {key: param_text(to_plain(value)) for key, value in given.items()}  # `to_dict` has masked the tokens.
    settings = {
        key: texts[key] if isinstance(value, Mapping) else value
        for key, value in given.items()
        if len(texts[key]) <= _LONGEST_VALUE
    }
    adapters: dict[str, Any] = getattr(model, "peft_config", None) or {}
    return settings | {f"peft/{name}": of.to_dict() for name, of in adapters.items()}


def _free_settings(args: Any, model: Any) -> list[str]:
    free: list[str] = [*_FREE.split()]
    if args.auto_find_batch_size:
        free.append("per_device_train_batch_size")
    source = getattr(getattr(without_wrappers(model), "config", None), "_name_or_path", "")
    if not source or os.path.isdir(source):  # noqa: PTH112 - it never raises. A folder may be a copy, or a checkpoint.
        free.append("*_name_or_path")
    return free


class _WeightCheck:
    """Knows whether a model's weights are finite. Make it when training begins."""

    def __init__(self, model: Any, args: Any, monitored_keys: Collection[str]) -> None:
        self.has_diverged = False
        """What the latest :meth:`look` found."""
        self._model = model
        self._args = args
        self._monitored_keys = monitored_keys
        self._step: int | None = None
        self._unmarked_keys = {"loss", *(key for key in monitored_keys if key.startswith("eval_"))}
        # Such as a CRF's forbidden transitions.
        self._infinite_on_purpose = {name for name, tensor in _changing(model) if not _are_finite([tensor])}

    def matter_to(self, logs: Mapping[str, Any]) -> bool:
        """Whether `logs` are worth reading all weights for. A finite training loss that no policy reads is not."""
        is_finite = isinstance(loss := logs.get("loss"), float) and math.isfinite(loss)
        return self.has_diverged or not is_finite or any(key in logs for key in self._monitored_keys)

    def look(self, step: int) -> None:
        """Check the weights, once for each step. All ranks must call it, since each may have a part of them."""
        if step != self._step:
            self._step = step
            tensors = [tensor for name, tensor in _changing(self._model) if name not in self._infinite_on_purpose]
            self.has_diverged = self._on_any_rank(not _are_finite(tensors))

    def marks(self, keys: Iterable[str]) -> dict[str, float]:
        """If the weights have diverged, a NaN for each of `keys` that is a loss or is monitored."""
        if not self.has_diverged:
            return {}
        marked = [key for key in keys if key in self._monitored_keys or str(key).rpartition("_")[2] == "loss"]
        self._unmarked_keys.difference_update(marked)
        return dict.fromkeys(marked, math.nan)

    def missing_marks(self) -> dict[str, float]:
        """The :meth:`marks` for `loss` and the monitored evaluation keys, as far as they have had none yet."""
        return self.marks(sorted(self._unmarked_keys))

    def _on_any_rank(self, answer: bool) -> bool:
        if self._args.world_size == 1 or not torch.distributed.is_initialized():
            return answer
        count = torch.tensor(float(answer), device=self._args.device)
        torch.distributed.all_reduce(count)
        return bool(count)


class _BatchLosses:
    """Follows `Trainer.training_step`. If it `hides_nan`, the filter gets the latest finite loss in place of a NaN."""

    def __init__(self, *, hides_nan: bool) -> None:
        self.hides_nan = hides_nan
        self.forget()

    def forget(self) -> None:
        self.is_latest_finite = True
        self._latest_finite: Any = None
        self._of_step: list[float] = []
        self._steps_without_loss = 0
        self._has_new_loss = False
        self._lacked_stand_in = False

    def intercept(self, training_step: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loss = training_step(*call, **kwargs)
        self._of_step.append(float(loss))  # The filter waits for the accelerator here anyway.
        self.is_latest_finite = math.isfinite(self._of_step[-1])
        if self.is_latest_finite:
            self._latest_finite = loss
            self._has_new_loss = True
            self._steps_without_loss = 0
        elif self._latest_finite is None:
            self._lacked_stand_in = True
        return self._latest_finite if self.hides_nan and self._latest_finite is not None else loss

    def end_step(self) -> float | None:
        """Returns this rank's loss in the step, unless that is a NaN to hide."""
        if not self.is_latest_finite:
            self._steps_without_loss += 1
        shares, self._of_step = self._of_step, []  # The Trainer has divided each by the number of batches.
        if self.hides_nan and not all(map(math.isfinite, shares)):
            return math.nan if self._steps_without_loss >= _MOST_STEPS_WITHOUT_LOSS else None
        return sum(shares) if shares else None

    def corrected(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        """`logs` without a `loss` that the filter has made up, or with NaN for it if there has long been no other."""
        if "loss" not in logs:
            return logs
        is_made_up = self._lacked_stand_in or not (self._has_new_loss or self.is_latest_finite)
        self._has_new_loss = self._lacked_stand_in = False
        if self._steps_without_loss >= _MOST_STEPS_WITHOUT_LOSS:
            return {**logs, "loss": math.nan}
        return {key: value for key, value in logs.items() if key != "loss" or not is_made_up}


def _changing(model: Any) -> Iterator[tuple[str, Any]]:
    """This rank's part of the dense floating-point tensors that training can change."""
    is_lazy = torch.nn.parameter.is_lazy
    for name, tensor in changed_by_training(model).items():
        if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64) and not is_lazy(tensor):
            part = (tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)).detach()
            if type(part) is torch.Tensor and part.layout is torch.strided and part.numel() and not part.is_meta:
                yield name, part


def _are_finite(tensors: list[Any]) -> bool:
    # The extremes show a NaN as well, and take no memory. Each device is waited for once.
    extremes: defaultdict[object, list[Any]] = defaultdict(list)
    for tensor in tensors:
        extremes[tensor.device].extend(tensor.aminmax())
    return all(torch.stack(on_device).isfinite().all() for on_device in extremes.values())


def _is_unextended(trainer: Any) -> bool:
    """Whether the Trainer and all its callbacks are the library's or ours, so that nothing else can evaluate."""
    parts = [trainer, *trainer.callback_handler.callbacks]
    return all(type(part).__module__.startswith(("transformers.", "resultbus.")) for part in parts)
