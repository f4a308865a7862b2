"""The Trainer's callback under TRL and sentence-transformers, TRL's reference, and sharding over two ranks."""

import math
import re

import peft
import pytest
import torch
from datasets import Dataset
from transformers import LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

from conformance.subjects.stacks import LETTERS, tokenizer
from conformance.subjects.stacks.dpo import PAIRS
from conformance.subjects.stacks.sentences import encoder
from conformance.subjects.stacks.sft import TEXTS, llama
from resultbus.callbacks import TrainerCallback
from resultbus.trackers import ConfigError
from resultbus.training import CheckpointError, export_weights, restore
from support.frameworks import as_if_requeued
from support.ranks import launch
from support.trainer import Recorder, bert, run_with, trainer_for, weights

START = """
from resultbus.callbacks import TrainerCallback

config = {"resume": True, "monitor": {"metric": "eval_loss", "mode": "min"}}
settings |= {"output_dir": "out", "eval_strategy": "epoch", "save_strategy": "no"}
data = {"train_dataset": train_set, "eval_dataset": eval_set}
"""
SFT = """
from trl import SFTConfig, SFTTrainer

callback = TrainerCallback(config | {"dir": "runs/sft"})
SFTTrainer(model, SFTConfig(**settings), processing_class=tokenizer, callbacks=[callback], **data).train()
callback.run.restore("best")
"""
DPO = """
from trl import DPOConfig, DPOTrainer

import resultbus

callback = TrainerCallback(config | {"dir": "runs/dpo", "from_checkpoint": resultbus.restore("runs/sft")})
DPOTrainer(model, args=DPOConfig(**settings), processing_class=tokenizer, callbacks=[callback], **data).train()
callback.run.restore("best")
"""
SENTENCES = """
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

callback = TrainerCallback(config | {"dir": "runs/embeddings"})
arguments, loss = SentenceTransformerTrainingArguments(**settings), MultipleNegativesRankingLoss(model)
SentenceTransformerTrainer(model, arguments, loss=loss, callbacks=[callback], **data).train()
callback.run.restore("best")
"""
ZERO = """
from transformers import Trainer, TrainingArguments

callback = TrainerCallback(config | {"dir": "runs/zero"})
zero = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
Trainer(model, TrainingArguments(deepspeed=zero, **settings), callbacks=[callback], **data).train()
callback.run.restore("best")  # On all ranks.
"""
FSDP = """
from transformers import Trainer, TrainingArguments

callback = TrainerCallback(config | {"dir": "runs/fsdp"})
Trainer(model, TrainingArguments(fsdp=True, **settings), callbacks=[callback], **data).train()
callback.run.restore("best")  # On all ranks.
"""
SETTINGS = {"use_cpu": True, "bf16": False, "learning_rate": 0.05, "logging_steps": 1, "disable_tqdm": True}


def follow(recipe, model, rows):
    data = Dataset.from_list(rows)
    names = {"model": model, "tokenizer": tokenizer(), "train_set": data, "eval_set": data, "settings": dict(SETTINGS)}
    exec(START + recipe, names)
    return names["callback"].run


def base():
    return LlamaForCausalLM.from_pretrained("base")


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


@pytest.fixture
def tuned():
    llama().save_pretrained("base")
    return follow(SFT, base(), TEXTS).best_checkpoint


def dpo(config, model, reference=None, **settings):
    as_if_requeued()
    callbacks = [TrainerCallback({"dir": "dpo", "resume": True, "trackers": []} | config), Recorder()]
    arguments = DPOConfig("out", save_strategy="no", max_steps=4, **SETTINGS | settings)
    data = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": tokenizer()}
    trainer = DPOTrainer(model, reference, arguments, callbacks=callbacks, **data)
    trainer.train()
    trainer.seen, trainer.first_loss = callbacks[1].weights, trainer.state.log_history[0]["loss"]
    return trainer


def test_dpo_has_the_fine_tuned_model_as_its_reference_and_exports_only_the_policy(tuned):
    run = follow(DPO, model := base(), PAIRS)
    export_weights(run.dir, "exported")
    assert weights(LlamaForCausalLM.from_pretrained("exported")) == weights(model)
    trainer = dpo({"from_checkpoint": tuned}, base())
    assert weights(trainer.ref_model) == weights(LlamaForCausalLM.from_pretrained(tuned.path / "transformers"))
    assert trainer.first_loss == pytest.approx(math.log(2))


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_resumed_job_has_the_same_reference(tuned, is_synced):
    config = {} if is_synced else {"from_checkpoint": tuned}
    settings = {"sync_ref_model": is_synced, "ref_model_sync_steps": 1}
    unbroken = dpo(config | {"dir": "unbroken"}, base(), **settings)
    for steps in (1, 2):
        dpo(config | {"stop": {"type": "max_steps", "steps": steps}}, base(), **settings)
    assert dpo(config, base(), **settings).seen == unbroken.seen[2:]


def test_a_reference_of_the_users_own_stays(tuned):
    before = weights(reference := llama())
    dpo({"from_checkpoint": tuned}, base(), reference)
    assert weights(reference) == before


@pytest.mark.parametrize("problem", ["log probabilities", "other weights", "adapter"])
def test_from_checkpoint_is_refused_where_the_reference_cannot_follow(tuned, problem):
    model, reference = with_lora(base()) if problem == "adapter" else base(), None
    if problem == "other weights":
        torch.nn.init.ones_((reference := base()).lm_head.weight)
    before = weights(model)
    with pytest.raises(ConfigError, match=f"too late for this Trainer: [^.]*{problem}"):
        dpo({"from_checkpoint": tuned}, model, reference, precompute_ref_log_probs=problem == "log probabilities")
    assert weights(model) == before


def test_the_way_that_the_refusal_names_works_for_an_adapter_and_no_job_resumes_without_it(tuned):
    folder = follow(SFT.replace("runs/sft", "lora"), with_lora(base()), TEXTS).best_checkpoint.path / "transformers"
    stop = {"stop": {"type": "max_steps", "steps": 2}}
    trainer = dpo(stop, peft.PeftModel.from_pretrained(base(), folder, is_trainable=True))
    assert ("ref" in trainer.model.peft_config, trainer.first_loss) == (True, pytest.approx(math.log(2)))
    restore("dpo", "last", model=(model := with_lora(base())))
    tokens = torch.tensor([[2, 3]])
    assert torch.equal(model.eval()(tokens).logits, trainer.model.eval()(tokens).logits)
    with pytest.raises(CheckpointError, match="trained against a reference adapter"):
        dpo({"may_change": ["*"]}, with_lora(base()))


def test_sentence_transformers_load_what_was_exported():
    follow(SENTENCES, model := encoder(), [{"query": letter, "answer": f"{letter} a"} for letter in LETTERS])
    export_weights("runs/embeddings", "exported")
    assert weights(type(model)("exported", device="cpu", local_files_only=True)) == weights(model)
    with pytest.raises(CheckpointError, match="other modules than the model"):
        restore("runs/embeddings", model=model.append(torch.nn.Identity()))


def test_a_schedule_free_optimizer_leaves_restored_weights_alone():
    with run_with(stop={"type": "max_steps", "steps": 7}) as run:
        settings = {"optim": "schedule_free_adamw", "eval_strategy": "steps", "eval_steps": 3}
        (trainer := trainer_for(run, bert(), **settings)).fit()
        assert trainer.optimizer.param_groups[0]["train_mode"]
        run.restore("best")
        assert trainer.evaluate(metric_key_prefix="test")["test_loss"] == run.best.value


SHARDED = {
    "zero2": (ZERO.replace('"stage": 3', '"stage": 2'), "deepspeed=zero"),
    "zero3": (ZERO.replace('"stage": 3', '"stage": 3, "stage3_param_persistence_threshold": 0'), "deepspeed=zero"),
    "fsdp2": (FSDP, "fsdp=True"),
}


def on_two_ranks(sharding, script):
    prelude = """
import math, transformers
from support.trainer import *
settings = {"learning_rate": 0.05, "optim": "adamw_torch", "dataloader_pin_memory": False, "logging_steps": 1}
settings |= {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}
"""
    if sharding == "fsdp2":
        return launch(f"{prelude}allow_fsdp_on_the_cpu()\nsettings['use_cpu'] = True\n{script}")
    return launch(f"{prelude}import conformance.subjects.stacks.zero2\ndist.init_process_group('gloo')\n{script}")


@pytest.mark.parametrize("sharding", SHARDED)
def test_on_two_ranks_the_best_scores_its_value_also_in_a_model_that_is_saved_in_another_format(sharding):
    recipe = SHARDED[sharding][0].replace("Trainer(model", "(trainer := Trainer(model").replace(").train", ")).train")
    script = f"""
torch.manual_seed(0)
experts = {{"num_key_value_heads": 1, "num_local_experts": 2, "experts_implementation": "eager"}}
model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=8, **SIZES, **experts))
train_set = eval_set = TEXTS
{START.replace('"min"', '"max"')}
{recipe}
best = callback.run.best
say(step=best.step, scores=trainer.evaluate(metric_key_prefix="test")["test_loss"] == best.value)
"""
    assert on_two_ranks(sharding, script) == [{"step": 2, "scores": True}] * 2


@pytest.mark.parametrize("sharding", SHARDED)
def test_on_two_ranks_dpo_starts_from_the_checkpoint_with_it_as_the_reference(tuned, sharding):
    recipe, argument = SHARDED[sharding]
    script = f"""
from datasets import Dataset
from conformance.subjects.stacks.dpo import PAIRS, tokenizer
from resultbus.training.frameworks.transformers.shards import whole
model, tokenizer = transformers.LlamaForCausalLM.from_pretrained("base"), tokenizer()
train_set = eval_set = Dataset.from_list(PAIRS)
{"".join(re.findall("zero = .*", recipe))}
settings |= dict({argument}, bf16=False) | {{"learning_rate": 1e-9}}
{START}
{DPO}
say(losses=round(callback.run.best.value, 4), head=whole(model.lm_head.weight).sum().item())
"""
    head = LlamaForCausalLM.from_pretrained(tuned.path / "transformers").lm_head.weight.sum().item()
    assert on_two_ranks(sharding, script) == [{"losses": 0.6931, "head": pytest.approx(head, abs=1e-4)}] * 2


def test_under_zero3_weights_that_are_nan_on_one_rank_stop_all():
    script = """
class Breaker(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if (RANK, state.global_step) == (1, 2):
            model.bert.embeddings.position_embeddings.weight.ds_tensor[-1] = math.nan

zero = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
with run_with(stop="divergence") as run:
    (trainer := trainer_for(run, bert(), deepspeed=zero, use_cpu=False, **settings)).pop_callback(Recorder)
    trainer.add_callback(Breaker())
    trainer.fit()
say(stop=[run.stop.step, run.stop.reason])
"""
    assert on_two_ranks("zero3", script) == [{"stop": [2, "divergence"]}] * 2


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_that_are_restored_in_the_middle_outlast_deepspeeds_next_step(stage):
    script = f"""
from resultbus.training.frameworks.transformers.shards import whole

class Rollback(transformers.TrainerCallback):
    heads = []

    def on_step_begin(self, args, state, control, optimizer, **_):
        if state.global_step == 3:
            run.restore(1)
            for group in optimizer.param_groups:
                group["lr"] = 0

    def on_step_end(self, args, state, control, model, **_):
        self.heads.append(whole(model.classifier.weight).tolist())

zero = {{"zero_optimization": {{"stage": {stage}}}, "train_micro_batch_size_per_gpu": "auto"}}
with run_with(checkpoints=EVERY_STEP) as run:
    (trainer := trainer_for(run, bert(), deepspeed=zero, use_cpu=False, **settings)).pop_callback(Recorder)
    trainer.add_callback(Rollback())
    trainer.fit()
say(stays=Rollback.heads[3] == Rollback.heads[0] != Rollback.heads[2])
"""
    assert on_two_ranks(f"zero{stage}", script) == [{"stays": True}] * 2
