"""What a resumed fit needs, beyond Lightning's own checkpoint, to equal an unbroken one."""

import math
import pickle
import random
from pathlib import Path
from typing import Any

from ...checkpoints.items import generator_state
from ..finding import import_framework
from . import class_named, pl, torch

EPOCH_FILES = "epoch-*.pt"
_SUMS = ("value", "cumulated_batch_size")
_isolate_rng = pl.utilities.seed.isolate_rng


class EpochState:
    """One rank's place in an epoch: its sums so far, its torchmetrics, and the seed of the order of its batches."""

    def __init__(self, trainer: Any) -> None:
        self.has_lost_sums = False
        """Whether this epoch was resumed from a checkpoint that lacks them, as one of other ranks does."""
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._shuffled_by: Any = None
        self._saved: dict[str, Any] = {}

    def save(self, folder: Path) -> None:
        """Write this rank's file."""
        results = self._loop.epoch_loop._results
        sums = {
            key: _values(each, _SUMS) for key, each in results.valid_items() if each.is_tensor and each.meta.on_epoch
        }
        metrics = {name: _values(each, [*each._defaults, "_update_count"]) for name, each in self._metrics().items()}
        state = {"sums": self._saved.get("sums", {}) | sums, "metrics": metrics, "shuffled_by": self._shuffled_by}
        torch.save(state | {"has_lost_sums": self.has_lost_sums}, self._file(folder, EPOCH_FILES))

    def resume(self, folder: Path) -> None:
        """Call this when training starts, from the checkpoint whose ``lightning`` folder this is."""
        loop, file = self._loop, self._file(folder, EPOCH_FILES)
        if file.is_file():
            self._saved = torch.load(file, map_location="cpu", weights_only=False)
        self._load_generators_of_old_release(folder)
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
        # Lightning 2.2 has reset the epochs' counts by now.
        if epochs.processed < epochs.started or (batches.current.ready and not batches.is_last_batch):
            self.has_lost_sums = self._saved.get("has_lost_sums", True)
        elif batches.is_last_batch:
            self._saved.pop("shuffled_by", None)
            self._begin_anew()

    def load_metrics(self) -> None:
        """Call this before the hooks of the first epoch, and after `on_train_start`, where a module resets its own."""
        saved = self._saved.pop("metrics", {})
        for name, metric in self._metrics().items():
            for key, value in saved.get(name, {}).items():
                setattr(metric, key, pl.utilities.move_data_to_device(value, metric.device))

    def start_epoch(self, start: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """In the place of the epoch loop's `on_run_start`."""
        self.load_metrics()
        batches_done = self._loop.epoch_loop.batch_progress.current.ready
        self._shuffled_by = self._saved.pop("shuffled_by", None) if batches_done else torch.get_rng_state()
        start(*args, **kwargs)
        if batches_done and self._shuffled_by is not None and all(map(_starts_over, self._loaders())):
            fetcher = args[0]
            with _isolate_rng():
                torch.set_rng_state(self._shuffled_by)
                fetcher.fetched = 0
                if self._trainer.current_epoch:  # The iterator of the first epoch is made during the set-up.
                    iter(fetcher)
                for _ in range(batches_done):
                    next(fetcher)

    def note_batch(self) -> None:
        """Add the saved sums to those that the batch has begun."""
        self._loop._restarting = False  # Or else Lightning leaves out this epoch's step of a ReduceLROnPlateau.
        saved, results = self._saved.get("sums", {}), self._loop.epoch_loop._results
        for key in saved.keys() & results.keys():
            result = results[key]
            is_extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
            combine = result.meta.reduce_fx if is_extreme else torch.add
            for name, earlier in saved.pop(key).items():
                later = getattr(result, name)
                setattr(result, name, combine(later, earlier.to(later.device)))

    def end_epoch(self) -> set[str]:
        """Returns the keys whose values are reductions over only a part of the epoch, and would rival whole ones."""
        trainer = self._trainer
        is_cut_short = not trainer.is_last_batch and trainer.current_epoch > 0
        is_partial = self.has_lost_sums or (is_cut_short and math.isfinite(trainer.num_training_batches))
        self.has_lost_sums, self._saved = False, {}
        logged = [each.meta for each in self._loop.epoch_loop._results.values()] if is_partial else []
        of_batches = [meta for meta in logged if meta.on_epoch and "epoch" not in meta.fx]
        return {key for meta in of_batches for key in (meta.name, f"{meta.name}_epoch")}

    def _begin_anew(self) -> None:
        """Have a fit that resumes between two epochs begin the next one as an unbroken fit does.

        Under `max_steps`, Lightning would end the last epoch once more. And it would keep the iterator of its set-up,
        whose seed was drawn before the run loaded the generators.
        """
        loop = self._loop
        if loop._combined_loader_states_to_load:
            loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
            loop._combined_loader_states_to_load = []
            with _isolate_rng():
                iter(loop._data_fetcher)
        epochs = loop.epoch_progress
        epochs.total.completed, epochs.current.completed = epochs.total.processed, epochs.current.processed
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each._restarting = False
            getattr(each, "reset_restart_stage", tuple)()  # From Lightning 2.5 on.
        if all(isinstance(loader, torch.utils.data.DataLoader) for loader in self._loaders()):
            loop._resuming_from_checkpoint = False

    def _load_generators_of_old_release(self, folder: Path) -> None:
        """Release 578b7ec saved the global generators here, and not as an item of the run."""
        file = self._file(folder, "generators-*.pkl")
        if file.is_file():
            generators = filter(None, map(generator_state, (random, import_framework("numpy.random"), torch)))
            for each, state in zip(generators, pickle.loads(file.read_bytes()), strict=True):
                each.load_state_dict(state)

    def _file(self, folder: Path, pattern: str) -> Path:
        return folder / pattern.replace("*", f"{self._trainer.global_rank}-of-{self._trainer.world_size}")

    def _loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    def _metrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: each for name, each in modules if class_named(each, "Metric") and hasattr(each, "_defaults")}


def _values(owner: object, names: Any) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def _starts_over(loader: Any) -> bool:
    """Whether `loader` is sure to know nothing of its place. A sampler or a stream of the user's own may restore it."""
    if type(loader) is not torch.utils.data.DataLoader or isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return False
    samplers = filter(None, (loader.sampler, loader.batch_sampler))
    return all(type(each).__module__.startswith("torch.") for each in samplers)
