"""sentence-transformers, with a module that saves into a subfolder, and a loss that has weights of its own."""

from pathlib import Path

import peft
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import SoftmaxLoss
from sentence_transformers.sentence_transformer.modules import Dense, Router
from transformers import BertConfig, BertModel

from conformance.subjects.stacks import LETTERS, WORDS, tokenizer
from conformance.subjects.transformers import TrainerSubject


def encoder():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=8, **sizes)).save_pretrained("base")
    tokenizer().save_pretrained("base")
    return SentenceTransformer(str(Path("base").absolute()), device="cpu", local_files_only=True)


class SentencesSubject(TrainerSubject):
    trainer_class = SentenceTransformerTrainer

    def build(self, shape, seed):
        torch.manual_seed(0 if shape == "peft" else seed)
        model = encoder()
        torch.manual_seed(seed)
        if shape == "peft":
            model.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))
        last = Router({"query": [Dense(4, 4)], "document": [Dense(4, 4)]}) if shape == "router" else Dense(4, 4)
        return model.append(last)

    def load(self, model, folder):
        return SentenceTransformer(folder, device="cpu", local_files_only=True)

    def parts(self, model, settings):
        data = Dataset.from_dict({"one": LETTERS, "other": LETTERS[::-1], "label": [0, 1] * 4})
        torch.manual_seed(0)
        settings["router_mapping"] = {"one": "query", "other": "document"}
        arguments, loss = SentenceTransformerTrainingArguments(**settings), SoftmaxLoss(model, 4, num_labels=2)
        return {"args": arguments, "train_dataset": data, "eval_dataset": data, "loss": loss}


SUBJECT = SentencesSubject()
