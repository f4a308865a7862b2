"""The signal bus: blinker's routing, with the guarantees that saving and stopping depend on."""

# A subscription's state is the bus's business, and no user's.
# pyright: reportPrivateUsage=false

import inspect
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from blinker import Signal

from ..common.errors import FailureReporter
from .events import Event

E = TypeVar("E", bound=Event)


class Subscription:
    """A receiver's place on a bus. It ends on `unsubscribe()`, when it is called, or at the end of a `with` block."""

    def __init__(self, receiver: Callable[[Any], object], number: int, remove: Callable[["Subscription"], None]):
        self._number = number
        self._is_active = True
        self._receiver = receiver
        self._remove = remove
        self._report = FailureReporter(f"the receiver {getattr(receiver, '__qualname__', type(receiver).__name__)}")

    def unsubscribe(self) -> None:
        """Stop at once, even for an event that is being delivered. Repeating it is harmless."""
        self._is_active = False
        self._remove(self)

    __call__ = unsubscribe

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.unsubscribe()


class Bus:
    """Carries one tracker's events to its receivers.

    - Receivers run in the order in which they subscribed, on the publishing thread, and stay until they are removed.
    - All of them have run when the log call returns, unless it is made from inside a receiver: that event is
      delivered after the current one, so every receiver sees the same order.
    - A receiver that raises is reported, and disturbs neither the publisher nor another receiver.
    - Ctrl-C waits up to a second for the receivers. If it then interrupts one, the later ones still hear the event.
    - Any thread may log and subscribe. Events are delivered one at a time.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Internal. Held while an event is written and delivered."""
        self.queue: deque[Event] = deque()
        """Internal. The events that have their place in the order, and that the receivers have yet to hear."""
        self.has_receivers = False
        """Internal. Whether anybody has ever subscribed. To most backends nobody does."""
        self._signal = Signal()
        self._numbers = itertools.count()
        self._routes: dict[type[Event], list[Subscription]] = {}
        self._is_delivering = False

    def subscribe(self, receiver: Callable[[E], object], event_type: type[E] = Event) -> Subscription:
        """Call `receiver` with each later event that is an instance of `event_type`."""
        if not callable(receiver) or inspect.iscoroutinefunction(receiver):
            raise TypeError(f"a receiver must be a plain (not async) function of one event, got {receiver!r}")
        if Event not in getattr(event_type, "__mro__", ()):
            raise TypeError(f"event_type must be an event class such as MetricsLogged, got {event_type!r}")
        with self.lock:
            subscription = Subscription(receiver, next(self._numbers), self._remove)
            self._signal.connect(subscription, sender=event_type, weak=False)
            self.has_receivers = True
            self._routes = {}
        return subscription

    def publish(self, event: Event) -> None:
        """Internal. Deliver `event`. This writes it to no backend; a tracker's `emit` does both."""
        with self.lock:
            self.queue.append(event)
            self.deliver()

    def deliver(self) -> None:
        """Internal. Have the `queue` heard, unless that is under way. The caller holds the lock."""
        if self._is_delivering:
            return
        interruption: BaseException | None = None
        try:
            self._is_delivering = True
            while self.queue:
                event = self.queue.popleft()
                route = self._routes.get(type(event))
                for subscription in self._route(type(event)) if route is None else route:
                    try:
                        if subscription._is_active:
                            subscription._receiver(event)
                    except Exception as error:
                        subscription._report(error)
                    except BaseException as error:  # The later receivers go first, so that all agree on the log.
                        interruption = error
        finally:
            self._is_delivering = False
        if interruption is not None:
            raise interruption

    def _route(self, event_type: type[Event]) -> list[Subscription]:
        # blinker's order is arbitrary and its lookup costs microseconds, so each route is sorted once and kept.
        found = (receiver for base in event_type.__mro__ for receiver in self._signal.receivers_for(base))
        route = sorted(cast("list[Subscription]", found), key=lambda subscription: subscription._number)
        self._routes[event_type] = route
        return route

    def _remove(self, subscription: Subscription) -> None:
        with self.lock:
            self._signal.disconnect(subscription)
            self._routes = {}
