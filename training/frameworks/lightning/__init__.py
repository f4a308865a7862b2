"""The callbacks and the logger for Lightning. This imports it under whichever of its two names the script uses."""

import sys

from ..finding import import_framework

# A Trainer takes only the callbacks of its own package.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl = import_framework("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch")
FABRIC = "lightning_fabric" if _USES_OLD_NAME else "lightning.fabric"
torch = import_framework("torch")


def class_named(instance: object, name: str) -> type | None:
    """The class of that name among those of `instance`. It serves both packages, and versions that lack it."""
    return next((cls for cls in type(instance).__mro__ if cls.__name__ == name), None)
