"""The Trainer under FSDP2, on the CPU."""

from conformance.subjects.transformers import TrainerSubject
from support.trainer import allow_fsdp_on_the_cpu

allow_fsdp_on_the_cpu()


class FsdpSubject(TrainerSubject):
    def weights(self, model):
        whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values())
        return [tensor.detach().numpy().copy() for tensor in whole]

    def parts(self, model, settings):
        own = {"fsdp": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2}
        # By default accelerate would shard BERT's embeddings twice, and fail.
        layer = "BertLayer" if model.config.model_type == "bert" else "GPT2Block"
        own["fsdp_config"] = {"transformer_layer_cls_to_wrap": [layer]}
        return super().parts(model, settings | own)

    def train(self, run, model, script):
        super().train(run, model, script)
        assert any(hasattr(tensor, "full_tensor") for tensor in model.state_dict().values())
        return model


SUBJECT = FsdpSubject()
