"""TRL's supervised fine-tuning."""

import peft
import torch
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from conformance.subjects.stacks import LETTERS, WORDS, tokenizer
from conformance.subjects.transformers import TrainerSubject

TEXTS = [{"text": f"{letter} a {letter}"} for letter in LETTERS]


def llama(dropout=0.0):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), attention_dropout=dropout, **sizes))


class SftSubject(TrainerSubject):
    trainer_class = SFTTrainer

    def build(self, shape, seed):
        torch.manual_seed(0 if shape == "peft" else seed)
        model = llama(dropout=0.1)
        torch.manual_seed(seed)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(model, lora) if shape == "peft" else model

    def parts(self, model, settings):
        data, arguments = Dataset.from_list(TEXTS), SFTConfig(**settings, bf16=False)
        return {"args": arguments, "train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}


SUBJECT = SftSubject()
