"""The callback for Lightning. A step is `trainer.global_step`, which is one more than its loggers are told."""

import sys
from pathlib import Path
from typing import Any

from ...trackers.common.errors import ConfigError
from .bridge import Bridge, import_framework

# A Trainer takes only the callbacks of its own package.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl = import_framework("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch")
torch = import_framework("torch")

_FILE = "model.ckpt"


class RunCallback(pl.Callback):
    """Logs what `self.log` is given, saves with `trainer.save_checkpoint`, and stops `fit`."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._seen: dict[str, object] = {}

    @property
    def resume_path(self) -> Path | None:
        """For `ckpt_path=`, when the run was resumed."""
        return self._bridge.resume_path(_FILE)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._bridge.require_one_process(trainer.world_size)
        if stage != "fit":
            return
        if (trainer.min_epochs or trainer.min_steps) and self._bridge.has_stoppers:
            raise ConfigError("the Trainer's min_epochs and min_steps overrule a stop; use the stopper's min_steps")
        if trainer.early_stopping_callbacks:
            self._bridge.warn_of_rival("Lightning's EarlyStopping")

        def load(folder: Path) -> None:
            pl_module.load_state_dict(torch.load(folder / _FILE, map_location="cpu", weights_only=False)["state_dict"])

        self._bridge.register(lambda folder: trainer.save_checkpoint(folder / _FILE, weights_only=False), load)
        if self._bridge.loop.referee.decide(self._bridge.loop.steps_begun):
            trainer.should_stop = True  # From on_train_start it would be too late for the first batch.
            self._bridge.loop.end()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._seen = dict(trainer.callback_metrics)  # Whatever the sanity check or an earlier fit left there.
        self._bridge.begin(trainer.global_step, "ckpt_path=callback.resume_path to fit()")
        if hparams := dict(pl_module.hparams):
            self._bridge.run.log_params(hparams)
        # Added only now: a Trainer with enable_checkpointing=False refuses to be built with a Checkpoint.
        trainer.callbacks = [*trainer.callbacks, _EpochEnd(self)]

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: object, batch: object, batch_idx: int) -> None:
        step = trainer.global_step
        if not self._bridge.is_training or step == self._bridge.loop.steps_begun:  # Gradients are accumulating.
            return
        self._bridge.loop.enter(step)
        if trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0:
            self._log_new_values(trainer)
        if not trainer.is_last_batch:
            self.decide(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log_new_values(trainer)
            # The last batch of an epoch waits for the epoch's own metrics, and for a state that resumes well.
            if trainer.state.fn == "fit" and not trainer.is_last_batch:
                self.decide(trainer)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_new_values(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._bridge.end()
        self._remove_epoch_end(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove_epoch_end(trainer)
        if self._bridge.is_training:
            self._bridge.loop.end(left_early=True)

    def end_epoch(self, trainer: Any) -> None:
        self._log_new_values(trainer)
        self.decide(trainer)
        self._bridge.loop.leave()

    def decide(self, trainer: Any) -> None:
        if self._bridge.decide(trainer.global_step):
            trainer.should_stop = True

    def _log_new_values(self, trainer: Any) -> None:
        # A value stays in callback_metrics until it is replaced, so only a tensor with other memory is news.
        current = dict(trainer.callback_metrics)
        new = {key: value for key, value in current.items() if not _is_same(self._seen.get(key), value)}
        self._seen = current
        # Before fit, a validation is the baseline of step 0.
        self._bridge.log(new, trainer.global_step)

    def _remove_epoch_end(self, trainer: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, _EpochEnd)]


def _is_same(old: Any, new: Any) -> bool:
    # Lightning hands out a detached view each time. XLA tensors have no address.
    return old is new or (torch.is_tensor(old) and torch.is_tensor(new) and old.data_ptr() == new.data_ptr() != 0)


class _EpochEnd(pl.callbacks.Checkpoint):
    """Lightning calls a `Checkpoint` after the module's own on_train_epoch_end, which may still log."""

    def __init__(self, owner: RunCallback) -> None:
        self._owner = owner

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._owner.end_epoch(trainer)
