"""Secrets in settings that are still as the user gave them: noting them early, and never using a mask as a value."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from ..errors import ConfigError
from ..oversize import NOTE
from ..plain import Walker, fields_of, recorded_config
from ..secrets import HIDDEN, is_masked, is_secret, remember

MASKED_SETTING = f"{HIDDEN}secret{HIDDEN}"
"""A stored config has this where three stars alone could be the user's own, as in ``separator: "***"``."""

Place = tuple[Any, ...]


class MaskedSettingError(ConfigError):
    """A setting has the mask of a stored config, and not its value."""


def texts_in(settings: object) -> list[tuple[Place, str]]:
    """Each text in nested `settings`, with its place. A ready-made object has seen to its own."""
    finder = _TextFinder()
    finder.convert(settings)
    return finder.texts


def name_of(place: Place) -> str:
    """The flat key."""
    return "/".join(map(str, place))


def note_secrets(settings: object, secret_names: Collection[str] = ()) -> None:
    """Have the secrets among `settings` masked in all texts from now on. All under `secret_names` counts as one."""
    for place, text in texts_in(settings):
        if place and (place[0] in secret_names or is_secret(name_of(place), text)):
            remember(text)


def refuse_masked(settings: object, secret_names: Collection[str] = ()) -> None:
    """Raise `ConfigError` if one of the `settings` comes from a stored config that has a stand-in for it."""
    for place, text in texts_in(settings):
        is_hidden = text == HIDDEN and place and place[0] in secret_names
        if is_hidden or MASKED_SETTING in text or is_masked(name_of(place), text):
            advice = "give the real value in an override, a RESULTBUS_ variable or the file"
            raise MaskedSettingError(f"is masked, since a stored config has no secrets; {advice}", *place)
        if NOTE.fullmatch(text):
            raise ConfigError(
                "was too large for the stored config, which has a note in its place; give it again", *place
            )


class _TextFinder(Walker):
    def __init__(self) -> None:
        super().__init__()
        self.texts: list[tuple[Place, str]] = []

    def convert(self, value: Any) -> None:
        if isinstance(value, str):
            self.texts.append((tuple(self.path), value))
        elif type(value) not in (int, float) and recorded_config(value) is None:
            parts = fields_of(value) or value
            if isinstance(parts, Mapping | list | tuple):
                self.copy(value, cast("Any", parts))
