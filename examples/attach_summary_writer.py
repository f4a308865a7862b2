"""A plain PyTorch script with a SummaryWriter. The marked lines give it a best checkpoint and early stopping."""

import torch
from digits_data import small_split
from torch.utils.tensorboard import SummaryWriter

from resultbus.policies import BestCheckpointSchedule, EarlyStopping  # <--

train_images, val_images, train_labels, val_labels = map(torch.from_numpy, small_split())
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
loss_of = torch.nn.CrossEntropyLoss()

with SummaryWriter("runs/summary_writer") as writer:
    is_best = BestCheckpointSchedule(writer, "val/loss", mode="min")  # <--
    should_stop = EarlyStopping(writer, "val/loss", mode="min", patience=5)  # <--
    for epoch in range(500):
        optimizer.zero_grad()
        loss_of(model(train_images), train_labels).backward()
        optimizer.step()
        with torch.no_grad():
            writer.add_scalar("val/loss", loss_of(model(val_images), val_labels), epoch)
        if is_best(epoch):  # <--
            torch.save(model.state_dict(), "runs/summary_writer/best.pt")
        if stop := should_stop(epoch):  # <--
            print(stop.message)
            break
