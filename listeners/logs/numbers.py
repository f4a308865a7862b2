"""Reading the numbers of a table, which a spreadsheet writes in the way of its user's country."""

import re
from collections.abc import Iterable

from .base import LogError

NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--"})

_PLAIN = r"[-+]?(\d+{0}?\d*|{0}\d+)([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({1}\d{{3}})+({0}\d*)?"
_WITH_MARK = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(re.escape(mark), re.escape(other))) for mark, other in (".,", ",.")
}
_SPACED_GROUPS = re.compile(r"(?<=\d)[ '\u2019\xa0\u202f](?=\d{3}(\D|$))")


class Numbers:
    """Learns the decimal mark from a `sample` of the cells, for those such as ``1,234`` that could have either."""

    def __init__(self, sample: Iterable[str], delimiter: str) -> None:
        shown = {next(iter(readings)) for cell in sample if len(readings := _readings(cell.strip())) == 1}
        self._mark = next(iter(shown)) if len(shown) == 1 else None
        self._has_shown_none = not shown
        self._delimiter = delimiter
        self._has_no_commas = "," not in shown

    def read(self, cell: str) -> float | None:
        """The number in `cell`, or None if it is text. Raises if it is one of two numbers."""
        if self._has_no_commas or "." not in cell:
            try:
                return float(cell)
            except ValueError:
                pass
        readings = _readings(text := _SPACED_GROUPS.sub("", cell.strip().replace("\N{MINUS SIGN}", "-")))
        mark = self._mark or ("," if self._has_shown_none and self._delimiter == ";" else None)
        if len(readings) == 2:
            if mark is None:
                raise LogError(f"{cell!r} could be {readings['.']:g} or {readings[',']:g}; save it without separators")
            return readings[mark]
        # A spreadsheet that expects decimal commas makes 1.234.567 of 1.234567.
        if text.count(".") > 1 and mark != ",":
            return None
        return next(iter(readings.values())) if readings else _plain(text)


def is_number(cell: str) -> bool:
    """Whether `cell` is a number with either decimal mark."""
    return _plain(cell) is not None or bool(_readings(cell.strip()))


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that fits. A number without marks tells nothing, and has none."""
    if "." not in text and "," not in text:
        return {}
    fitting = (mark for mark, pattern in _WITH_MARK.items() if len(text) < 400 and pattern.fullmatch(text))
    return {mark: float(text.replace("," if mark == "." else ".", "").replace(",", ".")) for mark in fitting}


def _plain(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
