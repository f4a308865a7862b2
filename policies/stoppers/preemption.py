"""Stopping when the scheduler asks for the machine back."""

import signal
from contextlib import suppress
from typing import Any

from ...common import process
from ...common.errors import ConfigError, located, warn
from ...common.interrupts import handler_of
from ...common.process import kills_torchrun, read_signal
from ...common.settings.checks import Cadence, Count, as_list, checked
from ..base import Stop, Until
from .gate import GatedStopper

# Windows has no SIGUSR1.
_DEFAULT_SIGNALS = tuple(name for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))


class Preemption(GatedStopper):
    """Gives a resumable stop once one of `signals` has come: names such as ``SIGUSR1`` or ``USR1``, or numbers.

    It takes the signals over when its run starts, in a `with` block, or else at the first question. It puts the
    earlier handlers back when the run or the block ends, or on :meth:`detach`. Only the main thread can.
    """

    @checked
    def __init__(
        self, signals: Any = _DEFAULT_SIGNALS, *, min_steps: Count = 0, check_every: Cadence | None = None
    ) -> None:
        super().__init__(min_steps, check_every)
        with located("signals"):
            self.signals = tuple(dict.fromkeys(map(read_signal, as_list(signals))))
            if not self.signals:
                raise ConfigError("names no signal")
            uncatchable = [number.name for number in self.signals if number.name in ("SIGKILL", "SIGSTOP")]
            if uncatchable:
                raise ConfigError(f"no program can catch {uncatchable[0]}")
        self._received: signal.Signals | None = None
        self._earlier: dict[signal.Signals, Any] = {}
        self._listening_pid: int | None = None

    def listen(self) -> None:
        """Take the signals over, or take them back from a library that has installed its own handlers since."""
        if self._listening_pid == process.pid:
            with suppress(ValueError):  # Not the main thread, where no library can have taken them.
                for number in self._earlier:
                    signal.signal(number, self._on_signal)
            return
        if self._listening_pid is None:
            self._earlier = {}
            for number in filter(kills_torchrun, self.signals):
                warn(
                    f"{number.name} would kill torchrun and not reach this run, which would then not be saved; "
                    "launch with `python -m resultbus.training.torchrun`, or leave it out of the stopper's `signals`"
                )
        self._listening_pid = process.pid
        for number in self.signals:
            try:
                earlier = handler_of(number)
                signal.signal(number, self._on_signal)
            except (ValueError, OSError) as error:
                self.detach()
                raise ConfigError(f"the preemption stopper cannot catch {number.name}: {error}") from None
            if earlier != self._on_signal:
                # None stands for a handler that was not set from Python, and cannot be put back.
                self._earlier.setdefault(number, signal.SIG_DFL if earlier is None else earlier)

    def detach(self) -> None:
        """Put the earlier handlers back, where nobody has replaced ours."""
        self._listening_pid = None
        with suppress(ValueError):  # Not the main thread. The next signal does it.
            for number, earlier in self._earlier.items():
                if handler_of(number) == self._on_signal:
                    signal.signal(number, earlier)

    def __enter__(self) -> "Preemption":
        self.listen()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.detach()

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        if not self._earlier:
            self.listen()
        if self._received is None:
            return None
        return Stop(step, "preemption", f"The job has received {self._received.name}.", resumable=True)

    def _on_signal(self, number: int, frame: object) -> None:
        if process.pid == self._listening_pid:
            self._received = self._received or signal.Signals(number)
        # A forked worker must outlive a warning to the whole job. But SIGTERM is also how its own pool ends it.
        elif self._listening_pid is None or number == signal.SIGTERM:
            signal.signal(number, self._earlier[signal.Signals(number)])
            signal.raise_signal(number)
