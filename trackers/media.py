"""Images, texts, histograms, tables and files: making a file's content of each, and keeping that beside a journal."""

import importlib
import io
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from pydantic import BaseModel, ConfigDict

from ..common.checksums import checksum_of_bytes, checksum_of_file
from ..common.errors import InvalidValueError, needs_extra
from ..common.files import create_as_private_as, replacing
from ..common.limits import (
    LONGEST_KEY,
    LONGEST_TEXT,
    MOST_CELLS,
    MOST_COUNTED_NUMBERS,
    MOST_NUMBERS,
    MOST_TABLE_CHARACTERS,
    MOST_VALUES,
)
from ..common.oversize import is_bulk, within_limit
from ..common.plain import as_mapping, to_plain, to_text
from .events import MediaKind, MediaLogged
from .values import ONE_PART, describe, is_one_part, long_key

MEDIA_FOLDER = "media"
MEDIA_PATH = re.compile(rf"{MEDIA_FOLDER}/[a-z]+/[\w-][\w.-]{{0,200}}", re.ASCII)
"""A journal may come from anybody, and must not name any other file."""

_UNSAFE = re.compile(r"[^\w-]+", re.ASCII)

_BINS = 64
_NUMBERS_AT_ONCE = 2**16
# Beyond this, a square would overflow.
_LARGEST = 1e150

Cell = bool | int | float | str | None

_EXPECTED_IMAGE = (
    "an array or tensor (height and width, with 1, 3 or 4 channels first or last), a batch of those, "
    "a PIL image or a matplotlib figure, or a list of any of these"
)
_CHANNELS = (1, 3, 4)
_PLAIN_MODES = ("L", "RGB", "RGBA")
_MOST_DIMENSIONS = 64  # As in NumPy. A list may hold itself.
_GAP = 2
_LONGEST_CAUSE = 300

_MOST_BYTES_IN_MEMORY = 16 << 20
_SUFFIX = re.compile(r"(\.tar)?\.[A-Za-z0-9]{1,16}$")


class Content(NamedTuple):
    """What is to be stored. A large file stays where it is until a backend copies it."""

    kind: MediaKind
    source: bytes | Path
    suffix: str
    size: int
    checksum: str

    @classmethod
    def of(cls, kind: MediaKind, key: str, value: Any) -> "Content":
        """Raises `InvalidValueError`, which says what would do."""
        if len(key) > LONGEST_KEY:
            raise InvalidValueError(f"the {kind} is not logged: {long_key(key)}")
        try:
            if not key:
                raise InvalidValueError("its key is empty")
            source, suffix = _READERS[kind](value)
        except InvalidValueError as error:
            raise InvalidValueError(f"the {kind} {key!r} is not logged: {error}") from None
        if isinstance(source, bytes):
            return cls(kind, source, suffix, len(source), checksum_of_bytes(source))
        return cls(kind, source, suffix, source.stat().st_size, checksum_of_file(source))

    def event(self, key: str, step: int, loop_step: int | None) -> MediaLogged:
        path = _path_for(self.kind, key, step, self.checksum, self.suffix)
        return MediaLogged(self.kind, key, step, loop_step, path, self.size, self.checksum, _source=self.source)


class Histogram(BaseModel):
    """`counts` has one for each two neighbours in `edges`. NaN and infinity are only counted, in `not_finite`."""

    model_config = ConfigDict(defer_build=True)

    edges: list[float]
    counts: list[int]
    min: float
    max: float
    sum: float
    sum_of_squares: float
    not_finite: int

    @classmethod
    def of(cls, value: Any) -> "Histogram":
        """Raises `InvalidValueError`. A NaN is none: gradients that have blown up must not end the run."""
        numpy = import_extra("numpy")
        most = MOST_COUNTED_NUMBERS if hasattr(value, "shape") else MOST_NUMBERS
        given = _to_array(value, "an array, a tensor or a list of numbers", most)
        ranges = [(numbers.min(), numbers.max()) for numbers in _finite_pieces(given)]
        low, high = (float(numpy.min(ranges)), float(numpy.max(ranges))) if ranges else (0.0, 0.0)
        # Bins need a width, also if all numbers are the same.
        margin = 0.0 if high - low > 1024 * math.ulp(max(-low, high)) else max(0.5, abs(high) * 1e-9)
        span = (low - margin, high + margin)
        counts, edges = numpy.histogram([], _BINS, span)
        total = squares = 0.0
        for numbers in _finite_pieces(given):
            counts += numpy.histogram(numbers, _BINS, span)[0]
            total += float(numbers.sum())
            squares += float(numbers @ numbers)
        return cls(
            edges=edges.tolist(),
            counts=counts.tolist(),
            min=low,
            max=high,
            sum=total,
            sum_of_squares=min(squares, _LARGEST**2),
            not_finite=given.size - int(counts.sum()),
        )

    def in_words(self) -> str:
        """How many numbers there are, and their range."""
        others = f", and {self.not_finite:,} that are not finite" if self.not_finite else ""
        return f"{sum(self.counts):,} values from {self.min:.4g} to {self.max:.4g}{others}"


class Table(BaseModel):
    """`data` has a list of cells for each row. It is what pandas calls the orientation ``split``."""

    model_config = ConfigDict(defer_build=True)

    columns: list[str]
    data: list[list[Cell]]

    @classmethod
    def of(cls, value: Any) -> "Table":
        """Raises `InvalidValueError`."""
        is_frame = hasattr(value, "itertuples") or hasattr(value, "rows")
        if is_frame and hasattr(value, "columns") and len(getattr(value, "shape", ())) == 2:
            _require_at_most(MOST_CELLS, max(value.shape[0], 1) * max(value.shape[1], 1), "cells")
            columns, rows = _of_pandas(value) if hasattr(value, "itertuples") else (value.columns, value.rows())
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
            columns, rows = _of_dicts(cast("Sequence[Any]", value))
        else:
            raise InvalidValueError(f"expected a list of dicts or a DataFrame, got {describe(value)}")
        names, *data = _as_cells(chain([map(to_text, columns)], rows))
        return cls.model_construct(columns=names, data=data)

    def shown(self, most_rows: int) -> tuple[list[list[str]], str]:
        """The first rows as text, and a note if there are more."""
        rows = [[_as_shown(cell) for cell in row] for row in self.data[:most_rows]]
        note = f"The first {most_rows:,} of {len(self.data):,} rows." if len(self.data) > most_rows else ""
        return rows, note


def name_of_file(path: Any) -> str:
    """The key of a file that was given none."""
    return Path(os.fsdecode(path)).name if isinstance(path, str | bytes | os.PathLike) else "file"  # pyright: ignore


def slug(key: str) -> str:
    """A look-alike of `key` that is a short file name on any system."""
    return _UNSAFE.sub("_", key)[:80].strip("_-") or "key"


def write_content(event: MediaLogged, target: Path) -> None:
    """Raises `OSError`, or `JournalError` if the content is lost. A file's copy is no more readable than the file."""
    source = event.content_or_file()
    if isinstance(source, _FileBytes):
        with replacing(target) as copy:
            create_as_private_as(source.status, copy)
            copy.write_bytes(source)
    elif isinstance(source, bytes):
        try:
            target.write_bytes(source)
        except FileNotFoundError:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source)
    else:
        with replacing(target) as copy:
            create_as_private_as(source.stat(), copy)
            shutil.copyfile(source, copy)


def import_extra(module: str) -> Any:
    """A module of the extra `media`."""
    if found := sys.modules.get(module):
        return found
    with needs_extra("media"):
        return importlib.import_module(module)


class _FileBytes(bytes):
    """The content of a small file, with the `status` that says who may read it."""

    status: os.stat_result

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)


def _path_for(kind: MediaKind, key: str, step: int, checksum: str, suffix: str) -> str:
    """Where a content goes. Another content gets another name, so no file is ever changed."""
    return f"{MEDIA_FOLDER}/{kind}s/{slug(key.removesuffix(suffix))}-{step:08}-{checksum[:16]}{suffix}"


def _is_of_torch(value: Any) -> bool:
    """Whether `value` is a tensor of torch, or a list of them."""
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, getattr(sys.modules.get("torch"), "Tensor", ()))


def _to_array(value: Any, expected: str, most: int) -> Any:
    """`value` as an array of at `most` so many real numbers. The error says that it must be what is `expected`."""
    numpy = import_extra("numpy")
    _require_at_most(most, _count_of(value), "numbers")
    try:
        array = numpy.asarray(_on_the_host(value))
        if array.dtype.name == "bfloat16":  # As JAX gives it.
            array = array.astype("float32")
    except Exception as error:  # Array libraries raise errors of their own.
        why = "its parts differ in size" if "inhomogeneous" in str(error) else str(error)[:_LONGEST_CAUSE]
        raise InvalidValueError(f"expected {expected}, got {describe(value)}: {why}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidValueError(f"expected {expected}, got {describe(value)}")
    return array


def _count_of(value: Any) -> int:
    """How many numbers an array of `value` would have. The items of a list must be alike, so its first one tells."""
    count = 1
    item: Any = value
    for _ in range(_MOST_DIMENSIONS):
        if not _has_items(item):
            break
        count, item = count * len(item), item[0]
    if (figure := _figure_of(item)) is not None:
        return count * 4 * round(figure.bbox.width * figure.bbox.height)
    if hasattr(item, "getbands"):
        return count * math.prod(item.size) * len(item.getbands())
    return count * math.prod(getattr(item, "shape", ()))


def _has_items(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and len(cast("Sequence[Any]", value)) > 0


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InvalidValueError(f"it has {count:,} {what}, and the limit is {limit:,}; write a file, and use log_file")


def _finite_pieces(array: Any) -> Iterator[Any]:
    """Its finite numbers as doubles, a few at a time, so that a large tensor is never copied."""
    numpy = import_extra("numpy")
    flags = ["external_loop", "buffered", "zerosize_ok"]
    for piece in numpy.nditer(array, flags, buffersize=_NUMBERS_AT_ONCE):
        numbers = piece[numpy.isfinite(piece)].clip(-_LARGEST, _LARGEST, dtype="float64")
        if numbers.size:
            yield numbers


def _on_the_host(value: Any) -> Any:
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())) and value.mask.any():
        return value.astype("float64").filled(math.nan)
    if not _is_of_torch(value):
        return value
    if type(value) in (list, tuple):
        return [_on_the_host(item) for item in value]
    if is_one_part(value):
        raise InvalidValueError(f"this is {ONE_PART}")
    tensor = (value.to_local() if hasattr(value, "to_local") else value).detach().cpu()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    # NumPy lacks most of the small types.
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _of_pandas(frame: Any) -> tuple[list[Any], Any]:
    """An index becomes a column if it has labels, as a confusion matrix's has."""
    index = frame.index
    has_labels = index.name is not None or index.dtype.kind not in "iu"
    columns = [index.name or "index", *frame.columns] if has_labels else list(frame.columns)
    return columns, frame.itertuples(has_labels, None)


def _of_dicts(rows: Sequence[Any]) -> tuple[list[Any], Any]:
    _require_at_most(MOST_CELLS, len(rows), "rows")
    columns: dict[Any, None] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InvalidValueError(f"expected a list of dicts or a DataFrame, but row {number} is {describe(row)}")
        columns |= dict.fromkeys(cast("Mapping[Any, Any]", row))
        _require_at_most(MOST_CELLS, len(rows) * len(columns), "cells")
    return list(columns), (map(row.get, columns) for row in rows)


def _as_cells(rows: Iterable[Iterable[Any]]) -> Iterator[list[Cell]]:
    characters = 0
    for row in rows:
        cells: list[Cell] = []
        for cell in map(_cell, row):
            cells.append(cell)
            if type(cell) is str:
                characters += len(cell)
                _require_at_most(MOST_TABLE_CHARACTERS, characters, "characters or more")
        yield cells


def _refuse_cell(value: Any) -> NoReturn:
    limit = f"{MOST_VALUES:,} values or {LONGEST_TEXT:,} characters"
    raise InvalidValueError(f"a cell is over the limit of {limit}; write a file, and use log_file")


def _is_bulk_in_cell(part: Any) -> bool:
    """Like `is_bulk`, but it raises for a part of a cell whose text would not say what it holds."""
    kind = part.__class__
    if kind in (str, int, list, dict):
        return False
    if _is_picture(part):
        raise InvalidValueError(f"a cell cannot hold an image ({kind.__name__}); log those with log_image, as a list")
    is_frame = hasattr(part, "columns") and hasattr(part, "shape")
    is_opaque = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__ and as_mapping(part) is part
    if is_frame or (is_opaque and not isinstance(part, Mapping)):
        raise InvalidValueError(f"a cell cannot hold a {kind.__name__}; give it a number, a text, a list or a dict")
    return is_bulk(part)


def _cell(value: Any) -> Cell:
    is_number = type(value) in (float, int)
    plain = to_plain(value) if is_number else within_limit(to_plain(value, spares=_is_bulk_in_cell), _refuse_cell)
    if isinstance(plain, float) and not math.isfinite(plain):  # JSON has no such numbers.
        return str(plain)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list | dict) else plain


def _as_shown(cell: Cell) -> str:
    if cell is None:
        return ""
    return f"{cell:.6g}" if isinstance(cell, float) else str(cell)


def _to_png(value: Any) -> bytes:
    """Raises `InvalidValueError`."""
    png = io.BytesIO()
    figure = _figure_of(value)
    if figure is not None:
        _require_at_most(MOST_NUMBERS, _count_of(figure), "numbers")
        figure.savefig(png, format="png")
        return png.getvalue()
    pil = import_extra("PIL.Image")
    image = _in_plain_mode(value)
    if image is None:
        pixels = _as_grid(_each_image(value) if _is_list_of_images(value) else _as_bytes(_as_batch(value)))
        image = pil.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    # The loop waits for this. The default level takes up to three times as long, for a file that is a tenth smaller.
    image.save(png, format="png", compress_level=1)
    return png.getvalue()


def _is_picture(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())) or _figure_of(value) is not None


def _in_plain_mode(value: Any) -> Any:
    """A PIL image in a mode that each viewer shows. None for anything else, or one that holds numbers of any size."""
    if not isinstance(value, import_extra("PIL.Image").Image) or value.mode[0] in "IF":
        return None
    mode = value.mode if value.mode in _PLAIN_MODES else "L" if value.mode == "1" else "RGBA"
    _require_at_most(MOST_NUMBERS, math.prod(value.size) * len(mode), "numbers")
    return value if value.mode == mode else value.convert(mode)


def _is_list_of_images(value: Any) -> bool:
    """Lists of numbers are the rows of one image."""

    def is_image(item: Any) -> bool:
        return len(getattr(item, "shape", ())) >= 2 or _is_picture(item)

    return type(value) in (list, tuple) and len(value) > 0 and all(map(is_image, value))


def _each_image(items: Sequence[Any]) -> list[Any]:
    """Arrays of bytes, whose sizes and channels may differ. Other numbers share one scale, as in a batch."""
    numpy, pil = import_extra("numpy"), import_extra("PIL.Image")
    _require_at_most(MOST_NUMBERS, sum(map(_count_of, items)), "numbers")
    batches: list[Any] = []
    for item in items:
        picture = _in_plain_mode(item if _figure_of(item) is None else pil.open(io.BytesIO(_to_png(item))))
        batches.append(_as_batch(item) if picture is None else numpy.atleast_3d(picture)[None])
    if unscaled := [index for index, batch in enumerate(batches) if batch.dtype != numpy.uint8]:
        scaled = _as_bytes(numpy.concatenate([batches[index].ravel() for index in unscaled]))
        for index in unscaled:
            size = batches[index].size
            batches[index], scaled = scaled[:size].reshape(batches[index].shape), scaled[size:]
    return list(chain.from_iterable(batches))


def _figure_of(value: Any) -> Any:
    """The matplotlib figure that `value` is or belongs to, as axes and seaborn's grids do."""
    figure_type = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
    return next((each for each in (value, getattr(value, "figure", None)) if isinstance(each, figure_type)), None)


def _as_batch(value: Any) -> Any:
    """An array of images, rows, columns and channels."""
    array = _to_array(value, _EXPECTED_IMAGE, MOST_NUMBERS)
    shape = array.shape
    if array.size and array.ndim == 2:
        return array[None, ..., None]
    if array.size and array.ndim in (3, 4):
        batch = array[None] if array.ndim == 3 else array
        is_first, is_last = shape[-3] in _CHANNELS, shape[-1] in _CHANNELS
        # Where both would do, each library's habit decides.
        if is_first and (not is_last or _is_of_torch(value)):
            return batch.transpose(0, 2, 3, 1)
        if is_last:
            return batch
        if array.ndim == 3:
            return array[..., None]
    raise InvalidValueError(f"expected {_EXPECTED_IMAGE}, got the shape {shape}")


def _as_bytes(batch: Any) -> Any:
    """Bytes stay. Of other numbers, 0 to 1 or whole ones to 255 span black to white, and any other is stretched."""
    numpy = import_extra("numpy")
    if batch.dtype == numpy.uint8:
        return batch
    with numpy.errstate(all="ignore"):
        batch = batch if batch.dtype in (numpy.float32, numpy.float64) else batch.astype("float32")
        low, high = float(batch.min()), float(batch.max())
        if not math.isfinite(high - low):
            finite = batch[numpy.isfinite(batch)]
            low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
            batch = numpy.nan_to_num(batch, nan=low, neginf=low, posinf=high)
        if low >= 0 and high <= 1:
            batch = batch * 255
        elif not (low >= 0 and high <= 255 and (batch == batch.round()).all()):
            batch = (batch / 2 - low / 2) / (high / 2 - low / 2 or 1) * 255  # In halves, which cannot overflow.
        return (batch + 0.5).astype("uint8")


def _as_grid(images: Any) -> Any:
    """The images side by side, in rows that make about a square. Each has the room of the largest."""
    count = len(images)
    if count == 1:
        return images[0]
    height, width, channels = map(max, zip(*{image.shape for image in images}, strict=True))
    columns = math.ceil(math.sqrt(count))
    shape = (math.ceil(count / columns) * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels)
    if count * height * width * channels > MOST_NUMBERS:
        raise InvalidValueError(f"a grid of {count:,} places of {height} by {width} is too large; log fewer at a time")
    grid = import_extra("numpy").full(shape, 128, "uint8")
    for index, image in enumerate(images):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        place = grid[top : top + image.shape[0], left : left + image.shape[1]]
        if channels == 4 and image.shape[2] < 4:
            place[..., 3] = 255
            place = place[..., :3]
        place[...] = image
    return grid


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise InvalidValueError(f"expected a str, got {describe(value)}")
    _require_at_most(LONGEST_TEXT, len(value), "characters")
    return to_text(value).encode()


def _file(value: Any) -> tuple[bytes | Path, str]:
    try:
        path = Path(os.fsdecode(value)).absolute()
        if path.is_dir():
            raise InvalidValueError(f"{path} is a folder; log each of its files, or an archive of it")
        if path.exists() and not path.is_file():  # Reading a pipe may never end.
            raise InvalidValueError(f"{path} is no regular file")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            source = path
            if status.st_size <= _MOST_BYTES_IN_MEMORY:
                source = _FileBytes(file.read())
                source.status = status
    except OSError as error:
        raise InvalidValueError(f"cannot read {to_text(value)}: {error.strerror}") from None
    except InvalidValueError:
        raise
    except (TypeError, ValueError):
        raise InvalidValueError(f"expected the path of a file, got {describe(value)}") from None
    suffix = _SUFFIX.search(path.name)
    return source, suffix[0] if suffix else ""


_READERS: dict[MediaKind, Callable[[Any], tuple[bytes | Path, str]]] = {
    "image": lambda value: (_to_png(value), ".png"),
    "text": lambda value: (_text(value), ".txt"),
    "histogram": lambda value: (Histogram.of(value).model_dump_json().encode(), ".json"),
    "table": lambda value: (Table.of(value).model_dump_json().encode(), ".json"),
    "file": _file,
}
