"""The Trainer under DeepSpeed ZeRO 2, on the CPU and in one rank."""

import os
import tempfile
from pathlib import Path

import torch

from conformance.subjects.transformers import TrainerSubject

ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}
os.environ.update(ON_THE_CPU, TRITON_CACHE_DIR=tempfile.gettempdir())

import deepspeed  # noqa: E402 - it reads those variables.

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or else it would be compiled.


def join_group_of_one():
    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = Path(tempfile.mkdtemp(dir="."), "store").absolute().as_uri()
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)


class ZeroSubject(TrainerSubject):
    def __init__(self, **zero):
        self.zero = zero

    def weights(self, model):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return super().weights(model)

    def parts(self, model, settings):
        join_group_of_one()
        config = {"zero_optimization": dict(self.zero), "train_micro_batch_size_per_gpu": "auto"}
        own = {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch", "dataloader_pin_memory": False}
        return super().parts(model, settings | own)


SUBJECT = ZeroSubject(stage=2)
