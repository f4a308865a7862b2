"""A Hugging Face model that a plain loop has registered is exported as its own `save_pretrained` writes it."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from resultbus.common.errors import ResultbusWarning
from resultbus.training import CheckpointError, export_weights, start
from resultbus.training.checkpoints.tracing import traced
from resultbus.training.weights.tensors import arranged
from support import LOSS
from support.trainer import SIZES, TOKENS, bert, gpt2

pytestmark = pytest.mark.heavy

INPUT = {"input_ids": torch.tensor(TOKENS)}
LORA = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}


def train(model, change=lambda step: None):
    """Two steps that each move all that is trainable. The second is the best."""
    checkpoints = {"keep": {"type": "best", "keep": 2}}
    with start({"dir": "run", "trackers": [], "monitor": LOSS, "checkpoints": checkpoints}) as run:
        run.register(model=model)
        for step in run.steps(2):
            change(step)
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.data += torch.randn_like(parameter)
            run.log_metrics({"loss": -step})
    return run


def edit_manifest(checkpoint, **fields):
    manifest = json.loads((checkpoint / "manifest.json").read_bytes())
    manifest["items"]["model"] |= fields
    (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"checksums": None}))


def assert_same_files(ours, theirs):
    files = sorted(path.relative_to(theirs) for path in Path(theirs).rglob("*.safetensors"))
    assert files == sorted(path.relative_to(ours) for path in Path(ours).rglob("*.safetensors"))
    for file in files:
        torch.testing.assert_close(load_file(ours / file), load_file(theirs / file), rtol=0, atol=0)


def assert_same_outputs(loaded, model):
    assert torch.equal(loaded.eval()(**INPUT).logits, model.eval()(**INPUT).logits)


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **SIZES))


def mixtral():
    sizes = SIZES | {"vocab_size": 8, "intermediate_size": 6, "num_key_value_heads": 1, "num_local_experts": 3}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).bfloat16()


def saved_base(make=gpt2):
    """A function that loads the same model each time."""
    (model := make()).save_pretrained("base")
    return lambda: type(model).from_pretrained("base")


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("make", [vit, mixtral, gpt2], ids=["renamed", "fused", "tied"])
def test_the_file_is_that_of_save_pretrained(make):
    train(compiled(torch.nn.DataParallel(model := make())))
    export_weights("run", "ours")
    model.save_pretrained("theirs")
    assert_same_files("ours", "theirs")
    assert load_file("ours/model.safetensors").keys() != model.state_dict().keys()
    torch.testing.assert_close(type(model).from_pretrained("ours").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_fused_weights_are_averaged():
    run = train(model := mixtral().float())
    export_weights("run", "ours", average=2)
    first, second = (torch.load(each.path / "model.pt") for each in run.checkpoints)
    mean = {key: (first[key] + second[key]) / 2 for key in first}
    torch.testing.assert_close(type(model).from_pretrained("ours").state_dict(), mean)


def test_weights_that_were_tied_by_hand_stand_under_each_key():
    model = bert(num_labels=4)
    model.classifier.weight = model.bert.pooler.dense.weight
    train(model)
    export_weights("run", "ours")
    assert_same_outputs(type(model).from_pretrained("ours"), model)


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(**LORA, modules_to_save=["ln_f"], bias="lora_only"),
        lambda: peft.LoraConfig(**LORA, use_dora=True, trainable_token_indices=[1, 2]),
        lambda: peft.IA3Config(fan_in_fan_out=True),
        lambda: peft.PromptTuningConfig(**PROMPT),
        lambda: peft.PrefixTuningConfig(**PROMPT),
    ],
    ids=["modules_to_save", "dora", "ia3", "prompt", "prefix"],
)
def test_an_adapter_gives_the_same_outputs(config):
    base = saved_base()
    train(compiled(torch.nn.DataParallel(model := peft.get_peft_model(base(), config()))))
    export_weights("run", "ours")
    model.save_pretrained("theirs")
    assert load_file("theirs/adapter_model.safetensors").keys() <= load_file("ours/adapter_model.safetensors").keys()
    assert not any("mlp.c_fc" in key for key in load_file("ours/adapter_model.safetensors"))
    assert_same_outputs(peft.PeftModel.from_pretrained(base(), "ours"), model)
    loader = peft.AutoPeftModelForCausalLM if config().task_type else peft.AutoPeftModel
    assert_same_outputs(loader.from_pretrained("ours"), model)


@pytest.mark.parametrize("how", ["get_peft_model", "add_adapter"])
def test_new_tokens_and_a_layer_that_is_unfrozen_later_come_with_the_adapter(how):
    base = saved_base()
    model, other = base(), base()
    for each in (model, other):
        each.resize_token_embeddings(9, mean_resizing=False)
    norm = model.transformer.ln_f
    if how == "add_adapter":
        model.add_adapter(peft.LoraConfig(**LORA), "mine")
    else:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    train(model, lambda step: norm.requires_grad_(step == 2))
    export_weights("run", "ours")
    assert_same_outputs(peft.PeftModel.from_pretrained(other, "ours"), model)


def test_each_further_adapter_has_its_subfolder():
    model = peft.get_peft_model(saved_base()(), peft.LoraConfig(**LORA))
    model.add_adapter("second", peft.LoraConfig(**LORA | {"r": 3}))
    model.set_adapter("second")
    train(model)
    export_weights("run", "ours")
    model.save_pretrained("theirs")
    assert_same_files("ours", "theirs")
    assert_same_outputs(peft.AutoPeftModel.from_pretrained("ours/second"), model)


def test_a_prompt_that_is_computed_gets_no_folder():
    model = peft.get_peft_model(gpt2(), peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=4))
    train(model)
    with pytest.raises(CheckpointError, match=r"computed by its encoder.*restore"):
        export_weights("run", "ours")
    assert not Path("ours").exists()
    with pytest.warns(ResultbusWarning, match="a file for load_state_dict"):
        export_weights("run", "ours.safetensors")
    model.load_state_dict(load_file("ours.safetensors"))


def test_a_checkpoint_without_a_layout_keeps_its_keys_and_says_so():
    edit_manifest(train(model := vit()).best_checkpoint.path, layout=None)
    with pytest.warns(ResultbusWarning, match="the version of transformers that trained them"):
        export_weights("run", "ours")
    torch.testing.assert_close(type(model).from_pretrained("ours").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_layout_reaches_neither_outside_the_folder_nor_outside_a_tensor():
    checkpoint, key = train(gpt2()).best_checkpoint.path, "lm_head.weight"
    edit_manifest(checkpoint, layout=json.dumps({"model.safetensors": {"a": key}, "../../outside": {"a": key}}))
    export_weights("run", "ours")
    assert not Path("outside").exists()
    edit_manifest(checkpoint, layout=json.dumps({"model.safetensors": {"a": ["view", key, 30, [3], [1]]}}))
    with pytest.raises(CheckpointError, match="cannot read the tensors"):
        export_weights("run", "ours")


def test_numpy_repeats_any_rearrangement_and_a_computation_is_refused():
    def rearrange(state):
        turned = state["a"].view(2, 2, 3).transpose(0, 1).reshape(4, 3)
        return {"joined": torch.cat([turned, state["b"].T], -1)[1:], "stacked": torch.stack(state["b"].chunk(2), 1)}

    state = {"a": torch.rand(3, 4).T.contiguous(), "b": torch.rand(2, 4)}
    with torch.inference_mode():
        layout = json.dumps({"file": traced(rearrange, state)})
    tensors = arranged({key: tensor.numpy for key, tensor in state.items()}, layout)["file"]
    torch.testing.assert_close({key: torch.from_numpy(each()) for key, each in tensors.items()}, rearrange(state))
    for compute in (torch.neg, torch.neg_, torch.Tensor.half, lambda each: torch.cat([each, each + 1])):
        with pytest.raises(ValueError, match=r"computed|in place"):
            traced(lambda state, compute=compute: {"a": compute(state["a"])}, state)
