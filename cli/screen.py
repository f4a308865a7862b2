"""Laying out what `show` prints: the charts, the table of runs, and for a single run its latest values."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..common.durations import format_duration
from ..common.errors import first_few
from ..common.text import counted, printable
from ..listeners.selection import is_evaluation
from ..trackers.backends.console.report import laid_out
from ..trackers.events import SYSTEM_PREFIX
from .cells import best_cell, cut
from .charts import COLOURS, Floats, Trace, amount, chart
from .curves import STEP, TIME, FollowedRun
from .drawn_runs import BUCKETS, DrawnRun, DrawnRuns
from .listing import ASKED_FOR, MINOR, PARAM, USEFUL, VITAL, best_heading, if_any, param_columns, rank_of, run_columns
from .output import figure
from .terminal import Column, fitted, remark_lines, without_common_folder

_MOST_CHARTS = 4
_MOST_CHOSEN_CHARTS = 12
_NARROWEST_CHART = 44
_LOWEST_CHART, _HIGHEST_CHART = 7, 14
_MOST_LINES_OF_VALUES = 6


def screen(drawn: DrawnRuns, console: Console, height: int | None) -> list[Text]:
    """Lines that fit the console's width. With a `height`, charts are left out so as to fit that too."""
    runs, keys = drawn.runs, _keys_to_draw(drawn)
    remarks = _remarks(drawn)
    below = _table(runs, keys, console.width, remarks) if runs else []
    if len(runs) == 1:
        below += _latest_values(runs[0].curves, console.width)

    across = 2 if console.width >= 2 * _NARROWEST_CHART else 1
    room = (console.height if height is None else height) - len(below) - 3
    most = _MOST_CHOSEN_CHARTS if drawn.patterns else _MOST_CHARTS
    charted = keys[: most if height is None else min(most, across * max(room // _LOWEST_CHART, 0))]
    if len(charted) < len(keys):
        remarks.append(f"not drawn: {first_few(keys[len(charted) :], 3)}, see --metrics")
    across = min(across, len(charted)) or 1
    tall = min(max(room // max(math.ceil(len(charted) / across), 1), _LOWEST_CHART), _HIGHEST_CHART)
    size = (console.width - 2 * (across - 1)) // across, tall
    lines: list[Text] = []
    for start in range(0, len(charted), across):
        charts = [_chart(drawn, key, size, console) for key in charted[start : start + across]]
        lines += [Text("  ").join(parts) for parts in zip(*charts, strict=True)]
    return [*lines, *([Text()] if lines else []), *below, *remark_lines(remarks, console)][:height]


def _remarks(drawn: DrawnRuns) -> list[str]:
    runs = drawn.runs
    remarks = [str(problem) for run in runs if (problem := run.error or run.curves.log.problem)][:2]
    if lack := drawn.lack():
        remarks.append(str(lack))
    elif lacking := [run.row["run"] for run in runs if run.curves.latest and run.curves.lack_of_x()]:
        remarks.append(f"no {drawn.x} in {first_few(lacking)}")
    if drawn.count > len(runs):
        remarks.append(f"{len(runs)} of {counted(drawn.count, 'run')}, see --where")
    if not any(run.curves.latest for run in runs):
        remarks.append("no values yet" if runs else "no run meets the conditions yet")
    return remarks


def _keys_to_draw(drawn: DrawnRuns) -> list[str]:
    """The monitored key first, then losses and scores. Unasked, no counter or constant, if there is anything else."""
    monitored = {run.monitored for run in drawn.runs}
    is_dull: dict[str, bool] = {}
    for followed in (run.curves for run in drawn.runs if not run.curves.lack_of_x()):
        for key in followed.keys:
            curve = followed.curve(key)
            is_wanted = drawn.patterns or not (key == drawn.x or key.startswith(SYSTEM_PREFIX))
            if curve and is_wanted and not curve.is_single and is_dull.get(key, True):
                is_dull[key] = not drawn.patterns and _is_counter_or_constant(key, curve.thinned(64).points.values)
    ranks = {key: rank_of(key, monitored) for key in is_dull}
    keys = [key for key in is_dull if not (is_dull[key] and all(ranks[key]))] or list(is_dull)
    return sorted(keys, key=ranks.__getitem__)


def _is_counter_or_constant(key: str, values: Floats) -> bool:
    is_count = key.endswith("epoch") or all(map(float.is_integer, values.tolist()))
    return bool((is_count and (values[1:] >= values[:-1]).all()) or (values == values[0]).all())


def _chart(drawn: DrawnRuns, key: str, size: tuple[int, int], console: Console) -> list[Text]:
    is_marked = len(drawn.runs) > 1 and (console.color_system not in ("256", "truecolor") or console.no_color)
    traces = [
        Trace(line.xs, line.values, COLOURS[run.number - 1], str(run.number) if is_marked else "")
        for run in drawn.runs
        if (line := run.curves.line(key, min(4 * size[0], BUCKETS))) is not None
    ]
    x_label = format_duration if drawn.x == TIME else amount
    return chart(key, traces, size, drawn.x, x_label, is_ascii=not console.encoding.startswith("utf"))


def _table(runs: Sequence[DrawnRun], keys: Sequence[str], width: int, remarks: list[str]) -> list[Text]:
    """It is the legend too. A folder that it takes off the runs' names is added to the `remarks`."""
    rows = [run.row for run in runs]
    path, *standing = run_columns(rows)
    monitors = {run.monitored for run in runs} - {None}
    bests = [run.best() for run in runs]
    best_cells = [
        "" if best is None else best_cell(best[1], run.monitored, names_metric=len(monitors) > 1)
        for best, run in zip(bests, runs, strict=True)
    ]
    patience = ["" if (left := run.patience_left()) is None else f"{left} left" for run in runs]
    columns = [
        *standing,
        Column("Speed", list(map(_speed_cell, runs)), USEFUL),
        Column(best_heading(monitors), best_cells, VITAL),
        Column("At", ["" if best is None else str(best[0]) for best in bests], PARAM),
        Column("Patience", patience, ASKED_FOR),
    ]
    columns = [each for column in columns for each in if_any(column)]
    if len(runs) == 1:
        return fitted([path, *columns], width)[0]
    for key in keys[:_MOST_CHARTS]:
        cells = [figure(latest.value) if (latest := run.curves.latest.get(key)) else "" for run in runs]
        heading = "Last" if {key} == monitors else key
        columns.append(Column(heading, cells, ASKED_FOR if key == keys[0] else MINOR))
    columns += param_columns(rows, ())
    path, folder = without_common_folder([path, *columns], width)
    remarks += [f"in {folder}"] if folder else []
    path.styles, path.rank = [f"bold color({COLOURS[run.number - 1]})" for run in runs], VITAL + 1
    return fitted([Column("", [str(run.number) for run in runs], styles=path.styles), path, *columns], width)[0]


def _speed_cell(run: DrawnRun) -> str:
    rate, x = run.speed(), run.curves.x
    if rate is None:
        return ""
    if x not in (STEP, TIME):
        return f"{amount(rate)} {cut(x, 12)}/s"
    return f"{amount(rate)} steps/s" if rate >= 1 else f"{format_duration(1 / rate)}/step"


def _latest_values(followed: FollowedRun, width: int) -> list[Text]:
    keys = sorted(followed.keys, key=lambda key: (key.startswith(SYSTEM_PREFIX), not is_evaluation(key)))
    cells = [f"{cut(printable(key), max(width - 24, 8))} {figure(followed.latest[key].value)}" for key in keys]
    lines = laid_out([["Latest", *cells]], width) if cells else []
    if len(lines) > _MOST_LINES_OF_VALUES:
        lines[_MOST_LINES_OF_VALUES - 1 :] = [f"        ... of {len(keys)} keys, see --metrics"]
    texts = [Text(cut(line, width)) for line in lines]
    for text in texts[:1]:
        text.stylize("bold", 0, len("Latest"))
    return texts
