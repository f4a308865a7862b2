"""Lightning, with its trackers, its stop and its checkpoints from frameworks.yaml."""

from pathlib import Path

import lightning
import torch
from digits_data import small_split
from torch.utils.data import DataLoader, TensorDataset

from resultbus.training import start


class Classifier(lightning.LightningModule):
    """Nothing in here knows about resultbus."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)


lightning.seed_everything(0)
train_images, val_images, train_labels, val_labels = map(torch.from_numpy, small_split())
train = DataLoader(TensorDataset(train_images, train_labels), batch_size=50)
val = DataLoader(TensorDataset(val_images, val_labels), batch_size=200)

with start(Path(__file__).with_name("frameworks.yaml")) as run:
    callback = run.callback("lightning")
    trainer = lightning.Trainer(
        max_epochs=200, devices=1, callbacks=[callback], logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(), train, val, ckpt_path=callback.resume_path)
    run.restore("best")
