"""What a line that was written for people says. Logs and `logging` both go by this.

A line's *shape* is its text without its numbers. A log has few shapes, so each is worked out once: which of its numbers
are values, which count steps, and which words tell its values from others of the same name.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ..common.errors import ConfigError
from ..common.text import letters

COUNTERS = ("step", "iteration", "epoch")
"""What a script may count, from the finest to the coarsest."""
SPLITS = ("train", "training", "val", "valid", "validation", "eval", "evaluation", "dev", "test", "testing")
"""The words that say which data a value was measured on."""
FIRST_NUMBER = "first number"
"""What a number is called that begins its line."""

# Each repetition is bounded or cannot be tried twice, so that the time is linear in the line, whatever is in it.
# A number begins with a set of characters, for which the search is quickest. A date or a time of day is one number.
_NUMBER = re.compile(
    r"([-+.\dniNI](?<![\w@.].)(?<!\w-.)(?<![^\W\d]/.)"
    r"(?:(?:(?<=\d)|(?<=[-+.])\.?\d)[\d]{0,60}(?:[.,:-]\d{1,60}){0,8}(?:\.?[eE][-+]?\d{1,4})?"
    r"|(?i:(?:(?<=[-+])[ni]|(?<=[ni]))(?:(?<=n)an|(?<=i)nf(?:inity)?))\b))"
)
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_MOST_IN_A_LINE = 10_000
_LONGEST_REMEMBERED = 2000
_REACH = 300
_MOST_WORDS = 50

_WORD = r"[^\W\d][\w./@-]{0,200}(?![\w./@-])(?:'s)?"
_NAME_AT_END = re.compile(
    rf"(?<![\w./@-])(?P<phrase>{_WORD}(?: {_WORD}){{0,5}})(?P<note> ?\([^()]{{1,20}}\)|[ :][\d.]{{1,9}}(?= ?[:=]))?"
    r"""(?:["']?\s{0,40}(?P<mark>[:=])\s{0,40}["']?|\s{1,40}|(?=\[))"""
    r"(?:(?:tensor|[aA]rray|np\.float\d\d)\(\[?|(?P<bracket>[\[#] {0,8}))?\Z"
)
_UNIT = re.compile(r"\w[\w/]{0,20}")
_ONLY_MARK = re.compile(r" ?[:=] {0,9}")
_WORDS = re.compile(r"[^\W\d][\w./@-]{0,200}")
OF_LOGGER = re.compile(
    r"Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|[AP]M|[IWE]\d{4}|INFO|DEBUG|WARN(ING)?"
)
"""The words in a logger's prefix that change from line to line."""
# Nor do paths and ids say anything about a value.
_TELLS_NOTHING = re.compile(rf"{OF_LOGGER.pattern}|_+|.*(?:[./]\w|\d{{3}}).*")
_CLOCK = re.compile(r"eta|(?:.*[\W_])?(?:time|elapsed|remaining|secs?|seconds|minutes)|.*\.py", re.IGNORECASE)

_SPLIT = "|".join(SPLITS)
_LABEL = re.compile(rf"(?<![\w/.=-])({_SPLIT})(?![\w/-]|\.\w)", re.IGNORECASE)
# As in `"mode": "val"`, `split=val` and `(val)`, which may also follow the values.
_LABEL_OF_LINE = re.compile(rf"""(?:: ?["']|=["']?|[(\[](?=\w+[)\]]\s*$))({_SPLIT})(?![^\W_]|[./])""", re.IGNORECASE)
_HAS_SPLIT = re.compile(rf"(?:^|[\W_])({_SPLIT})(?:$|[\W_])", re.IGNORECASE)
_COUNTER = re.compile(
    r"(?:(?:global|train|trainer|training|current|cur|optimizer)[_/.-]?){0,2}"
    r"(?:(?P<step>step)|(?P<iteration>iteration|iter|itr|it)|(?P<epoch>epoch|ep))(?P<plural>s)?"
)
_OTHER_STEPS = re.compile(r"(?:\w+_)?num_updates|(?:\w+/)?(?:total|num)_timesteps")
# No name reaches back past one of these.
_FILLER = re.compile(
    rf"{OF_LOGGER.pattern}|ERROR|-+|(?i:a|an|the|at|and|with|from|to|by|on|in|for|after|than|is|was|of)|.*\."
)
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

_KEYWORDS = "def|class|assert|return|import|elif"
_SETTINGS = "config|configuration|cfg|args|arguments|settings|options|hparams|hyperparameters"
_PLAIN_WORDS = re.compile(r"[^\W\d][\w ]{0,300}")
_MEANINGFUL = re.compile(f"{_QUALIFIER.pattern}|{_NOT_THE_PRESENT.pattern}|{_KEYWORDS}|{_SETTINGS}")

# These look at a shape, in which a NUL stands for each number.
_CODE = re.compile(rf"\s{{0,200}}(?:(?:#|//|{_KEYWORDS}) |(?:if|for|while) .{{0,300}}:$)")
# From here on a line is a comment, a call or an object's repr, or a list of settings.
_NO_MORE_VALUES = re.compile(
    rf"  # |\w\((?:\w{{1,80}}=|f?[\"'])|\b(?:{_SETTINGS})\b ?[:=] ?(?![\s\0])",
    re.IGNORECASE,
)
_SETTING = re.compile(r"[:=] ?(?:None|True|False|null|true|false)\b")
_MOST_SETTINGS = 3
_ASSIGNMENT = re.compile(r"(?:\s{0,200}[\w.]{1,200} = |\s{1,200}[\w.]{1,200}=|\s{0,200}- \w{1,200} ?: )\S{1,60}\s{0,9}")
_RECAP = re.compile(
    r"\bbest(?::| (?:model|epoch|step|iteration|checkpoint|results?|weights|so far|at)\b)", re.IGNORECASE
)
_LEADING_COUNT = re.compile(r" {0,9}(?:\[ {0,9}\0(?:\](?:\t|  )|/ {0,9}\0\])|\0:\t)")  # `[3]`, `[3/100]` or `3:`
_SHARE = re.compile(r"/\0 ?\( ?\0%\)")  # What follows the first number of `98/100 (98%)`.
_BAR = re.compile(r"\0%\||\[\0[<,]|\0 ━")


class Name(NamedTuple):
    """`counter` is one of `COUNTERS` if this names a step. Then a plural, ``steps``, may also be a setting."""

    text: str
    counter: str | None = None
    is_plural: bool = False


class Value(NamedTuple):
    """A named number of a shape. `at` is its place among the line's numbers."""

    name: str
    at: int
    label: str = ""
    """A word such as ``train`` elsewhere in the line, unless the name has one of its own."""
    mark: str = "="
    """The ``:`` or ``=`` before it, if any. Without one, a whole number may be no value, as in ``layers 12``."""
    has_unit: bool = False
    """Whether it has no mark, and a bare word or number follows, as in ``waiting 5 epochs`` and ``top 5 0.9``."""
    nth: int = 0
    """Which it is, from 1, if the line has several of this name."""

    @property
    def labelled(self) -> str:
        return f"{self.label} {self.name}".lstrip()

    def amount(self, number: str) -> float | None:
        """What its `number` in one line says. None if that is no value."""
        return None if self.has_unit and is_whole(number) else as_number(number)


class Count(NamedTuple):
    """A number that may be the step. `counter` says what it counts."""

    name: str
    counter: str
    at: int
    holds_on: bool = True
    """Whether the following lines may take it for their step."""
    has_total: bool = False
    """As in ``3/10``."""


@dataclass(eq=False)
class Shape:
    """What all lines say that differ only in their numbers."""

    text: str = ""
    values: Sequence[Value] = ()
    counts: Sequence[Count] = ()
    others: Sequence[tuple[str, int]] = ()
    """The names and places of the first numbers, which may count steps under a name that we do not know."""
    heading: tuple[str, ...] = ()
    """The words before the first value that name no number."""
    words: tuple[str, ...] = ()
    """Those, and then the line's other words and names."""
    is_evaluation: bool = False
    position: int | None = None
    """The place of a fraction before the values, as in ``[10/500]``."""
    has_means: bool = False
    """Whether it shows an evaluation under way, as ``Test [3/8] loss 0.5 (0.4)`` does. Its values are in brackets."""
    is_bar: bool = False
    is_assignment: bool = False
    """Whether the line is nothing but ``name = value``, or an item of a list."""
    announces_recap: bool = False
    """Whether the next line only repeats an earlier one, as after ``best iteration is:``."""

    @functools.cached_property
    def measures(self) -> set[str]:
        """The names of its values, without those that a remark or a clock may add to some lines."""
        names = (value.name for value in self.values if not value.has_unit and not _CLOCK.fullmatch(value.name))
        return {name for name in map(letters, names) if "best" not in name}


class _Gap(NamedTuple):
    """The text between two numbers. It may end with the `name` of the second."""

    name: Name
    phrase: str
    mark: str
    is_bracket: bool
    label: str
    loose_words: tuple[str, ...]
    is_unit: bool
    """Whether it begins with a word that belongs to the number before."""


class FreeText(NamedTuple):
    """The shapes that have any words between `before` and `after`, if those cannot change what the line says."""

    before: str
    after: str

    @classmethod
    def between(cls, one: Shape, other: Shape) -> "FreeText | None":
        """None unless the two say the same, and differ only in such words."""
        if (one.values, one.counts) != (other.values, other.counts):
            return None
        before = _shared_start(one.text, other.text)
        free = cls(before, _shared_start(one.text[len(before) :][::-1], other.text[len(before) :][::-1])[::-1])
        return free if free.covers(one.text) and free.covers(other.text) else None

    def covers(self, text: str) -> bool:
        if not text.startswith(self.before) or not text.endswith(self.after):
            return False
        words = text[len(self.before) : len(text) - len(self.after)]
        return bool(_PLAIN_WORDS.fullmatch(words)) and not any(map(_MEANINGFUL.fullmatch, words.lower().split()))


def split_line(line: str) -> tuple[str, list[str]]:
    """A `line` that has no NULs, with one in place of each number, and those numbers."""
    parts = _NUMBER.split(line, _MOST_IN_A_LINE)
    return "\0".join(parts[::2]), parts[1::2]


def read_line(text: str, numbers: list[str], step_name: str | None = None) -> tuple[Shape, list[str]]:
    """The shape of a line that was split, and its numbers that are in no name. Only `step_name` is a step, if given."""
    shape_of = _shape_of if len(text) < _LONGEST_REMEMBERED else _shape_of.__wrapped__
    shape = shape_of(text, step_name)
    if isinstance(shape, Shape):
        return shape, numbers
    ends = [*(number if at in shape else "\0" for at, number in enumerate(numbers)), ""]
    named = shape_of("".join(map(str.__add__, text.split("\0"), ends)), step_name)
    return named if isinstance(named, Shape) else Shape(), [each for at, each in enumerate(numbers) if at not in shape]


def assignments(line: str) -> Iterator[tuple[str, str]]:
    """The word and the number of each ``word=number`` in `line`, whatever else that says."""
    text, numbers = split_line(line)
    for (before, after), number in zip(pairwise(text.split("\0")), numbers, strict=True):
        gap = _gap(_shortened(before), False, None)
        if gap.mark == "=" and not gap.is_bracket and not _UNIT.match(after) and as_number(number) is not None:
            yield gap.phrase.rpartition(" ")[2], number


def as_number(text: str) -> float | None:
    """None for a date, a time of day or a list."""
    try:
        return float(text)
    except ValueError:
        return float(text.replace(",", "")) if _WITH_THOUSANDS.fullmatch(text) else None


def is_whole(text: str) -> bool:
    """Whether a number is written without a point."""
    return text.lstrip("+-").replace(",", "").isdigit()


def split_in(name: str) -> str:
    """The one of `SPLITS` that is a word of `name`, if any is."""
    found = _HAS_SPLIT.search(name)
    return found[1].lower() if found else ""


def as_pattern(pattern: Any) -> re.Pattern[str]:
    """A user's regular expression for :func:`captured`. Raises `ConfigError`."""
    try:
        compiled: re.Pattern[str] = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"not a regular expression: {error}", "pattern") from None
    if not compiled.groupindex:
        raise ConfigError("needs named groups: either `key` and `value`, or one per metric", "pattern")
    return compiled


def captured(pattern: re.Pattern[str], line: str) -> Iterator[tuple[str, str]]:
    """The name and text of each named group with a number. The group `key` gives the group `value` its name."""
    for match in pattern.finditer(line):
        groups = match.groupdict()
        if "key" in groups and "value" in groups:
            groups[groups.pop("key")] = groups.pop("value")
        yield from ((name, text) for name, text in groups.items() if name and text and as_number(text) is not None)


@functools.lru_cache(maxsize=256)
def shape_of_names(names: tuple[str, ...], step_name: str | None, heading: str = "") -> Shape:
    """The shape of numbers whose `names` are given, by a table's header or by a pattern."""
    counters = [_with_chosen_step(name_in(name)._replace(text=name), step_name).counter for name in names]
    label = _last_label(heading)
    values = [Value(name, at, _label_for(name, label)) for at, name in enumerate(names) if name and not counters[at]]
    counts = [Count(names[at], counter, at) for at, counter in enumerate(counters) if counter]
    words = _telling_words(heading)
    others = [(value.name, value.at) for value in values[:4] if not _CLOCK.fullmatch(value.name)]
    return Shape("", _numbered(values), counts, others, words, (*words, *map(letters, filter(None, names))))


@functools.lru_cache(maxsize=4096)
def name_in(phrase: str) -> Name:
    """The name with which `phrase` ends. It is empty for ``val_loss improved from``."""
    words = phrase.split(" ")
    if len(words) > 1 and words[-1] in ("is", "was", "of"):
        words.pop()
    last = words[-1].lower()
    before = words[-2].lower() if len(words) > 1 else ""
    counter = _COUNTER.fullmatch(last)
    if counter and not _NOT_THE_PRESENT.fullmatch(before) and "number of" not in phrase.lower():
        return Name(words[-1], next(filter(counter.group, COUNTERS)), bool(counter["plural"]))
    if _OTHER_STEPS.fullmatch(last):
        return Name(words[-1], "step", is_plural=True)
    if len(words) == 1:
        return Name("" if OF_LOGGER.fullmatch(words[0]) else words[0])
    first = max((index + 1 for index, word in enumerate(words) if _FILLER.fullmatch(word)), default=0)
    if "_" in last or "/" in last:
        while first < len(words) - 1 and not _QUALIFIER.fullmatch(words[first].lower()):
            first += 1
    return Name(" ".join(words[first:]))


@functools.lru_cache(maxsize=4096)
def spellings(name: str) -> tuple[str, ...]:
    """The `letters` by which a user may mean `name`: ``finished val loss`` is also ``val loss``, but never ``loss``."""
    words = name.split(" ")
    firsts = [0]
    while firsts[-1] < len(words) - 2 and not _QUALIFIER.fullmatch(words[firsts[-1]].lower()):
        firsts.append(firsts[-1] + 1)
    return tuple(letters(" ".join(words[first:])) for first in firsts)


@functools.lru_cache(maxsize=2048)
def _shape_of(text: str, step_name: str | None) -> Shape | frozenset[int]:
    """Or else the places of the numbers that end a name, as the first does in ``AP .5: 0.4``."""
    shape = Shape(text, is_bar=bool(_BAR.search(text)))
    shape.announces_recap = text.endswith(":") and _RECAP.search(text[-100:]) is not None
    if "\0" not in text or _CODE.match(text) or len(_SETTING.findall(text)) > _MOST_SETTINGS:
        return shape
    if end := _NO_MORE_VALUES.search(text):
        text = text[: end.start()]
    shape.is_assignment = bool(_ASSIGNMENT.fullmatch(text))
    texts = text.split("\0")
    gaps = [_gap(_shortened(each), at > 0, step_name) for at, each in enumerate(texts)]
    in_names = frozenset(at for at in range(len(texts) - 2) if _ends_name(gaps[at], *texts[at : at + 3]))
    if in_names:
        return in_names
    _find_numbers(shape, texts, gaps)
    if step_name is None and shape.values and _LEADING_COUNT.match(text):
        shape.counts = [*shape.counts, Count(FIRST_NUMBER, "iteration", 0, holds_on=False)]
    elif step_name == FIRST_NUMBER and (FIRST_NUMBER, 0) in shape.others:
        shape.counts = [*shape.counts, Count(FIRST_NUMBER, "step", 0)]
    return shape


def _ends_name(gap: _Gap, before: str, after: str, further: str) -> bool:
    is_named = gap.name.text and not gap.name.counter and (not gap.mark or before[-2:-1].isdigit())
    return bool(is_named and not gap.is_bracket and _ONLY_MARK.fullmatch(after) and not further.startswith("%|"))


def _find_numbers(shape: Shape, texts: list[str], gaps: list[_Gap]) -> None:
    """Fill in `shape` from the `texts` around its numbers, and what each of those says."""
    values: list[Value] = []
    counts: list[Count] = []
    others: list[tuple[str, int]] = []
    heading: list[str] = []
    words: list[str] = []
    of_line = next(filter(None, (_LABEL_OF_LINE.search(each[:_REACH]) for each in texts)), None)
    label = of_line[1].lower() if of_line else ""
    has_begun = is_past_recap = is_recap = False
    for at, (gap, after) in enumerate(zip(gaps, texts[1:], strict=False)):
        name = gap.name
        label = gap.label or label
        is_past_recap = is_past_recap or _RECAP.search(texts[at]) is not None
        is_recap = is_recap or (is_past_recap and not has_begun)
        has_begun = has_begun or bool(gap.phrase)
        is_fraction = after.strip() == "/"
        (words if values else heading).extend(gap.loose_words)
        if _UNIT.match(after):
            continue
        if name.counter:
            words.append(letters(name.text))
            if not is_past_recap and not shape.is_assignment:
                counts.append(Count(name.text, name.counter, at, not name.is_plural, is_fraction))
            subject = name_in(gap.phrase.rpartition(" ")[0].rpartition(" ")[0])  # `val loss at epoch 3: 0.5`
            if subject.text and _ONLY_MARK.fullmatch(after) and at + 2 < len(texts) and not shape.is_bar:
                values.append(Value(subject.text, at + 1, _label_for(subject.text, label), ":"))
            continue
        if gap.mark and _SHARE.match("\0".join(texts[at + 1 : at + 4])):
            is_fraction = False  # The count is the value, since its percentage is often rounded to ties.
        if len(values) < 4 and not _CLOCK.fullmatch(name.text) and (name.text or not (at or is_fraction)):
            others.append((name.text or FIRST_NUMBER, at))
        if is_fraction and not values and (name.text or "]" in "".join(texts[at + 2 : at + 3])):
            shape.position = at
        if is_fraction or gap.is_bracket or (after.lstrip() == "[" and _LABEL.fullmatch(name.text)):
            label = _last_label(name.text) or label
            (words if values else heading).extend(_telling_words(name.text))
        elif name.text and not name.text.endswith(".py"):
            named = f"best {name.text}" if is_recap else name.text
            is_followed = gaps[at + 1].is_unit or (after == " " and at + 2 < len(texts))
            values.append(Value(named, at, _label_for(named, label), gap.mark, is_followed and not gap.mark))
            words.append(letters(named))
    shape.is_evaluation = bool(label) and not label.startswith("train")
    if shape.is_evaluation and shape.position is not None:
        with_mean = {value.at for value in values if _has_second_number(texts, value.at)}
        shape.has_means = bool(with_mean)
        values = [value._replace(at=value.at + 1) if value.at in with_mean else value for value in values]
    shape.values = _numbered(values)
    shape.counts = counts
    shape.others = others
    shape.heading = tuple(heading[:_MOST_WORDS])
    shape.words = tuple(dict.fromkeys([*shape.heading, *words, *_telling_words(texts[-1][:_REACH])]))


def _shared_start(one: str, other: str) -> str:
    """Without a word that only begins alike."""
    length = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(one))
    while length and (one[length - 1].isalnum() or one[length - 1] == "_"):
        length -= 1
    return one[:length]


def _has_second_number(texts: list[str], at: int) -> bool:
    return texts[at + 1].strip() == "(" and "".join(texts[at + 2 : at + 3]).startswith(")")


def _shortened(text: str) -> str:
    return text if len(text) < 2 * _REACH else f"{text[:_REACH]} … {text[-_REACH:]}"


@functools.lru_cache(maxsize=4096)
def _gap(text: str, follows_number: bool, step_name: str | None) -> _Gap:
    unit = _UNIT.match(text) if follows_number else None
    start = unit.end() if unit else 0
    found = _NAME_AT_END.search(text, start)
    begins_with_word = text[:1] == " " and text[1:2].isalpha()
    if found is None:
        return _Gap(Name(""), "", "", False, _last_label(text), _telling_words(text[start:]), begins_with_word)
    name = _with_chosen_step(name_in(found["phrase"]), step_name)
    before = text[start : found.start() + found["phrase"].rfind(name.text)]
    note = found["note"] or ""
    if name.counter or _LABEL.fullmatch(note.strip(" ()")):
        before += note
    elif name.text:
        name = Name(name.text + note)
    is_unit = begins_with_word and found.start() > 1
    mark = found["mark"] or ""
    return _Gap(
        name, found["phrase"], mark, bool(found["bracket"]), _last_label(before), _telling_words(before), is_unit
    )


def _telling_words(text: str) -> tuple[str, ...]:
    return tuple(letters(word) for word in _WORDS.findall(text) if not _TELLS_NOTHING.fullmatch(word))


def _last_label(text: str) -> str:
    return "".join(_LABEL.findall(text)[-1:]).lower()


def _label_for(name: str, label: str) -> str:
    return label if label and not split_in(name) else ""


def _numbered(values: list[Value]) -> list[Value]:
    names = [value.labelled for value in values]
    if len(set(names)) == len(names):
        return values
    totals = Counter(names)
    so_far = Counter[str]()
    numbered: list[Value] = []
    for name, value in zip(names, values, strict=True):
        so_far[name] += 1
        numbered.append(value._replace(nth=so_far[name]) if totals[name] > 1 else value)
    return numbered


def _with_chosen_step(name: Name, step_name: str | None) -> Name:
    if step_name is None:
        return name
    own = (letters(name.text), letters(name.text.rpartition(" ")[2]), name.counter)
    if name.text == step_name or (letters(step_name) and letters(step_name) in own):
        return Name(name.text, name.counter or "step")
    return name if name.counter == "epoch" else Name(name.text)  # The chosen one may count within the epoch.
