"""A model whose constructor defines its settings. A config names it with `model: {classpath: network.Network}`."""

import torch
from torch import nn

from resultbus.training import ConfigTracker


class Network(ConfigTracker, nn.Module):
    """A body and a head, each with an optimizer of its own."""

    def __init__(self, width: int = 64, dropout: float = 0.0) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout))
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(images))
