"""A small language model that blows up, goes back by itself, and finishes.

    python recovery.py params.bad_batches=[400,430]   # a damaged shard of the data
    python recovery.py params.lr=0.1                  # too high a learning rate

Add `recover=false` to see it fail. It needs torch. The text is that of Python's `help`, and a token is a byte.
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import nn

import resultbus

CONFIG = {
    "dir": "runs/recovery_<autoindex>",
    "monitor": {"metric": "val/loss", "mode": "min"},
    "recover": {"when": {"type": "blowup", "monitor": {"metric": "train/loss", "mode": "min"}}},
    "params": {"seed": 0, "steps": 1200, "lr": 0.03, "bad_batches": [0, 0]},
}
CONTEXT, BATCH_SIZE, WIDTH = 16, 32, 32


class LanguageModel(nn.Module):
    """Two causal layers that normalise after each block, as the first transformers did. That is easy to upset."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.position = nn.Embedding(128, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0, batch_first=True), 2)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layers(self.embedding(sequences[:, :-1]) + self.position, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), sequences[:, 1:].flatten())


with resultbus.start(CONFIG, sys.argv[1:]) as run:
    steps, bad_batches = run.params["steps"], range(*run.params["bad_batches"])
    torch.manual_seed(run.params["seed"])
    text = " ".join("".join(topics.values()).split()).encode("ascii", "ignore")
    sequences = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)
    val, train = sequences[torch.randperm(len(sequences))].tensor_split([1000])

    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=run.params["lr"])
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, run.params["lr"], steps, pct_start=0.5, cycle_momentum=False
    )
    run.register(model=model, optimizer=optimizer, schedule=schedule)

    for step in run.steps(steps):
        batch = train[torch.randint(len(train), [BATCH_SIZE])]
        if step in bad_batches:
            batch = torch.randint_like(batch, 128)
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        run.log_metrics({"train/loss": loss, "lr": schedule.get_last_lr()[0] * run.lr_factor})
        schedule.step()
        if step % 100 == 0:
            with torch.no_grad():
                run.log_metrics({"val/loss": model(val)})
