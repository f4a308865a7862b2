"""TRL's direct preference optimisation. Its reference is the model as it is when the Trainer is built."""

import copy

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from conformance.subjects.stacks import LETTERS, tokenizer
from conformance.subjects.stacks.sft import SftSubject

PAIRS = [{"prompt": letter, "chosen": " a", "rejected": f" b {letter}"} for letter in LETTERS]


class DpoSubject(SftSubject):
    trainer_class = DPOTrainer

    def weights(self, model):
        return [tensor.detach().numpy().copy() for key, tensor in model.state_dict().items() if ".ref." not in key]

    def train(self, run, model, script):
        # Each job of a real run builds the same reference. The suite gives a resumed job's model other weights.
        self.reference = self.build("plain", seed=0) if run.resumed_step else copy.deepcopy(model)
        return super().train(run, model, script)

    def train_in_one_line(self, config, model, script):
        self.reference = copy.deepcopy(model)
        super().train_in_one_line(config, model, script)

    def parts(self, model, settings):
        data, arguments = Dataset.from_list(PAIRS), DPOConfig(**settings, bf16=False)
        parts = {"args": arguments, "train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
        return parts | {"ref_model": None if hasattr(model, "peft_config") else self.reference}


SUBJECT = DpoSubject()
