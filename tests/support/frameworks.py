"""Each framework, for real, training a tiny model whose validation scores are given.

A function takes a run's callback and the scores, one per epoch, and trains for as many epochs unless it is stopped.
An epoch is one step. It returns the weights after each step, and a function that gives the current ones.
"""

from typing import NamedTuple

import numpy as np
import torch

from resultbus.training.frameworks import driver

INPUTS = torch.linspace(-1, 1, 16).reshape(8, 2)


def as_if_requeued():
    """Have this process forget its fits. A second one that trains nothing is refused, but not in a new job."""
    driver._fits.clear()


class Trained(NamedTuple):
    weights_at: dict
    weights: callable
    trainer: object


def numbers(model):
    return [number for parameter in model.parameters() for number in parameter.flatten().tolist()]


def lightning(
    callback, scores, *, batches=1, callbacks=(), package="lightning.pytorch", validate_first=False, **options
):
    pl = __import__(package, fromlist=["Trainer"])
    weights_at = {}

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            self.log("train_loss", loss := self.layer(batch).square().mean(), on_step=True, on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            weights_at[self.global_step] = numbers(self)
            if self.global_step % 3 == 0:
                self.log_dict(dict.fromkeys(["rare", "rare_too"], float(abs(self.global_step - 6))))

        def validation_step(self, *_):
            per_step = len(scores) >= self.trainer.max_epochs * batches
            index = self.global_step - 1 if per_step else self.current_epoch
            self.log("val_loss", scores[index] if self.trainer.state.fn == "fit" and self.global_step else -99.0)

        def on_train_epoch_end(self):
            self.log("late", float(self.current_epoch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    module = Module()
    defaults = {"max_epochs": len(scores), "logger": False, "enable_checkpointing": False, "log_every_n_steps": 1}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = pl.Trainer(callbacks=[*filter(None, [callback]), *callbacks], **defaults | quiet | options)
    loader = torch.utils.data.DataLoader(INPUTS, batch_size=8 // batches)
    if validate_first:
        trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader, loader, ckpt_path=callback and callback.resume_path)
    return Trained(weights_at, lambda: numbers(module), trainer)


def transformers(callback, scores, *, batches=1, callbacks=(), pretrained=False, **options):
    import transformers as hf

    weights_at = {}

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def forward(self, input_ids, labels):
            return {"loss": (logits := self.layer(input_ids.float())).square().mean(), "logits": logits}

    class Recorder(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            weights_at[state.global_step] = numbers(model)

    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=8, n_positions=2, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = hf.GPT2LMHeadModel(config) if pretrained else Module()
    data = [{"input_ids": [n, 7 - n], "labels": [n, 7 - n]} for n in range(8)]
    defaults = {"num_train_epochs": len(scores), "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 1}
    fixed = {"per_device_train_batch_size": 8 // batches, "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments("out", use_cpu=True, disable_tqdm=True, report_to="none", **defaults | fixed | options),
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"score": scores[trainer.state.global_step - 1]},
        callbacks=[callback, Recorder(), *callbacks],
    )
    trainer.train(resume_from_checkpoint=callback.resume_path)
    return Trained(weights_at, lambda: numbers(model), trainer)


def keras(callback, scores, *, callbacks=(), initial_epoch=0):
    import keras

    weights_at = {}

    class Scorer(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_score"] = scores[epoch]
            weights_at[epoch + 1] = numbers(model)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    if callback and callback.resume_path:
        model.optimizer.build(model.trainable_variables)
        model.load_weights(callback.resume_path)
    data = INPUTS.numpy(), np.zeros(8)
    everyone = [Scorer(), *callbacks, *filter(None, [callback])]
    model.fit(
        *data,
        validation_data=data,
        epochs=len(scores),
        initial_epoch=initial_epoch,
        callbacks=everyone,
        verbose=0,
        shuffle=False,
    )
    return Trained(weights_at, lambda: numbers(model), model)


def pykeen(callback, scores, **options):
    from pykeen.datasets import Nations
    from pykeen.models import TransE
    from pykeen.training import SLCWATrainingLoop
    from pykeen.training.callbacks import TrainingCallback

    weights_at, triples = {}, Nations().validation

    class Scorer(TrainingCallback):
        def post_epoch(self, epoch, epoch_loss, **_):
            self.result_tracker.log_metrics({"score": scores[epoch - 1]}, epoch, "validation")
            weights_at[epoch] = numbers(model)

    model = TransE(triples_factory=triples, embedding_dim=2, random_seed=0)
    loop = SLCWATrainingLoop(model=model, triples_factory=triples, automatic_memory_optimization=False)
    if path := callback.resume_path:
        options |= {"checkpoint_directory": path.parent, "checkpoint_name": path.name}
    # Ours stands first, so it is called before the score is logged.
    loop.train(triples, len(scores), 256, use_tqdm=False, callbacks=[callback, Scorer()], pin_memory=False, **options)
    return Trained(weights_at, lambda: numbers(model), loop)


def xgboost(callback, scores, *, rounds_done=0, **options):
    import xgboost as xgb

    weights_at, remaining = {}, iter(scores[rounds_done:])
    data = xgb.DMatrix(INPUTS.numpy(), INPUTS.sum(1).numpy())

    class Recorder(xgb.callback.TrainingCallback):
        def __hash__(self):
            return 0  # XGBoost 2 keeps its callbacks in a set, and this one has to come first.

        def after_iteration(self, model, *_):
            weights_at[model.num_boosted_rounds()] = model.get_dump()
            return False

    booster = xgb.train(
        {"nthread": 1},
        data,
        len(scores) - rounds_done,
        evals=[(data, "val")],
        custom_metric=lambda *_: ("score", next(remaining)),
        callbacks=[Recorder(), callback],
        xgb_model=callback.resume_path,
        verbose_eval=False,
        **options,
    )
    return Trained(weights_at, booster.get_dump, booster)


KEYS = {
    "lightning": "val_loss",
    "transformers": "eval_score",
    "keras": "val_score",
    "pykeen": "validation/score",
    "xgboost": "val/score",
}
