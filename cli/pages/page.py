"""Writing a page from ``page.html``: one file that needs nothing else, and in which every name is text.

This module needs the extra `report`, so the commands import it only when they write a page.
"""

import html
import importlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal, NamedTuple

from ...common.errors import ConfigError, needs_extra
from ...common.files import replace_file
from ...training.outputs import Output

with needs_extra("report"):
    import jinja2

    _plotly: Any = importlib.import_module("plotly.offline")

# Paul Tol's colours, which people with colour blindness can tell apart.
COLOURS = ("#0077bb", "#ee7733", "#009988", "#cc3311", "#aa3377", "#33bbee", "#999933", "#555555")
_MOST_POINTS = 2000


def write_page(output: Output, kind: Literal["runs", "tuning"], title: str, **content: object) -> None:
    """Fill the template with `content`, and write it with plotly's script, so that it works without a network."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(resources.files(__package__ or "").joinpath("page.html").read_text("utf-8"))
    page = template.render(content, kind=kind, title=title, mark=output.mark, plotly_script=_plotly.get_plotlyjs())
    try:
        replace_file(output.target, page.lstrip().encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"cannot write {output.path}: {error.strerror}", "--output") from None


@dataclass(frozen=True)
class PageTable:
    """Rows of text. With `colours`, each row begins with a swatch. If it is sortable, a click on a heading sorts."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    colours: Sequence[str] = ()
    is_sortable: bool = False


class Dot(NamedTuple):
    """One point of :meth:`Chart.dots`."""

    x: float | str
    y: float
    colour: str
    name: str


class Chart:
    """Lines and markers, as the `traces` and the `layout` that plotly.js takes. All names are shown as text."""

    def __init__(self, x_title: str, y_title: str, height: int, *, legend: bool) -> None:
        axis = {"gridcolor": "#e8e8e8", "zeroline": False, "automargin": True}
        self.traces: list[dict[str, Any]] = []
        self.layout: dict[str, Any] = {
            "height": height,
            "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
            "font": {"family": "system-ui, sans-serif", "size": 13},
            "xaxis": axis | {"title": {"text": _as_text(x_title)}},
            "yaxis": axis | {"title": {"text": _as_text(y_title)}},
            "showlegend": legend,
            # Beside the chart, since the toolbar is above it.
            "legend": {"x": 1.01, "y": 1, "yanchor": "top"},
            "hoverlabel": {"namelength": -1},
        }

    def line(
        self, name: str, colour: str, xs: Sequence[float], ys: Sequence[float], *, is_in_legend: bool = True
    ) -> None:
        """Add a line, with a gap for each value that is not finite. A long one is drawn by its extremes."""
        shown = _peaks(ys)
        self._add(
            "scatter",
            x=[xs[index] for index in shown],
            y=[ys[index] if math.isfinite(ys[index]) else None for index in shown],
            mode="lines" if len(shown) > 30 else "lines+markers",
            name=_as_text(name),
            legendgroup=_as_text(name),
            line={"color": colour, "width": 1.5},
            showlegend=is_in_legend,
            opacity=0.75,
            marker={"size": 4},
        )

    def bars(self, colour: str, edges: Sequence[float], counts: Sequence[int]) -> None:
        """Add a bar between each two `edges`."""
        middles = [(left + right) / 2 for left, right in itertools.pairwise(edges)]
        self._add("bar", x=middles, y=list(counts), marker={"color": colour}, name="")

    def dots(self, dots: Sequence[Dot], *, is_logarithmic: bool) -> None:
        """Add the `dots`. An x that is text gets an axis of categories."""
        self._add(
            "scatter",
            x=[_as_text(dot.x) if isinstance(dot.x, str) else dot.x for dot in dots],
            y=[dot.y for dot in dots],
            hovertext=[_as_text(dot.name) for dot in dots],
            mode="markers",
            name="",
            cliponaxis=False,
            marker={"size": 9, "color": [dot.colour for dot in dots]},
        )
        if isinstance(dots[0].x, str):
            self.layout["xaxis"].update(type="category", categoryorder="category ascending")
        elif is_logarithmic:
            self.layout["xaxis"].update(type="log", dtick=1)
        else:
            self.layout["xaxis"].update(type="linear")

    def markers(
        self, of: str, colour: str, symbol: str, points: Sequence[tuple[float, float, str]], *, is_small: bool = False
    ) -> None:
        """Add markers, each with a label. They are shown and hidden together with the line `of`."""
        if not points:
            return
        if "open" in symbol:
            style = {"size": 22, "line": {"width": 2, "color": colour}}
        else:
            style = {"size": 9 if is_small else 15, "line": {"width": 1.2, "color": "#111"}}
        xs, ys, labels = zip(*points, strict=True)
        self._add(
            "scatter",
            x=xs,
            y=ys,
            hovertext=[_as_text(label) for label in labels],
            mode="markers",
            name=_as_text(of),
            legendgroup=_as_text(of),
            showlegend=False,
            marker={"symbol": symbol, "color": colour, **style},
        )

    def offer_scales(self, focus: tuple[float, float] | None, *, may_be_logarithmic: bool) -> None:
        """Begin with the y axis on `focus`, and add buttons for the whole range and for a log scale."""
        views: dict[str, dict[str, Any]] = {}
        if focus is not None:
            self.layout["yaxis"]["range"] = focus
            views["Detail"] = {"yaxis.type": "linear", "yaxis.range": focus}
        views["All"] = {"yaxis.type": "linear", "yaxis.autorange": True}
        if may_be_logarithmic:
            views["Log"] = {"yaxis.type": "log", "yaxis.autorange": True}
        if len(views) > 1:
            buttons = [{"label": label, "method": "relayout", "args": [view]} for label, view in views.items()]
            place = {"x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom", "pad": {"b": 4}}
            menu = {"type": "buttons", "direction": "right", "buttons": buttons, "font": {"size": 11}, **place}
            self.layout["updatemenus"] = [menu]
            self.layout["margin"]["t"] = 42

    def _add(self, kind: str, **settings: object) -> None:
        self.traces.append({"type": kind, **settings})


def _as_text(name: str) -> str:
    """Plotly would read tags and entities in a name."""
    return html.escape(name, quote=False)


def _peaks(values: Sequence[float]) -> Sequence[int]:
    """The places to draw: all, or of each stretch its ends, its extremes and a gap, so that no spike is lost."""
    if len(values) <= _MOST_POINTS:
        return range(len(values))
    length = math.ceil(len(values) / (_MOST_POINTS // 2))
    chosen = {0, len(values) - 1}
    for start in range(0, len(values), length):
        stretch = range(start, min(start + length, len(values)))
        finite = [index for index in stretch if math.isfinite(values[index])]
        if finite:
            chosen.add(min(finite, key=values.__getitem__))
            chosen.add(max(finite, key=values.__getitem__))
        if gaps := set(stretch).difference(finite):
            chosen.add(min(gaps))
    return sorted(chosen)
