"""What a line that was written for people says: its values and its step. Logs and `logging` both go by this."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ..common.errors import ConfigError
from ..common.text import letters

# Every repetition is bounded, so that the time is linear in the line, whatever is in it.
_WORD = r"(?!(?:nan|inf)\b)[^\W\d][\w./@-]{0,200}(?![\w./@-])(?:'s)?"
_NUMBER = (
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,6}|(?:\d{1,60}(?:\.\d{0,60})?|\.\d{1,60})(?:e[-+]?\d{1,4})?|nan|inf(?:inity)?)"
)
_NAMED_NUMBER = re.compile(
    rf"(?<![\w./@-])(?P<name>{_WORD}(?: {_WORD}){{0,5}})"
    r"""(?:["']?[ \t]{0,40}(?P<mark>[:=])[ \t]{0,40}["']?|[ \t]{1,40})"""
    r"(?:(?:tensor|array|np\.float\d\d)\(\[?|(?P<bracket>[\[#] {0,8}))?"
    rf"(?P<number>{_NUMBER})(?!\w|[.,:-]\d)(?P<total> ?/ ?\d)?",
    re.IGNORECASE,
)
_MOST_IN_A_LINE = 10_000
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_WORD_FOLLOWS = re.compile(r" [^\W\d]")

COUNTERS = ("step", "iteration", "epoch")
"""What a script may count, from the finest to the coarsest."""
_SPLIT = r"train|training|val|valid|validation|eval|evaluation|dev|test|testing"

_COUNTER = re.compile(
    r"(?:(?:global|train|trainer|training|current|cur|optimizer)[_/.-]?){0,2}"
    r"(?:(?P<step>step)|(?P<iteration>iteration|iter|itr|it)|(?P<epoch>epoch|ep))(?P<plural>s)?"
)
# Those of fairseq and stable-baselines3.
_OTHER_STEPS = re.compile(r"(?:\w+_)?num_updates|(?:\w+/)?(?:total|num)_timesteps")
# No name reaches back past one of these.
_FILLER = re.compile(
    r"INFO|DEBUG|WARNING|WARN|ERROR|-+|(?i:a|an|the|at|and|with|from|to|by|on|in|for|after|than|is|was|of)|.*\."
)
_LINKING = ("is", "was", "of")
# `best val_loss` is another metric than `val_loss`, but `finished val_loss` is not.
_QUALIFIER = re.compile(
    rf"(?:{_SPLIT})(?:[\W_].*)?|.*'s|best|min|max|minimum|maximum|lowest|highest|mean|avg|average|median|std|total|final"
    r"|last|previous|prev|old|initial|target|baseline|expected|smoothed|ema|running|delta"
)
# `warmup steps 500` is a setting.
_NOT_THE_PRESENT = re.compile(
    r"best|max|min|total|num|warmup|warm-up|every|each|per|until|last|previous|next|first|start|decay|accumulation"
    r"|save|log|logging|patience|remaining"
)

_MAY_HAVE_NUMBER = re.compile(r"\d|nan|inf", re.IGNORECASE)
_CODE = re.compile(r"\s{0,200}(?:(?:#|//) |(?:def|class|assert|return|import|elif) |(?:if|for|while) .{0,300}:$)")
# From here on a line is a comment, a call or an object's repr, or a list of settings.
_NO_MORE_VALUES = re.compile(
    r"  # |\w\((?:\w{1,80}=|f?[\"'])"
    r"|\b(?:config|configuration|cfg|args|arguments|settings|options|hparams|hyperparameters)\b ?[:=] ?(?![\s\d.])",
    re.IGNORECASE,
)
_SETTING = re.compile(r"[:=] ?(?:None|True|False|null|true|false)\b")
_MOST_SETTINGS = 3
_ASSIGNMENT = re.compile(r"(?:\s{0,200}[\w.]{1,200} = |\s{1,200}[\w.]{1,200}=|\s{0,200}- \w{1,200} ?: )\S{1,60}\s{0,9}")
_RECAP = re.compile(
    r"\bbest(?::| (?:model|epoch|step|iteration|checkpoint|results?|weights|so far|at)\b)", re.IGNORECASE
)
_LABEL = re.compile(rf"(?<![\w/.=-])({_SPLIT})(?![\w/-]|\.\w)", re.IGNORECASE)
_HAS_SPLIT = re.compile(rf"(?:^|[\W_])(?:{_SPLIT})(?:$|[\W_])", re.IGNORECASE)
# As XGBoost, LightGBM and CatBoost begin a line, or `[3/100]`.
_LEADING_COUNT = re.compile(r" {0,9}(?:\[ {0,9}(\d{1,15})(?:\](?:\t|  )|/ {0,9}\d{1,15}\])|(\d{1,15}):\t)")
_LABEL_REACH = 300


class Value(NamedTuple):
    """`label` is a word such as ``train`` that stands earlier in the line, unless the name has one of its own."""

    name: str
    value: float
    label: str
    has_mark: bool
    """Whether a ``:`` or an ``=`` stands before the number."""
    is_doubtful: bool
    """As in ``layers 12``. It is a value if somebody asks for that name."""
    is_assigned: bool
    """Whether the line is nothing but ``name = value``, or an item of a list."""

    @property
    def is_placeholder(self) -> bool:
        """As in ``val_loss = 0.0``, which is source code unless real values came in that form before it."""
        return self.is_assigned and (math.isinf(self.value) or self.value.is_integer())

    @property
    def labelled(self) -> str:
        return f"{self.label} {self.name}".lstrip()


class Count(NamedTuple):
    """A number that may be the step. `counter` says what it counts."""

    name: str
    counter: str
    value: float
    holds_on: bool
    """Whether the following lines may take it for their step."""


class Name(NamedTuple):
    """`counter` is one of `COUNTERS` if this names a step. Then a plural, ``steps``, may also be a setting."""

    text: str
    counter: str | None = None
    is_plural: bool = False


class NamedNumber(NamedTuple):
    """`name` is up to six words before the number, and `mark` is the ``=`` or ``:`` between them, if any."""

    name: str
    value: float
    mark: str = "="
    start: int = 0
    is_integer: bool = False
    """Whether it is written without a point."""
    is_in_brackets: bool = False
    is_fraction: bool = False
    """As in ``3/10``, whose `value` is 3."""
    has_unit: bool = False
    """Whether an integer is followed by a word that names no further number, as in ``waiting 5 epochs``."""


def read_line(
    line: str, step_name: str | None = None, pattern: re.Pattern[str] | None = None
) -> Iterator[Value | Count]:
    """What `line` says. With `step_name` only that is a step, and with `pattern` only its groups are values."""
    if pattern is not None:
        for found in captured(pattern, line):
            name = _with_chosen_step(Name(found.name or "", name_in(found.name or "").counter), step_name)
            if name.counter:
                yield Count(name.text, name.counter, found.value, holds_on=True)
            elif name.text:
                yield Value(name.text, found.value, "", has_mark=True, is_doubtful=False, is_assigned=False)
        if not any(name_in(group).counter for group in pattern.groupindex):
            yield from (each for each in read_line(line, step_name) if type(each) is Count)
        return
    if not _MAY_HAVE_NUMBER.search(line) or _CODE.match(line) or _lists_settings(line):
        return
    if end := _NO_MORE_VALUES.search(line):
        line = line[: end.start()]
    is_assignment = bool(_ASSIGNMENT.fullmatch(line))
    recap = _RECAP.search(line)
    label = ""
    looked_to = 0
    has_begun = False
    is_recap = False
    for found in named_numbers(line):
        name = _with_chosen_step(name_in(found.name), step_name)
        is_past_recap = recap is not None and recap.start() < found.start + len(found.name)
        is_recap = is_recap or (is_past_recap and not has_begun)
        has_begun = True
        if name.counter:
            if not is_past_recap and not is_assignment:
                yield Count(name.text, name.counter, found.value, holds_on=not name.is_plural)
            continue
        # Words inside an earlier value's name label nothing: in `val loss 1, lr 2`, the rate is not of validation.
        name_at = found.start + len(found.name) - len(name.text)
        labels = _LABEL.findall(line, max(looked_to, name_at - _LABEL_REACH), name_at)
        label = labels[-1].lower() if labels else label
        looked_to = found.start + len(found.name)
        if name.text and not found.is_fraction and not found.is_in_brackets and (found.mark or not found.has_unit):
            yield _value(found, f"best {name.text}" if is_recap else name.text, label, is_assignment=is_assignment)
    leading = _LEADING_COUNT.match(line)
    if leading and step_name is None and has_begun:
        yield Count(leading[0].strip(), "iteration", float(leading[1] or leading[2]), holds_on=False)


class WantedKeys:
    """The keys that somebody monitors. A printed name finds its key whatever its case and separators."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_letters = {letters(key): key for key in keys}
        self.only = next(iter(self._by_letters.values())) if len(self._by_letters) == 1 else None
        """The key, if there is just one."""

    def key_of(self, found: Value) -> str | None:
        """The key that means `found`, if any does."""
        names = (found.labelled, *_spellings(found.name)) if self._by_letters else ()
        return next(filter(None, (self._by_letters.get(letters(name)) for name in names)), None)


def announces_recap(line: str) -> bool:
    """Whether the next line only repeats an earlier one, as after LightGBM's ``best iteration is:``."""
    return line.endswith(":") and _RECAP.search(line[-100:]) is not None


def named_numbers(line: str) -> Iterator[NamedNumber]:
    """From left to right, up to 10,000. A line with more is a dump of data."""
    for match in islice(_NAMED_NUMBER.finditer(line), _MOST_IN_A_LINE):
        name, mark, bracket, number, total = match.groups()
        number = number.replace(",", "")
        end = match.end()
        is_integer = number.lstrip("+-").isdigit()
        has_unit = is_integer and bool(_WORD_FOLLOWS.match(line, end)) and not _NAMED_NUMBER.match(line, end + 1)
        yield NamedNumber(
            name, float(number), mark or "", match.start(), is_integer, bool(bracket), bool(total), has_unit
        )


def as_pattern(pattern: Any) -> re.Pattern[str]:
    """A user's regular expression for :func:`captured`. Raises `ConfigError`."""
    try:
        compiled: re.Pattern[str] = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"not a regular expression: {error}", "pattern") from None
    if not compiled.groupindex:
        raise ConfigError("needs named groups: either `key` and `value`, or one per metric", "pattern")
    return compiled


def captured(pattern: re.Pattern[str], line: str) -> Iterator[NamedNumber]:
    """The numbers in the named groups. The group `key` gives the group `value` its name."""
    for match in pattern.finditer(line):
        groups = match.groupdict()
        if "key" in groups and "value" in groups:
            groups[groups.pop("key")] = groups.pop("value")
        for name, text in groups.items():
            with suppress(TypeError, ValueError):
                yield NamedNumber(name, float(_THOUSANDS.sub("", text)))


@functools.lru_cache(maxsize=4096)
def name_in(phrase: str) -> Name:
    """The name with which `phrase` ends. It is empty for ``val_loss improved from``."""
    words = phrase.split(" ")
    if len(words) > 1 and words[-1] in _LINKING:
        words.pop()
    last = words[-1].lower()
    before = words[-2].lower() if len(words) > 1 else ""
    counter = _COUNTER.fullmatch(last)
    if counter and not _NOT_THE_PRESENT.fullmatch(before) and "number of" not in phrase.lower():
        return Name(words[-1], next(filter(counter.group, COUNTERS)), bool(counter["plural"]))
    if _OTHER_STEPS.fullmatch(last):
        return Name(words[-1], "step", is_plural=True)
    if len(words) == 1:
        return Name(words[0])
    first = max((index + 1 for index, word in enumerate(words) if _FILLER.fullmatch(word)), default=0)
    if "_" in last or "/" in last:
        while first < len(words) - 1 and not _QUALIFIER.fullmatch(words[first].lower()):
            first += 1
    return Name(" ".join(words[first:]))


@functools.lru_cache(maxsize=4096)
def _spellings(name: str) -> tuple[str, ...]:
    """The keys by which a user may mean `name`: ``finished val loss`` is also ``val loss``, but never ``loss``."""
    words = name.split(" ")
    firsts = [0]
    while firsts[-1] < len(words) - 2 and not _QUALIFIER.fullmatch(words[firsts[-1]].lower()):
        firsts.append(firsts[-1] + 1)
    return tuple(" ".join(words[first:]) for first in firsts)


def _with_chosen_step(name: Name, step_name: str | None) -> Name:
    if step_name is None:
        return name
    is_chosen = letters(step_name) in (letters(name.text), letters(name.text.rpartition(" ")[2]), name.counter)
    if is_chosen:
        return Name(name.text, name.counter or "step")
    return name if name.counter == "epoch" else Name(name.text)  # The chosen one may count within the epoch.


def _lists_settings(line: str) -> bool:
    return any(count >= _MOST_SETTINGS for count, _ in enumerate(_SETTING.finditer(line)))


def _value(found: NamedNumber, name: str, label: str, *, is_assignment: bool) -> Value:
    is_doubtful = not found.mark and found.is_integer
    label = "" if _has_split(name) else label
    return Value(name, found.value, label, bool(found.mark), is_doubtful, is_assignment)


@functools.lru_cache(maxsize=4096)
def _has_split(name: str) -> bool:
    return _HAS_SPLIT.search(name) is not None
