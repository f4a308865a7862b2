"""Lightning. An epoch is one step, for which two shuffled batches are accumulated."""

from pathlib import Path

import lightning
import numpy as np
import peft
import torch
import torch._dynamo
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.strategies import DDPStrategy

from conformance.subject import Subject, in_ddp, torch_weights
from resultbus.callbacks import LightningCallback

INPUTS = torch.linspace(-1, 1, 32).reshape(8, 4)


class Given(torchmetrics.Metric):
    """`self.log` itself refuses an array. One gets through as the result of a metric, such as F1 by class."""

    def update(self, score):
        self.score = torch.as_tensor(score)

    def compute(self):
        return self.score


class Module(lightning.LightningModule):
    script = None

    def __init__(self, width=4):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.3), torch.nn.Linear(width, 4))
        self.by_class = Given()

    def loss(self, batch):
        return (self.net(batch) - batch.flip(1)).square().mean()

    def on_train_start(self):
        if self.global_step == 0:  # `from_checkpoint` has loaded the other run's generator.
            torch.manual_seed(0)

    def training_step(self, batch):
        loss = self.loss(batch) * (torch.nan if self.script.is_nan(self.current_epoch + 1) else 1)
        self.log("train_loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        if self.trainer.is_last_batch:
            self.script.epoch_trained(self.current_epoch + 1, torch_weights(self))

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            if isinstance(score := self.script.scores[self.current_epoch], np.ndarray):
                self.by_class.update(score)
                score = self.by_class
            self.log("val_score", score if score is self.by_class else float(score))

    def configure_optimizers(self):
        trained = [weights for weights in self.parameters() if weights.requires_grad]
        optimizer = torch.optim.Adam(trained, self.script.learning_rate)
        if not self.script.plateau:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_score"}


class WithArguments(Module):
    def __init__(self, width, data_folder):
        super().__init__(width)
        self.save_hyperparameters()


def averaging():
    """Lightning's own callback. Before 2.5.5 it had none, and scripts swapped the weights themselves."""
    if hasattr(lightning.pytorch.callbacks, "WeightAveraging"):
        return lightning.pytorch.callbacks.WeightAveraging()

    def negate(_, module):
        module.net[0].bias.data.neg_()

    return LambdaCallback(on_validation_start=negate, on_validation_end=negate)


class Lightning(Subject):
    score_key = "val_score"
    loss_keys = ("train_loss", "val_loss")

    def build(self, shape, seed):
        torch.manual_seed(seed)
        module = WithArguments(6, Path("data")) if shape == "subclass" else Module()
        if shape == "compiled":
            module.net = torch.compile(module.net, backend="eager")
        elif shape == "tied":
            module.net[2].weight = module.net[0].weight
        elif shape == "peft":
            config = peft.LoraConfig(r=2, target_modules=["0", "2"], lora_dropout=0.1, init_lora_weights=False)
            module.net = peft.get_peft_model(module.net, config)
        return in_ddp(module) if shape == "ddp" else module

    def weights(self, model):
        return torch_weights(model)

    def evaluate(self, model):
        return model.eval().loss(INPUTS).item()

    def own_best(self, model):
        return torch_weights(Module.load_from_checkpoint(model.trainer.checkpoint_callback.best_model_path))

    def train(self, run, model, script):
        run.register(torch=torch)
        callback = run.callback("lightning")
        self._fit(callback, model, script, callback.resume_path)
        return model

    def train_in_one_line(self, config, model, script):
        self._fit(LightningCallback(config), model, script, None)

    def _fit(self, callback, model, script, ckpt_path):
        # A Trainer takes no wrapped module. It wraps one itself, here in the process group that `in_ddp` has made.
        is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        module = model.module if is_ddp else model
        module.script = script
        torch.manual_seed(0)
        theirs = [averaging()] if script.averaging else []
        if script.own_stopper:
            theirs.append(EarlyStopping("val_score", patience=script.own_stopper))
        trainer = lightning.Trainer(
            max_epochs=len(script.scores),
            accumulate_grad_batches=2,
            accelerator="cpu",
            strategy=DDPStrategy() if is_ddp else "auto",
            callbacks=[callback, *theirs],
            logger=False,
            enable_checkpointing=False,
        )
        train, val = (torch.utils.data.DataLoader(INPUTS, 4, shuffle=shuffles) for shuffles in (True, False))
        trainer.fit(module, train, val, ckpt_path=ckpt_path)


SUBJECT = Lightning()
