"""Holding Ctrl-C back. tests/training/test_interrupts.py has what that means for a run."""

import signal
import threading
import time

import pytest

from resultbus.common import interrupts
from resultbus.common.interrupts import Uninterrupted


@pytest.fixture
def heard():
    """What the script's own handler has got."""
    numbers = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGINT, previous)


def press():
    signal.raise_signal(signal.SIGINT)


def test_the_scripts_handler_gets_it_once_when_the_outermost_block_ends(heard, monkeypatch):
    monkeypatch.setattr(interrupts, "_LONGEST_HOLD_SECONDS", 0.2)
    handler = signal.getsignal(signal.SIGINT)
    with Uninterrupted():
        with Uninterrupted():
            press()
        assert heard == []
    time.sleep(0.4)
    assert (heard, signal.getsignal(signal.SIGINT)) == ([signal.SIGINT], handler)


def test_a_second_one_does_not_wait(heard):
    with Uninterrupted():
        press()
        press()
        assert heard == [signal.SIGINT]
    assert heard == [signal.SIGINT]


def test_it_is_passed_on_also_if_the_block_raises(heard):
    def fail():
        with Uninterrupted():
            press()
            raise ValueError("inside")

    with pytest.raises(ValueError, match="inside"):
        fail()
    assert heard == [signal.SIGINT]


@pytest.mark.parametrize("action", [signal.SIG_IGN, signal.SIG_DFL])
def test_a_signal_without_a_handler_is_left_alone(heard, action):
    signal.signal(signal.SIGINT, action)
    with Uninterrupted():
        assert signal.getsignal(signal.SIGINT) == action


def test_a_handler_that_is_installed_inside_stays(heard):
    with Uninterrupted():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN


def test_another_thread_holds_nothing_back(heard):
    is_inside, may_leave = threading.Event(), threading.Event()

    def work():
        with Uninterrupted():
            is_inside.set()
            may_leave.wait()

    thread = threading.Thread(target=work)
    thread.start()
    is_inside.wait()
    press()
    assert heard == [signal.SIGINT]
    may_leave.set()
    thread.join()
