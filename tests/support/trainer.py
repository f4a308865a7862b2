"""Tiny models and a real Hugging Face Trainer, for the tests of its callback."""

import torch
import transformers

from resultbus.training import start

TOKENS = [[n, (n + 3) % 8, 7 - n] for n in range(8)]
CLASSES = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in TOKENS]
TEXTS = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
EVERY_STEP = {"save": {"type": "every", "frequency": 1}, "keep": {"type": "last", "keep": 99}}


def bert(kind=transformers.BertForSequenceClassification, *arguments, **settings):
    return kind(transformers.BertConfig(vocab_size=8, max_position_embeddings=8, **SIZES | settings), *arguments)


def gpt2(**settings):
    sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes | settings))


class Plain(torch.nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(8, 2), torch.nn.BatchNorm1d(2)
        self.head = torch.nn.Linear(2, classes)

    def forward(self, input_ids, labels, **_):
        logits = self.head(self.norm(self.embedding(input_ids[:, 0])))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def weights(model):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values())
    return [tensor.flatten().tolist() for tensor in whole]


def allow_fsdp_on_the_cpu():
    """FSDP2 runs on the CPU, but accelerate turns it on only for accelerators. This changes the whole process."""
    from accelerate.state import AcceleratorState, DistributedType

    initialise = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):  # Each new instance resets the type.
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def run_with(monitor="eval_loss", **config):
    defaults = {"dir": "run", "resume": True, "trackers": [], "monitor": monitor and {"metric": monitor, "mode": "min"}}
    return start(defaults | config)


class Recorder(transformers.TrainerCallback):
    """Notes the weights after each step that is trained."""

    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, **_):
        self.weights.append(weights(model))


def trainer_for(run, model, data=CLASSES, kind=transformers.Trainer, *, parts=None, **settings):
    """A Trainer with four steps in each of two epochs. It has `fit()`, and `seen`, the weights after each step."""
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "learning_rate": 0.05, "logging_steps": 1}
    defaults |= {"eval_strategy": "epoch", "save_strategy": "no", "remove_unused_columns": False}
    quiet = {"label_names": ["labels"], "report_to": [], "use_cpu": True, "disable_tqdm": True}
    callback, recorder = run.callback("transformers"), Recorder()
    parts = {"train_dataset": data, "eval_dataset": data, "callbacks": [recorder, callback]} | (parts or {})
    trainer = kind(model, transformers.TrainingArguments("out", **defaults | quiet | settings), **parts)
    trainer.seen = recorder.weights
    trainer.fit = lambda: trainer.train(resume_from_checkpoint=callback.resume_path)
    return trainer
