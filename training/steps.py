"""What `run.steps` returns."""

from collections.abc import Callable, Iterator


class Steps:
    """The steps of a loop, with a length, so that tqdm can show a total.

    A ``for`` statement gets a generator that nobody else holds. So `break` closes it, and the loop ends, at once,
    even if this object lives on in a variable or inside a progress bar.
    """

    def __init__(self, walk: Callable[[], Iterator[int]], length: int) -> None:
        self._walk = walk
        self._length = length
        self._begun: Iterator[int] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        begun, self._begun = self._begun, None
        return begun or self._walk()

    def __next__(self) -> int:
        self._begun = iter(self)
        return next(self._begun)
