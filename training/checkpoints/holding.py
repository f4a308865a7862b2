"""Saves that wait in memory, for a loop whose steps take less time than a save does.

In boosting nearly each round is the best so far, and its checkpoint would be deleted a millisecond later. A save that
is held is written only if a keeper still wants it when its time has come. It is then what it would have been at once.
"""

import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .items import Item

_SHORTEST_PAUSE_SECONDS = 1.0
_PAUSE_IN_SAVES = 20
# Each may have a copy of the model. But to ask the keepers at each step would cost more than the step.
_MOST_UNSORTED = 16


class Held(NamedTuple):
    """What the checkpoint of a `step` needs. `items` gives them as they were then."""

    step: int
    items: Callable[[], Mapping[str, Item]]
    metrics: Mapping[str, float]
    journal_position: int
    time: float


class HeldSaves:
    """Holds saves in the pause after the last one. `choose` says which of some new steps the keepers would want."""

    def __init__(self, choose: Callable[[Sequence[int]], Collection[int]], write: Callable[[Held], object]) -> None:
        self._choose = choose
        self._write = write
        self._held: dict[int, Held] = {}
        self._end_of_pause = time.monotonic() + _SHORTEST_PAUSE_SECONDS

    def __bool__(self) -> bool:
        return bool(self._held)

    @property
    def is_pause_over(self) -> bool:
        """Whether the last save was long enough ago for another to cost the loop little."""
        return time.monotonic() >= self._end_of_pause

    def add(self, held: Held) -> None:
        self._held[held.step] = held
        if len(self._held) > _MOST_UNSORTED:
            self._held = {step: self._held[step] for step in sorted(self._choose([*self._held]))}

    def clear(self) -> None:
        self._held = {}

    @contextmanager
    def written_before(self, step: int | None) -> Generator[None]:
        """Write those that would outlast the save of `step`, which is made inside. If any fails, all are held on."""
        began = time.monotonic()
        held, self._held = self._held, {}  # A receiver of the events may ask for the checkpoints.
        try:
            earlier = [at for at in held if step is None or at < step]
            wanted = self._choose(earlier if step is None else [*earlier, step]) if earlier else ()
            for at in filter(wanted.__contains__, earlier):
                self._write(held[at])
            yield
        except BaseException:
            self._held = held
            raise
        finally:
            now = time.monotonic()
            self._end_of_pause = now + max(_SHORTEST_PAUSE_SECONDS, _PAUSE_IN_SAVES * (now - began))
