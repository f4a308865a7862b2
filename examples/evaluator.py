"""Scores each checkpoint of trainer.py into a TensorBoard folder of its own, and ends after the last one."""

import torch
from digits_data import small_split
from network import Network
from torch.utils.tensorboard import SummaryWriter

from resultbus.training import follow_checkpoints

_, images, _, labels = map(torch.as_tensor, small_split())
model = Network().eval()

with SummaryWriter("runs/followed_scores") as writer, torch.no_grad():
    for checkpoint in follow_checkpoints("runs/followed", model=model, timeout="10m"):
        writer.add_scalar("val/loss", torch.nn.functional.cross_entropy(model(images), labels), checkpoint.step)
        writer.flush()
