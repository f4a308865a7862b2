"""How the page of a run or of a sweep is laid out."""

import base64
import itertools
import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from ...common.errors import JournalError
from ...listeners.logs.runs import differing_params
from ...policies.offline.tracks import Track
from ...trackers.events import MediaLogged, facts_of
from ...trackers.media import Histogram, Table
from ..output import figure, listed
from ..runs import param_cell
from .charts import COLOURS, Chart, library
from .page import element, html_table, write_page
from .shown_run import MOST_CHARTS, ShownRun

_MOST_RUNS_WITH_MEDIA = 12
_MOST_PARAMS = 24
_GREY = "#aaaaaa"
# A param whose values span this factor was most likely searched on a log scale.
_WIDE = 30

_Shown = list[tuple[str, str, ShownRun]]
"""Each run with its short name and its colour, the best first."""


def write_runs_page(path: Path, runs: list[ShownRun]) -> None:
    """A table of the runs, a large chart of each monitored metric, its best against each param, and all other keys."""
    monitored = list(dict.fromkeys(run.metric for run in runs if run.metric))
    runs = sorted(runs, key=lambda run: _rank(run, monitored))
    # Colours cannot tell more runs apart, so the rest are the background against which the best stand out.
    colours = itertools.chain(COLOURS, itertools.repeat(_GREY))
    shown = list(zip(_short_names([run.name for run in runs]), colours, runs, strict=False))
    params = differing_params([(run.params, bool(run.keys or run.best)) for run in runs])[:_MOST_PARAMS]
    parts = [_overview(shown, params, monitored)]
    for metric in monitored:
        legend = "\N{BLACK STAR} the best, \N{HEAVY MULTIPLICATION X} the stop"
        legend += ", \N{WHITE CIRCLE} a kept checkpoint" * (len(runs) <= len(COLOURS))
        legend += ". These are simulated: the runs may have decided otherwise" * any(run.is_simulated for run in runs)
        parts += [element("h2", metric), element("p", legend), _main_chart(metric, shown).as_html()]
        if plots := "".join(_best_against(key, metric, shown) for key in params):
            parts += [element("h2", f"The best {metric} against each param"), f'<div class="grid">{plots}</div>']
    parts += _other_keys(shown, monitored)
    parts += _latest_media(shown)
    if len(runs) == 1 and runs[0].job is not None:
        facts = ((None, fact) for fact in facts_of(runs[0].job).items())
        parts += [element("h2", "Where it came from"), html_table([], facts)]
    write_page(path, runs[0].name if len(runs) == 1 else f"{len(runs)} runs", library(), parts)


def _rank(run: ShownRun, monitored: list[str]) -> tuple[int, float]:
    if run.best is None or run.metric is None:
        return len(monitored), 0
    return monitored.index(run.metric), -run.best.value if run.mode == "max" else run.best.value


def _overview(shown: _Shown, params: list[str], monitored: list[str]) -> str:
    is_simulated = any(run.is_simulated for *_, run in shown)
    stops, keeps = ("Would stop at", "Would keep") if is_simulated else ("Stop at", "Checkpoints")
    best = f"Best {monitored[0]}" if len(monitored) == 1 else "Best"
    header = ["Run", "Status", best, "At", *params, stops, "Steps saved", "Gives up", keeps, "Why it stops"]
    rows = [
        [
            name,
            run.status,
            figure(run.best.value) + f" {run.metric}" * (len(monitored) > 1) if run.best else "",
            str(run.best.step) if run.best else "",
            *(param_cell(run.params, key) for key in params),
            str(run.stop.step) if run.stop else "",
            run.saves,
            run.gives_up,
            listed(run.kept) if run.kept else "",
            f"{run.stop.reason}: {run.stop.message}" if run.stop else "",
        ]
        for name, _, run in shown
    ]
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    cells = zip((colour for _, colour, _ in shown), ([row[column] for column in filled] for row in rows), strict=True)
    return html_table([header[column] for column in filled], cells, sortable=len(rows) > 1)


def _best_against(key: str, metric: str, shown: _Shown) -> str:
    having = [(name, colour, run, run.best) for name, colour, run in shown if run.best and run.metric == metric]
    if len(having := [each for each in having if key in each[2].params][::-1]) < 2:
        return ""
    values = [run.params[key] for _, _, run, _ in having]
    are_numbers = all(type(value) in (int, float) and abs(value) < 1e300 for value in values)
    xs = values if are_numbers else [param_cell(run.params, key) for _, _, run, _ in having]
    points = [(x, best.value, colour, name) for x, (name, colour, _, best) in zip(xs, having, strict=True)]
    chart = Chart("", "", height=250, legend=False)
    chart.dots(points, is_logarithmic=are_numbers and 0 < _WIDE * min(values) <= max(values))
    _offer_scales(chart, [[value] for _, value, *_ in points], [points[-1][1]])
    return f"<div>{element('h3', key)}{chart.as_html()}</div>"


def _other_keys(shown: _Shown, monitored: list[str]) -> list[str]:
    """A chart of each. Those with a single value, such as a test score, are a table."""
    runs = [run for *_, run in shown]
    keys = list(dict.fromkeys(key for run in runs for key in run.keys if key not in monitored))
    read = [key for key in keys if all(key in run.curves for run in runs if key in run.keys)][:MOST_CHARTS]
    single = [key for key in read if all(len(run.curves.get(key, ())) <= 1 for run in runs)]
    parts: list[str] = []
    if single:
        rows = [
            (colour, [name, *(figure(track.values[0]) if (track := run.curves.get(key)) else "" for key in single)])
            for name, colour, run in shown
        ]
        parts += [element("h2", "Single values"), html_table(["Run", *single], rows, sortable=len(rows) > 1)]
    if charts := "".join(_small_chart(key, shown) for key in read if key not in single):
        parts += [element("h2", "Other metrics" if monitored else "Metrics"), f'<div class="grid">{charts}</div>']
    if len(keys) > len(read):
        parts.append(element("p", f"{len(keys) - len(read)} more keys are left out; --metrics chooses among them."))
    return parts


def _latest_media(shown: _Shown) -> list[str]:
    names = list(dict.fromkeys(name for *_, run in shown for name in run.media))
    parts = [element("h2", "Images, texts and tables")] * bool(names)
    for key, kind in names[:MOST_CHARTS]:
        events = [(name, colour, run.media[key, kind]) for name, colour, run in shown if (key, kind) in run.media]
        figures = (
            figure_of(event, f"{name}, " * (len(shown) > 1) + f"step {event.step}", colour)
            for name, colour, event in events[:_MOST_RUNS_WITH_MEDIA]
        )
        parts.append(f'{element("h3", key)}<div class="grid">{"".join(figures)}</div>')
        if len(events) > _MOST_RUNS_WITH_MEDIA:
            parts.append(element("p", f"{len(events) - _MOST_RUNS_WITH_MEDIA} more runs have this key."))
    if len(names) > MOST_CHARTS:
        parts.append(element("p", f"{len(names) - MOST_CHARTS} more keys are left out; --metrics chooses among them."))
    return parts


def _main_chart(metric: str, shown: _Shown) -> Chart:
    chart = Chart("step", metric, height=480, legend=len(shown) > 1)
    tracks = [run.monitored if run.metric == metric else run.curves.get(metric, Track()) for *_, run in shown]
    _draw_lines(chart, list(zip(shown, tracks, strict=True)))
    bests = [run.best.value for *_, run in shown if run.best and run.metric == metric]
    for name, colour, run in reversed(shown):  # Above all the lines.
        if run.metric == metric:
            track, is_plain = run.monitored, len(shown) > len(COLOURS)
            chart.markers(
                name, colour, "circle-open", [] if is_plain else _on_curve(track, run.kept, "kept checkpoint")
            )
            stop = _on_curve(track, [run.stop.step], f"stop: {run.stop.reason}") if run.stop else []
            chart.markers(name, colour, "x", stop, is_small=is_plain)
            if run.best and colour != _GREY:
                chart.markers(name, colour, "star", [(run.best.step, run.best.value, "best")])
    _offer_scales(chart, [track.values for track in tracks], bests[:1])
    return chart


def _small_chart(key: str, shown: _Shown) -> str:
    chart = Chart("", "", height=250, legend=False)
    lines = [(each, track) for each in shown if (track := each[2].curves.get(key)) is not None]
    _draw_lines(chart, lines)
    _offer_scales(chart, [track.values for _, track in lines], [])
    return f"<div>{element('h3', key)}{chart.as_html()}</div>"


def _draw_lines(chart: Chart, lines: list[tuple[tuple[str, str, ShownRun], Track]]) -> None:
    """The grey ones lie below, and have no place in the legend."""
    for (name, colour, _), track in sorted(lines, key=lambda line: line[0][1] != _GREY):
        if len(track):
            chart.line(name, colour, track.steps, track.values, is_in_legend=colour != _GREY)


def _offer_scales(chart: Chart, curves: Sequence[Sequence[float]], marked: list[float]) -> None:
    is_positive = not any(value <= 0 for curve in curves for value in curve)
    chart.offer_scales(focus_of(curves, marked), may_be_logarithmic=is_positive)


def _on_curve(track: Track, steps: list[int], label: str) -> list[tuple[float, float, str]]:
    """Each step at the height of the last finite value up to it, or else of the first."""
    finite = [index for index, value in enumerate(track.values) if math.isfinite(value)]
    before = (max(bisect_right(finite, step, key=track.steps.__getitem__) - 1, 0) for step in steps)
    return [(step, track.values[finite[at]], label) for step, at in zip(steps, before, strict=True) if finite]


def _short_names(names: list[str]) -> list[str]:
    """The names without the folders that all have in common, and numbered if two are the same."""
    paths = [name.rstrip("/").split("/") for name in names]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    short = ["/".join(path) for path in paths]
    return [name if short.count(name) == 1 else f"{name} ({index + 1})" for index, name in enumerate(short)]


_EARLY_SHARE = 0.1
_PADDING = 0.06
# A narrower view is only worth it if it shows the rest at least this much larger.
_LEAST_ZOOM = 1.5


def focus_of(curves: Iterable[Sequence[float]], marked: Iterable[float] = ()) -> tuple[float, float] | None:
    """A range for `curves` that has the `marked` values in it, or None if the whole range will do.

    It leaves out the first tenth of each curve, and what lies far outside the others, as a run that blew up does.
    """
    finite = [values for curve in curves if (values := [value for value in curve if math.isfinite(value)])]
    later = [sorted(values[math.ceil(len(values) * _EARLY_SHARE) :] or values) for values in finite]
    if not later or sum(map(len, finite)) < 8:
        return None
    low, high = _without_outliers([values[0] for values in later] + [values[-1] for values in later], later)
    low, high = min([low, *marked]), max([high, *marked])
    whole = max(map(max, finite)) - min(map(min, finite))
    if not 0 < (high - low) * _LEAST_ZOOM < whole:
        return None
    return low - _PADDING * (high - low), high + _PADDING * (high - low)


def _without_outliers(ends: list[float], curves: list[list[float]]) -> tuple[float, float]:
    # Each curve counts alike, however many points it has.
    sample = [values[len(values) * part // 20] for values in curves for part in range(20)]
    first, _, third = statistics.quantiles(sample)
    reach = 6 * (third - first)
    near = [value for value in [*ends, *sample] if first - reach <= value <= third + reach] or ends
    return min(near), max(near)


_MOST_ROWS = 100
_MOST_CHARACTERS = 20_000
_LARGEST_IMAGE_BYTES = 8 << 20


def figure_of(event: MediaLogged, caption: str, colour: str) -> str:
    """The HTML of one, under its `caption`."""
    try:
        content = _content(event, colour)
    except JournalError as error:
        content = element("p", str(error))
    return f'<figure class="{event.kind}">{element("figcaption", caption)}{content}</figure>'


def _content(event: MediaLogged, colour: str) -> str:
    if event.kind == "file" or (event.kind == "image" and event.size > _LARGEST_IMAGE_BYTES):
        return element("p", f"{event.path}, {event.size:,} bytes")
    content = event.read()
    if event.kind == "image":
        return f'<img alt="{escape(event.key)}" src="data:image/png;base64,{base64.b64encode(content).decode()}">'
    if event.kind == "text":
        text = content.decode(errors="replace")
        rest = element("p", f"The rest is in {event.path}.") * (len(text) > _MOST_CHARACTERS)
        return element("pre", text[:_MOST_CHARACTERS]) + rest
    if event.kind == "histogram":
        histogram, chart = Histogram.model_validate_json(content), Chart("", "", height=230, legend=False)
        chart.bars(colour, histogram.edges, histogram.counts)
        return chart.as_html() + element("p", histogram.in_words())
    table = Table.model_validate_json(content)
    rows, note = table.shown(_MOST_ROWS)
    return html_table(table.columns, ((None, row) for row in rows if row)) + element("p", note) * bool(note)
