"""A data set that defines its own settings. A config names it with `dataset: {module: noisy_digits, ...}`."""

from dataclasses import dataclass

import torch
from digits_data import small_split


@dataclass
class Settings:
    """`noise` is the standard deviation of what is added to each pixel."""

    noise: float = 0.0
    seed: int = 0


def build(settings: Settings) -> list[torch.Tensor]:
    """Training images, validation images, and the labels of each."""
    train, val, train_labels, val_labels = map(torch.as_tensor, small_split())
    generator = torch.Generator().manual_seed(settings.seed)
    noisy = [images + settings.noise * torch.randn(images.shape, generator=generator) for images in (train, val)]
    return [*noisy, train_labels, val_labels]
