"""One line to adopt: callbacks that take a config, and start, resume and end the run by themselves.

Each one imports its framework when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .training.frameworks.keras import KerasCallback
    from .training.frameworks.lightning.own_run import LightningCallback
    from .training.frameworks.transformers.own_run import TrainerCallback

__all__ = ["KerasCallback", "LightningCallback", "TrainerCallback"]

_MODULES = {
    "KerasCallback": "keras",
    "LightningCallback": "lightning.own_run",
    "TrainerCallback": "transformers.own_run",
}


def __getattr__(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__package__}.training.frameworks.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
