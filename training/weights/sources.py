"""Finding the weights in one item of a checkpoint, whoever saved it."""

import json
import zipfile
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ...common.manifest import MODEL, CheckpointError, Manifest, StoredItem, files_in
from ..checkpoints.wrappers import OUTSIDE_ADAPTERS, plain_keys
from ..frameworks.finding import FRAMEWORKS
from .tensors import Tensors, in_keras_file, in_pickle, in_safetensors, in_shards, in_torch_archive

MODEL_FILE = "model.safetensors"
_HUB_CONFIGS = ("config.json", "adapter_config.json")
# Weights, which are written anew, and what only the Trainer, FSDP and DeepSpeed need.
_NOT_COPIED = (
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "trainer_state.json"),
    *("optimizer_[0-9]*", "pytorch_model_fsdp*", "global_step*", "latest", "zero_to_fp32.py"),
)


@dataclass(frozen=True)
class Weights:
    """The tensors for each safetensors file, and for a Hugging Face model the `other_files` of its folder."""

    tensors: dict[str, Tensors]
    other_files: dict[str, bytes] = field(default_factory=dict[str, bytes])


def item_in(manifest: Manifest, name: str, checkpoint: Path) -> str:
    """The item that `name` means. A checkpoint of the first release does not say which one is a framework's."""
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
        weights = _in_directory(path)
    else:
        tensors = in_torch_archive(path) if item.format == "torch" else in_pickle(path)
        texts = {name: text.encode() for name, text in (item.pretrained or {}).items() if name == Path(name).name}
        weights = Weights({MODEL_FILE: {key or path.stem: tensor for key, tensor in tensors.items()}}, texts)
    if not any(weights.tensors.values()):
        raise CheckpointError(f"{path} holds no tensors that can be read")
    return Weights({name: _unwrapped(tensors) for name, tensors in weights.tensors.items()}, weights.other_files)


def _in_directory(folder: Path) -> Weights:
    if tensors := _as_hugging_face_saves(folder):
        names = [file.relative_to(folder) for file in sorted(files_in(folder))]
        others = [name for name in names if not any(fnmatchcase(p, each) for p in name.parts for each in _NOT_COPIED)]
        has_config = any(name.name in _HUB_CONFIGS for name in others)
        return Weights(tensors, {name.as_posix(): (folder / name).read_bytes() for name in others if has_config})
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


def _as_hugging_face_saves(folder: Path) -> dict[str, Tensors]:
    """The model's file with all its shards in one, and the file of each adapter."""
    found = {MODEL_FILE: _first_of(folder, MODEL_FILE, "pytorch_model.bin")}
    for inner in [folder, *sorted(path for path in folder.iterdir() if path.is_dir())]:
        name = (inner / "adapter_model.safetensors").relative_to(folder).as_posix()
        found[name] = _first_of(inner, "adapter_model.safetensors", "adapter_model.bin")
    found[OUTSIDE_ADAPTERS] = _first_of(folder, OUTSIDE_ADAPTERS)
    return {name: tensors for name, tensors in found.items() if tensors}


def _first_of(folder: Path, *names: str) -> Tensors:
    for name in names:
        read = in_safetensors if name.endswith(".safetensors") else in_torch_archive
        if (folder / name).is_file():
            return read(folder / name)
        index = folder / f"{name}.index.json"
        if index.is_file():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: tensor for shard in shards for key, tensor in read(index.with_name(shard)).items()}
    return {}


def _unwrapped(tensors: Tensors) -> Tensors:
    return {plain: tensors[key] for key, plain in plain_keys(tensors).items()}
