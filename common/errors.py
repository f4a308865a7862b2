"""The errors that resultbus raises, and the warnings and reports that do not interrupt the loop.

What users can mend in their own code is a warning (:func:`warn`). What happened to a backend goes to the ``resultbus``
logger (:func:`report`), which never raises, whatever the warning filters say.
"""

import difflib
import importlib.util
import inspect
import logging
import traceback
import warnings
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from .secrets import redact_message
from .text import printable


class ResultbusError(Exception):
    """The base of every error that resultbus raises on purpose. Its message has no secret and no escape code."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(fit_to_print(each) if isinstance(each, str) else each for each in args))


class ConfigError(ResultbusError, ValueError):
    """A setting is wrong. The message starts with its place, such as ``run.yaml: stop.0.patience``."""

    def __init__(self, problem: str, *place: str | int) -> None:
        self.problem = fit_to_print(problem)
        self.place = place
        self.source: str | None = None
        super().__init__(self.problem, *place)

    def __str__(self) -> str:
        return fit_to_print(": ".join(filter(None, [self.source, ".".join(map(str, self.place)), self.problem])))


class InvalidValueError(ResultbusError, TypeError, ValueError):
    """A logged value or step is not of its kind. Like ``float()``'s errors, it is caught as either builtin error."""

    refused: Mapping[str, str] = MappingProxyType({})
    """After a log call, what is wrong with each entry that was not logged, by its full key."""


class StepError(ResultbusError, RuntimeError):
    """A training loop does something that would cost it a value, its best checkpoint or its stop."""


class JournalError(ResultbusError, ValueError):
    """A file is not a journal that this version can read."""


class NewerJournalError(JournalError):
    """A later version of resultbus wrote the journal, which is no damage."""


class MissingExtraError(ResultbusError, ImportError):
    """A backend's package is not installed. The message gives the install command."""


@contextmanager
def located(*place: str | int, source: str | None = None) -> Generator[None]:
    """Put `place`, and the file it is in, before the place of a :class:`ConfigError` raised inside."""
    try:
        yield
    except ConfigError as error:
        error.place = (*place, *error.place)
        error.source = error.source or source
        raise


@contextmanager
def needs_extra(extra: str) -> Generator[None]:
    """Turn a failed import inside into an error that says what to install."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"the extra {extra!r} needs packages that are not installed ({error}). "
            f'Install them with: pip install "resultbus[{extra}]"'
        ) from error


def require_extra(extra: str, package: str) -> None:
    """Raise :class:`MissingExtraError` unless the `package` of that extra is installed, without importing it."""
    with needs_extra(extra):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}")


def first_few(names: list[str], count: int = 5) -> str:
    """The first `count` of `names` for a message, and how many more there are."""
    listed = ", ".join(names[:count])
    return f"{listed} and {len(names) - count} more" if len(names) > count else listed


def closest(word: str, choices: Iterable[str], count: int, cutoff: float = 0) -> list[str]:
    """The `count` choices that are spelled most like `word`, the nearest first."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    return [by_lowercase[match] for match in difflib.get_close_matches(word.lower(), by_lowercase, count, cutoff)]


def did_you_mean(word: object, choices: Iterable[str], cutoff: float = 0.5) -> str:
    """The end of a message, which names the choice nearest to `word`; nothing if none is near."""
    return "".join(f"; did you mean {match!r}?" for match in closest(str(word), choices, 1, cutoff))


def unknown(kind: str, word: object, choices: Iterable[str]) -> str:
    """Say that `word` is no valid `kind`, with the nearest valid spelling and all the others."""
    choices = sorted(set(choices))
    return f"unknown {kind} {word!r}{did_you_mean(word, choices)} (valid: {', '.join(choices) or 'none'})"


def refuse_misspelt(given: Iterable[object], *names: str) -> None:
    """For a mapping that has none of the keys `names`: raise if one of the `given` keys is nearly one of them."""
    keys = [str(key) for key in given]
    for name in names:
        if typos := closest(name, keys, 1, cutoff=0.7):
            raise ConfigError(f"unknown setting {typos[0]!r}; did you mean {name!r}?", typos[0])


def fit_to_print(message: str) -> str:
    """`message` without secrets, and with all control characters but its line breaks spelled out."""
    return "\n".join(map(printable, redact_message(message).split("\n")))


def in_words(error: BaseException | None) -> str:
    """The class and the message of `error`, without secrets."""
    return redact_message("".join(traceback.format_exception_only(error)).strip())


_logger = logging.getLogger("resultbus")
_noted_losses: dict[object, list[str]] = {}


class ResultbusWarning(UserWarning):
    """The training script probably does not do what its author meant."""


def warn(message: str) -> None:
    """Issue a :class:`ResultbusWarning` that points at the nearest line outside this library."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("resultbus.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(fit_to_print(message), ResultbusWarning, stacklevel=level)


def report(message: str) -> None:
    """Log `message` at WARNING level, which reaches stderr even where logging was never set up."""
    _logger.warning("resultbus: %s", fit_to_print(message))


def report_loss(message: str) -> None:
    """Report that something is left out for good, such as a damaged line or a value that a server has refused."""
    for losses in list(_noted_losses.values()):
        losses.append(message)
    report(message)


@contextmanager
def noting_losses() -> Generator[list[str]]:
    """Yields a list, which gets each loss that any thread reports inside the block."""
    key = object()
    _noted_losses[key] = []
    try:
        yield _noted_losses[key]
    finally:
        del _noted_losses[key]


class FailureReporter:
    """Reports one component's failures, each kind once, so that failing at every step does not flood the terminal."""

    def __init__(self, component: str) -> None:
        self._component = component
        self._seen: set[type[Exception]] = set()

    def __call__(self, error: Exception) -> None:
        if type(error) not in self._seen:
            self._seen.add(type(error))
            # Formatted here and not by `logging`, so that the traceback is redacted too.
            details = "".join(traceback.format_exception(error)).rstrip()
            report(f"{self._component} failed; the run goes on, and repeats are not reported.\n{details}")
