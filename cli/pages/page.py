"""Writing a page from ``page.html``: one file that needs nothing else, and in which every name is text.

The template makes the headings and tables. A chart is an element with a description, from which ``charts.js`` draws it.
This module needs the extra `report`, so the commands import it only when they write a page.
"""

import base64
import functools
import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

from ...common.checksums import checksum_of_bytes
from ...common.errors import ConfigError, needs_extra
from ...common.files import replacing
from ...training.outputs import Output
from ..thinned import Curve, Floats, Points

with needs_extra("report"):
    import jinja2
    import numpy as np

    _PLOTLY = resources.files("plotly").joinpath("package_data").joinpath("plotly.min.js")

_BUCKETS_OF_A_PLAIN_LINE = 1000
_SCRIPTS = ("series.js", "charts.js", "page.js")
_FILES = resources.files(__package__ or "")


@dataclass(frozen=True)
class PageTable:
    """Rows of text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Part(NamedTuple):
    """Data for the page, and the `script` that hands it over. Its `name` follows from its content."""

    name: str
    script: bytes

    @classmethod
    def of(cls, data: object) -> "Part":
        text = json.dumps(data, separators=(",", ":")).replace("<", r"\u003c").encode()
        name = checksum_of_bytes(text)[:20]
        return cls(name, b'parts.set("%b",%b);' % (name.encode(), text))


class Page(NamedTuple):
    """The HTML of a page's `body`, the `data` that its script draws from, and the `parts` which that names."""

    title: str
    body: str
    data: dict[str, Any]
    parts: Sequence[Part] = ()


def rendered(macro: str, *arguments: object, **content: object) -> str:
    """The HTML that a macro of the template makes."""
    return str(getattr(_macros(), macro)(*arguments, **content))


def write_page(output: Output, page: Page, live_folder: str | None = None) -> None:
    """Write it with plotly's script, so that it works without a network. It follows the files in a `live_folder`."""
    style = _FILES.joinpath("page.css").read_text("utf-8")
    start = rendered("start", page.title, page.body, output.mark, style, is_live=live_folder is not None)
    opening = Part.of({"title": page.title, **page.data})
    scripts: Iterable[bytes] = (
        _PLOTLY.read_bytes(),
        *(_FILES.joinpath(name).read_bytes() for name in _SCRIPTS),
        *(part.script for part in (*page.parts, opening)),
        f"start({json.dumps(opening.name)}, {json.dumps(live_folder)});".encode(),
    )
    with writing(output), replacing(output.target) as partial, partial.open("wb") as file:
        file.write(start.lstrip().encode(errors="backslashreplace"))
        for script in scripts:
            file.writelines((b"<script>", script, b"</script>\n"))
        file.write(b"</body>\n</html>\n")


@contextmanager
def writing(output: Output) -> Generator[None]:
    """Turn a failure to write into an error that names the flag."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {output.path}: {error.strerror}", "--output") from None


def plain_line(name: str, xs: Sequence[float], values: Sequence[float], *, is_grey: bool = False) -> dict[str, Any]:
    """One of the `lines` in the description of a chart that shows no runs of a report. A long one is thinned."""
    curve = Curve(_BUCKETS_OF_A_PLAIN_LINE)
    curve.extend(Points(np.arange(len(xs), dtype=np.int64), np.array(xs, float), np.array(values, float)))
    _, kept_xs, kept = curve.thinned().points
    return {"name": name, "isGrey": is_grey, "xs": packed(kept_xs), "values": packed(kept)}


def packed(numbers: Floats) -> str:
    """A type, and `numbers` in it: whole numbers exactly, and others so that no chart shows a difference."""
    with np.errstate(all="ignore"):
        whole = numbers.astype(np.int64)
        if (whole == numbers).all():
            least, most = int(whole.min(initial=0)), int(whole.max(initial=0))
            kind = next((f"u{size}" for size in (1, 2, 4) if least >= 0 and most < 256**size), "f8")
        else:
            kind = "f4" if _fit_in_32_bits(numbers) else "f8"
    return f"{kind}:{base64.b64encode(numbers.astype(f'<{kind}').tobytes()).decode()}"


def _fit_in_32_bits(numbers: Floats) -> bool:
    sizes = np.abs(numbers)
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    least, most = (float(sizes.min()), float(sizes.max())) if len(sizes) else (1.0, 1.0)
    varies_enough = most == least or most - least > 1e-3 * most
    return least > 1e-37 and most < 1e38 and varies_enough


@functools.cache
def _macros() -> object:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_FILES.joinpath("page.html").read_text("utf-8")).module
