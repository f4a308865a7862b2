"""The values of any logs as one pandas table."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

from ...common.errors import ConfigError, located, needs_extra
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.thinning import Thinning
from ..selection import MissingMetricError, closest_keys
from .base import Request, hints_of
from .columns import Column, Columns
from .detect import as_path
from .folders import each_once, has_journal
from .reading import Log, Source, each_run, is_source


class _Run(Protocol):
    @property
    def dir(self) -> Any: ...


def read_metrics(
    sources: Source | _Run | Iterable[Source | _Run],
    keys: str | Iterable[str] | None = None,
    *,
    step_column: str | None = None,
    pattern: str | None = None,
) -> Any:
    """A pandas DataFrame with a row for each value that is not void: `run`, `key`, `step`, `time` and `value`.

    `sources` is a run or its folder, a folder of runs, any other log, or a list of those. `run` is as in `read_runs`.
    `keys` are names, or patterns such as ``val/*``. The rows of a run and key stand together, in the order of logging.
    `time` is in seconds, and NaN in a log that has none. The other arguments are those of `read_log`.

    Raises `LogError`, or `MissingMetricError` for one of `keys` that no log has. It needs the extra ``pandas``.
    """
    with needs_extra("pandas"):
        import numpy as np
        import pandas as pd  # pyright: ignore[reportMissingTypeStubs]

    hints = hints_of(step_column, pattern)
    with located("keys"):
        chosen = Thinning.of(metrics=keys if keys is None or isinstance(keys, str) else list(keys))
    is_chosen: dict[str, bool] = {}
    parts: list[tuple[str, str, Column]] = []
    for source in _each_log(sources):
        log = Log(source, Request(drops_void=True, in_bulk=True, **hints))
        by_key: dict[str, list[Column]] = defaultdict(list)
        for batch in (event for event in log.read() if type(event) is Columns):
            is_chosen.update((key, chosen.lets_through(key)) for key in batch.by_key if key not in is_chosen)
            for key in filter(is_chosen.get, batch.by_key):
                by_key[key].append(batch.by_key[key])
        parts += [(log.name, key, column) for key, columns in by_key.items() for column in columns]
    if is_chosen and (wanted := chosen.without_match(is_chosen)) is not None:
        raise MissingMetricError(f"no log has a metric {wanted!r}; {closest_keys(wanted, is_chosen)}")

    def numbers(name: str, dtype: str) -> Any:
        return np.frombuffer(bytearray().join(getattr(column, name) for _, _, column in parts), dtype)

    def texts(place: int) -> Any:
        names: Any = pd.Index([part[place] for part in parts], dtype=str)
        return names.repeat([len(part[2].steps) for part in parts])

    times = numbers("times", "float64")
    times[times == 0] = np.nan
    columns = {"run": texts(0), "key": texts(1), "step": numbers("steps", "int64"), "time": times}
    return pd.DataFrame(columns | {"value": numbers("values", "float64")}, copy=False)


def _each_log(sources: Any) -> list[str]:
    """Each log once, and a run of ours under the name that `read_runs` gives it."""
    is_several = hasattr(sources, "__iter__") and not isinstance(sources, str)
    listed: list[Any] = list(sources) if is_several else [sources]
    given: list[Any] = [each if is_source(each) else getattr(each, "dir", each) for each in listed]
    for each in given:
        if not is_source(each):
            raise ConfigError(f"expected a run, a path or a list of those, got {type(each).__name__}", "sources")
    folders: dict[str, Any] = {}
    for name in each_run(given):
        path = as_path(name)
        folder = path.parent if path.name == JOURNAL_NAME else path
        folders[name] = folder if os.path.isdir(folder) and has_journal(folder) else None  # noqa: PTH112
    own = set(each_once([folder for folder in folders.values() if folder]))
    return [*dict.fromkeys(str(folder or name) for name, folder in folders.items() if not folder or folder in own)]
