"""Unpickling a checkpoint's items, which may hold our own value types, such as `run.best` in a registered dict.

A pickle names a class by the module that defined it at the time. Ours move between releases and keep their names, so
one that has left its module is found by its name. torch takes this module as its `pickle_module`.
"""

import importlib
import pickle
import sys
from typing import IO, Any

from ...common.manifest import CheckpointError

_PACKAGES = ("resultbus.trackers", "resultbus.listeners", "resultbus.policies", "resultbus.training")
# In checkpoints of the release 578b7ec, this function stands around a `Checkpoint` whose files were still in a bucket.
_CHECKPOINT_OF_A_MIRROR = "_fetched_on_demand"


class Unpickler(pickle.Unpickler):
    """Finds a class of ours wherever it is defined today. Raises `CheckpointError` if there is none of that name."""

    def find_class(self, module: str, name: str, /) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("resultbus."):
                raise
        return _as_it_is if name == _CHECKPOINT_OF_A_MIRROR else _our_class(name)


def load(file: IO[bytes], **options: Any) -> Any:
    """Like `pickle.load`."""
    return Unpickler(file, **options).load()


def _as_it_is(checkpoint: object) -> object:
    return checkpoint


def _our_class(name: str) -> type:
    for package in _PACKAGES:
        importlib.import_module(package)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("resultbus."):
            found = vars(module).get(name)
            if isinstance(found, type) and found.__module__ == module_name:
                return found
    raise CheckpointError(f"the checkpoint holds a {name}, which this version of resultbus does not have")
