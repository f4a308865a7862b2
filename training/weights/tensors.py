"""Tensors in the files that checkpoints hold. Each is read, as a NumPy array, only when it is called.

torch's own ``weights_only`` refuses a whole file for one unknown object, such as a path among Lightning's hparams.
"""

import io
import json
import math
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import ml_dtypes  # noqa: F401  # pyright: ignore[reportUnusedImport] - it teaches NumPy bfloat16 and float8
import numpy as np

from ...common.errors import first_few, warn
from ...common.manifest import CheckpointError
from ..checkpoints.plain import PYTREE
from ..checkpoints.unpickling import Inert, load_inert
from ..frameworks.finding import import_framework

Tensor = Callable[[], Any]
Tensors = dict[str, Tensor]

# Each of NumPy's types, with what it is called by NumPy's pickles, by torch's and by safetensors.
_OTHER_NAMES = {
    "float64": ("f8", "DoubleStorage", "F64"),
    "float32": ("f4", "FloatStorage", "F32"),
    "float16": ("f2", "HalfStorage", "F16"),
    "bfloat16": ("BFloat16Storage", "BF16"),
    "float8_e4m3fn": ("F8_E4M3",),
    "float8_e5m2": ("F8_E5M2",),
    "complex64": ("c8", "ComplexFloatStorage", "C64"),
    "int64": ("i8", "LongStorage", "I64"),
    "int32": ("i4", "IntStorage", "I32"),
    "int16": ("i2", "ShortStorage", "I16"),
    "int8": ("i1", "CharStorage", "I8"),
    "uint64": ("u8", "U64"),
    "uint32": ("u4", "U32"),
    "uint16": ("u2", "U16"),
    "uint8": ("u1", "ByteStorage", "U8"),
    "bool": ("b1", "BoolStorage", "BOOL"),
}
_NUMPY_TYPES = {name: own for own, others in _OTHER_NAMES.items() for name in (own, *others)}


def _name_of(value: object) -> str:
    """The last part of the name of an inert class or object. Empty for anything else."""
    kind = value if isinstance(value, type) else type(value)
    return kind.name.rpartition(".")[2] if issubclass(kind, Inert) else ""


def _entries_of(value: Any) -> dict[Any, Any]:
    """The content of a dict, or of something like an `OrderedDict`."""
    return value.entries if isinstance(value, Inert) else value


@dataclass(frozen=True)
class _InFile:
    """A tensor among the bytes at the positions `span` of a file. Tied weights are equal. `strides` count elements."""

    file: Path | bytes
    span: range
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def __call__(self) -> Any:
        size = np.dtype(self.dtype).itemsize
        count = math.prod(self.shape)
        strides = None
        if count and self.strides is not None:  # It may be a small view of a large storage.
            count = 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
            strides = tuple(stride * size for stride in self.strides)
        with _opened(self.file) as file:
            file.seek(self.span.start)
            data = file.read(min(count * size, len(self.span)))
        array: Any = np.ndarray(self.shape, self.dtype, data, strides=strides)  # It checks the bounds.
        return array if array.flags.c_contiguous else array.copy()


@dataclass(frozen=True, eq=False)
class _InMemory:
    """An array of a pickle, which can be read only as a whole."""

    array: Any

    def __call__(self) -> Any:
        return self.array


class _Number(_InMemory):
    """One of Python's, as an array without axes."""


def in_safetensors(path: Path) -> Tensors:
    """By the file's header. The library would map the whole file, and knows fewer types without torch."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header: dict[str, Any] = json.loads(file.read(min(length, path.stat().st_size)))
    header.pop("__metadata__", None)
    tensors: Tensors = {}
    for key, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        tensors[key] = _InFile(path, range(start, end), _dtype(entry["dtype"]), tuple(entry["shape"]))
    return tensors


def in_pickle(path: Path) -> Tensors:
    """Those of NumPy and JAX. The keys of nested dicts are joined with dots."""
    with path.open("rb") as file:
        return _tensors_in(load_inert(file), path, {})


def in_torch_archive(file: Path | bytes, part: str | None = None) -> Tensors:
    """Those in a file of `torch.save`, or in one `part` of the dict that it holds."""
    state, spans = _read_archive(file)
    return _tensors_in(state if part is None else _entries_of(state)[part], file, spans)


def _read_archive(file: Path | bytes) -> tuple[Any, dict[str, range]]:
    """Its inert content, and where each of its parts lies."""
    with _opened(file) as opened, zipfile.ZipFile(opened) as archive:
        # Not through `archive.open`, which would refuse the files of a background save for their lack of a CRC.
        spans = {info.filename.partition("/")[2]: _span_of(info, opened) for info in archive.infolist()}
        opened.seek(spans["data.pkl"].start)
        return load_inert(opened), spans


def in_shards(folder: Path) -> Tensors:
    """The model in a folder of `torch.distributed.checkpoint`. Each tensor is put together from its ranks' parts."""
    with (folder / ".metadata").open("rb") as file:
        metadata = load_inert(file).state
    parts: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
    for index, place in metadata["storage_data"].items():
        parts[index.state["fqn"]].append((index.state.get("offset"), place.state))

    def read(place: Any, root: tuple[str, ...] = ()) -> Tensors:
        with (folder / Path(place["relative_path"]).name).open("rb") as file:
            file.seek(place["offset"])
            content = file.read(place["length"])
        state, spans = _read_archive(content)
        return _tensors_in(state, content, spans, root)

    def whole(key: str, shape: tuple[int, ...]) -> Any:
        array: Any = None
        for offsets, place in parts[key]:
            (tensor,) = read(place).values()
            part = tensor()
            array = np.zeros(shape, part.dtype) if array is None else array
            array[tuple(slice(at, at + length) for at, length in zip(offsets.args[0], part.shape, strict=True))] = part
        return array

    stored: dict[str, Any] = metadata["state_dict_metadata"]
    prefix = "state_dict." if any(key.startswith("state_dict.") for key in stored) else "model."
    tensors: Tensors = {}
    for key in filter(lambda key: key.startswith(prefix), stored):
        if _name_of(stored[key]) == "TensorStorageMetadata":
            tensors[key.removeprefix(prefix)] = partial(whole, key, stored[key].state["size"].args[0])
        else:
            tensors |= read(parts[key][0][1], (key.removeprefix(prefix),))
    return tensors


def in_keras_file(path: Path) -> Tensors:
    """Under the names that they have there, such as ``layers/dense/vars/0``. The optimizer's are left out."""
    h5py = import_framework("h5py")
    names: list[str] = []

    def read(name: str) -> Any:
        with h5py.File(path, "r") as file:
            array: Any = file[name][...]
            return array.view(file[name].attrs["dtype"]) if "dtype" in file[name].attrs else array

    with h5py.File(path, "r") as file:
        file.visit(names.append)
        datasets = [name for name in names if isinstance(file[name], h5py.Dataset)]
        if outside := [name for name in datasets if file[name].external or file[name].is_virtual]:
            raise CheckpointError(f"{path} takes {first_few(outside)} from other files, which are not read")
    return {name: partial(read, name) for name in datasets if not name.startswith("optimizer/")}


def has_arrays(tensors: Tensors) -> bool:
    """Whether there is more than plain numbers."""
    return any(not isinstance(tensor, _Number) for tensor in tensors.values())


def _tensors_in(state: Any, file: Path | bytes, spans: dict[str, range], root: tuple[str, ...] = ()) -> Tensors:
    """Raises `CheckpointError` for anything else that may bear on the model's outputs."""
    tensors: Tensors = {}
    left_out: list[str] = []
    for path, value in _leaves(state, root):
        key = ".".join(path)
        tensor = _torch_tensor(value, file, spans) or _numpy_array(value)
        if tensor is not None:
            tensors[key] = tensor
        elif isinstance(value, int | float) and np.asarray(value).dtype.kind != "O":
            tensors[key] = _Number(np.asarray(value))
        elif _name_of(value).startswith("_rebuild"):
            raise CheckpointError(f"{key} is sparse, quantized or of another kind that safetensors cannot hold")
        elif (isinstance(value, str) or _name_of(value) == "PRNGKeyArray") and "_extra_state" not in key:
            left_out.append(key)  # But a module would be given its extra state.
        elif value is not None:
            problem = f"{key} is a {_name_of(value) or type(value).__name__}, which safetensors cannot hold"
            raise CheckpointError(f"{problem}; load the item with restore(folder, ...), and save what you need of it")
    if left_out and has_arrays(tensors):
        warn(f"texts and random keys are no weights, and are left out: {first_few(left_out)}")
    return tensors


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict) or (isinstance(value, Inert) and (value.entries or _name_of(value) == "OrderedDict")):
        for key, part in _entries_of(value).items():
            yield from _leaves(part, path if key == PYTREE else (*path, str(key)))
    elif isinstance(value, list | tuple):
        yield from _leaves(dict(enumerate(cast("list[Any]", value))), path)
    else:
        yield path, value


def _torch_tensor(value: Any, file: Path | bytes, spans: dict[str, range]) -> _InFile | None:
    match _name_of(value):
        case "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return _torch_tensor(value.args[0], file, spans)
        case "_rebuild_from_type_v2":  # A tensor with attributes, or of a subclass.
            return _torch_tensor(value.args[0](*value.args[2]), file, spans)
        case "_rebuild_tensor_v2" | "_rebuild_tensor_v3" as function:
            (_, storage_type, key, *_), offset, shape, strides, _, _, *rest = value.args
            dtype = _dtype(_name_of(rest.pop(0) if function.endswith("3") else storage_type))
            span = spans[f"data/{key}"][offset * np.dtype(dtype).itemsize :]
            return None if any(rest) else _InFile(file, span, dtype, shape, strides)  # The rest may say to negate it.
        case _:
            return None


def _numpy_array(value: Any) -> _InMemory | None:
    match _name_of(value):
        case "_frombuffer":
            data, dtype, shape, order, *axes = value.args
        case "_reconstruct" | "_reconstruct_array" as function:  # The second is JAX's.
            _, shape, dtype, is_fortran, data = value.state if function == "_reconstruct" else value.args[2]
            order = "F" if is_fortran else "C"
            axes = []
        case "scalar":
            dtype, data = value.args
            shape, order, axes = (), "C", []
        case _:
            return None
    kind = _name_of(dtype.args[0]) or dtype.args[0]
    if kind not in _NUMPY_TYPES or dtype.state[1] == ">":
        return None
    data = data.args[0].encode("latin-1") if _name_of(data) == "encode" else data  # As torch's protocol writes bytes.
    array = cast("Any", np.frombuffer(data, _NUMPY_TYPES[kind])).reshape(shape, order="F" if order == "F" else "C")
    return _InMemory(np.require(array.transpose(*axes) if any(axes) else array, requirements="C"))


def _dtype(name: str) -> str:
    if name not in _NUMPY_TYPES:
        raise CheckpointError(f"a tensor is of the type {name}, which safetensors cannot hold")
    return _NUMPY_TYPES[name]


def _span_of(info: zipfile.ZipInfo, file: Any) -> range:
    file.seek(info.header_offset + 26)  # Where a part's header has the lengths of its name and of its padding.
    start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return range(start, start + info.file_size)


def _opened(file: Path | bytes) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def arranged(tensors: Tensors, layout: str) -> dict[str, Tensors]:
    """A registered model's tensors for each file of its `save_pretrained`, by the `layout` in the manifest.

    `checkpoints.tracing` describes the parts of a layout.
    """

    @lru_cache(maxsize=2)  # Hundreds of experts are cut from one tensor, one after the other.
    def whole(part: str) -> Any:
        return array_of(json.loads(part))

    def array_of(part: Any) -> Any:
        if isinstance(part, str):
            return tensors[part]()
        if part[0] == "join":
            return np.concatenate([array_of(each) for each in part[1]], part[2])
        _, source, offset, shape, strides = part
        array: Any = np.ascontiguousarray(whole(json.dumps(source)))
        data, size = array.reshape(-1).view(np.uint8), array.itemsize
        view: Any = np.ndarray(shape, array.dtype, data, offset * size, [each * size for each in strides])
        return view.copy()  # NumPy has checked the bounds.

    files: dict[str, dict[str, Any]] = json.loads(layout)
    return {
        name: {key: tensors[part] if isinstance(part, str) else partial(array_of, part) for key, part in parts.items()}
        for name, parts in files.items()
    }


def averaged(models: Mapping[Path, Tensors]) -> dict[str, Any]:
    """The arrays of the mean of `models`, which are given by their checkpoint, the best first.

    Floats are summed in float64, and get their own type back. Anything else, such as a count, is that of the best.
    """
    (best, own), *others = models.items()
    for checkpoint, tensors in others:
        if differing := sorted(own.keys() ^ tensors.keys()):
            raise CheckpointError(f"cannot average {best} and {checkpoint}: only one of them has {differing[0]}")
    arrays: dict[str, Any] = {}
    of_tied: dict[tuple[Tensor, ...], Any] = {}
    for key in own:
        sources = tuple(tensors[key] for tensors in models.values())
        if sources not in of_tied:
            of_tied[sources] = _mean(key, sources)
        arrays[key] = of_tied[sources]
    return arrays


def moved_to_disk(tensors: Tensors, file: Path) -> Tensors:
    """`tensors`, of which those that are in memory now wait in `file`."""
    moved = dict(tensors)
    with file.open("ab") as opened:
        for key, tensor in tensors.items():
            if isinstance(tensor, _InMemory) and not isinstance(tensor, _Number):
                start = opened.tell()
                array = tensor.array
                opened.write(array.tobytes())
                moved[key] = _InFile(file, range(start, opened.tell()), array.dtype.name, array.shape)
    return moved


def _mean(key: str, sources: tuple[Tensor, ...]) -> Any:
    best = sources[0]()
    if len(sources) == 1 or best.dtype.kind in "iub":
        return best
    total = best.astype(np.complex128 if best.dtype.kind == "c" else np.float64)
    for source in sources[1:]:
        other = source()
        if other.shape != best.shape:
            raise CheckpointError(f"cannot average {key}: it has the shapes {best.shape} and {other.shape}")
        total += other
    total /= len(sources)
    return total.astype(best.dtype)
