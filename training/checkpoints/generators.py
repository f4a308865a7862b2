"""The global random generators of Python, NumPy and torch, which each checkpoint holds unasked.

A script's set-up has to draw the same numbers in each job, or a random split would move validation data into training.
So they are loaded only when the set-up is over. For `run.steps` and a framework, that is when the loop begins. A loop
of the user's own makes no call before its first step. So the saving job notes the last call that came before that
loop, and the resumed job loads at the same call.
"""

import dis
import random
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any, cast

from .items import GeneratorState, devices_that_start_late, set_torch_state, torch_state


@dataclass(frozen=True)
class SavedGenerators:
    """What an earlier job has saved at `step`. It has no `states` for a job with another number of ranks.

    Its set-up ended with `run.steps` or a framework's loop if `registered` is None. Otherwise it ended when those
    items had been registered, or after that with the `read` of `run.resumed_step`, if there is one.
    """

    step: int
    states: dict[str, Any] | None
    registered: Collection[str] | None
    read: str | None


class GlobalGenerators:
    """Follows a script on its way to its loop, and loads what was `saved` when it has got there."""

    def __init__(self, saved: SavedGenerators | None) -> None:
        self.are_loaded = False
        self._saved = saved
        self._registered: list[str] | None = []
        self._reads: dict[tuple[CodeType, int], str] = {}
        """Those of `run.resumed_step` since the last `register`, in order, by their code and line."""
        self._expects_loop = False
        self._is_set_up = False

    @property
    def item(self) -> GeneratorState:
        """What a checkpoint saves. Its state is plain data, so reading it imports neither NumPy nor torch."""
        return GeneratorState(lambda: self._state_dict(_states()), _load_state_dict)

    def item_as_of_now(self) -> GeneratorState:
        """Like `item`, but whenever it is saved, it has the states of this moment."""
        return GeneratorState(partial(self._state_dict, _states()), _load_state_dict)

    def note_register(self, all_names: Collection[str]) -> None:
        """The script has registered something, and now has `all_names`."""
        if not self._is_set_up:
            self._registered, self._reads = list(all_names), {}
            self._load_if_due(None)

    def note_read(self) -> None:
        """The caller is `run.resumed_step`."""
        reader = sys._getframe(2)  # pyright: ignore[reportPrivateUsage]
        line = reader.f_code, reader.f_lineno
        if self._is_set_up:
            # A read that comes again is inside the loop. But the first stays: to load too early is the greater harm.
            if line in self._reads and line != next(iter(self._reads)):
                del self._reads[line]
        elif line not in self._reads and not reader.f_globals.get("__name__", "").startswith("resultbus."):
            self._reads[line] = _name_of_read(reader)
            self._load_if_due(self._reads[line])

    def expect_loop(self) -> None:
        """The script has asked for `run.steps` or for a framework's callback."""
        self._expects_loop = True

    def note_loop(self) -> None:
        """The script is about to train. If the loop is not its own, the next job can wait for this call too."""
        if self._expects_loop:
            self._registered, self._reads, self._is_set_up = None, {}, True

    def load(self) -> None:
        """Load what was saved, if anything. It may be repeated until a step has been trained."""
        if self._saved is None:
            return
        if self._saved.states is None:
            _seed_anew(self._saved.step)
        else:
            _set_states(self._saved.states)
        self.are_loaded = True

    def note_trained(self, *, may_seed: bool) -> None:
        """A step is over. If the script never made the call at which to load, it is too late for that."""
        if self._saved is not None and not self.are_loaded and may_seed:
            _seed_anew(self._saved.step)
        self._saved, self._is_set_up = None, True

    def _load_if_due(self, read: str | None) -> None:
        saved = self._saved
        if saved is None or saved.registered is None or self.are_loaded:
            return
        if read == saved.read and set(saved.registered) <= set(self._registered or ()):
            self.load()

    def _state_dict(self, states: dict[str, Any]) -> dict[str, Any]:
        last_read = next(reversed(self._reads.values()), None)
        return {"states": _as_plain(states), "registered": self._registered, "read": last_read}


def _name_of_read(reader: FrameType) -> str:
    """Such as ``train 2`` for the second read in that function. Unlike a line number, it survives most edits."""
    so_far = (each for each in dis.get_instructions(reader.f_code) if each.offset <= reader.f_lasti)
    number = sum(each.opname == "LOAD_ATTR" and each.argval == "resumed_step" for each in so_far)
    return f"{reader.f_code.co_name} {number}"


def _imported() -> tuple[Any, Any]:
    """`numpy.random` and `torch`, or None for one that the script has not imported, and so has not seeded."""
    return sys.modules.get("numpy.random"), sys.modules.get("torch")


def _states() -> dict[str, Any]:
    numpy_random, torch = _imported()
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy_random is not None:
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch is not None:
        states["torch"] = torch_state(torch)
    return states


def _as_plain(taken: dict[str, Any]) -> dict[str, Any]:
    states = {name: _without_arrays(state) for name, state in taken.items() if name != "torch"}
    if state := dict(taken.get("torch", {})):
        states["torch"] = [bytes(each.tolist()) for each in [state.pop("cpu"), *state.pop("cuda")]]
        states["torch_devices"] = {kind: [bytes(each.tolist()) for each in state[kind]] for kind in state}
    return states


def _load_state_dict(state: dict[str, Any]) -> None:
    _set_states(state["states"])


def _set_states(states: dict[str, Any]) -> None:
    numpy_random, torch = _imported()
    random.setstate(states["random"])
    if numpy_random is not None and "numpy" in states:
        numpy_random.set_state(states["numpy"])
    if torch is not None and "torch" in states:
        cpu, *cuda = _as_tensors(torch, states["torch"])
        others = {kind: _as_tensors(torch, each) for kind, each in states.get("torch_devices", {}).items()}
        set_torch_state(torch, {"cpu": cpu, "cuda": cuda, **others})


def _as_tensors(torch: Any, states: list[bytes]) -> list[Any]:
    return [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in states]


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(part) for key, part in cast("dict[str, Any]", state).items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _seed_anew(step: int) -> None:
    """Keep a job that cannot go on with the saved numbers from drawing those of the run's first steps again.

    Each new seed follows from the generator itself, so ranks that drew alike still do, and the others still do not.
    """

    def seed_after(number: object) -> int:
        return random.Random(f"{number} {step}").getrandbits(32)

    numpy_random, torch = _imported()
    random.seed(seed_after(random.random()))
    if numpy_random is not None:
        numpy_random.seed(seed_after(numpy_random.random()))
    if torch is not None:
        started = [each for device in devices_that_start_late(torch).values() for each in device.default_generators]
        seeds = [seed_after(generator.initial_seed()) for generator in started]
        torch.manual_seed(seed_after(torch.initial_seed()))  # Also for MPS, and for the devices that start later.
        for generator, seed in zip(started, seeds, strict=True):
            generator.manual_seed(seed)
