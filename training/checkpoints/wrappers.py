"""Seeing through what wraps a torch model: its weights' keys, and the model itself.

`torch.compile` and `DistributedDataParallel` hold the model as an attribute, whose name becomes part of each key:
``layer.weight`` turns into ``_orig_mod.layer.weight``. The weights are the same, so the keys are renamed when loading.
"""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

# The attributes of torch.compile; DataParallel and DDP; Opacus; Fabric; activation checkpointing; and FSDP.
_WRAPPER_ATTRIBUTES = frozenset(
    {"_orig_mod", "module", "_module", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)

_UPDATES_OF_AN_AVERAGE = "n_averaged"  # All that torch's AveragedModel has beside its `module`.


def without_wrappers(model: Any) -> Any:
    """The model inside `torch.compile`, DataParallel and DDP. A model's own layer called ``module`` is no wrapper."""
    torch: Any = sys.modules["torch"]
    model = uncompiled(model)
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return without_wrappers(model.module)
    return model


def uncompiled(module: Any) -> Any:
    """The module that was given to `torch.compile`, or else `module` itself."""
    while "_orig_mod" in module._modules:
        module = module._orig_mod
    return module


def find_wrapped(model: Any, is_wanted: Callable[[Any], object]) -> Any:
    """The first module that `is_wanted`, from `model` inwards, or None.

    Since the caller knows what it looks for, any module that holds nothing but one child with a wrapper's name counts
    as a wrapper here.
    """
    while not is_wanted(model):
        children: dict[str, Any] = getattr(model, "_modules", {})
        if len(children) != 1 or not _WRAPPER_ATTRIBUTES.issuperset(children):
            return None
        (model,) = children.values()
    return model


def with_keys_of(model: object, state: Any) -> Any:
    """`state`, in which the keys that differ from those of `model` only by wrappers are the model's.

    Any other key stays, so that `load_state_dict` names it. For what is no torch module, `state` is returned as it is.
    """
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module) or not isinstance(state, Mapping):
        return state
    module = cast("Any", model)
    saved = cast("Mapping[Any, Any]", state)
    submodules = [name for name, _ in module.named_modules(remove_duplicate=False)]
    if not all(isinstance(key, str) for key in saved) or all(_bare(key) == key for key in [*saved, *submodules]):
        return saved
    new_keys = _pair(saved, module.state_dict())
    kept = [key for key in saved if key in new_keys or key != _UPDATES_OF_AN_AVERAGE]
    if all(old == new for old, new in new_keys.items()):
        return saved
    renamed: Any = OrderedDict((new_keys.get(key, key), saved[key]) for key in kept)
    # torch keeps each submodule's format version there. Without it, some layers take their weights for very old ones.
    versions = {_bare(name): version for name, version in getattr(saved, "_metadata", {}).items()}
    renamed._metadata = OrderedDict((name, versions[_bare(name)]) for name in submodules if _bare(name) in versions)
    return renamed


def without_wrapper_keys(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` without what `torch.compile` and DDP add to its keys. It serves where `model` has other keys anyway."""
    prefix = "" if "module" in model._modules else "module."
    return {key.replace("_orig_mod.", "").removeprefix(prefix): value for key, value in state.items()}


def plain_keys(keys: Collection[str]) -> dict[str, str]:
    """For each of a saved model's `keys`, what it would be without wrappers. A layer called ``module`` stays.

    An `AveragedModel` counts as a wrapper, and its own key is left out.
    """
    if [key for key in keys if not key.startswith("module.")] == [_UPDATES_OF_AN_AVERAGE] and len(keys) > 1:
        keys = [key for key in keys if key != _UPDATES_OF_AN_AVERAGE]
    parts = {key: [part for part in key.split(".") if part not in _WRAPPER_ATTRIBUTES - {"module"}] for key in keys}
    while parts and all(len(path) > 1 and path[0] == "module" for path in parts.values()):
        parts = {key: path[1:] for key, path in parts.items()}
    plain = {key: ".".join(path) for key, path in parts.items()}
    return plain if len(set(plain.values())) == len(plain) else {key: key for key in keys}


def _pair(saved_keys: Iterable[str], own_keys: Iterable[str]) -> dict[str, str]:
    """The model's own key for each saved key that has one."""
    saved = _by_bare_key(saved_keys)
    own = _by_bare_key(own_keys)
    # A model may have a layer that is really called `module`. Wrapping keeps the order of the keys, which tells those.
    return {
        old: new
        for bare, keys in saved.items()
        if len(keys) == len(own[bare])
        for old, new in zip(keys, keys if set(keys) == set(own[bare]) else own[bare], strict=True)
    }


def _by_bare_key(keys: Iterable[str]) -> defaultdict[str, list[str]]:
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for key in keys:
        groups[_bare(key)].append(key)
    return groups


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_ATTRIBUTES)
