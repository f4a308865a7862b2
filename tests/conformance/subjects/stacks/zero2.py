"""The Trainer under DeepSpeed ZeRO 2, on the CPU."""

import os
import tempfile

import accelerate

from conformance.subjects.transformers import TrainerSubject

ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}
os.environ.update(ON_THE_CPU, TRITON_CACHE_DIR=tempfile.gettempdir())

import deepspeed  # noqa: E402 - it reads those variables.

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or else it would be compiled.
# Under DeepSpeed, accelerate looks for several ranks only on accelerators.
accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)


class ZeroSubject(TrainerSubject):
    def __init__(self, **zero):
        self.zero = zero

    def weights(self, model):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return super().weights(model)

    def parts(self, model, settings):
        config = {"zero_optimization": dict(self.zero), "train_micro_batch_size_per_gpu": "auto"}
        own = {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch", "dataloader_pin_memory": False}
        return super().parts(model, settings | own | {"ddp_backend": "gloo", "per_device_train_batch_size": 2})


SUBJECT = ZeroSubject(stage=2)
