"""What `save_pretrained` would write for a model of transformers or PEFT, so that an export needs neither."""

import copy
import importlib
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ...common.errors import in_words
from .tracing import traced
from .wrappers import find_wrapped, plain_keys

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
OUTSIDE_ADAPTERS = "outside_adapters.safetensors"
"""The file beside a PEFT model's adapters for the other weights that training has changed."""
PEFT_PREFIX = "base_model.model."
"""The keys of a PeftModel start with this. Those of a model with `add_adapter` do so only in the files."""

# A layout takes seconds for thousands of experts. So each model's is kept, with all that it depends on.
_layouts: "WeakKeyDictionary[Any, tuple[object, str]]" = WeakKeyDictionary()


def pretrained_fields(item: object, state: Any) -> dict[str, Any]:
    """The fields of the manifest for a Hugging Face model and its `state`. Empty for any other item."""
    model = find_wrapped(item, lambda module: _is_transformer(module) or _is_peft(module))
    if model is None:
        return {}
    try:
        folders = _adapter_folders(model)
        files = {f"{folder}adapter_config.json": _adapter_config(model, name) for name, folder in folders.items()}
        files = files or _configs(model)
        own = {plain: state[key] for key, plain in plain_keys(state).items()}
        parameters = [(id(each), each.requires_grad) for _, each in model.named_parameters(remove_duplicate=False)]
        basis = (files, parameters, [(key, getattr(value, "shape", None)) for key, value in own.items()])
        if model not in _layouts or _layouts[model][0] != basis:
            layout = _layout_of_adapters(model, own, folders) if folders else {MODEL_FILE: _layout_of(model, own)}
            _layouts[model] = (basis, json.dumps(layout, separators=(",", ":")))
        return {"pretrained": files, "layout": _layouts[model][1]}
    except Exception as error:  # It must not cost the checkpoint.
        return {"why_no_layout": in_words(error)}


def changed_by_training(model: Any) -> dict[str, Any]:
    """The trainable parameters, and the running statistics of layers such as BatchNorm, by key."""
    tensors = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            tensors.update(module.named_buffers(name))
    return tensors


def outside_adapters(model: Any) -> dict[str, Any]:
    """What training changes beside the adapters, such as a layer that was unfrozen by hand, and the head."""
    names = set(getattr(model, "peft_config", ()))
    return {
        key: tensor
        for key, tensor in (_head_of(model) | changed_by_training(model)).items()
        # An adapter's name is part of its keys. But of a prompt encoder, PEFT saves only the output.
        if names.isdisjoint(key.split(".")) or key.startswith("prompt_encoder.")
    }


def _head_of(model: Any) -> dict[str, Any]:
    """The parameters of a head for a task. `from_pretrained` draws them at random, and PEFT may leave them frozen."""
    whole = _transformer_in(model)
    if whole is None or whole.can_generate() or whole.get_output_embeddings() is not None:
        return {}
    in_head = set(whole.parameters()) - set(whole.base_model.parameters())
    unquantized = sys.modules["torch"].nn.Parameter
    plain = {key: each for key, each in model.named_parameters() if type(each) is unquantized}
    return {key: each for key, each in plain.items() if each in in_head and ".original_module." not in key}


def _is_transformer(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _is_peft(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def _transformer_in(model: Any) -> Any:
    return next((each for each in model.modules() if _is_transformer(each)), None)


def _configs(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", str(model.dtype).split(".")[1])
    files = {"config.json": config.to_json_string()}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _layout_of(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    unsaved = model._keys_to_ignore_on_save or ()
    kept = {key: value for key, value in state.items() if key not in unsaved}
    if sys.modules["transformers"].__version__.startswith("4."):  # It loads the weights as it holds them.
        return {key: key for key in kept}
    with suppress(RuntimeError):  # Weights that were tied by hand, which the loader needs under each key.
        kept = sys.modules["transformers.modeling_utils"].remove_tied_weights_from_state_dict(dict(kept), model)
    revert = importlib.import_module("transformers.core_model_loading").revert_weight_conversion
    return traced(partial(revert, model), kept)


def _adapter_folders(model: Any) -> dict[str, str]:
    """The subfolder of each adapter, with its slash. After `merge_and_unload` a config may be left, but no adapter."""
    names = list(getattr(model, "peft_config", None) or ())
    if _is_peft(model):
        on_top = ["default"]
    elif names and any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        on_top = model.active_adapters() if model._hf_peft_config_loaded else ["default"]
    else:
        return {}
    return {name: "" if [name] == on_top else f"{name}/" for name in names}


def _adapter_config(model: Any, name: str) -> str:
    fields = model.peft_config[name].to_dict() | {"inference_mode": True}
    base = model.get_base_model() if _is_peft(model) else model
    fields["base_model_name_or_path"] = fields["base_model_name_or_path"] or base.__dict__.get("name_or_path") or None
    if fields["task_type"] is None:  # By this, AutoPeftModel finds the class.
        fields["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return json.dumps(fields, indent=2, default=sorted)  # It has sets.


def _layout_of_adapters(model: Any, state: dict[str, Any], folders: Mapping[str, str]) -> dict[str, Any]:
    of_adapter = partial(importlib.import_module("peft").get_peft_model_state_dict, model)
    # With "auto", PEFT would ask the Hub about the base model.
    with_embeddings = _may_be_resized(_transformer_in(model))
    prefix = "" if _is_peft(model) else PEFT_PREFIX
    layout: dict[str, Any] = {}
    for name, folder in folders.items():
        if model.peft_config[name].is_prompt_learning:
            parts = _layout_of_prompt(model, name, state, with_embeddings)
        else:
            parts = traced(partial(of_adapter, adapter_name=name, save_embedding_layers=with_embeddings), state)
        layout[folder + ADAPTER_FILE] = {prefix + key: part for key, part in parts.items()}
    return layout | {OUTSIDE_ADAPTERS: {key: key for key in plain_keys(outside_adapters(model)).values()}}


def _layout_of_prompt(model: Any, name: str, state: dict[str, Any], with_embeddings: bool) -> dict[str, Any]:
    """PEFT runs the prompt's encoder to save it. Unless that has layers of its own, the result is its embedding."""
    encoder = model.prompt_encoder[name]
    if [child for child, _ in encoder.named_children()] != ["embedding"]:
        raise ValueError(f"the prompt of {name!r} is computed by its encoder when it is saved")
    twin = copy.copy(model)

    def of_adapter(blanks: dict[str, Any]) -> dict[str, Any]:
        of_encoder = {key: blanks[f"prompt_encoder.{name}.{key}"] for key in encoder.state_dict()}
        prompt = of_encoder.pop("embedding.weight")
        twin.get_prompt_embedding_to_save = {name: prompt}.get
        saved = sys.modules["peft"].get_peft_model_state_dict(twin, blanks, name, save_embedding_layers=with_embeddings)
        return saved | of_encoder | {"prompt_embeddings": prompt}

    return traced(of_adapter, state)


def _may_be_resized(model: Any) -> bool:
    """Whether it may have rows for new tokens, which the base model lacks. It looks only at files on this machine."""
    if model is None or not model.name_or_path or not hasattr(model.config.get_text_config(), "vocab_size"):
        return False
    try:
        original = model.config.from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return original.get_text_config().vocab_size != model.config.get_text_config().vocab_size
