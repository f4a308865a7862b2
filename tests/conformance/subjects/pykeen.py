from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pykeen.evaluation  # noqa: F401 - imported once for all jobs
import torch
import torch._dynamo
from pykeen.datasets import Nations
from pykeen.models import DistMult, ERModel
from pykeen.stoppers import EarlyStopper
from pykeen.trackers import ResultTracker
from pykeen.training import SLCWATrainingLoop
from pykeen.training.callbacks import TrainingCallback
from pykeen.utils import set_random_seed

from conformance.subject import Subject, torch_weights

TRIPLES = Nations().validation


class Narrow(ERModel):
    def __init__(self, width, is_tied=False, **kwargs):
        vectors = {"shape": width, "dropout": 0.3}
        super().__init__(
            interaction="distmult",
            entity_representations_kwargs=vectors,
            relation_representations_kwargs=vectors,
            **kwargs,
        )
        if is_tied:
            self.the_same_entities = self.entity_representations[0]


class PyKEEN(Subject):
    score_key = "validation/score"
    loss_keys = ("loss",)
    own_errors = ("NonFiniteLossError",)

    def build(self, shape, seed):
        if shape in ("subclass", "tied"):
            return Narrow(3, shape == "tied", triples_factory=TRIPLES, random_seed=seed)
        model = DistMult(triples_factory=TRIPLES, embedding_dim=4, random_seed=seed)
        return torch.compile(model, backend="eager") if shape == "compiled" else model

    def weights(self, model):
        return torch_weights(model)

    def own_best(self, model):
        return torch_weights(model)

    def train(self, run, model, script):
        class Scripted(TrainingCallback):
            def post_epoch(self, epoch, epoch_loss, **_):
                script.epoch_trained(epoch, torch_weights(model))
                self.result_tracker.log_metrics({"score": script.scores[epoch - 1]}, epoch, "validation")
                if script.is_nan(epoch + 1):
                    model.loss.register_forward_hook(lambda _, __, loss: loss * torch.nan)

        if script.has_weights:  # PyKEEN has no setting for that.
            getattr(model, "_orig_mod", model).reset_parameters_ = lambda: model
        set_random_seed(0)
        optimizer = torch.optim.Adam(model.get_grad_params(), script.learning_rate)
        loop = SLCWATrainingLoop(
            model=model, triples_factory=TRIPLES, optimizer=optimizer, result_tracker=ResultTracker()
        )
        stopper = None
        if script.own_stopper:
            scores = SimpleNamespace(get_metric=lambda _: script.scores[loop._epoch - 1])
            evaluator = SimpleNamespace(evaluate=lambda **_: scores, batch_size=None, slice_size=None)
            settings = {"frequency": 1, "patience": script.own_stopper, "larger_is_better": False}
            stopper = EarlyStopper(
                model, evaluator, TRIPLES, TRIPLES, best_model_path=Path(f"{uuid4()}.pt"), **settings
            )
        loop.train(TRIPLES, len(script.scores), callbacks=[run.callback("pykeen"), Scripted()], stopper=stopper)
        return model


SUBJECT = PyKEEN()
