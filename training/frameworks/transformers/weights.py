"""Loading the weights of a Trainer's checkpoint into a model that already exists, and saving what adapters omit.

The Trainer's own loading passes over keys that do not match, and `from_pretrained` can only build a new model.
"""

import copy
import importlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ....common.errors import first_few, warn
from ....common.manifest import CheckpointError
from ...checkpoints.pretrained import OUTSIDE_ADAPTERS, PEFT_PREFIX, outside_adapters
from ...checkpoints.wrappers import uncompiled, with_keys_of, without_wrapper_keys, without_wrappers
from ..finding import import_framework
from . import safetensors, torch, transformers
from .shards import taking_whole_tensors

_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# These scale what an adapter adds. They change no shape, so the weights of another setting would seem to fit.
_SCALES = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")

_Tensors = dict[str, Any]


def load_weights(model: Any, folder: Path, *, partly: bool = False, resuming: bool = False) -> None:
    """Load `folder` into `model`, in place. If they do not fit, it raises `CheckpointError` and loads nothing.

    With `partly`, weights that only one side has, such as the head for another task, get a warning instead. A job
    that is `resuming` still needs all that it trains.
    """
    if not isinstance(model, torch.nn.Module):
        raise CheckpointError(f"{folder} holds the weights of a torch module, which a {type(model).__name__} is not")
    parts = _parts_of(without_wrappers(model), folder)
    loads = [(part, load) for part, path in parts for load in _loads(part, path, partly=partly, resuming=resuming)]
    for part, load in loads:
        with taking_whole_tensors(part):
            load()


def _parts_of(model: Any, folder: Path) -> Iterator[tuple[Any, Path]]:
    """The model with its folder. Of sentence-transformers, each module with weights, since each saves itself."""
    if hasattr(model, "sub_modules") and (folder / "router_config.json").is_file():
        routes = json.loads((folder / "router_config.json").read_bytes())["structure"]
        paths = {f"sub_modules.{route}.{at}": path for route in routes for at, path in enumerate(routes[route])}
        modules = {
            f"sub_modules.{route}.{at}": each for route, of in model.sub_modules.items() for at, each in enumerate(of)
        }
    elif isinstance(model, torch.nn.Sequential) and (folder / "modules.json").is_file():
        paths = {entry["name"]: entry["path"] for entry in json.loads((folder / "modules.json").read_bytes())}
        modules = dict(model.named_children())
    else:
        yield model, folder
        return
    if paths.keys() != modules.keys() or not all((folder / Path(path).name).is_dir() for path in paths.values()):
        raise CheckpointError(
            f"{folder} holds other modules than the model; build the model as it was when it was saved"
        )
    for name, module in modules.items():
        path = folder / Path(paths[name]).name
        if module.state_dict() or _find_file(path, _MODEL_FILES):
            yield from _parts_of(without_wrappers(getattr(module, "auto_model", module)), path)


def _loads(model: Any, folder: Path, *, partly: bool, resuming: bool) -> list[Callable[[], object]]:
    """Raise unless `folder` fits `model`. Returns the calls that load it."""
    if _saved_adapters(folder):
        return _loads_of_adapters(model, folder, partly=partly, resuming=resuming)
    if (file := _find_file(folder, _MODEL_FILES)) is None:
        advice = "FSDP's and DeepSpeed's shards have to be merged first, with their own tools"
        raise CheckpointError(f"{folder} holds no file with the model's weights; {advice}")
    own = model.state_dict(keep_vars=True)
    saved = _in_format_of(model, own, _read_tensors(file))
    needed = _needed_keys(model, own, saved)
    lost = [key for key in needed if key not in saved and getattr(own[key], "requires_grad", False)]
    if resuming and lost:
        raise CheckpointError(
            f"{folder} lacks weights that are being trained, which would start afresh: {first_few(lost)}; build the "
            "model as it was when it was saved, and freeze what was frozen before you call train()"
        )
    _require_fit(folder, saved, own, needed, partly=partly)
    for keys in _tied_keys(own):
        both = [key for key in keys if key in saved]
        if len(both) > 1 and not _is_same(saved[both[0]], saved[both[-1]]):
            raise CheckpointError(f"{both[0]} and {both[-1]} differ in {folder}, but the model ties them; untie them")
    return [partial(model.load_state_dict, saved, strict=False)]


def save_what_adapters_omit(model: Any, folder: Path) -> None:
    """If `folder` holds adapters, add what else training changes, such as a layer unfrozen by hand, and the head."""
    for part, path in _parts_of(model, folder):
        tensors = outside_adapters(part) if _saved_adapters(path) else {}
        omitted = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        if omitted:
            safetensors.save_file(omitted, path / OUTSIDE_ADAPTERS)


def _find_file(folder: Path, names: Collection[str]) -> Path | None:
    """The first of the files `names` that is in `folder`, or the index of its shards."""
    candidates = (folder / f"{name}{ending}" for name in names for ending in ("", ".index.json"))
    return next((path for path in candidates if path.is_file()), None)


def _read_tensors(path: Path) -> _Tensors:
    """The tensors in a file, or in all shards of an index. They are on the CPU."""
    if path.suffix == ".json":
        shards = sorted(set(json.loads(path.read_text("utf-8"))["weight_map"].values()))
        return {key: tensor for shard in shards for key, tensor in _read_tensors(path.with_name(shard)).items()}
    if path.suffix == ".safetensors":
        return safetensors.load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def _require_fit(folder: Path, saved: _Tensors, own: _Tensors, needed: Collection[str], *, partly: bool) -> None:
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
    found = "; ".join(f"{problem}: {first_few(keys)}" for problem, keys in problems.items() if keys)
    if not found:
        return
    if resized or not shapes or not partly:
        raise CheckpointError(f"{folder} does not fit the model ({found}); build the model as it was when it was saved")
    warn(f"only a part of the model is loaded from {folder} ({found}); for all of it, build it as it was when saved")


def _shape(tensor: Any) -> list[int] | None:
    """None for what takes any shape: a lazy layer's weight, or a module's extra state."""
    if not torch.is_tensor(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    return list(getattr(tensor, "ds_shape", tensor.shape))  # ZeRO-3 leaves an empty tensor in its place.


def _needed_keys(model: Any, own: _Tensors, saved: _Tensors) -> list[str]:
    """The model's keys, without those that `save_pretrained` leaves out: constants, and all but one of tied weights."""
    spare = set[str](getattr(model, "_keys_to_ignore_on_save", None) or ())
    for keys in _tied_keys(own):
        if not saved.keys().isdisjoint(keys):
            spare.update(keys)
    return [key for key in own if key not in spare]


def _tied_keys(own: _Tensors) -> list[list[str]]:
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for key, tensor in own.items():
        if torch.is_tensor(tensor):
            has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
            address = tensor.data_ptr() if has_memory else None
            groups[(tensor.device, address, tensor.shape, tensor.stride()) if address else id(tensor)].append(key)
    return [keys for keys in groups.values() if len(keys) > 1]


def _is_same(one: Any, other: Any) -> bool:
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _in_format_of(model: Any, own: _Tensors, saved: _Tensors) -> _Tensors:
    """`saved` under the model's keys. `save_pretrained` writes many models in an older format than they have."""
    as_saved = with_keys_of(model, saved)
    if not isinstance(model, transformers.PreTrainedModel) or _has_adapters(model):
        return as_saved
    if _has_same_keys(model, own, as_saved) and not _converts_values(model):
        return as_saved
    bare = without_wrapper_keys(model, saved)
    for key_mapping in (None, *filter(None, [_own_key_mapping(model)])):
        converted = _through_from_pretrained(model, bare, key_mapping)
        if _has_same_keys(model, own, converted):
            return converted
    return _through_from_pretrained(model, bare, None)


def _has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _has_same_keys(model: Any, own: _Tensors, saved: _Tensors) -> bool:
    return own.keys() >= saved.keys() >= set(_needed_keys(model, own, saved))


def _converts_values(model: Any) -> bool:
    """Whether the saved format may have transposed or permuted tensors, which their keys need not show."""
    with suppress(ModuleNotFoundError):  # transformers 4 only renames.
        conversions = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        return any(getattr(conversion, "operations", None) for conversion in conversions)
    return False


def _own_key_mapping(model: Any) -> dict[str, str]:
    """The renamings with which the model was loaded, such as the user's `key_mapping`. Saving reverses them."""
    conversions: list[Any] = getattr(model, "_weight_conversions", None) or []
    renamings = (conversion for conversion in conversions if not getattr(conversion, "operations", None))
    return {renaming.source_patterns[0]: renaming.target_patterns[0] for renaming in renamings}


def _through_from_pretrained(model: Any, saved: _Tensors, key_mapping: dict[str, str] | None) -> _Tensors:
    """`saved` as `from_pretrained` converts it. It fills a blank copy, as the constructor may need anything."""
    blank = _blank_copy(model, {})
    blank.config = copy.deepcopy(model.config)
    blank._keys_to_ignore_on_load_missing = None
    kind: Any = model.__class__

    class StandIn(kind):
        _keys_to_ignore_on_load_missing = None

        def __new__(cls, *_: object, **__: object) -> Any:
            return blank

    options: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}
    _, report = transformers.PreTrainedModel.from_pretrained.__func__(
        StandIn, None, config=blank.config, state_dict=dict(saved), key_mapping=key_mapping, **options
    )
    converted = {key: tensor for key, tensor in blank.state_dict().items() if key not in report["missing_keys"]}
    for key in report["unexpected_keys"]:
        converted[key] = None
    for key, shape, _ in report["mismatched_keys"]:
        converted[key] = torch.empty(shape, device="meta")
    return with_keys_of(model, converted)


def _blank_copy(module: Any, copies: dict[int, Any]) -> Any:
    """A copy of `module` with empty parameters, which take no memory until they are written to."""

    def blank(part: Any) -> Any:
        if part is not None and id(part) not in copies:
            if isinstance(part, torch.nn.Module):
                copies[id(part)] = _blank_copy(uncompiled(part), copies)
            elif isinstance(part, torch.nn.Parameter):
                copies[id(part)] = torch.nn.Parameter(torch.empty(_shape(part), dtype=part.dtype), requires_grad=False)
            else:
                copies[id(part)] = part.to("cpu", copy=True)
        return copies.get(id(part))

    members: dict[str, Any] = dict(module.__dict__)
    for kind in ("_modules", "_parameters", "_buffers"):
        members[kind] = {name: blank(part) for name, part in members[kind].items()}
    twin: Any = object.__new__(module.__class__)
    twin.__dict__.update(members)
    return twin


def _saved_adapters(folder: Path) -> dict[str, Path]:
    """The file of each adapter in `folder`, by name. PEFT saves the one called ``default`` without a subfolder."""
    folders = {path.name: path for path in sorted(folder.iterdir()) if path.is_dir()} | {"default": folder}
    return {name: file for name, path in folders.items() if (file := _find_file(path, _ADAPTER_FILES))}


def _loads_of_adapters(model: Any, folder: Path, *, partly: bool, resuming: bool) -> list[Callable[[], object]]:
    """Like :func:`_loads`, for the adapters in `folder`. Which are active or trainable does not change."""
    if not _has_adapters(model):
        advice = "add them with get_peft_model or add_adapter first, as for training"
        raise CheckpointError(f"{folder} holds PEFT adapters, but the model has none; {advice}")
    peft = import_framework("peft")
    own = model.state_dict(keep_vars=True)
    loads: list[Callable[[], object]] = []
    for name, file in _files_for(model, folder, partly=partly, resuming=resuming).items():
        saved = _with_prefix_of(model, _read_tensors(file))
        # With "auto", PEFT would ask the Hub about the base model. Embeddings that it did save are among `own`.
        current = peft.get_peft_model_state_dict(model, dict(own), adapter_name=name, save_embedding_layers=False)
        _require_fit(folder, saved, own | current, current, partly=partly)
        _require_same_scale(file.with_name("adapter_config.json"), model.peft_config[name], partly=partly)
        loads.append(partial(peft.set_peft_model_state_dict, model, current | saved, adapter_name=name))
    outside = folder / OUTSIDE_ADAPTERS
    omitted: _Tensors = with_keys_of(model, _with_prefix_of(model, _read_tensors(outside))) if outside.exists() else {}
    _require_fit(folder, own | omitted, own, (), partly=partly)
    return [*loads, partial(model.load_state_dict, omitted, strict=False)]


def _require_same_scale(config_file: Path, own: Any, *, partly: bool) -> None:
    """Raise if the adapter was trained at another scale. With `partly` that may be meant, and gets a warning."""
    saved: dict[str, Any] = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    values = {name: (saved[name], getattr(own, name, saved[name])) for name in _SCALES if name in saved}
    if changed := [f"{name} is {old} there and {new} here" for name, (old, new) in values.items() if old != new]:
        problem = f"the adapter in {config_file.parent} has another scale than the model's ({'; '.join(changed)})"
        if not partly:
            raise CheckpointError(f"{problem}; build the model as it was when it was saved")
        warn(f"{problem}, so the same weights give other outputs")


def _files_for(model: Any, folder: Path, *, partly: bool, resuming: bool) -> dict[str, Path]:
    """The file for each of the model's adapters that has one."""
    files = _saved_adapters(folder)
    if len(files) > 1 and "ref" in files and "ref" not in model.peft_config:  # TRL's frozen reference.
        if resuming:
            raise CheckpointError(f"{folder} was trained against a reference adapter; build the model as it was then")
        del files["ref"]
    active = model.active_adapters() if isinstance(model, transformers.PreTrainedModel) else model.active_adapters
    if len(files) == 1 and ("default" in files or not files.keys() <= model.peft_config.keys()):
        # A single adapter may go by any name. After `add_adapter`, the Trainer does not even save the name.
        files = dict.fromkeys(active[:1], *files.values())
    known = {name: file for name, file in files.items() if name in model.peft_config}
    if unknown := [name for name in files if name not in known]:
        problem = f"{folder} holds the adapter {unknown[0]!r}, which the model lacks; add it first"
        if not (partly and known):
            raise CheckpointError(problem)
        warn(problem)
    if unsaved := [name for name in active if name not in files]:
        warn(f"the active adapter {unsaved[0]!r} is not in {folder}, so it keeps its weights")
    return known


def _with_prefix_of(model: Any, saved: _Tensors) -> _Tensors:
    """`saved` without the prefixes of the wrappers that `model` does not have."""
    saved = without_wrapper_keys(model, saved)
    if isinstance(model, transformers.PreTrainedModel):
        return {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in saved.items()}
    return saved
