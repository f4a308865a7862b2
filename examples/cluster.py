"""Data-parallel training that goes on over as many jobs as it needs. Exits 75 if it should be requeued.

sbatch cluster.sbatch python cluster.py cluster.yaml
python -m resultbus.training.torchrun --nproc-per-node 2 cluster.py cluster.yaml
"""

import os
import sys

import torch
import torch.distributed as dist
from digits_data import small_split
from torch.nn.functional import cross_entropy

from resultbus.training import start

dist.init_process_group("gloo")
own_part = slice(dist.get_rank(), None, dist.get_world_size())
train_images, val_images, train_labels, val_labels = (torch.as_tensor(data[own_part]) for data in small_split())
torch.manual_seed(dist.get_rank())
layers = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

# Each task of a job array is a run of its own.
task = os.environ.get("SLURM_ARRAY_TASK_ID")
with start(sys.argv[1], {"dir": f"runs/cluster_{task}"} if task else None) as run:
    run.register(model=layers, optimizer=optimizer)
    for _epoch in run.steps(run.params["epochs"]):
        for batch in torch.randperm(len(train_labels)).tensor_split(5):
            optimizer.zero_grad()
            loss = cross_entropy(model(train_images[batch]), train_labels[batch])
            loss.backward()
            optimizer.step()
            run.log_metrics({"loss": loss}, prefix="train")
        with run.stage("validate"), torch.no_grad():
            run.log_rank_means({"loss": cross_entropy(layers(val_images), val_labels)}, prefix="val")

dist.destroy_process_group()
# Rank 0 alone, as it ends last: a launcher may kill all ranks as soon as one of them exits with an error.
sys.exit(75 if run.is_main and run.stop and run.stop.resumable else 0)
