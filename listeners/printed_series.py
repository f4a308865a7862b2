"""Telling apart printed values that share a name, and the keys by which a user picks among them."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ..common.text import letters
from .printed_line import Shape, Value, as_number, spellings, split_in

EXAMPLE_LENGTH = 200
"""Characters that a message shows of a line."""

_KEY = re.compile(r"(?P<name>.*?)(?:#(?P<nth>[1-9]))?(?: with (?P<has>.+?))?(?: without (?P<lacks>.+))?", re.DOTALL)
_OF_OPTIMIZER = re.compile(r".*loss.*|lr|learningrate")
_MOST_SHOWN = 8


class Source(NamedTuple):
    """A value in the lines of one shape."""

    value: Value
    shape: Shape

    @property
    def words(self) -> tuple[str, ...]:
        return (self.value.label, *self.shape.words) if self.value.label else self.shape.words

    @property
    def kind(self) -> object:
        """What one series has in all its lines, even if those hold free text."""
        return letters(self.value.labelled), self.value.nth, {count.counter for count in self.shape.counts}

    @property
    def is_of_training(self) -> bool:
        """Whether its lines say ``train``, or count batches beside a loss or a learning rate and name no evaluation."""
        shape = self.shape
        if split := split_in(self.value.labelled):
            return split.startswith("train")
        if any(split and not split.startswith("train") for split in (split_in(each.labelled) for each in shape.values)):
            return False
        counts_batches = shape.position is not None or any(count.counter != "epoch" for count in shape.counts)
        return counts_batches and any(map(_OF_OPTIMIZER.fullmatch, shape.measures))

    def is_like(self, other: "Source", *, is_loose: bool = False) -> bool:
        """Whether the two can be one series: they begin alike, and one line only adds values or remarks to the other.

        With `is_loose` only the beginning counts: a bar shows what it has room for, and a pattern has chosen its lines.
        """
        if self.shape.heading != other.shape.heading:
            return False
        if is_loose:
            return (self.value.labelled, self.value.nth) == (other.value.labelled, other.value.nth)
        if self.kind != other.kind:
            return False
        ours, theirs = self.shape.measures, other.shape.measures
        return ours <= theirs or theirs <= ours

    def picked_by(self, name: str, others: Iterable["Source"]) -> str:
        """The key that fits this and none of the `others`, all of which `name` fits."""
        wanted = Wanted(name)
        has, lacks = list(wanted.has), list(wanted.lacks)
        name = self.value.labelled if self.value.label else wanted.name
        nth = self.value.nth or wanted.nth

        def key() -> str:
            parts = [f"{name}#{nth}" if nth else name]
            parts += [f"{verb} {' '.join(words)}" for verb, words in (("with", has), ("without", lacks)) if words]
            return " ".join(parts)

        for other in others:
            if other is not self and Wanted(key()).fits(other):
                # The heading comes first, since a later word may be a remark that only some lines have.
                choices = [
                    (has, self.shape.heading, other),
                    (lacks, other.shape.heading, self),
                    (has, self.words, other),
                    (lacks, other.words, self),
                ]
                telling = ((chosen, word) for chosen, words, one in choices for word in words if word not in one.words)
                for chosen, word in islice(telling, 1):
                    chosen.append(word)
        return key()


class Wanted:
    """A monitored key. It finds a name whatever its case and separators.

    ``loss#2`` is the second value of that name in a line, or else at a step. ``loss with ema`` and ``loss without ema``
    say which words its line has.
    """

    def __init__(self, key: str) -> None:
        parts = _KEY.fullmatch(key)
        assert parts is not None
        self.key = key
        self.name: str = parts["name"]
        self.nth = int(parts["nth"] or 0)
        self.has = [letters(word) for word in (parts["has"] or "").split()]
        self.lacks = [letters(word) for word in (parts["lacks"] or "").split()]

    def said_of_training(self, source: Source) -> str | None:
        """A key that picks `source` for sure, if that is training's and this one may mean an evaluation's as well."""
        if self.key != self.name or split_in(self.key) or split_in(source.value.name) or not source.is_of_training:
            return None
        return source.value.labelled if source.value.label else f"{self.key} with {source.words[0]}"

    def fits(self, source: Source) -> bool:
        value = source.value
        if letters(value.labelled) == letters(self.key) and not self.nth:
            return True
        if letters(self.name) not in (letters(value.labelled), *spellings(value.name)):
            return False
        is_nth = not self.nth or value.nth in (0, self.nth)
        return is_nth and set(self.has) <= set(source.words) and set(self.lacks).isdisjoint(source.words)


def best_fit(wanted: Iterable[Wanted], source: Source) -> Wanted | None:
    """Of the keys that fit `source`, the one that says most about it."""
    return max((each for each in wanted if each.fits(source)), key=lambda each: len(each.key), default=None)


def is_echo(one: str, other: str) -> bool:
    """Whether two numbers are the same, though one may be rounded further, to two decimals or more."""
    decimals = min(len(text.partition(".")[2]) if "e" not in text.lower() else 99 for text in (one, other))
    first, second = as_number(one) or 0.0, as_number(other) or 0.0
    return repr(first) == repr(second) or (decimals >= 2 and abs(first - second) <= 0.501 * 10**-decimals)


def several_series(key: str, examples: Sequence[tuple[Source, str]]) -> str:
    """The beginning of a refusal: an example of each series that `key` fits, with the key that picks it."""
    sources = [source for source, _ in examples]
    rows = [f"{source.picked_by(key, sources)!r} for {example}; " for source, example in examples[:_MOST_SHOWN]]
    return f"{key!r} fits {len(examples)} series. Monitor {''.join(rows)}"
