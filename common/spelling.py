"""Telling a misspelt name from a new one. What is found here is refused, so the rules are narrow."""

import re
from collections.abc import Iterable

# Shorter ones are often one letter from another real word, as `mode` is from `model`, and `top_k` from `top_p`.
_SHORTEST_NAME = 6
_SHORTEST_WORD = 4


def meant_by(name: object, known: Iterable[object]) -> str | None:
    """The one of the `known` names for which `name` is a slip, if any.

    That is a name in other letter case or with other separators, with a typo in its words, or cut to its initials, as
    in ``lr`` for ``learning_rate``. ``beta2`` is no slip for ``beta1``, nor ``val_batch_size`` for ``batch_size``.
    """
    if not isinstance(name, str):
        return None
    words = _words(name)
    return next((other for other in known if isinstance(other, str) and _are_alike(words, _words(other))), None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _are_alike(one: list[str], other: list[str]) -> bool:
    short, long = sorted(["".join(one), "".join(other)], key=len)
    if len(short) < 2 or re.findall(r"\d+", short) != re.findall(r"\d+", long):
        return False
    if short == long or one == [_initials(other)] or other == [_initials(one)]:
        return True
    if len(one) != len(other):
        return False
    return all(
        word == theirs or _is_swap(word, theirs) or (len(long) >= _SHORTEST_NAME and _is_one_letter_off(word, theirs))
        for word, theirs in zip(one, other, strict=True)
    )


def _initials(words: list[str]) -> str:
    return "".join(word[0] for word in words)


def _is_swap(word: str, other: str) -> bool:
    """Whether two neighbouring letters have changed places."""
    swapped = (word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1))
    return len(word) >= _SHORTEST_WORD and len(word) == len(other) and other in swapped


def _is_one_letter_off(word: str, other: str) -> bool:
    """Whether one letter is missing, added or wrong."""
    short, long = sorted([word, other], key=len)
    if len(long) < _SHORTEST_WORD:
        return False
    if len(short) == len(long):
        return sum(mine != theirs for mine, theirs in zip(short, long, strict=True)) == 1
    return len(long) == len(short) + 1 and any(long[:at] + long[at + 1 :] == short for at in range(len(long)))
