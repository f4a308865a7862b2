"""What the page of a run or of a sweep shows: its tables, its charts and its media."""

import base64
import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import JournalError
from ...common.secrets import redact
from ...listeners.logs.runs import Entrant, differing_params, standings
from ...policies.offline.tracks import Track
from ...trackers.events import MediaLogged, facts_of
from ...trackers.media import Histogram, Table
from ...training.outputs import Output
from ..output import figure, listed
from ..runs import best_cell, param_cell
from .page import COLOURS, Chart, Dot, PageTable, write_page
from .shown_run import MOST_CHARTS, ShownRun

_GREY = "#aaaaaa"
_MOST_PARAMS = 24
# A param whose values span this factor was most likely searched on a log scale.
_WIDE = 30

_EARLY_SHARE = 0.1
_PADDING = 0.06
# A narrower view is only worth it if it shows the rest at least this much larger.
_LEAST_ZOOM = 1.5

_MOST_RUNS_WITH_MEDIA = 12
_MOST_ROWS = 100
_MOST_CHARACTERS = 20_000
_LARGEST_IMAGE_BYTES = 8 << 20


class _Entry(NamedTuple):
    """A run with its short name and its colour, the number of its sweep, and the name of the run that it copies."""

    name: str
    colour: str
    run: ShownRun
    sweep: int | None
    copy_of: str


def write_runs_page(output: Output, runs: list[ShownRun]) -> None:
    """A table of the runs, a large chart of each monitored metric, its best against each param, and all other keys."""
    entries = _ranked(runs)
    runs = [entry.run for entry in entries]
    monitored = list(dict.fromkeys(run.metric for run in runs if run.metric))
    params = differing_params([(run.params, bool(run.keys or run.best)) for run in runs])[:_MOST_PARAMS]
    is_crowded = len(runs) > len(COLOURS)
    is_simulated = any(run.is_simulated for run in runs)

    other_keys = list(dict.fromkeys(key for run in runs for key in run.keys if key not in monitored))
    read_keys = [key for key in other_keys if all(key in run.curves for run in runs if key in run.keys)][:MOST_CHARTS]
    single_keys = [key for key in read_keys if all(len(run.curves.get(key, ())) <= 1 for run in runs)]
    media_keys = list(dict.fromkeys(key for run in runs for key in run.media))
    job = runs[0].job if len(runs) == 1 else None
    write_page(
        output,
        "runs",
        runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        overview=_overview(entries, params, monitored, is_simulated=is_simulated),
        is_simulated=is_simulated,
        marks_checkpoints=not is_crowded,
        main_charts={metric: _main_chart(metric, entries, is_crowded=is_crowded) for metric in monitored},
        param_charts={metric: _param_charts_by_sweep(metric, params, entries) for metric in monitored},
        single_values=_single_values(single_keys, entries) if single_keys else None,
        other_charts={key: _small_chart(key, entries) for key in read_keys if key not in single_keys},
        metrics_left_out=len(other_keys) - len(read_keys),
        media=[_media_group(key, kind, entries) for key, kind in media_keys[:MOST_CHARTS]],
        media_left_out=len(media_keys[MOST_CHARTS:]),
        origin=None if job is None else PageTable([], list(facts_of(job).items())),
    )


def _ranked(runs: list[ShownRun]) -> list[_Entry]:
    """Colours cannot tell many runs apart. Each sweep's best get one, and the rest are their background."""
    names = _short_names([run.name for run in runs])
    ranking = standings(
        [Entrant(run.name, run.sweep, run.started, run.best.value if run.best else None, run.mode) for run in runs]
    )
    sweeps = [standing.sweep for standing in ranking]
    by_place = sorted(
        range(len(runs)), key=lambda at: (runs[ranking[at].position].best is None, at - sweeps.index(sweeps[at]))
    )
    colours = dict(zip(by_place, COLOURS, strict=False))
    return [
        _Entry(
            names[position], colours.get(at, _GREY), runs[position], sweep, "" if original is None else names[original]
        )
        for at, (position, sweep, original) in enumerate(ranking)
    ]


def _has_several_sweeps(entries: list[_Entry]) -> bool:
    return len({entry.sweep for entry in entries} - {None}) > 1


def _short_names(names: list[str]) -> list[str]:
    """The names without the folders that all have in common, and numbered if two are the same."""
    paths = [name.rstrip("/").split("/") for name in names]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    short = ["/".join(path) for path in paths]
    return [name if short.count(name) == 1 else f"{name} ({index + 1})" for index, name in enumerate(short)]


def _overview(entries: list[_Entry], params: list[str], monitored: list[str], *, is_simulated: bool) -> PageTable:
    """A row for each run. Columns that are empty in all rows are left out."""
    stops, keeps = ("Would stop at", "Would keep") if is_simulated else ("Stop at", "Checkpoints")
    best_heading = f"Best {monitored[0]}" if len(monitored) == 1 else "Best"
    header = ["Run", "Status", "Sweep", "Copy of", best_heading, "At", *params]
    header += [stops, "Steps saved", "Gives up", keeps, "Why it stops"]
    numbers_sweeps = _has_several_sweeps(entries)
    rows = [
        [
            name,
            run.status,
            str(sweep) if sweep and numbers_sweeps else "",
            copy_of,
            best_cell(run.best.value, run.metric, names_metric=len(monitored) > 1) if run.best else "",
            str(run.best.step) if run.best else "",
            *(param_cell(run.params, key) for key in params),
            str(run.stop.step) if run.stop else "",
            run.saves,
            run.gives_up,
            listed(run.kept) if run.kept else "",
            f"{run.stop.reason}: {run.stop.message}" if run.stop else "",
        ]
        for name, _, run, sweep, copy_of in entries
    ]
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    filled_rows = [[row[column] for column in filled] for row in rows]
    return _table_of_runs([header[column] for column in filled], filled_rows, entries)


def _single_values(keys: list[str], entries: list[_Entry]) -> PageTable:
    """Keys with one value, such as a test score, need no chart."""
    rows: list[list[str]] = []
    for name, _, run, *_ in entries:
        tracks = [run.curves.get(key) for key in keys]
        rows.append([name, *(figure(track.values[0]) if track else "" for track in tracks)])
    return _table_of_runs(["Run", *keys], rows, entries)


def _table_of_runs(header: list[str], rows: list[list[str]], entries: list[_Entry]) -> PageTable:
    return PageTable(header, rows, [entry.colour for entry in entries], is_sortable=len(rows) > 1)


def _main_chart(metric: str, entries: list[_Entry], *, is_crowded: bool) -> Chart:
    chart = Chart("step", metric, height=480, legend=len(entries) > 1)
    tracks = [run.monitored if run.metric == metric else run.curves.get(metric, Track()) for _, _, run, *_ in entries]
    _draw_lines(chart, list(zip(entries, tracks, strict=True)))
    monitoring = [entry for entry in entries if entry.run.metric == metric]
    for name, colour, run, *_ in reversed(monitoring):  # Above all the lines, and the best run's on top.
        if not is_crowded:
            chart.markers(name, colour, "circle-open", _on_curve(run.monitored, run.kept, "kept checkpoint"))
        if run.stop:
            stop = _on_curve(run.monitored, [run.stop.step], f"stop: {run.stop.reason}")
            chart.markers(name, colour, "x", stop, is_small=is_crowded)
        if run.best and colour != _GREY:
            chart.markers(name, colour, "star", [(run.best.step, run.best.value, "best")])
    best_of_sweep = {entry.sweep: entry.run.best.value for entry in reversed(monitoring) if entry.run.best}
    _offer_scales(chart, [track.values for track in tracks], list(best_of_sweep.values()))
    return chart


def _param_charts_by_sweep(metric: str, params: list[str], entries: list[_Entry]) -> dict[str, dict[str, Chart]]:
    """The charts of each sweep that ranks by `metric`, by the words that name it in a heading."""
    sweeps: dict[str, list[_Entry]] = {}
    are_several = _has_several_sweeps(entries)
    for entry in entries:
        if entry.run.metric == metric:
            sweeps.setdefault(f" in sweep {entry.sweep}" if are_several else "", []).append(entry)
    return {words: _param_charts(params, members) for words, members in sweeps.items()}


def _param_charts(params: list[str], entries: list[_Entry]) -> dict[str, Chart]:
    """The bests of one sweep against each param that differs in it. The best run is drawn last, on top."""
    bests = [(entry, entry.run.best) for entry in reversed(entries) if entry.run.best]
    charts: dict[str, Chart] = {}
    differing = differing_params([(entry.run.params, True) for entry in entries])
    for key in filter(differing.__contains__, params):
        having = [(entry, best) for entry, best in bests if key in entry.run.params]
        if len(having) < 2:
            continue
        values = [entry.run.params[key] for entry, _ in having]
        are_numbers = all(type(value) in (int, float) and abs(value) < 1e300 for value in values)
        xs = values if are_numbers else [param_cell(entry.run.params, key) for entry, _ in having]
        dots = [Dot(x, best.value, entry.colour, entry.name) for x, (entry, best) in zip(xs, having, strict=True)]
        chart = charts[key] = Chart("", "", height=250, legend=False)
        chart.dots(dots, is_logarithmic=are_numbers and 0 < _WIDE * min(values) <= max(values))
        _offer_scales(chart, [[dot.y] for dot in dots], [dots[-1].y])
    return charts


def _small_chart(key: str, entries: list[_Entry]) -> Chart:
    chart = Chart("", "", height=250, legend=False)
    lines = [(entry, entry.run.curves[key]) for entry in entries if key in entry.run.curves]
    _draw_lines(chart, lines)
    _offer_scales(chart, [track.values for _, track in lines], [])
    return chart


def _draw_lines(chart: Chart, lines: list[tuple[_Entry, Track]]) -> None:
    """The grey ones lie below, and have no place in the legend."""
    for (name, colour, *_), track in sorted(lines, key=lambda line: line[0].colour != _GREY):
        if len(track):
            chart.line(name, colour, track.steps, track.values, is_in_legend=colour != _GREY)


def _offer_scales(chart: Chart, curves: Sequence[Sequence[float]], marked: list[float]) -> None:
    is_positive = not any(value <= 0 for curve in curves for value in curve)
    chart.offer_scales(_focus_of(curves, marked), may_be_logarithmic=is_positive)


def _on_curve(track: Track, steps: list[int], label: str) -> list[tuple[float, float, str]]:
    """Each step at the height of the last finite value up to it, or else of the first."""
    finite = [index for index, value in enumerate(track.values) if math.isfinite(value)]
    if not finite:
        return []
    before = (max(bisect_right(finite, step, key=track.steps.__getitem__) - 1, 0) for step in steps)
    return [(step, track.values[finite[at]], label) for step, at in zip(steps, before, strict=True)]


def _focus_of(curves: Iterable[Sequence[float]], marked: list[float]) -> tuple[float, float] | None:
    """A range for `curves` that has the `marked` values in it, or None if the whole range will do.

    It leaves out the first tenth of each curve, and what lies far outside the others, as a run that blew up does.
    """
    finite = [list(filter(math.isfinite, curve)) for curve in curves]
    finite = [values for values in finite if values]
    later = [sorted(values[math.ceil(len(values) * _EARLY_SHARE) :] or values) for values in finite]
    if not later or sum(map(len, finite)) < 8:
        return None
    low, high = _without_outliers([values[0] for values in later] + [values[-1] for values in later], later)
    low = min([low, *marked])
    high = max([high, *marked])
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


@dataclass
class _Figure:
    """One logged image, text, histogram, table or file. What cannot be shown has only a `note`."""

    kind: str
    caption: str
    png_base64: str | None = None
    text: str | None = None
    chart: Chart | None = None
    table: PageTable | None = None
    note: str = ""


class _MediaGroup(NamedTuple):
    """The latest that each run has logged under one key."""

    key: str
    figures: list[_Figure]
    runs_left_out: int


def _media_group(key: str, kind: str, entries: list[_Entry]) -> _MediaGroup:
    having = [entry for entry in entries if (key, kind) in entry.run.media]
    figures: list[_Figure] = []
    for name, colour, run, *_ in having[:_MOST_RUNS_WITH_MEDIA]:
        event = run.media[key, kind]
        caption = f"{name}, step {event.step}" if len(entries) > 1 else f"step {event.step}"
        try:
            figures.append(_read_figure(event, caption, colour))
        except JournalError as error:
            figures.append(_Figure(kind, caption, note=str(error)))
    return _MediaGroup(key, figures, runs_left_out=len(having) - len(figures))


def _read_figure(event: MediaLogged, caption: str, colour: str) -> _Figure:
    shown = _Figure(event.kind, caption)
    if event.kind == "file" or (event.kind == "image" and event.size > _LARGEST_IMAGE_BYTES):
        shown.note = f"{event.path}, {event.size:,} bytes"
    elif event.kind == "image":
        shown.png_base64 = base64.b64encode(event.read()).decode()
    elif event.kind == "text":
        text = redact(event.read().decode(errors="replace"))  # An earlier release has masked less.
        shown.text = text[:_MOST_CHARACTERS]
        if len(text) > _MOST_CHARACTERS:
            shown.note = f"The rest is in {event.path}."
    elif event.kind == "histogram":
        histogram = Histogram.model_validate_json(event.read())
        shown.chart = Chart("", "", height=230, legend=False)
        shown.chart.bars(colour, histogram.edges, histogram.counts)
        shown.note = histogram.in_words()
    else:
        table = Table.model_validate_json(event.read())
        rows, shown.note = table.shown(_MOST_ROWS)
        shown.table = PageTable(table.columns, [list(map(redact, row)) for row in rows if row])
    return shown
