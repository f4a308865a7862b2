"""The weights that a Trainer holds beside its model and does not save: TRL's reference, and those of a loss."""

from pathlib import Path
from typing import Any

from ....common.errors import ConfigError, first_few
from ....common.manifest import CheckpointError
from ..finding import import_framework
from . import torch
from .shards import fill, whole

COMPANIONS_FILE = "companions.pt"


class Companions:
    """Saves and loads those which the script would not build again as they are. All ranks must make each call."""

    def __init__(self) -> None:
        self._has_loaded_reference = False

    def models_to_start(self, trainer: Any) -> list[Any]:
        """What `from_checkpoint` has to go into: the model, and a reference that is a copy of it. It may refuse."""
        model, reference = trainer.model, _reference_of(trainer)
        if getattr(trainer.args, "precompute_ref_log_probs", False):
            raise _refusal("the reference's log probabilities were computed from the weights before it")
        if getattr(model, "peft_config", None):
            if reference is None and hasattr(trainer, "ref_model") and getattr(trainer, "beta", None) != 0:
                raise _refusal("the reference would be the model without the checkpoint's adapter")
        elif reference is not None and _are_equal(model, reference, trainer.is_world_process_zero()):
            self._has_loaded_reference = True
            return [model, reference]
        elif reference is not None and _source_of(reference) == _source_of(model):
            raise _refusal("`ref_model` has the model's name but other weights, so it may be meant as a copy or not")
        return [model]

    def save(self, trainer: Any, folder: Path) -> None:
        has_own_reference = self._has_loaded_reference or getattr(trainer.args, "sync_ref_model", False)
        saved: dict[str, Any] = {}
        for key, tensor in _tensors_of(trainer, with_reference=has_own_reference).items():
            gathered = whole(tensor)
            if trainer.is_world_process_zero():
                saved[key] = gathered.cpu()
        if saved:
            torch.save(saved, folder / COMPANIONS_FILE)

    def resume(self, trainer: Any, folder: Path) -> None:
        if not (folder / COMPANIONS_FILE).exists():
            return
        saved = torch.load(folder / COMPANIONS_FILE, weights_only=True, mmap=True)
        own = _tensors_of(trainer, with_reference=True)
        if lacking := [key for key in saved if key not in own]:
            raise CheckpointError(f"{folder} holds {first_few(lacking)}, which this Trainer lacks; build it as before")
        for key, value in saved.items():
            fill(own[key], value)
        self._has_loaded_reference = any(key.startswith("ref_model.") for key in saved)


def _refusal(problem: str) -> ConfigError:
    return ConfigError(
        f"it comes too late for this Trainer: {problem}. In its place, load the checkpoint's `transformers` folder "
        "with from_pretrained before you build the Trainer; an adapter needs is_trainable=True",
        "from_checkpoint",
    )


def _reference_of(trainer: Any) -> Any:
    reference = getattr(trainer, "ref_model", None)
    return None if reference is None else trainer.accelerator.unwrap_model(reference)


def _source_of(model: Any) -> str:
    return getattr(model, "name_or_path", "")


def _are_equal(model: Any, other: Any, is_main: bool) -> bool:
    """Whether they have the same weights, at the lower precision. FSDP may have loaded those on rank 0 alone."""
    ones, others = list(model.parameters()), list(other.parameters())
    are_equal = len(ones) == len(others)
    for pair in zip(ones, others, strict=False):
        coarse, fine = sorted(map(whole, pair), key=lambda tensor: tensor.element_size())
        are_equal = are_equal and is_main and torch.equal(coarse, fine.to(coarse))
    return import_framework("accelerate.utils").broadcast_object_list([are_equal])[0]


def _tensors_of(trainer: Any, *, with_reference: bool) -> dict[str, Any]:
    loss: Any = getattr(trainer, "loss", None)  # In sentence-transformers it holds the model, and there may be several.
    losses: Any = loss if isinstance(loss, dict) else {"": loss}  # pyright: ignore[reportUnknownVariableType]
    of_model = set(map(id, trainer.model.parameters()))
    tensors = {
        f"loss{name}.{key}": parameter
        for name, module in losses.items()
        if isinstance(module, torch.nn.Module)
        for key, parameter in module.named_parameters()
        if parameter.requires_grad and id(parameter) not in of_model and not key.startswith("model.")
    }
    if with_reference and (reference := _reference_of(trainer)) is not None:
        tensors |= reference.state_dict(prefix="ref_model.", keep_vars=True)
    return tensors
