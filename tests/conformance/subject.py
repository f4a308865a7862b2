"""What the suite needs to know of a framework, and what it tells a training to do."""

import os
import signal
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

# The shapes that are the plain model inside a wrapper. Their weights must load into the plain model, and the reverse.
WRAPPED = ("compiled", "ddp")

BOOSTERS = ("lightgbm", "xgboost")

SHAPES = {
    "keras": ("plain", "subclass", "tied", "lora"),
    "lightgbm": ("plain", "estimator"),
    "lightning": ("plain", "compiled", "ddp", "subclass", "tied", "peft"),
    "pykeen": ("plain", "compiled", "subclass", "tied"),
    "stable_baselines3": ("plain", "normalized"),
    "transformers": ("plain", "compiled", "ddp", "subclass", "tied", "peft"),
    "xgboost": ("plain", "estimator"),
}
"""The shapes of model that can be trained in each framework. They stand here so that listing them imports none."""

MEETS = {
    "averaging": ("keras", "lightning"),
    "one_line": ("keras", "lightning", "transformers"),
    "own_best": ("keras", "lightgbm", "lightning", "pykeen", "transformers", "xgboost"),
    "own_stopper": ("keras", "lightgbm", "lightning", "pykeen", "transformers", "xgboost"),
    "plateau": ("keras", "lightning", "transformers"),
}
"""The frameworks whose subject has each of the optional hooks, or heeds each of the optional fields of `Script`."""


@dataclass
class Script:
    """One training. It has an epoch for each of the `scores`, unless the run stops it."""

    scores: tuple = (5.0, 3.0, 4.0, 2.0, 2.5, 6.0, 7.0, 1.0)
    learning_rate: float = 0.05
    killed_in: int | None = None
    """The epoch, counted from 1, in which the process gets SIGKILL."""
    nan_from: int | None = None
    """The epoch from which on the loss that is trained on is NaN."""
    has_weights: bool = False
    """Whether the model has been given weights to train on from, which the framework must not initialise again."""
    raises: tuple | None = None
    """An epoch, and the exception that the user's code raises in it."""
    own_stopper: int | None = None
    """The patience of the framework's own early stopping on the score, which is set to hand back its best."""
    plateau: bool = False
    """Whether the framework's own scheduler halves the rate after two evaluations without a better score."""
    averaging: bool = False
    """Whether averaged weights are evaluated in place of the trained ones, in the framework's own way."""
    weights_after: dict = field(default_factory=dict)

    def is_nan(self, epoch):
        return self.nan_from is not None and epoch >= self.nan_from

    def write_held_saves(self, run, epoch):
        """Where saves wait a second, have the kill in `epoch` find them written, as a later one would."""
        if epoch == self.killed_in:
            run.flush()

    def epoch_trained(self, epoch, weights):
        """A subject calls this after the last update of each epoch, before the epoch is evaluated."""
        if epoch == self.killed_in:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.raises and epoch == self.raises[0]:
            raise self.raises[1]
        self.weights_after[epoch] = weights


class Subject(ABC):
    """A user's script for one framework, written as the manual says, and otherwise with the framework's defaults."""

    steps_per_epoch = 1
    score_key: str
    """The key under which each epoch's evaluation logs the script's score."""
    loss_keys: tuple[str, ...]
    """The keys of the framework's real losses, in training and in evaluation."""
    own_errors: tuple[str, ...] = ()
    """Parts of the messages with which the framework itself ends training, on a NaN or on a value that is no number."""

    @abstractmethod
    def build(self, shape, seed):
        """A new model. Another `seed` gives other values to all the weights that a checkpoint holds."""

    @abstractmethod
    def weights(self, model):
        """All weights of `model` as a list of NumPy arrays, which are copies. A wrapper makes no difference."""

    @abstractmethod
    def train(self, run, model, script):
        """Train `model` under `run.callback`, and return the trained model. In a resumed run, go on.

        It uses dropout and an optimizer with a state, if the framework has them, and registers the generators that the
        framework does not save itself. It seeds all of them first, so that the seed of `build` matters no more.
        """

    def evaluate(self, model):
        """For ``averaging``: the last of the `loss_keys`, computed anew from the weights of `model` as they are."""
        raise NotImplementedError

    def own_best(self, model):
        """For ``own_best``: the `weights` that the framework takes for the best, after its own early stopping."""
        raise NotImplementedError

    def train_in_one_line(self, config, model, script):
        """For ``one_line``: like `train`, under the callback that starts and ends the run of `config` by itself."""
        raise NotImplementedError


def torch_weights(model):
    return [tensor.detach().numpy().copy() for tensor in model.state_dict().values()]


def in_ddp(module):
    """`module` inside DistributedDataParallel, in a group of this process alone."""
    import torch

    if not torch.distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = Path(tempfile.mkdtemp(dir="."), "store").absolute().as_uri()
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    return torch.nn.parallel.DistributedDataParallel(module)
