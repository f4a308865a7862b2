"""The texts in a table of runs, in the terminal and on a page."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from ..common.plain import param_text
from ..listeners.logs.runs import AlertRow
from .output import figure

LONGEST_CELL = 44

_DOTS = "..."
_MODULE_OF_AN_ERROR = re.compile(r"^([\w<>]+\.)+(?=\w+(:|$))")
_LAST_WORD = re.compile(r"[^\W_]{0,12}\Z")


def best_cell(value: float, metric: str | None, *, names_metric: bool) -> str:
    """A run's best. Where the runs monitor different metrics, the heading cannot name it, so the cell has to."""
    return f"{figure(value)} {metric}" if names_metric else figure(value)


def status_cell(status: str, reason: str | None) -> str:
    """A status with the start of its reason. An error's class is shown without its module."""
    if reason and status in ("failed", "killed"):
        reason = _MODULE_OF_AN_ERROR.sub("", reason)
    return cut(f"{status}: {reason.splitlines()[0]}") if reason else status


def alerts_cell(alerts: Iterable[AlertRow]) -> str:
    """Such as ``stall at 900, blowup at 412 (over)``."""
    return ", ".join(f"{each['reason']} at {each['step']}{' (over)' if each['is_over'] else ''}" for each in alerts)


def rollbacks_cell(rollbacks: Iterable[dict[str, Any]]) -> str:
    """Such as ``412 to 350, 900 to 820``."""
    return ", ".join(f"{each['step']} to {each['target']}" for each in rollbacks)


def param_cells(values: Sequence[Any], width: int = LONGEST_CELL) -> list[str]:
    """A text for each run's value of one param, in which values that differ look different. Give "" for none."""
    floats = {value for value in values if isinstance(value, float) and value == value}
    are_told_apart = len(set(map(figure, floats))) == len(floats)
    texts = [figure(value) if isinstance(value, float) and are_told_apart else param_text(value) for value in values]
    return shortened(texts, width)


def shortened(texts: Sequence[str], width: int = LONGEST_CELL) -> list[str]:
    """The `texts` in at most `width` columns each. Those that differ still do, and show where if there is room."""
    distinct = sorted(set(texts))
    long = [text for text in distinct if cell_len(text) > width]
    if not long:
        return list(texts)
    # In sorted order, a text has most in common with one of its neighbours.
    forks = [0, *(_fork(pair) for pair in zip(distinct, distinct[1:], strict=False)), 0]  # noqa: RUF007
    own_fork = {text: max(forks[index : index + 2]) for index, text in enumerate(distinct)}
    first_fork = _fork(long) if len(long) > 1 else own_fork[long[0]]
    short: dict[str, str] = {}
    ways: list[Callable[[str], str]] = [
        lambda text: _from(text, first_fork, width),
        lambda text: _from(text, own_fork[text], width),
        lambda text: _from(text, first_fork, width // 2).removesuffix(_DOTS) + _from(text, own_fork[text], width // 2),
    ]
    for way in ways:
        attempt = {text: text for text in distinct} | {text: way(text) for text in long}
        if len(set(attempt.values())) > len(set(short.values())):
            short = attempt
        if len(set(short.values())) == len(distinct):
            break
    counts = Counter(short.values())
    alike = [text for text in long if counts[short[text]] > 1]
    for number, text in enumerate(alike, 1):
        short[text] = f"{cut(short[text], width - len(str(number)) - 2)} #{number}"
    return [short[text] for text in texts]


def in_one_unit(seconds: float) -> str:
    """Such as ``90s`` or ``3h``."""
    units = [("d", 86400), ("h", 3600), ("m", 60)]
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f}{name}"


def cut(text: str, width: int = LONGEST_CELL) -> str:
    """The start of `text`, in at most `width` columns."""
    return text if cell_len(text) <= width else set_cell_size(text[:width], max(width - 3, 0)).rstrip() + _DOTS


def _fork(texts: Iterable[str]) -> int:
    """Where they first differ."""
    return len(os.path.commonprefix(list(texts)))  # noqa: RUF071 - they need not be paths


def _from(text: str, fork: int, width: int) -> str:
    """A part of `text` that shows the place `fork`: its start, its end, or else from the word that has that place."""
    room = max(width - len(_DOTS), 1)
    if fork + 8 <= room or fork == 0:
        return cut(text, width)
    word = _LAST_WORD.search(text[max(fork - 12, 0) : fork])
    start = max(fork - len(word[0] if word else ""), fork + len(_DOTS) + 1 - room)
    start = min(start, fork, len(text) - room)
    return cut(text if start <= 0 else _DOTS + text[start:], width)
