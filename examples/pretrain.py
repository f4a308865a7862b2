"""Pre-train a tiny language model for a budget of tokens. Killed and started again, it ends like an unbroken run.

    python pretrain.py [KEY=VALUE ...]
    python -m resultbus.training.torchrun --nproc-per-node 2 pretrain.py

It needs torch and torchdata. The text is that of Python's `help`, and a token is a byte.
"""

import itertools
import os
import sys
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from resultbus.training import PerRank, start

CONFIG = {
    "dir": "runs/pretrain",
    "resume": True,
    "monitor": {"metric": "val/loss", "mode": "min"},
    "stop": ["preemption", "divergence"],
    "checkpoints": {"save": ["best", {"type": "every", "frequency": 100_000}]},
    "params": {"tokens": 2_000_000, "evaluate_every": 200_000, "sequences": 10_000, "accumulation": 2},
}
CONTEXT, BATCH_SIZE, WIDTH = 32, 16, 32
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class LanguageModel(nn.Module):
    """One causal transformer layer. Given sequences, it returns its loss in predicting each next token."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.position = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layer(self.embedding(sequences[:, :-1]) + self.position, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), sequences[:, 1:])


def own_data(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's part of `count` sequences, split at random into those for training and those for validation."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    sequences = text.unfold(0, CONTEXT + 1, CONTEXT)
    own = sequences[torch.randperm(len(sequences))[:count]][RANK::RANKS]
    return own[len(own) // 10 :], own[: len(own) // 10]


if RANKS > 1:
    dist.init_process_group("gloo")

with start(CONFIG, sys.argv[1:]) as run:
    params = run.params
    torch.manual_seed(0)  # All ranks make the same split,
    train, val = own_data(params["sequences"])
    torch.manual_seed(1 + RANK)  # but each has its own shuffles and dropout.
    loader = StatefulDataLoader(train, BATCH_SIZE, shuffle=True, drop_last=True)
    batches = (batch for _epoch in itertools.count() for batch in loader)

    model = LanguageModel()
    parallel = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)
    run.register(model=model, optimizer=optimizer, warmup=warmup, loader=PerRank(loader))

    tokens = run.resumed_step
    while tokens < params["tokens"]:
        model.train()
        for batches_left in reversed(range(params["accumulation"])):
            with parallel.no_sync() if RANKS > 1 and batches_left else nullcontext():
                loss = parallel(next(batches))
                (loss / params["accumulation"]).backward()
            run.average({"loss": loss}, prefix="train")
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()
        before, tokens = tokens, tokens + params["accumulation"] * RANKS * BATCH_SIZE * CONTEXT

        is_last = tokens >= params["tokens"]
        if is_last or tokens // params["evaluate_every"] > before // params["evaluate_every"]:
            model.eval()
            with torch.no_grad():
                for batch in val.split(BATCH_SIZE):
                    run.average({"loss": model(batch)}, prefix="val", weight=len(batch))
        if run.end_step(tokens):
            break

if RANKS > 1:
    dist.destroy_process_group()
