"""Whatever the Hugging Face Trainer can train is loaded again, bit for bit, and what does not fit is refused."""

import copy
import functools
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from resultbus.trackers import ResultbusWarning
from resultbus.training import CheckpointError, export_weights, restore
from resultbus.training.frameworks.transformers.callback import RunCallback
from support.trainer import (
    CLASSES,
    EVERY_STEP,
    SIZES,
    TEXTS,
    Plain,
    bert,
    gpt2,
    run_with,
    trainer_for,
    weights,
)

pytestmark = pytest.mark.heavy

IMAGES = [{"pixel_values": torch.eye(4)[None] * n, "labels": n % 2} for n in range(8)]


class ScaledViTForImageClassification(transformers.ViTForImageClassification):
    """transformers 5 saves a ViT under other keys than it has."""

    def __init__(self, config, scale):
        super().__init__(config)
        self.gamma = torch.nn.Parameter(scale * torch.rand(()))  # 4.46 renames `gamma` when it loads.
        self.classifier.register_forward_hook(lambda _, __, logits: logits * self.gamma)


class WithNorm(transformers.BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.dropout = torch.nn.BatchNorm1d(config.hidden_size)


def tied_by_hand(model, layer, to):
    model.get_submodule(layer).weight = model.get_submodule(to).weight
    return model


def vit():
    return ScaledViTForImageClassification(
        transformers.ViTConfig(image_size=4, patch_size=2, num_channels=1, **SIZES), 2.0
    )


def mixtral():
    """transformers 5 saves its experts one by one, and holds them in one tensor."""
    sizes = SIZES | {"vocab_size": 8, "num_key_value_heads": 1, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))


def with_key_mapping():
    model = bert()
    state = {key.replace("classifier", "top"): tensor for key, tensor in model.state_dict().items()}
    model.save_pretrained("mapped", state_dict=state)
    mapping = {"key_mapping": {"^top": "classifier"}} if transformers.__version__ >= "5" else {}
    return type(model).from_pretrained("mapped", **mapping)


def sharded(model):
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=200)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def base(make=bert):
    """The base of an adapter is not in the checkpoint, and is the same in each job."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["query"], "init_lora_weights": False} | settings)


def with_lora(name="default", make=bert, **settings):
    return peft.get_peft_model(base(make), lora(**settings), name)


def two_adapters(*active):
    model = with_lora()
    model.add_adapter("second", lora(target_modules=["value"]))
    model.base_model.set_adapter(list(active))
    return model


def added(name="default", **settings):
    (model := base()).add_adapter(lora(**settings), name)
    return model


def with_head_unfrozen(model):
    next(module for name, module in model.named_modules() if name.endswith("classifier")).requires_grad_()
    return model


def prompted(config):
    return peft.get_peft_model(base(gpt2), config(task_type="CAUSAL_LM", num_virtual_tokens=2))


MODELS = {
    "own argument and renamed keys": (vit, IMAGES),
    "renamed keys, compiled": (lambda: compiled(vit()), IMAGES),
    "converted tensors": (mixtral, TEXTS),
    "own key mapping": (with_key_mapping, CLASSES),
    "tied and sharded": (lambda: sharded(gpt2()), TEXTS),
    "tied and compiled": (lambda: compiled(gpt2()), TEXTS),
    "renamed and sharded": (lambda: sharded(vit()), IMAGES),
    "bfloat16": (lambda: bert().bfloat16(), CLASSES),
    "torch module": (Plain, CLASSES),
    "torch module, compiled": (lambda: compiled(Plain()), CLASSES),
    "torch module, tied": (lambda: tied_by_hand(Plain(classes=8), "head", "embedding"), CLASSES),
    "tied by hand": (lambda: tied_by_hand(bert(), "bert.pooler.dense", "bert.encoder.layer.0.output.dense"), CLASSES),
    "named adapter": (lambda: with_lora("mine"), CLASSES),
    "modules_to_save": (lambda: with_lora("mine", modules_to_save=["classifier"]), CLASSES),
    "adapter, compiled": (lambda: compiled(with_lora(task_type="SEQ_CLS")), CLASSES),
    "adapter on renamed keys": (lambda: with_lora(make=vit, target_modules=r".*(query|q_proj)"), IMAGES),
    "adapter on embeddings": (lambda: with_lora(target_modules=["word_embeddings"]), CLASSES),
    "second of two adapters": (lambda: two_adapters("second"), CLASSES),
    "two active adapters": (lambda: two_adapters("default", "second"), CLASSES),
    "add_adapter": (added, CLASSES),
    "add_adapter, named": (lambda: added("mine", modules_to_save=["classifier"]), CLASSES),
    "adapter and an unfrozen head": (lambda: with_head_unfrozen(with_lora()), CLASSES),
    "add_adapter and an unfrozen head": (lambda: with_head_unfrozen(added()), CLASSES),
    "adapter and BatchNorm": (lambda: with_lora(make=lambda: bert(WithNorm)), CLASSES),
    "prompt tuning": (lambda: prompted(peft.PromptTuningConfig), TEXTS),
    "prompt encoder": (lambda: prompted(functools.partial(peft.PromptEncoderConfig, encoder_hidden_size=4)), TEXTS),
}


@pytest.fixture(autouse=True)
def no_tracing():
    """A compiled model's wrapper is what changes its keys. Tracing would only take seconds."""
    with torch._dynamo.config.patch(disable=True):
        yield


def trainable(model):
    return [parameter.requires_grad for parameter in model.parameters()]


def trained(model, data=CLASSES, config=None, **settings):
    with run_with(None, **{"checkpoints": EVERY_STEP} | (config or {})) as run:
        trainer = trainer_for(run, model, data, **{"max_steps": 3, "eval_strategy": "no"} | settings)
        trainer.fit()
    return run, trainer


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_restored_resumed_and_trained_on_from(name, reports):
    make, data = MODELS[name]
    was_trainable = trainable(model := make())
    run, trainer = trained(model, data)
    first, second, third = trainer.seen
    assert first != second != third

    checkpoint = run.restore(1)
    assert (weights(model), trainable(model), model.training) == (first, was_trainable, True)

    restore("run", 2, model=(other := make()))
    assert weights(other) == second

    _, tuner = trained(other := make(), data, {"dir": "next", "from_checkpoint": checkpoint}, learning_rate=0)
    assert trainable(other) == was_trainable
    if "Norm" not in name and "torch module" not in name:  # Running statistics change at any learning rate.
        assert tuner.seen[-1] == first

    shutil.rmtree(run.checkpoints[-1].path)
    _, resumed = trained(other := make(), data)
    assert (resumed.seen, trainable(other)) == ([third], was_trainable)
    assert ["step 3 is gone" in report for report in reports()] == [True]


@pytest.mark.parametrize(
    "settings", [{}, {"task_type": "SEQ_CLS"}, {"task_type": "SEQ_CLS", "target_modules": "all-linear"}], ids=str
)
def test_a_frozen_head_that_each_job_draws_anew_is_restored_and_exported(settings):
    config = transformers.DebertaV2Config(vocab_size=8, pooler_hidden_size=4, initializer_range=1.0, **SIZES)
    transformers.DebertaV2Model(config).save_pretrained("base")

    def classifier():
        return transformers.AutoModelForSequenceClassification.from_pretrained("base")

    def adapted():
        return peft.get_peft_model(classifier(), lora(**{"target_modules": ["value_proj"]} | settings))

    def logits(model):
        return model.eval()(input_ids=torch.tensor([[1, 2, 3]])).logits.tolist()

    trained(model := adapted())
    restore("run", "last", model=(other := adapted()))
    export_weights("run", "adapter", which="last")
    assert logits(model) == logits(other) == logits(peft.PeftModel.from_pretrained(classifier(), "adapter"))
    assert not [key for key in load_file("adapter/adapter_model.safetensors") if "embeddings" in key]


def test_a_model_that_the_trainer_compiles_is_restored(monkeypatch):
    for name in ("ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE"):  # The arguments set them for good.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    run, trainer = trained(model := gpt2(), TEXTS, torch_compile=True, torch_compile_backend="eager")
    assert hasattr(trainer.model_wrapped, "_orig_mod")
    run.restore(1)
    assert weights(model) == trainer.seen[0]


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
@pytest.mark.parametrize("make", [gpt2, vit, with_lora])
def test_what_the_trainer_saves_of_a_wrapped_model_loads_into_the_bare_one(make, prefix):
    """Older checkpoints, and the Trainer's own, are saved from the wrapper."""
    model, other = make(), make()
    model.save_pretrained("saved")
    (file,) = Path("saved").glob("*.safetensors")
    save_file({prefix + key: tensor.clone() for key, tensor in load_file(file).items()}, file)
    assert weights(other) != weights(model)
    RunCallback.load_weights(other, Path("saved"))
    assert weights(other) == weights(model)


def test_the_bin_files_of_transformers_4_load():
    model, adapted = gpt2(), with_lora()
    Path("whole").mkdir()
    torch.save(model.state_dict(), "whole/pytorch_model.bin")
    adapted.save_pretrained("adapter", safe_serialization=False)
    for folder, saved, other in [("whole", model, gpt2()), ("adapter", adapted, with_lora())]:
        RunCallback.load_weights(other, Path(folder))
        assert weights(other) == weights(saved)


def test_a_single_adapter_loads_under_any_name_and_by_either_way_of_adding_it():
    (model := with_lora("mine")).save_pretrained("saved")
    for other in (with_lora(), added("yours")):
        RunCallback.load_weights(other, Path("saved"))
        assert weights(other) == weights(model)


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (bert, lambda: bert(num_hidden_layers=2), r"not in the checkpoint: bert\.encoder\.layer\.1\..* more"),
        (lambda: bert(num_hidden_layers=2), bert, r"not in the model: bert\.encoder\.layer\.1"),
        (bert, lambda: bert(num_labels=3), r"classifier\.\w+ is \[2.*\] there and \[3.*\] here"),
        (bert, Plain, "not in the checkpoint: embedding.weight"),
        (bert, with_lora, "not in the checkpoint: base_model"),
        (bert, added, "not in the checkpoint: .*lora_A"),
        (gpt2, lambda: gpt2(tie_word_embeddings=False), "not in the checkpoint: lm_head.weight"),
        (lambda: gpt2(tie_word_embeddings=False), gpt2, "the model ties them"),
        (with_lora, bert, "holds PEFT adapters, but the model has none"),
        (with_lora, lambda: with_lora(r=3), "of another shape"),
        (with_lora, lambda: with_lora(lora_alpha=64), r"lora_alpha is \d+ there and 64 here"),
        (lambda: with_lora(use_rslora=True), added, "use_rslora is True there and False here"),
        (with_lora, lambda: with_lora(target_modules=["query", "key"]), "not in the checkpoint: .*key.lora_A"),
        (lambda: with_lora(target_modules=["query", "key"]), with_lora, "not in the model: .*key.lora_A"),
        (lambda: two_adapters("second"), with_lora, "the adapter 'second', which the model lacks"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_and_stays_as_it_was(saved, other, message):
    saved().save_pretrained("saved")
    before = weights(model := other())
    with pytest.raises(CheckpointError, match=message):
        RunCallback.load_weights(model, Path("saved"))
    assert weights(model) == before


def test_a_folder_without_weights_is_refused():
    with pytest.raises(CheckpointError, match="no file with the model's weights"):
        RunCallback.load_weights(bert(), Path())


def test_from_checkpoint_gives_the_base_to_a_model_for_another_task_and_names_the_rest():
    run, _ = trained(pretrained := bert(transformers.BertForMaskedLM), TEXTS)
    head = copy.deepcopy((model := bert()).classifier)
    with pytest.warns(ResultbusWarning, match=r"only a part .*not in the checkpoint: .*classifier\.weight"):
        trained(model, config={"dir": "next", "from_checkpoint": run.checkpoints[-1]}, learning_rate=0)
    assert weights(model.bert.encoder) == weights(pretrained.bert.encoder)
    assert weights(model.classifier) == weights(head)


def test_training_on_at_another_scale_gets_a_warning():
    run, _ = trained(with_lora())
    with pytest.warns(ResultbusWarning, match="and 64 here.*the same weights give other outputs"):
        trained(with_lora(lora_alpha=64), config={"dir": "next", "from_checkpoint": run.checkpoints[-1]})


def test_an_active_adapter_that_the_checkpoint_lacks_gets_a_warning():
    with_lora("first").save_pretrained("saved")
    (model := with_lora("first")).add_adapter("new", lora())
    model.set_adapter("new")
    with pytest.warns(ResultbusWarning, match="the active adapter 'new' is not in"):
        RunCallback.load_weights(model, Path("saved"))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_job_resumes_without_frozen_weights_but_not_without_trained_ones(is_frozen):
    def job(model, steps):
        model.embedding.requires_grad_(not is_frozen)
        return trained(model, max_steps=steps)[0]

    class WithoutEmbedding(Plain):
        def state_dict(self, *args, **kwargs):
            return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "embedding" not in key}

    job(WithoutEmbedding(), 2)
    if is_frozen:
        with pytest.warns(ResultbusWarning, match="only a part of the model"):
            assert job(Plain(), 3).checkpoints[-1].step == 3
    else:
        with pytest.raises(CheckpointError, match=r"being trained, which would start afresh: embedding\.weight"):
            job(Plain(), 3)
