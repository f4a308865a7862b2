"""The Hugging Face Trainer, with dropout, AdamW and its default schedule of learning rates."""

import gc
import math

import peft
import torch
import torch._dynamo
import transformers
from transformers import BertForSequenceClassification, GPT2LMHeadModel, Trainer

from conformance.subject import Subject, in_ddp, torch_weights
from resultbus.callbacks import TrainerCallback
from resultbus.training import restore

TOKENS = [[n, (n + 3) % 8, 7 - n] for n in range(8)]


class Scaled(BertForSequenceClassification):
    def __init__(self, config, scale):
        super().__init__(config)
        self.scale = torch.nn.Parameter(scale * torch.rand(()))
        self.classifier.register_forward_hook(lambda _, __, logits: logits * self.scale)


def bert_config():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.BertConfig(vocab_size=8, max_position_embeddings=4, **sizes)


def gpt2():
    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


class TrainerSubject(Subject):
    steps_per_epoch = 2
    score_key = "eval_score"
    loss_keys = ("loss", "eval_loss")
    trainer_class = Trainer

    def build(self, shape, seed):
        # An adapter's checkpoint does not hold the base model, which comes from the Hub and is the same each time.
        torch.manual_seed(0 if shape == "peft" else seed)
        if shape == "tied":
            return gpt2()
        model = Scaled(bert_config(), 2.0) if shape == "subclass" else BertForSequenceClassification(bert_config())
        if shape == "peft":
            torch.manual_seed(seed)
            lora = {"r": 2, "target_modules": ["query", "value"], "lora_dropout": 0.1, "init_lora_weights": False}
            return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **lora))
        if shape == "compiled":
            torch._dynamo.config.disable = True  # The wrapper is what matters, and tracing takes seconds in each job.
            return torch.compile(model, backend="eager")
        return in_ddp(model) if shape == "ddp" else model

    def weights(self, model):
        return torch_weights(model)

    def evaluate(self, model):
        settings = {"output_dir": "out", "report_to": [], "use_cpu": True}
        return Trainer(model, **self.parts(model, settings)).evaluate()["eval_loss"]

    def own_best(self, model):
        state = self.trainer.state
        assert state.best_global_step == 4 * self.steps_per_epoch
        assert state.best_metric == restore("run").metrics[self.score_key]
        return self.weights(self.load(model, state.best_model_checkpoint))

    def load(self, model, folder):
        return type(model).from_pretrained(folder)

    def train(self, run, model, script):
        callback = run.callback("transformers")
        self._trainer(model, script, callback).train(resume_from_checkpoint=callback.resume_path)
        return model

    def train_in_one_line(self, config, model, script):
        self._trainer(model, script, TrainerCallback(config)).train()

    def parts(self, model, settings):
        """What the Trainer gets beside the model and the callbacks. Its data has eight examples."""
        is_language_model = isinstance(model, GPT2LMHeadModel)
        data = [{"input_ids": tokens, "labels": tokens if is_language_model else tokens[0] % 2} for tokens in TOKENS]
        # The Trainer looks for these two in the signature of `forward`, which a wrapper hides.
        arguments = transformers.TrainingArguments(**settings, remove_unused_columns=False, label_names=["labels"])
        return {"args": arguments, "train_dataset": data, "eval_dataset": data}

    def _trainer(self, model, script, callback):
        subject = self

        def epoch():
            return self.trainer.state.global_step // self.steps_per_epoch

        class Scripted(self.trainer_class):
            def compute_loss(self, model, inputs, return_outputs=False, **options):
                result = super().compute_loss(model, inputs, return_outputs, **options)
                return result * math.nan if model.training and script.is_nan(epoch() + 1) else result

            def evaluation_loop(self, *arguments, **options):
                output = super().evaluation_loop(*arguments, **options)
                output.metrics["eval_score"] = script.scores[math.ceil(self.state.epoch) - 1]
                return output

        class Recorder(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if float(state.epoch).is_integer():
                    script.epoch_trained(epoch(), subject.weights(model))

        settings = {
            "output_dir": "out",
            "num_train_epochs": len(script.scores),
            "learning_rate": script.learning_rate,
            "per_device_train_batch_size": len(TOKENS) // self.steps_per_epoch,
            "eval_strategy": "epoch",
            "logging_strategy": "epoch",
            "save_strategy": "no",
            "report_to": [],
            "use_cpu": True,
            "disable_tqdm": True,
        }
        callbacks = [Recorder(), callback]
        if script.plateau or script.own_stopper:
            settings |= {"metric_for_best_model": "score", "greater_is_better": False}
        if script.plateau:
            halving = {"factor": 0.5, "patience": 1}
            settings |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": halving}
        if script.averaging:
            settings |= {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        if script.own_stopper:
            callbacks.append(transformers.EarlyStoppingCallback(script.own_stopper))
        self.trainer = Scripted(model, callbacks=callbacks, **self.parts(model, settings))
        return self.trainer


SUBJECT = TrainerSubject()
gc.freeze()  # Each `train()` collects garbage, which would otherwise go through all that has been imported.
