"""An export is complete, and loads with the model's own loader."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from resultbus.training import CheckpointError, Saver, export_weights, restore, sharded, start
from support import LOSS
from support.trainer import TEXTS, TOKENS, Plain, gpt2, run_with, trainer_for, weights

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")]


def two_steps(**items):
    checkpoints = {"keep": {"type": "best", "keep": 2}}
    with start({"dir": "run", "trackers": [], "monitor": LOSS, "checkpoints": checkpoints}) as run:
        run.register(**items)
        for step in run.steps(2):
            run.log_metrics({"loss": -step})


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def writing(*names):
    """A save of these files. The weights in them are 1 the first time, and then 2."""
    values = iter([1.0, 2.0])

    def save(folder):
        state = {"weight": torch.tensor([next(values)])}
        for path in (folder / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".safetensors":
                save_file(state, path)
            elif path.suffix in (".bin", ".pt"):
                torch.save(state, path)
            else:
                path.write_text("{}")

    return Saver(save, id)


def test_weights_at_any_depth_and_under_any_name_are_exported_and_averaged():
    kept = ["2_Dense/config.json", "a/b/model.safetensors", "modules.json", "unet/diffusion_pytorch_model.safetensors"]
    of_training = ["optimizer.pt", "training_args.bin", "zero_to_torch.py", "zero_to_fp32.py", "global_step2/rank.pt"]
    two_steps(model=writing(*kept, *of_training, "2_Dense/pytorch_model.bin"))
    export_weights("run", "out", average=2)
    assert files_in("out") == sorted([*kept, "2_Dense/model.safetensors"])
    assert [load_file(path)["weight"].item() for path in Path("out").rglob("*.safetensors")] == [1.5] * 3


def test_a_head_in_a_file_of_its_own_is_copied_and_so_cannot_be_averaged():
    two_steps(model=writing("config.json", "model.safetensors", "sparse_linear.pt"))
    with pytest.raises(CheckpointError, match=r"cannot average sparse_linear\.pt"):
        export_weights("run", "out", average=2)
    export_weights("run", "out")
    assert torch.load("out/sparse_linear.pt")["weight"].item() == 2


def test_of_the_adapters_only_a_reference_beside_the_trained_one_is_left_out():
    names = ["adapter_config.json", "adapter_model.safetensors"]
    other, reference = ([f"{folder}/{name}" for name in names] for folder in ("other", "ref"))
    two_steps(model=writing(*names, *other, *reference), alone=writing(*reference))
    export_weights("run", "out")
    export_weights("run", "alone", item="alone")
    assert (files_in("out"), files_in("alone")) == ([*names, *other], reference)


@pytest.mark.parametrize("how", ["get_peft_model", "add_adapter"])
def test_what_was_trained_outside_the_adapters_comes_back_with_them(how):
    gpt2().save_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    config, norm = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True), model.transformer.ln_f
    if how == "add_adapter":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    norm.requires_grad_()
    with run_with() as run:
        trainer_for(run, model, TEXTS).fit()
    export_weights("run", "best")
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "best")
    tokens = torch.tensor(TOKENS)
    run.restore("best")
    assert torch.equal(loaded.eval()(input_ids=tokens).logits, model.eval()(input_ids=tokens).logits)
    if how == "add_adapter":  # transformers has a loader of its own.
        loaded = transformers.AutoModelForCausalLM.from_pretrained("best")
        assert torch.equal(loaded.eval()(input_ids=tokens).logits, model(input_ids=tokens).logits)


@pytest.mark.parametrize("wrap", [dict, lambda state: sharded(Holder(state))], ids=["dict", "sharded"])
def test_numbers_beside_the_tensors_are_exported_too(wrap):
    two_steps(model=wrap({"weight": torch.ones(1), "scale": 0.5, "count": 3, "shift": np.float32(2)}))
    export_weights("run", "out.safetensors", average=2)
    found = {key: tensor.tolist() for key, tensor in load_file("out.safetensors").items()}
    assert found == {"weight": [1], "scale": 0.5, "count": 3, "shift": 2}


class Holder:
    def __init__(self, state):
        self.state_dict, self.load_state_dict = state.copy, state.update


class Switchable(torch.nn.Linear):
    def get_extra_state(self):
        return "relu"


@pytest.mark.parametrize("wrap", [lambda model: model, sharded], ids=["plain", "sharded"])
def test_a_model_is_refused_if_the_file_would_lack_its_extra_state(wrap):
    two_steps(model=wrap(Switchable(1, 1)))
    with pytest.raises(CheckpointError, match="_extra_state is a str"):
        export_weights("run", "out.safetensors")


def test_an_averaged_model_loads_and_exports_as_the_plain_one():
    average, exported, restored = torch.optim.swa_utils.AveragedModel(Plain()), Plain(), Plain()
    two_steps(model=average)
    export_weights("run", "out.safetensors")
    exported.load_state_dict(load_file("out.safetensors"))
    restore("run", model=restored)
    assert weights(exported) == weights(restored) == weights(average.module)
