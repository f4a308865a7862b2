"""Log results once; checkpoints and early stopping follow from the log.

`start`, `restore` and `Run` are those of `resultbus.training`, and `read_metrics` and `read_runs` those of
`resultbus.listeners`. Each package is imported when one of its names is first used.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .listeners import read_metrics, read_runs
    from .training import Run, restore, start

    __version__: str

__all__ = ["Run", "__version__", "read_metrics", "read_runs", "restore", "start"]


def __getattr__(name: str) -> object:
    # Nothing is cached here. A stored classpath names the outermost package that holds a class, and must not change.
    if name == "__version__":
        from importlib.metadata import version

        return version("resultbus")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(".listeners" if name.startswith("read_") else ".training", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
