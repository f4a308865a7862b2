"""torchrun for a job that is requeued: ``python -m resultbus.training.torchrun`` takes the same arguments.

torchrun itself dies of SIGUSR1, gives its workers 30 seconds after SIGTERM, and exits 1 whatever their status was. This
passes the signals on to the workers, waits for them, and exits 75 if one of them does.
"""

import os
import signal
from collections.abc import Callable
from typing import Any

from ..common.process import PASSES_SIGNALS_ON
from ..listeners.loggers.patching import intercept
from .frameworks.finding import import_framework

_REQUEUE_STATUS = 75
_WARNING_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class _Launch:
    """Joins in each time that torchrun's agent looks at its workers, which it does several times a second."""

    def __init__(self) -> None:
        self.asks_for_requeue = False
        self._unsent: list[int] = []

    def note_signal(self, number: int, frame: object) -> None:
        self._unsent.append(number)

    def monitor(self, look: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        agent = args[0]
        for number in (signal.SIGTERM, *_WARNING_SIGNALS):  # The agent installs its own whenever it starts workers.
            signal.signal(number, self.note_signal)
        is_ending = bool(self._unsent)
        while self._unsent:
            number = self._unsent.pop(0)
            for worker in agent._pcontext.subprocess_handlers.values():
                worker.proc.send_signal(number)  # It does nothing to a worker that has exited.
        result = look(*args, **kwargs)
        self.asks_for_requeue |= any(failure.exitcode == _REQUEUE_STATUS for failure in result.failures.values())
        if is_ending or self.asks_for_requeue:
            agent._remaining_restarts = 0  # New workers would know nothing of the warning, and train until the kill.
        return result


def _main() -> None:
    launch = _Launch()
    for number in _WARNING_SIGNALS:
        signal.signal(number, launch.note_signal)
    os.environ[PASSES_SIGNALS_ON] = "1"
    elastic = import_framework("torch.distributed.elastic.agent.server.local_elastic_agent")
    intercept(elastic.LocalElasticAgent, "_monitor_workers", launch.monitor)
    try:
        import_framework("torch.distributed.run").main()
    except Exception:
        if launch.asks_for_requeue:
            raise SystemExit(_REQUEUE_STATUS) from None
        raise


if __name__ == "__main__":
    _main()
