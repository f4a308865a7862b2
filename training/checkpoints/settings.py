"""Keeping a loaded optimizer or scheduler from overruling the settings that today's script has built it with.

Its state holds settings, such as the learning rate, and training changes some of them. So each checkpoint also has
the values that it was built with. Where today's differ from those, the script has changed, and today's win.
"""

import copy
import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

from ...common.checksums import checksum_of_bytes
from ...common.manifest import CheckpointError, Manifest
from ...listeners.loggers.patching import intercept
from .items import Item, PerRank, Saver, of_this_rank
from .loader import Loader

Table = dict[str, Any]
"""A parameter group or a scheduler's attributes, or the settings among them."""
Changes = dict[str, tuple[Any, Any]]
"""The settings of a table that differ, as they were built then and now."""
Purpose = Literal["resume", "from_checkpoint", "restore"]

_INNER_PARTS = ("optimizer", "optimizers", "scheduler", "lr_scheduler", "schedulers", "_schedulers", "lr_lambdas")
# The last four say where the state lies, so they have to stay as it was loaded.
_NO_SETTINGS = ("params", "param_names", "_last_lr", "foreach", "fused", "capturable", "differentiable")
_ONE_CYCLE = frozenset({"initial_lr", "max_lr", "min_lr"})
_CONSTANT_RATES = _ONE_CYCLE | {"base_lrs", "max_lrs", "base_values"}
_WITHOUT_MEMORY = ("LambdaLR", "CyclicLR", "OneCycleLR", "CosineAnnealingWarmRestarts")
_LONGEST_VALUE = 2000
_RATE_NAME = re.compile(r"(?<![a-z])(lr|learning.?rate)(?![a-z])", re.IGNORECASE)


@dataclass
class _Record:
    built: list[Table]
    left: list[Table] | None = None
    """As the last run has left them. What differs from that later has been set by hand."""


# A notebook's cell may register objects again that an earlier run has trained.
_records: WeakKeyDictionary[Any, _Record] = WeakKeyDictionary()


class BuiltSettings:
    """Knows what the optimizers and schedulers of a run were built with, and gives that back to them after a load."""

    def __init__(self, rank: int) -> None:
        self.find_changed_params: Callable[[], Collection[str]] = tuple
        """They have to tell of a change where a checkpoint does not say what was built."""
        self._rank = rank
        self._parts: dict[str, dict[str, Any]] = {}
        """For each item, its optimizers and schedulers by their paths."""
        self._changes: dict[str, list[Changes]] = {}
        """By path, those since the run's last job, until they are logged."""
        self._overruled: dict[str, list[tuple[Any, list[Table], list[Any]]]] = {}
        """For each `Saver`, the optimizers that it has loaded, with their groups before and their rates after."""

    def note(self, name: str, item: object) -> None:
        """Take in an item before it is loaded."""
        root = f"{name}/rank-{self._rank}" if isinstance(item, PerRank) else name
        self._parts[name] = parts = dict(_parts_of(item.item if isinstance(item, PerRank) else item, root))
        for part in parts.values():
            record = _records.setdefault(part, _Record(_read(part)))
            for built, left, now in zip(record.built, record.left or (), _read(part), strict=False):
                built.update({key: value for key, value in now.items() if _as_json(value) != left.get(key)})
            record.left = None
            # OneCycleLR keeps its settings in the groups of its optimizer, which may have been registered before.
            if not _is_optimizer(part) and (optimizer := _optimizer_of(part)) and optimizer in _records:
                for built, now in zip(_built(optimizer), _read(optimizer), strict=False):
                    if now.keys() >= _ONE_CYCLE:
                        built.update({key: now[key] for key in _ONE_CYCLE})

    def rates(self, name: str) -> list[Any]:
        """The learning rate that each optimizer of an item was built with, for each of its groups."""
        return [_rate(group) for part in self._parts[name].values() if _is_optimizer(part) for group in _built(part)]

    def present_rates(self) -> list[float]:
        """Those of all optimizers' groups, as they are now."""
        optimizers = filter(_is_optimizer, (part for parts in self._parts.values() for part in parts.values()))
        return [_as_json(group.get("lr")) for optimizer in optimizers for group in optimizer.param_groups]

    def leave(self) -> None:
        """Say that the run no longer changes the items."""
        for parts in self._parts.values():
            for part in parts.values():
                _records[part].left = _as_stored(_read(part))

    def to_save(self) -> dict[str, list[Table]]:
        """For a manifest."""
        paths = {path: part for parts in self._parts.values() for path, part in parts.items()}
        own = {path: part for path, part in paths.items() if not self._rank or f"/rank-{self._rank}" in path}
        return {path: _as_stored(_built(part)) for path, part in own.items()}

    @contextmanager
    def loading(self, items: Mapping[str, Item], loader: Loader, purpose: Purpose) -> Generator[None]:
        """Have `loader` load `items` inside. They are merged afterwards."""
        hidden: list[tuple[Any, list[Table]]] = []

        def note_load(load: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hidden.append((args[0], _read(args[0])))
            return load(*args, **kwargs)

        names = items.keys() & loader.stored.keys()
        savers = [name for name in names if isinstance(of_this_rank(items[name]), Saver) and not self._parts.get(name)]
        with ExitStack() as undo:
            if savers and "torch.optim" in sys.modules:  # Nothing else shows what a `Saver` holds.
                undo.callback(intercept(sys.modules["torch.optim"].Optimizer, "load_state_dict", note_load))
            yield
        for name, parts in self._parts.items():  # They may have been registered beside it only now.
            if any(optimizer in (part, _optimizer_of(part)) for part in parts.values() for optimizer, _ in hidden):
                names.add(name)
        for name in savers if purpose != "restore" else ():
            of_last_load = [rates for _, _, rates in self._overruled.get(name, ())]
            if of_last_load != [list(map(_rate, before)) for _, before in hidden]:  # Or else it is only repeated.
                self._overruled[name] = [(optimizer, before, _rates(optimizer)) for optimizer, before in hidden]
        self.merge(names, loader.manifest, purpose)

    def merge(self, names: Collection[str], manifest: Manifest, purpose: Purpose) -> None:
        """Give the items `names`, which were just loaded, each setting that differs from that in the `manifest`.

        A schedule keeps its place. But an optimizer that comes from another run without its scheduler begins anew.
        """
        stored = manifest.settings or {}
        paths = {part: path for name in sorted(names) for path, part in self._parts.get(name, {}).items()}
        parts = {path: part for part, path in paths.items()}  # Two items may hold one optimizer.
        scheduled = list(map(_optimizer_of, parts.values()))
        earlier = {path: self._earlier(part, stored.get(path, [])) for path, part in parts.items()}
        changes = {path: _changes(part, earlier[path]) for path, part in parts.items()}
        affected = list(parts.values()) if any(map(any, changes.values())) else []
        followed = list(filter(_follows_formula, affected))
        for path, part in parts.items():
            begins_anew = _is_optimizer(part) and purpose == "from_checkpoint" and part not in scheduled
            for table, then, now, new in zip(_tables(part), earlier[path], _built(part), changes[path], strict=False):
                _take_over(table, new)
                if begins_anew and ("initial_lr" in table | now or then.get("lr") != now.get("lr")):
                    _begin_anew(table, now)
        for scheduler in followed:
            for group, rate in zip(scheduler.optimizer.param_groups, _formula(scheduler), strict=False):
                _set(group, "lr", rate)
        for part in affected:
            if hasattr(part, "_last_lr"):
                part._last_lr = [copy.deepcopy(group["lr"]) for group in part.optimizer.param_groups]
        for part in parts.values():  # A restore may come after the run's end.
            _records[part].left = _records[part].left and _as_stored(_read(part))
        if purpose == "resume":
            self._changes |= changes

    def begin_training(self) -> list[dict[str, Any]]:
        """The params to log: the settings that have changed, as they were and as they are.

        Raises `CheckpointError` if a `Saver` has overruled a new learning rate.
        """
        overruled, self._overruled = self._overruled, {}
        known = [part for parts in self._parts.values() for part in parts.values()]
        for name, optimizers in overruled.items():
            for optimizer, before, rates in optimizers:
                is_sure = self.has_new_rate() or all("initial_lr" in group for group in before)
                if is_sure and optimizer not in known and _rates(optimizer) == rates != list(map(_rate, before)):
                    raise CheckpointError(
                        f"the optimizer was built with the learning rate {_rate(before[0])}, but {name!r} has loaded "
                        f"the earlier one, {rates[0]}. To train at the new rate, register the optimizer and any "
                        f"scheduler in the same call: run.register({name}=..., optimizer=..., scheduler=...)"
                    )
        changes, self._changes = self._changes, {}
        pairs: Changes = {}
        for path, tables in changes.items():
            for number, table in enumerate(tables):
                prefix = f"registered/{path}/{number}" if len(tables) > 1 else f"registered/{path}"
                pairs |= {f"{prefix}/{key}": (old, _as_json(new)) for key, (old, new) in table.items() if key[0] != "_"}
        return [{key: pair[side] for key, pair in pairs.items()} for side in (0, 1) if pairs]

    def has_new_rate(self) -> bool:
        """Whether a param that is named like a learning rate has changed."""
        return any(map(_RATE_NAME.search, self.find_changed_params()))

    def _earlier(self, part: Any, stored: list[Table]) -> list[Table]:
        """What `part` was built with. If that was not `stored`, those loaded values that training cannot have made."""
        sure = _CONSTANT_RATES | {key.rpartition("/")[2] for key in self.find_changed_params()}
        sure |= {"lr"} if self.has_new_rate() else set[str]()
        guessed = [{key: table[key] for key in table.keys() & sure} for table in _as_stored(_read(part))]
        return [*stored, *guessed[len(stored) :]]


def _parts_of(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The optimizers and the schedulers that `item` is, wraps or holds. A scheduler's optimizer is not among them."""
    if isinstance(item, list | tuple):
        for number, each in enumerate(item):  # pyright: ignore[reportUnknownVariableType, reportUnknownArgumentType]
            yield from _parts_of(each, f"{path}/{number}")
    elif _is_optimizer(item):
        yield from [(path, _unwrapped(item))] if item.__hash__ else []
    elif item is not None and not hasattr(item, "named_parameters"):  # A model does not load its optimizer.
        is_scheduler = hasattr(item, "last_epoch") or "schedul" in type(item).__name__.lower()
        holds_settings = _optimizer_of(item) is not None if is_scheduler else "/lr_lambdas/" in path
        if holds_settings and getattr(item, "__dict__", None) and item.__hash__:
            yield path, item
        for name in _INNER_PARTS:
            if not (is_scheduler and name.startswith("optimizer")):
                yield from _parts_of(getattr(item, "__dict__", {}).get(name), f"{path}/{name}")


def optimizers_in(objects: Collection[object]) -> list[Any]:
    """The optimizers among `objects`, without the wrappers of accelerate, Fabric or Lightning."""
    return [_unwrapped(each) for each in objects if _is_optimizer(each)]


def _is_optimizer(candidate: object) -> bool:
    return isinstance(getattr(candidate, "param_groups", None), list)


def _unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of accelerate, Fabric or Lightning."""
    inner = optimizer.__dict__.get("optimizer") or optimizer.__dict__.get("_optimizer")
    return _unwrapped(inner) if _is_optimizer(inner) and inner.param_groups is optimizer.param_groups else optimizer


def _optimizer_of(scheduler: object) -> Any:
    optimizer = getattr(scheduler, "optimizer", None)
    return _unwrapped(optimizer) if _is_optimizer(optimizer) and not _is_optimizer(scheduler) else None


def _tables(part: Any) -> list[Table]:
    return part.param_groups if _is_optimizer(part) else [vars(part)]


def _read(part: Any) -> list[Table]:
    """A copy of the plain values in its tables."""
    copies: list[Table] = []
    for table in _tables(part):
        copies.append({})
        for key, value in table.items():
            with suppress(TypeError, ValueError):
                if key not in _NO_SETTINGS and json.dumps(value, default=_numbers):
                    copies[-1][key] = _numbers(value) if getattr(value, "ndim", None) == 0 else copy.deepcopy(value)
    return copies


def _numbers(value: Any) -> Any:
    is_tensor = hasattr(value, "numel")
    if not hasattr(value, "tolist") or (is_tensor and value.ndim):
        raise TypeError("no setting")
    return value.tolist()


def _as_json(value: object) -> Any:
    """A long value, such as a list with the rate of each step, is only its checksum."""
    text = json.dumps(value, default=_numbers)
    return json.loads(text, parse_constant=str) if len(text) <= _LONGEST_VALUE else checksum_of_bytes(text.encode())


def _as_stored(tables: list[Table]) -> list[Table]:
    return [{key: _as_json(value) for key, value in table.items()} for table in tables]


def _rate(group: Table) -> Any:
    """The rate from which a schedule starts. A warm-up has set `lr` itself to 0."""
    return _as_json(group.get("initial_lr", group.get("lr")))


def _rates(optimizer: Any) -> list[Any]:
    return list(map(_rate, optimizer.param_groups))


def _built(part: Any) -> list[Table]:
    return _records[part].built


def _changes(part: Any, earlier: list[Table]) -> list[Changes]:
    found: list[Changes] = []
    for loaded, then, now in zip(_as_stored(_read(part)), earlier, _built(part), strict=False):
        keys = {key for key in then.keys() & now.keys() if then[key] != _as_json(now[key])}
        if not _is_optimizer(part):  # What training has changed, such as `last_epoch`, is its place and no setting.
            found.append({key: (then[key], now[key]) for key in sorted(keys) if loaded.get(key) == then[key]})
            continue
        is_one_cycle = loaded.keys() >= _ONE_CYCLE  # It pays no heed to the optimizer's own rate.
        keys -= {"lr"} if is_one_cycle else {"lr", "initial_lr"}
        found.append({key: (then[key], now[key]) for key in sorted(keys)})
        old, new = _rate(then), _rate(now)
        # A script that builds its optimizer with the rate that the run has got to means just that rate.
        if None not in (old, new) and new not in (old, _rate(loaded)) and not is_one_cycle:
            found[-1]["lr"] = old, new
    return found


def _take_over(table: Table, changes: Changes) -> None:
    for key, (old, new) in changes.items():
        if key in ("amsgrad", "centered") and new:
            raise CheckpointError(f"the saved optimizer has no state for {key}=True; leave it out of `resume_items`")
        if key == "lr" and "params" in table:  # Or else it is no torch optimizer, and keeps no place in a schedule.
            for rate in table.keys() & {"lr", "initial_lr"}:
                _set(table, rate, new if not old or float(table[rate]) == old else float(table[rate]) * new / old)
        else:
            _set(table, key, new)


def _begin_anew(group: Table, built: Table) -> None:
    for key in _ONE_CYCLE:
        group.pop(key, None)
    for key in built.keys() - group.keys() | {"lr"}:
        _set(group, key, built[key])


def _set(table: Table, key: str, value: Any) -> None:
    if hasattr(table.get(key), "fill_"):  # A compiled step holds on to the tensor.
        table[key].fill_(float(value))
    else:
        table[key] = copy.deepcopy(value)


def _formula(scheduler: Any) -> list[float]:
    """The rates at its place, if they follow from its settings alone."""
    is_without_memory = any(kind.__name__ in _WITHOUT_MEMORY for kind in type(scheduler).__mro__)
    with warnings.catch_warnings(), suppress(AttributeError, LookupError, ValueError, ArithmeticError):
        warnings.simplefilter("ignore")  # torch warns of a `get_lr` outside `step`.
        return list(map(float, scheduler.get_lr() if is_without_memory else scheduler._get_closed_form_lr()))
    return []


def _follows_formula(scheduler: Any) -> bool:
    """Whether it alone has made the present rates. Most go on from the last rate, so a cosine would stay at 0."""
    rates = _formula(scheduler)
    pairs = zip(rates, scheduler.optimizer.param_groups if rates else (), strict=False)
    return bool(rates) and all(math.isclose(rate, group["lr"], rel_tol=1e-5, abs_tol=1e-15) for rate, group in pairs)
