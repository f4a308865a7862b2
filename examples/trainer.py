"""A trainer that never evaluates. It stops, and ranks its checkpoints, by what evaluator.py logs.

python evaluator.py & python trainer.py
"""

import torch
from digits_data import small_split
from network import Network

from resultbus.training import start

CONFIG = {
    "dir": "runs/followed",
    "monitor": {"metric": "val/loss", "mode": "min"},
    "stop": {"type": "early_stopping", "patience": 3},
    "checkpoints": {"save": {"type": "every", "frequency": 1}, "pending": 3},
}

torch.manual_seed(0)
images, _, labels, _ = map(torch.as_tensor, small_split())
model = Network()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

with start(CONFIG) as run:
    run.register(model=model, optimizer=optimizer)
    run.follow("runs/followed_scores", wait="1m")
    for _epoch in run.steps(1000):
        for _batch in range(30):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
        run.log_metrics({"loss": loss}, prefix="train")
run.restore("best")
