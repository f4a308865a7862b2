"""A PyTorch experiment that one typed config describes.

    python experiment.py experiment.yaml params.lr=0.01
    python experiment.py experiment.yaml finetune.yaml from_checkpoint=runs/experiment_1/checkpoints/step-00000100
    resultbus check experiment.yaml --params experiment.Params --steps 300

Files are merged in order, and each KEY=VALUE overrides one setting. A step is one update of the optimizers.
"""

import sys

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import nn

from resultbus.training import History, Run, Section, one_per, start


class Params(BaseModel):
    """The config's `params`."""

    dataset: Section
    model: Section
    optimizers: list[Section] = Field(min_length=2, max_length=2, description="For the body, and for the head")
    lr: list[float] = one_per("optimizers", 1e-3)
    weight_decay: list[float] = one_per("optimizers", 0.0)
    batches: PositiveInt
    batch_size: PositiveInt = 16
    gradient_accumulation: PositiveInt = 1
    evaluate_every: PositiveInt = 10
    seed: int = 0


def train(run: Run[Params]) -> nn.Module:
    """Returns the model with its best weights."""
    params = run.params
    torch.manual_seed(params.seed)
    images, val_images, labels, val_labels = params.dataset.build()
    model = params.model.build()
    optimizers = [
        optimizer.build(params=part.parameters(), lr=lr, weight_decay=decay)
        for optimizer, part, lr, decay in zip(
            params.optimizers, [model.body, model.head], params.lr, params.weight_decay, strict=True
        )
    ]
    history = History()
    # Counted before a resumed job loads the history, so that it is the number for the whole run.
    steps = history.num_training_steps(params.batches, params.gradient_accumulation)
    run.register(model=model, body=optimizers[0], head=optimizers[1], history=history)

    for step in run.steps(steps):
        model.train().zero_grad()
        loss, is_update_due = 0.0, False
        while not is_update_due:
            batch = torch.randint(len(labels), [params.batch_size])
            share = nn.functional.cross_entropy(model(images[batch]), labels[batch]) / params.gradient_accumulation
            share.backward()
            loss += share.detach()
            is_update_due = history.step(params.gradient_accumulation)
        for optimizer in optimizers:
            optimizer.step()
        run.log_metrics({"loss": loss}, prefix="train")

        if step % params.evaluate_every == 0:
            with torch.no_grad():
                val_loss = nn.functional.cross_entropy(model.eval()(val_images), val_labels)
            run.log_metrics({"loss": val_loss}, prefix="val")
    run.restore("best")
    return model


if __name__ == "__main__":
    files = [word for word in sys.argv[1:] if "=" not in word]
    with start(files, [word for word in sys.argv[1:] if "=" in word], params=Params) as run:
        train(run)
