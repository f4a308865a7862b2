"""All unpickling of checkpoints: a run's own as they are, and another run's as data.

A pickle that must be data is read twice. The dry run builds only :class:`Inert` objects, and shows what the pickle
names and what it does with that. The real one finds no class but those of `data_types`.
"""

import gc
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Literal

from ...common.errors import first_few, in_words
from ...common.manifest import CheckpointError
from ...listeners.loggers.patching import intercept
from .data_types import RESTRICTED, is_data, is_usual_call, is_usual_dtype

Allowed = Literal["anything", "data", "weights"]
"""With ``weights``, a dict may hold more than data, as a framework's hparams do. Asking for such a part raises."""

_allowed: ContextVar[Allowed] = ContextVar("allowed", default="anything")
_PACKAGES = ("resultbus.trackers", "resultbus.listeners", "resultbus.policies", "resultbus.training")
# In checkpoints of the release 578b7ec, this function stands around a `Checkpoint` whose files were still in a bucket.
_CHECKPOINT_OF_A_MIRROR = "_fetched_on_demand"
# It stands for a tensor that `pickle` has written, and would unpickle its argument without limits.
_STORAGE_FROM_BYTES = ("torch.storage", "_load_from_bytes")
_PICKLES_IN_TORCHS_OLD_FORMAT = 5


class UntrustedError(CheckpointError):
    """Another run's checkpoint holds more than data."""

    @classmethod
    def naming(cls, source: object, names: Iterable[str]) -> "UntrustedError":
        """`source` is a path or a file."""
        where = source if isinstance(source, str | Path) else getattr(source, "name", "the checkpoint")
        return cls(
            f"{where} holds {first_few(sorted(names))}, and loading that could run any code. If you trust whoever "
            "made the run, pass `trust=True`, or set `trust: true` in your config"
        )


def allowed() -> Allowed:
    """What this thread may unpickle now."""
    return _allowed.get()


@contextmanager
def allowing(what: Allowed) -> Generator[None]:
    """Inside, this thread unpickles only `what`: here, and in `torch.load`, `pickle.load` and `pickle.loads`.

    Frameworks, `torch.distributed.checkpoint` and a user's `Saver` call those themselves, and take no unpickler.
    """
    with ExitStack() as undo:
        undo.callback(_allowed.reset, _allowed.set(what))
        if what != "anything":
            undo.callback(intercept(pickle, "load", _instead_of_pickle))
            undo.callback(intercept(pickle, "loads", _instead_of_pickle))
            if "torch" in sys.modules:
                undo.callback(intercept(sys.modules["torch"], "load", _instead_of_torch))
        yield


def load(file: IO[bytes], *, is_checked: bool = False, **options: Any) -> Any:
    """Like `pickle.load`, for what is :func:`allowed`. `is_checked` says that :func:`require_data` has passed."""
    unknown = set[str]() if is_checked or allowed() == "anything" else _unknown_in_pickles(file)
    return _loaded(lambda: _Unpickler(file, **options).load(), file, unknown)


def load_torch(source: Path | IO[bytes], *args: Any, is_checked: bool = False, **options: Any) -> Any:
    """The same for `torch.load`."""
    torch: Any = importlib.import_module("torch")
    unknown = set[str]() if is_checked or allowed() == "anything" else _unknown_in_torch_file(source)
    options |= {"pickle_module": _PICKLE_MODULE, "weights_only": False}
    return _loaded(lambda: torch.load(source, *args, **options), source, unknown)


def load_attributes(path: Path) -> dict[str, Any]:
    """Those of the one object in a framework's pickle. Its class need not be allowed."""
    with path.open("rb") as file:
        if allowed() != "anything":
            _unknown_in_pickles(file)
        found = _Unpickler(file).load()
    return PartlyKnown(found.state, path) if isinstance(found, Inert) else found.__dict__


def require_data(source: Path | IO[bytes], *, is_torch: bool, name: Path | None = None) -> None:
    """Raise `UntrustedError` unless a pickle or a file of torch's is data. No tensor and no large array is read."""
    with _opened(source) as file:
        unknown = _unknown_in_torch_file(file) if is_torch else _unknown_in_pickles(file)
    if unknown:
        raise UntrustedError.naming(name or source, unknown)


class Inert:
    """Stands for an object of a pickle, and only notes how that would have been made."""

    name: ClassVar[str] = ""
    """The class or function, such as ``torch._utils._rebuild_tensor_v2``."""
    args: tuple[Any, ...]
    entries: dict[Any, Any]
    """What was put into it, as into a dict."""
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        inert = super().__new__(cls)
        inert.args = args
        inert.entries = {}
        return inert

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        """On the class itself this lacks an argument. So a dry run fails if the pickle would change a class."""
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def add(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.add(value)


def load_inert(file: IO[bytes]) -> Any:
    """The pickle in `file`, made of builtins and of :class:`Inert` objects. It needs no library."""
    return _InertUnpickler(file).load()


class PartlyKnown(dict[Any, Any]):
    """A dict from the file `source`. Asking for a value that has anything inert in it raises `UntrustedError`."""

    def __init__(self, entries: dict[Any, Any], source: object) -> None:
        super().__init__(entries)
        self._source = source

    def __getitem__(self, key: Any) -> Any:
        return _whole(super().__getitem__(key), self._source)

    def get(self, key: Any, default: Any = None) -> Any:
        return _whole(super().get(key, default), self._source)

    def pop(self, key: Any, *default: Any) -> Any:
        return _whole(super().pop(key, *default), self._source)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> type[Inert]:
        return _inert_class(module, name)

    def persistent_load(self, pid: Any) -> Any:
        return pid


class _Restricted(Inert):
    """Fails on a call that its library would not have written."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Inert:
        if not is_usual_call(cls.name.rpartition(".")[2], args, kwargs):
            raise pickle.UnpicklingError(f"an unusual call of {cls.name}")
        return super().__new__(cls, *args)

    def __setstate__(self, state: Any) -> None:
        if self.name == "numpy.dtype" and not is_usual_dtype(self.args[0], state):
            raise pickle.UnpicklingError("a numpy.dtype with objects among its fields")


class _DryRun(pickle.Unpickler):
    """Notes in `unknown` each name that is not data."""

    unknown: set[str]

    def find_class(self, module: str, name: str, /) -> type[Inert]:
        if not _is_data(module, name):
            self.unknown.add(f"{module}.{name}")
        elif name in RESTRICTED:
            return _inert_class(module, name, _Restricted)
        return _inert_class(module, name)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":  # For any other kind, torch would give back something that the pickle has named.
            raise pickle.UnpicklingError("the source of a module")
        return Inert()


class _Unpickler(pickle.Unpickler):
    """A pickle names a class by its module at the time. Ours move between releases, and are found by their names."""

    def find_class(self, module: str, name: str, /) -> Any:
        if allowed() == "anything":
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                if not module.startswith("resultbus."):
                    raise
        elif not _is_data(module, name):
            return _inert_class(module, name)
        elif (module, name) == _STORAGE_FROM_BYTES:
            return _storage_from_bytes
        elif not module.startswith("resultbus."):
            return super().find_class(module, name)
        return _as_checkpoint if name == _CHECKPOINT_OF_A_MIRROR else _our_class(name)


def _load_part(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


_PICKLE_MODULE = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load_part)


def _is_data(module: str, name: str) -> bool:
    is_ours = module.startswith("resultbus.") and name == _CHECKPOINT_OF_A_MIRROR
    return is_ours or (module, name) == _STORAGE_FROM_BYTES or is_data(module, name)


def _inert_class(module: str, name: str, base: type[Inert] = Inert) -> type[Inert]:
    return type("Inert", (base,), {"name": f"{module}.{name}"})


def _unknown_in_pickles(file: Any, count: int = 1, source: object = None) -> set[str]:
    """The names that are not data in the next `count` pickles. `file` stays where it is."""

    def skip(buffer: memoryview) -> int:  # Only the content of bytes, and so of an array, is read like this.
        file.seek(len(buffer), io.SEEK_CUR)
        return len(buffer)

    start = file.tell()
    methods = {name: getattr(file, name) for name in ("read", "readline", "peek") if hasattr(file, name)}
    skimmed: Any = SimpleNamespace(**methods, readinto=skip)
    unknown: set[str] = set()
    was_collecting = gc.isenabled()
    gc.disable()  # Searching many small objects for garbage would take four times as long as making them.
    try:
        for _ in range(count):
            dry_run = _DryRun(skimmed)
            dry_run.unknown = unknown
            dry_run.load()
    except Exception as error:  # A pickle can fail in any way.
        raise UntrustedError.naming(source or file, unknown or [f"more than data ({in_words(error)})"]) from error
    finally:
        if was_collecting:
            gc.enable()
    file.seek(start)
    return unknown


def _unknown_in_torch_file(source: Path | IO[bytes]) -> set[str]:
    torch: Any = importlib.import_module("torch")
    with _opened(source) as file:
        if not torch.serialization._is_zipfile(file):
            return _unknown_in_pickles(file, _PICKLES_IN_TORCHS_OLD_FORMAT)
        start = file.tell()
        archive = torch._C.PyTorchFileReader(file)  # Python's own reader can be shown other parts than torch sees.
        if "constants.pkl" in archive.get_all_records():  # torch.load would hand it to torch.jit.load.
            raise UntrustedError.naming(source, ["a TorchScript program"])
        unknown = _unknown_in_pickles(io.BufferedReader(io.BytesIO(archive.get_record("data.pkl"))), source=source)
        file.seek(start)
        return unknown


def _loaded(read: Callable[[], Any], source: object, unknown: set[str]) -> Any:
    if not unknown:
        return read()
    if allowed() == "data":
        raise UntrustedError.naming(source, unknown)
    try:
        value = read()
    except (TypeError, AttributeError) as error:  # Something real was to be made of something inert.
        raise UntrustedError.naming(source, unknown) from error
    return PartlyKnown(value, source) if isinstance(value, dict) else _whole(value, source)  # pyright: ignore[reportUnknownArgumentType]


def _whole(value: Any, source: object) -> Any:
    """`value`, unless something in it is inert. A pickler finds each part that an unpickler can have put there."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())

    class Search(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            kind: type = obj if isinstance(obj, type) else obj.__class__
            if issubclass(kind, Inert):
                raise UntrustedError.naming(source, [kind.name])
            return (list, (list(vars(obj).values()),)) if isinstance(obj, tensor) else NotImplemented

    nowhere: Any = SimpleNamespace(write=id)
    Search(nowhere, pickle.HIGHEST_PROTOCOL).dump(value)
    return value


def _instead_of_pickle(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if allowed() == "anything":  # This is another thread.
        return function(*args, **kwargs)
    source = args[0] if args else kwargs.pop("file")
    return load(source if hasattr(source, "read") else io.BytesIO(source), **kwargs)


def _instead_of_torch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if allowed() == "anything" or kwargs.get("weights_only") or kwargs.get("pickle_module") is _PICKLE_MODULE:
        return function(*args, **kwargs)
    source = args[0] if args else kwargs.pop("f")
    return load_torch(source if hasattr(source, "read") else Path(source), *args[1:2], **kwargs)


def _opened(source: Path | IO[bytes]) -> Any:
    return source.open("rb") if isinstance(source, Path) else nullcontext(source)


def _storage_from_bytes(content: bytes) -> object:
    with allowing("data"):
        storage = load_torch(io.BytesIO(content))
    if not sys.modules["torch"].is_storage(storage):  # The dry run has taken the result for a new object.
        raise UntrustedError.naming("the checkpoint", ["a pickle in the place of a tensor"])
    return storage


def _as_checkpoint(checkpoint: Any) -> object:
    return _our_class("Checkpoint")(checkpoint.step, checkpoint.location, checkpoint.metrics)


def _our_class(name: str) -> type:
    for package in _PACKAGES:
        importlib.import_module(package)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("resultbus."):
            found = vars(module).get(name)
            if isinstance(found, type) and found.__module__ == module_name:
                return found
    raise CheckpointError(f"the checkpoint holds a {name}, which this version of resultbus does not have")
