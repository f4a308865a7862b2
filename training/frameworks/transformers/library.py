"""The packages that this callback builds on, and what it has to know about a Trainer."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ....common.errors import first_few, warn
from ....common.manifest import CheckpointError
from ....common.plain import param_text, to_plain
from ...checkpoints.wrappers import without_wrappers
from ..finding import import_framework

transformers = import_framework("transformers")
torch = import_framework("torch")
safetensors = import_framework("safetensors.torch")


def holds_whole_model(trainer: Any) -> bool:
    """Whether each process has all the weights. FSDP, DeepSpeed and the like split them, and do their own loading."""
    settings = ("is_fsdp_enabled", "is_fsdp_xla_enabled", "is_deepspeed_enabled", "is_tp_enabled")
    is_split = any(getattr(trainer, name, False) for name in settings) or transformers.utils.is_sagemaker_mp_enabled()
    return not is_split and not any(hasattr(parameter, "to_local") for parameter in trainer.model.parameters())


def changed_by_training(model: Any) -> dict[str, Any]:
    """The trainable parameters, and the running statistics of layers such as BatchNorm, by key."""
    tensors = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            tensors.update(module.named_buffers(name))
    return tensors


# The labels of a model with a thousand classes are no setting, and MLflow would refuse them.
_LONGEST_VALUE = 6000


def settings_of(args: Any, model: Any) -> dict[str, Any]:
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


Tensors = dict[str, Any]


def find_file(folder: Path, names: Collection[str]) -> Path | None:
    """The first of the files `names` that is in `folder`, or the index of its shards."""
    candidates = (folder / f"{name}{ending}" for name in names for ending in ("", ".index.json"))
    return next((path for path in candidates if path.is_file()), None)


def read_tensors(path: Path) -> Tensors:
    """The tensors in a file, or in all shards of an index. They are on the CPU."""
    if path.suffix == ".json":
        shards = sorted(set(json.loads(path.read_text("utf-8"))["weight_map"].values()))
        return {key: tensor for shard in shards for key, tensor in read_tensors(path.with_name(shard)).items()}
    if path.suffix == ".safetensors":
        return safetensors.load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def require_fit(folder: Path, saved: Tensors, own: Tensors, needed: Collection[str], *, partly: bool) -> None:
    """Raise unless each of the `saved` tensors fits one of the model's `own`, and none of the `needed` is missing.

    With `partly`, tensors that only one side has get a warning, as long as there is something to load.
    """
    shapes = {key: (_shape(tensor), _shape(own[key])) for key, tensor in saved.items() if key in own}
    resized = [f"{key} is {old} there and {new} here" for key, (old, new) in shapes.items() if new not in (old, None)]
    problems = {
        "of another shape": resized,
        "not in the checkpoint": [key for key in needed if key not in saved],
        "not in the model": [key for key in saved if key not in own],
    }
    if not (found := _in_words(problems)):
        return
    if resized or not shapes or not partly:
        raise CheckpointError(f"{folder} does not fit the model ({found}); build the model as it was when it was saved")
    warn(f"only a part of the model is loaded from {folder} ({found}); for all of it, build it as it was when saved")


def _shape(tensor: Any) -> list[int] | None:
    """None for what takes any shape: a lazy layer's weight, or a module's extra state."""
    return list(tensor.shape) if torch.is_tensor(tensor) and not torch.nn.parameter.is_lazy(tensor) else None


def _in_words(problems: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{problem}: {first_few(keys)}" for problem, keys in problems.items() if keys)
