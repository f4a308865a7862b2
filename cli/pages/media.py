"""The images, texts, histograms and tables of a report, at the steps through which its sliders go."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.errors import JournalError
from ...common.secrets import redact
from ...trackers.events import MediaLogged
from ...trackers.media import Histogram, Table
from .page import PageTable, Part, rendered

MOST_KEYS = 36
_MOST_STEPS = 256
_MOST_ROWS = 100
_MOST_CHARACTERS = 20_000
_LARGEST_IMAGE_BYTES = 8 << 20
# A key shows so many runs at a time. The latest of the best ones is on the page whatever it weighs.
_RUNS_IN_SIGHT = 12
_BYTES_IN_SIGHT = 12 << 20
# For the runs that only the filter brings into sight.
_BYTES_OF_THE_REST = 2 << 20
_LEAST_BYTES_OF_A_FRAME = 2000


class Frames:
    """What a run has logged under one key: the latest, and of the earlier ones an even choice of bounded size."""

    def __init__(self) -> None:
        self._numbered: list[tuple[int, MediaLogged]] = []
        self._stride = 1

    @property
    def count(self) -> int:
        """How many steps there were."""
        return self._numbered[-1][0] + 1 if self._numbered else 0

    def add(self, event: MediaLogged) -> None:
        """As with values, one at or before the last step replaces those from that step on."""
        kept, number = self._numbered, self.count
        while kept and kept[-1][1].step >= event.step:
            number = kept.pop()[0]
        if kept and kept[-1][0] % self._stride:
            kept.pop()
        if len(kept) >= _MOST_STEPS:
            self._stride *= 2
            kept[:] = [each for each in kept if not each[0] % self._stride]
        kept.append((number, event))

    def chosen(self, most: int) -> list[MediaLogged]:
        """At most so many. The stride only doubles as a run goes on, so a refresh seldom needs an earlier file."""
        *earlier, (_, latest) = self._numbered
        stride = self._stride
        while earlier and len(earlier) >= most:
            stride *= 2
            earlier = [each for each in earlier if not each[0] % stride] if most > 1 else []
        return [*(event for _, event in earlier), latest]


@dataclass
class _Figure:
    """One logged image, text, histogram, table or file. What cannot be shown has only a `note`."""

    png_base64: str | None = None
    text: str | None = None
    bars: dict[str, Any] | None = None
    table: PageTable | None = None
    note: str = ""


class Gallery:
    """Makes the media of a page, each time reading only the files that the last page did not have."""

    def __init__(self) -> None:
        self.parts: dict[object, Part] = {}

    def groups(self, runs: Mapping[int, Mapping[tuple[str, str], Frames]]) -> tuple[list[dict[str, Any]], int]:
        """A description of each key's figures, and how many keys are left out. `runs` has their numbers, best first."""
        names = list(dict.fromkeys(name for media in runs.values() for name in media))
        having = {name: [number for number, media in runs.items() if name in media] for name in names[:MOST_KEYS]}
        first = [runs[number][name] for name, numbers in having.items() for number in numbers[:_RUNS_IN_SIGHT]]
        rest = [runs[number][name] for name, numbers in having.items() for number in numbers[_RUNS_IN_SIGHT:]]
        most = dict.fromkeys(first, _most_frames(first, _BYTES_IN_SIGHT) or 1)
        most |= dict.fromkeys(rest, _most_frames(rest, _BYTES_OF_THE_REST))
        earlier, self.parts = self.parts, {}
        groups: list[dict[str, Any]] = []
        for name, numbers in having.items():
            of_runs = {number: runs[number][name] for number in numbers}
            shown = {number: frames.chosen(most[frames]) for number, frames in of_runs.items() if most[frames]}
            figures = [
                {
                    "run": number,
                    "frames": [(event.step, self._part(event, earlier).name) for event in events],
                    "isThinned": len(events) < of_runs[number].count,
                }
                for number, events in shown.items()
            ]
            spec = {"key": name[0], "kind": name[1], "figures": figures, "runs": numbers, "most": _RUNS_IN_SIGHT}
            groups.append(spec)
        return groups, len(names) - len(having)

    def _part(self, event: MediaLogged, earlier: Mapping[object, Part]) -> Part:
        identity = (event.kind, event.path, event.checksum)
        part = self.parts.get(identity) or earlier.get(identity)
        if part is None:
            try:
                part = Part.of(rendered("show", _read_figure(event)))
            except JournalError as error:
                part = Part.of(rendered("show", _Figure(note=str(error))))
        self.parts[identity] = part
        return part


def _most_frames(all_frames: Sequence[Frames], budget: int) -> int:
    """How many each may show, so that together they stay within the `budget`. That may be none."""
    most = _MOST_STEPS + 1
    while most and sum(_weight(event) for frames in all_frames for event in frames.chosen(most)) > budget:
        most = most // 2 + (most > 2)
    return most


def _weight(event: MediaLogged) -> int:
    size = event.size if _shows_content(event) else 0
    return max(size if event.kind == "image" else min(size, 2 * _MOST_CHARACTERS), _LEAST_BYTES_OF_A_FRAME)


def _shows_content(event: MediaLogged) -> bool:
    return event.kind != "file" and (event.kind != "image" or event.size <= _LARGEST_IMAGE_BYTES)


def _read_figure(event: MediaLogged) -> _Figure:
    if not _shows_content(event):
        return _Figure(note=f"{event.path}, {event.size:,} bytes")
    if event.kind == "image":
        return _Figure(png_base64=base64.b64encode(event.read()).decode())
    if event.kind == "text":
        text = redact(event.read().decode(errors="replace"))  # An earlier release has masked less.
        note = f"The rest is in {event.path}." if len(text) > _MOST_CHARACTERS else ""
        return _Figure(text=text[:_MOST_CHARACTERS], note=note)
    if event.kind == "histogram":
        histogram = Histogram.model_validate_json(event.read())
        bars = {"kind": "bars", "height": 230, "edges": histogram.edges, "counts": histogram.counts}
        return _Figure(bars=bars, note=histogram.in_words())
    table = Table.model_validate_json(event.read())
    rows, note = table.shown(_MOST_ROWS)
    return _Figure(table=PageTable(table.columns, [list(map(redact, row)) for row in rows if row]), note=note)
