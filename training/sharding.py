"""Saving state that is spread over the ranks, through torch.distributed.checkpoint."""

import importlib
from pathlib import Path
from typing import Any

from .items import Saver, as_item


def sharded(model: Any, *optimizers: Any) -> Saver:
    """An item for a model of which each rank holds a part, as under FSDP, together with its `optimizers`.

    Every rank saves its part, and a job with another number of ranks can load it. All ranks must restore it together.
    Without optimizers, `model` may be anything whose `state_dict` holds sharded tensors.
    """
    as_item("model", model)
    torch: Any = importlib.import_module("torch")
    checkpoints: Any = importlib.import_module("torch.distributed.checkpoint")
    # These know each kind of wrapper, and give a new optimizer the state tensors that loading has to fill.
    states: Any = importlib.import_module("torch.distributed.checkpoint.state_dict")
    is_module = isinstance(model, torch.nn.Module)

    def state() -> dict[str, Any]:
        of_model = states.get_model_state_dict(model) if is_module else model.state_dict()
        return {"model": of_model} | (
            {"optimizers": states.get_optimizer_state_dict(model, optimizers)} if optimizers else {}
        )

    def load(folder: Path) -> None:
        checkpoints.load(loaded := state(), checkpoint_id=folder)
        if is_module:
            states.set_model_state_dict(model, loaded["model"])
        else:
            model.load_state_dict(loaded["model"])
        if optimizers:
            states.set_optimizer_state_dict(model, optimizers, loaded["optimizers"])

    return Saver(lambda folder: checkpoints.save(state(), checkpoint_id=folder), load, all_ranks=True)
