"""Curves as lines of braille dots, for the terminal."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import plotille
from rich.text import Text

from ..common.text import printable
from .cells import cut
from .thinned import Floats

COLOURS = (33, 208, 35, 197, 135, 178, 44, 245)
"""Of the terminal's 256, those that show on black and on white."""

_NOT_FINITE = "!"
# On a linear scale, a peak that is so many times the usual value would flatten the rest.
_PEAK_FOR_LOG_SCALE = 50
_LABEL_WIDTH = 7
_IN_ASCII = {0x2800: " ", **dict.fromkeys(range(0x2801, 0x2900), "*"), **str.maketrans("│┤└─", "||+-")}


class Trace(NamedTuple):
    """One run's values. A `mark` is written behind its end."""

    xs: Floats
    values: Floats
    colour: int
    mark: str = ""


def chart(
    title: str,
    traces: Sequence[Trace],
    size: tuple[int, int],
    x_name: str,
    x_label: Callable[[float], str],
    *,
    is_ascii: bool,
) -> list[Text]:
    """Lines that fill the `size`, in columns and rows. Each value is on the chart: NaN and infinity as a ``!``."""
    width, height = size
    all_values = np.concatenate([trace.values for trace in traces])
    finite = all_values[np.isfinite(all_values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    is_log = low > 0 and high / _PEAK_FOR_LOG_SCALE > float(np.median(finite))
    first, last = min(float(trace.xs.min()) for trace in traces), max(float(trace.xs.max()) for trace in traces)

    rows = max(height - 3, 2)
    levels = {rows - 1: low, 0: high} if low < high else {rows // 2: low} if finite.size else {}
    if low < high and rows >= 5:
        share = 1 - (4 * (rows // 2) + 1.5) / (4 * rows - 1)  # How high the middle of that row is.
        levels[rows // 2] = low ** (1 - share) * high**share if is_log else low * (1 - share) + high * share
    labels = dict(zip(levels, _told_apart(list(levels.values())), strict=True))
    margin = max(_LABEL_WIDTH, *map(len, labels.values()), 0)
    columns = max(width - margin - 1, 4)

    canvas: Any = plotille.Canvas(columns, rows, xmax=2 * columns, ymax=4 * rows, mode="byte")
    right = 2 * (columns - any(trace.mark for trace in traces)) - 1
    top = 4 * rows - 1
    span = (math.log(low), math.log(high)) if is_log else (low, high)
    for trace in reversed(traces):  # The first lies on top.
        xs = _scaled(trace.xs, first, last, right)
        with np.errstate(all="ignore"):
            ys = _scaled(np.log(trace.values) if is_log else trace.values, *span, top)
        _draw(canvas, trace, xs, ys, top)

    if is_log:
        title = f"{cut(printable(title), width - margin - 7)} (log)"
    lines = [Text(" " * (margin + 1) + cut(printable(title), width - margin - 1), style="bold")]
    for row, dots in enumerate(canvas.plot("\n").split("\n")):
        edge = f"{labels[row]:>{margin}}┤" if row in labels else f"{'':{margin}}│"
        lines.append(Text.assemble((edge, "dim"), Text.from_ansi(dots.replace("\u2800", " "))))
    ends = x_label(first), x_label(last)
    room = max(columns - sum(map(len, ends)), 0)
    name = cut(printable(x_name), room - 2) if room > 5 else ""
    lines.append(Text(f"{'':{margin}}└{'─' * columns}", style="dim"))
    lines.append(Text(f"{'':{margin + 1}}{ends[0]}{name:^{room}}{ends[1]}", style="dim"))
    for line in lines:
        if is_ascii:
            line.plain = line.plain.translate(_IN_ASCII)
        line.truncate(width, pad=True)
    return lines


def amount(number: float) -> str:
    """Such as ``4000``, ``256k`` or ``1.2B``."""
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e5) <= abs(number) < 1000 * size:
            return f"{number / size:.4g}{unit}"
    return f"{number:.0f}" if 100 <= abs(number) < 1e5 else f"{number:.3g}"


def _draw(canvas: Any, trace: Trace, xs: Floats, ys: Floats, top: int) -> None:
    is_finite = np.isfinite(trace.values)
    points = list(zip(xs[is_finite].tolist(), ys[is_finite].tolist(), strict=True))
    for start, end in pairwise([*points[:1], *points]):
        canvas.line(*start, *end, color=trace.colour)
    for x, value in zip(xs[~is_finite].tolist(), trace.values[~is_finite].tolist(), strict=True):
        canvas.point(x, 0 if value < 0 else top, color=trace.colour, marker=_NOT_FINITE)
    if trace.mark and points:
        canvas.point(points[-1][0] + 2, points[-1][1], color=trace.colour, marker=trace.mark)


def _scaled(numbers: Floats, low: float, high: float, most: int) -> Floats:
    """From 0 to `most`. It goes by halves, which cannot overflow."""
    span = high / 2 - low / 2
    return np.round((numbers / 2 - low / 2) / span * most) if span else np.full(len(numbers), float(most // 2))


def _told_apart(numbers: list[float]) -> list[str]:
    """With four digits, or as many more as it takes."""
    texts: list[str] = []
    for digits in range(4, 18):
        texts = [re.sub(r"e\+?(-?)0*", r"e\1", f"{number:.{digits}g}") for number in numbers]
        if len(set(texts)) == len(texts):
            break
    return texts
