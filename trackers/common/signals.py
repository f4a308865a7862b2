"""Reading the name of a signal."""

import signal

from .errors import ConfigError, unknown


def read_signal(given: object) -> signal.Signals:
    """From a name such as ``SIGUSR1`` or ``usr1``, or from a number."""
    by_name = signal.Signals.__members__
    by_number = {str(found.value): found for found in by_name.values()}
    word = given.name if isinstance(given, signal.Signals) else str(given).strip().upper()
    found = by_name.get(word) or by_name.get(f"SIG{word}") or by_number.get(word)
    if found is None:
        raise ConfigError(unknown("signal", given, by_name))
    return found
