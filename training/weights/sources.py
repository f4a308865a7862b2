"""Finding the weights in one item of a checkpoint, whoever saved it."""

import json
import zipfile
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from ...common.errors import ConfigError, warn
from ...common.manifest import MODEL, CheckpointError, Manifest, StoredItem, files_in
from ..checkpoints.averages import average_among
from ..checkpoints.pretrained import ADAPTER_FILE, MODEL_FILE, OUTSIDE_ADAPTERS, PEFT_PREFIX
from ..checkpoints.wrappers import plain_keys
from ..frameworks.finding import FRAMEWORKS
from .tensors import (
    Tensors,
    arranged,
    has_arrays,
    in_keras_file,
    in_pickle,
    in_safetensors,
    in_shards,
    in_torch_archive,
)

T = TypeVar("T")

# The files of torch that a model's loader also takes as safetensors, under these names.
_CONVERTED = {"pytorch_model.bin": MODEL_FILE, "adapter_model.bin": ADAPTER_FILE}
_INDEX = ".index.json"
# Those of transformers, PEFT, sentence-transformers and diffusers.
_CONFIGS = ("config.json", "adapter_config.json", "modules.json", "model_index.json")
# What only the Trainer, accelerate, FSDP and DeepSpeed need, at the top of the folder.
_TRAINING_ONLY = """
    optimizer*.pt optimizer*.bin optimizer_[0-9]* scheduler*.pt scheduler*.bin scaler.pt rng_state*.pth random_states_*
    training_args.bin trainer_state.json pytorch_model_fsdp* global_step* latest zero_to_*.py
"""
_REFERENCE_ADAPTER = "ref"  # TRL's frozen copy of the adapter that training began with.


@dataclass(frozen=True)
class Weights:
    """The tensors for each safetensors file, and for a Hugging Face model the `other_files` of its folder."""

    tensors: dict[str, Tensors]
    other_files: dict[str, bytes] = field(default_factory=dict[str, bytes])


def item_in(manifest: Manifest, name: str | None, checkpoint: Path) -> str:
    """The item that `name` means. A checkpoint of the first release does not say which one is a framework's."""
    if name is None:
        average = average_among([own for own, item in manifest.items.items() if item.format == "torch"])
        if average and MODEL in manifest.items:
            problem = f"{checkpoint} has both {MODEL!r} and its average {average!r}"
            raise ConfigError(f"{problem}; name the one that was scored", "item")
        name = MODEL
    of_framework = (own for own in manifest.items if own in FRAMEWORKS and name == MODEL)
    own = manifest.item_called(name) or next(of_framework, None)
    if own is None:
        raise CheckpointError(f"{checkpoint}: {manifest.why_missing(name)}")
    return own


def weights_in(item: StoredItem, checkpoint: Path) -> Weights:
    """Raises `CheckpointError` if there are none."""
    path = checkpoint / item.path
    if item.format == "per-rank":
        raise CheckpointError(f"{path} has a part for each rank, so it is not one model")
    if item.format == "directory":
        weights = _in_directory(path, item.training_only or [])
    else:
        tensors = in_torch_archive(path) if item.format == "torch" else in_pickle(path)
        weights = _as_registered({key or path.stem: tensor for key, tensor in tensors.items()}, item)
    if not any(map(has_arrays, weights.tensors.values())):
        raise CheckpointError(f"{path} holds no tensors that can be read")
    return _for_inference(weights)


def _as_registered(tensors: Tensors, item: StoredItem) -> Weights:
    texts = {name: text.encode() for name, text in (item.pretrained or {}).items()}
    if item.layout is None and texts:
        problem = "the checkpoint is of an earlier release, so the weights have the keys of the model's state_dict()"
        warn(f"{problem}; load them with the version of transformers that trained them")
    files = {MODEL_FILE: tensors} if item.layout is None else arranged(_unwrapped(tensors), item.layout)

    def inside(files: dict[str, T]) -> dict[str, T]:  # A manifest may come from anybody.
        return {name: each for name, each in files.items() if not Path(name).anchor and ".." not in Path(name).parts}

    return Weights(inside(files), inside(texts))


def _in_directory(folder: Path, training_only: list[str]) -> Weights:
    if (weights := _as_hugging_face_saves(folder, [*training_only, *_TRAINING_ONLY.split()])).tensors:
        return weights
    for shards in (folder, folder / "model.ckpt"):  # Those of `sharded`, and those of Lightning.
        if (shards / ".metadata").exists():
            return Weights({MODEL_FILE: in_shards(shards)})
    for name, part in [("model.ckpt", "state_dict"), ("checkpoint.pt", "model_state_dict")]:  # Lightning and PyKEEN.
        if (folder / name).is_file():
            return Weights({MODEL_FILE: in_torch_archive(folder / name, part)})
    if (folder / "model.weights.h5").is_file():
        return Weights({MODEL_FILE: in_keras_file(folder / "model.weights.h5")})
    if (folder / "model.zip").is_file():  # Stable-Baselines3.
        with zipfile.ZipFile(folder / "model.zip") as archive:
            if "policy.pth" in archive.namelist():
                return Weights({MODEL_FILE: in_torch_archive(archive.read("policy.pth"))})
    names = ", ".join(sorted(entry.name for entry in folder.iterdir())[:5])
    raise CheckpointError(f"{folder} holds no tensors that can be read; copy what you need of it ({names})")


def _as_hugging_face_saves(folder: Path, unwanted: list[str]) -> Weights:
    """Each file of weights, at any depth and with all its shards in one. Beside a config, also all other files."""
    paths = sorted(file.relative_to(folder) for file in files_in(folder))
    paths = [path for path in paths if not any(fnmatchcase(path.parts[0], each) for each in unwanted)]
    has_config = any(path.name in _CONFIGS for path in paths)
    shards = {path: _shards_of(folder, path) for path in paths if path.name.endswith(_INDEX)}
    in_an_index = {shard for of_index in shards.values() for shard in of_index}
    weights = Weights({})
    for path in paths:
        name = path.name.removesuffix(_INDEX)
        is_safetensors = name.endswith(".safetensors")
        if path in in_an_index:
            continue
        if name in (*_CONVERTED, *_CONVERTED.values()) or (is_safetensors and has_config):
            target = path.with_name(_CONVERTED.get(name, name)).as_posix()
            read = in_safetensors if is_safetensors else in_torch_archive
            if is_safetensors or target not in weights.tensors:  # A loader prefers those too.
                parts = (read(folder / part) for part in shards.get(path, [path]))
                weights.tensors[target] = {key: tensor for part in parts for key, tensor in part.items()}
        elif has_config:
            weights.other_files[path.as_posix()] = (folder / path).read_bytes()
    return weights


def _shards_of(folder: Path, index: Path) -> list[Path]:
    return sorted(map(index.with_name, set(json.loads((folder / index).read_bytes())["weight_map"].values())))


def _for_inference(weights: Weights) -> Weights:
    """`weights` without wrappers' keys and TRL's reference, and with all that was trained in each adapter's file."""
    tensors = {name: _unwrapped(each) for name, each in weights.tensors.items()}
    has_reference = {ADAPTER_FILE, f"{_REFERENCE_ADAPTER}/{ADAPTER_FILE}"} <= tensors.keys()
    unwanted = (OUTSIDE_ADAPTERS, f"*/{OUTSIDE_ADAPTERS}", *([f"{_REFERENCE_ADAPTER}/*"] if has_reference else []))
    for name in [name for name in tensors if name.endswith(ADAPTER_FILE)]:
        # The model's folder is the adapter's own, or the one above.
        beside = ((folder / OUTSIDE_ADAPTERS).as_posix() for folder in Path(name).parents[:2])
        outside = next((tensors[file] for file in beside if file in tensors), Tensors())
        # PEFT's loader puts any key of this file into the model. Of a prompt encoder it wants only the output.
        tensors[name] = {
            key if key.startswith("base_model.") else PEFT_PREFIX + key: tensor
            for key, tensor in outside.items()
            if not key.startswith("prompt_encoder.")
        } | tensors[name]

    def wanted(files: dict[str, T]) -> dict[str, T]:
        return {name: each for name, each in files.items() if not any(fnmatchcase(name, one) for one in unwanted)}

    return Weights(wanted(tensors), wanted(weights.other_files))


def _unwrapped(tensors: Tensors) -> Tensors:
    return {plain: tensors[key] for key, plain in plain_keys(tensors).items()}
