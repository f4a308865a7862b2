"""Averaged weights, which a checkpoint must hold in the place of those that are being trained."""

from typing import Any

from . import class_named, torch

Fingerprint = dict[tuple[str, int, object], str]


def averager(trainer: Any, name: str) -> Any:
    """The Trainer's callback of that class, or None."""
    return next((each for each in trainer.callbacks if class_named(each, name)), None)


def fingerprint(module: Any) -> Fingerprint:
    """The sum of this rank's part of each weight and buffer. A write to `.data` leaves no other trace."""
    sums: Fingerprint = {}
    for name, each in (*module.named_parameters(), *module.named_buffers()):
        if not (torch.nn.parameter.is_lazy(each) or each.is_meta) and each.is_floating_point():
            part = each.to_local() if class_named(each, "DTensor") else getattr(each, "ds_tensor", each)
            sums[name, part.numel(), part.dtype] = repr(part.detach().sum(dtype=torch.float32).item())  # NaN too.
    return sums


def has_other_weights(module: Any, earlier: Fingerprint) -> bool:
    """Whether weights have been swapped in since `earlier`, which the module could not swap in again after a load.

    It could if two sets of its own have only changed places. A shard that has been gathered since is not compared.
    """
    later = fingerprint(module)
    keys, weights = earlier.keys() & later.keys(), dict(module.named_parameters())
    has_changed = any(earlier[key] != later[key] for key in keys if key[0] in weights)
    return has_changed and sorted(earlier[key] for key in keys) != sorted(later[key] for key in keys)


def copy_of_weights(module: Any) -> dict[str, Any]:
    """Its tensors, on the CPU."""
    return {key: each.to("cpu", copy=True) for key, each in module.state_dict().items() if torch.is_tensor(each)}


def final_average(trainer: Any) -> dict[str, Any] | None:
    """The parameters that `StochasticWeightAveraging` puts into the module when training ends, without a validation."""
    swa = averager(trainer, "StochasticWeightAveraging")
    if swa is None or not swa._initialized or (trainer.max_epochs != -1 and trainer.current_epoch - 1 != swa.swa_end):
        return None
    # The copy was made before the module's `setup`, which may have compiled a part and so changed the names.
    average = dict(zip(map(id, trainer.lightning_module.parameters()), swa._average_model.parameters(), strict=False))
    named = trainer.lightning_module.named_parameters(remove_duplicate=False)
    return {key: average[id(each)].detach() for key, each in named if id(each) in average}


def resume_swa(trainer: Any) -> None:
    """Have `StochasticWeightAveraging` build its scheduler now, and undo the step that this takes.

    It would wait for the start of an epoch, of which a job that resumes inside one has none.
    """
    swa = averager(trainer, "StochasticWeightAveraging")
    if swa is not None and swa._scheduler_state is not None and trainer.current_epoch <= swa.swa_end:
        groups = trainer.optimizers[0].param_groups
        rates = [group["lr"] for group in groups]
        swa.on_train_epoch_start(trainer, trainer.lightning_module)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
