import gc
import sys
import threading

import pytest

from resultbus.trackers import Event, MemoryTracker, MetricsLogged, ParamsLogged, RunStarted


@pytest.fixture
def tracker():
    with MemoryTracker() as tracker:
        yield tracker


def test_receivers_run_in_subscription_order_whatever_their_event_type(tracker):
    order = []
    for number in range(40):
        tracker.bus.subscribe(lambda _, n=number: order.append(n), event_type=[Event, MetricsLogged][number % 2])
    gc.collect()  # Nothing else refers to the lambdas.
    tracker.log_metrics({"a": 1})
    assert order == list(range(40))


def test_a_receiver_hears_only_its_event_type(tracker):
    heard = []
    tracker.bus.subscribe(heard.append, event_type=ParamsLogged)
    tracker.log_metrics({"a": 1})
    tracker.log_params({"b": 2})
    assert [event.params for event in heard] == [{"b": 2}]


@pytest.mark.parametrize("end", [lambda h: h.unsubscribe(), lambda h: h(), lambda h: h.__exit__()])
def test_a_handle_ends_only_its_own_subscription(tracker, end):
    heard = []
    first, _second = tracker.bus.subscribe(heard.append), tracker.bus.subscribe(heard.append)
    tracker.log_metrics({"a": 1})
    end(first)
    end(first)
    tracker.log_metrics({"a": 2})
    assert [event.metrics["a"] for event in heard] == [1, 1, 2]


def test_unsubscribing_during_delivery_acts_at_once_and_subscribing_from_the_next_event(tracker):
    removed, added = [], []
    with tracker.bus.subscribe(lambda _: (doomed(), tracker.bus.subscribe(added.append))):
        doomed = tracker.bus.subscribe(removed.append)
        tracker.log_metrics({"a": 1})
    tracker.log_metrics({"a": 2})
    assert removed == []
    assert [event.metrics["a"] for event in added] == [2]


def test_an_event_sent_by_a_receiver_comes_after_the_current_one(tracker):
    heard = []
    tracker.bus.subscribe(lambda e: "a" in e.metrics and tracker.log_metrics({"derived": 2}), MetricsLogged)
    tracker.bus.subscribe(heard.append, MetricsLogged)
    tracker.log_metrics({"a": 1})
    assert [list(event.metrics) for event in heard] == [["a"], ["derived"]]
    assert tracker.events[1:] == heard


def test_a_receiver_that_raises_is_reported_once_and_disturbs_nobody(tracker, reports):
    heard = []

    def broken(event):
        raise KeyError("oops")

    with tracker.bus.subscribe(broken):
        tracker.bus.subscribe(heard.append)
        tracker.log_metrics({"a": 1})
        tracker.log_metrics({"a": 2})
    assert len(heard) == 2
    (message,) = reports()
    assert "broken" in message
    assert "KeyError: 'oops'" in message


def test_ctrl_c_in_a_receiver_reaches_the_loop_and_the_bus_works_on(tracker):
    def interrupt(event):
        raise KeyboardInterrupt

    with tracker.bus.subscribe(interrupt), pytest.raises(KeyboardInterrupt):
        tracker.log_metrics({"a": 1})
    heard = []
    tracker.bus.subscribe(heard.append)
    tracker.log_metrics({"a": 2})
    assert len(heard) == 1
    assert tracker.history("a") == [(1, 1), (2, 2)]


def test_two_trackers_never_hear_each_other(tracker):
    heard = []
    tracker.bus.subscribe(heard.append)
    with MemoryTracker() as other:
        other.log_metrics({"a": 1})
    assert heard == []


def test_threads_that_log_and_subscribe_lose_nothing_and_agree_on_the_order():
    tracker, heard, late = MemoryTracker(), [], []
    tracker.bus.subscribe(heard.append)

    def work(key):
        for step in range(1, 501):
            own = []
            with tracker.bus.subscribe(own.append, MetricsLogged):
                tracker.log_metrics({key: step})
            if not any(event.metrics.get(key) == step for event in own):
                late.append(step)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=work, args=(key,)) for key in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert late == []
    assert heard == tracker.events
    assert [type(event) for event in heard] == [RunStarted] + [MetricsLogged] * 2000


def test_what_could_never_be_delivered_is_refused(tracker):
    async def receiver(event):
        pass

    with pytest.raises(TypeError, match="async"):
        tracker.bus.subscribe(receiver)
    with pytest.raises(TypeError, match="event class"):
        tracker.bus.subscribe(print, event_type="metrics")
