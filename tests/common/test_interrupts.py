"""Holding signals back. tests/training/test_interrupts.py has what that means for a run."""

import signal
import threading
import time

import pytest

from resultbus.common import interrupts
from resultbus.common.interrupts import uninterrupted
from support import train, wait_for

INT, TERM = signal.SIGINT, signal.SIGTERM


@pytest.fixture
def heard():
    """What the script's own handlers have got."""
    numbers = []
    previous = {each: signal.signal(each, lambda number, frame: numbers.append(number)) for each in (INT, TERM)}
    yield numbers
    for number, handler in previous.items():
        signal.signal(number, handler)


def press():
    signal.raise_signal(INT)


def test_the_scripts_handlers_get_each_signal_once_when_the_outermost_section_ends(heard, monkeypatch):
    monkeypatch.setattr(interrupts, "_LONGEST_HOLD_SECONDS", 0.2)
    with uninterrupted:
        with uninterrupted:
            signal.raise_signal(TERM)
            press()
        assert heard == []
    time.sleep(0.4)
    assert heard == [TERM, INT]


def test_a_second_one_does_not_wait(heard):
    with uninterrupted:
        press()
        press()
        assert heard == [INT, INT]
    assert heard == [INT, INT]


def test_one_that_has_waited_too_long_goes_through_and_the_next_waits_again(heard, monkeypatch):
    monkeypatch.setattr(interrupts, "_LONGEST_HOLD_SECONDS", 0.01)
    with uninterrupted:
        press()
        wait_for(lambda: heard)
        monkeypatch.setattr(interrupts, "_LONGEST_HOLD_SECONDS", 5)
        press()
        assert heard == [INT]
    assert heard == [INT, INT]


def test_a_handler_that_calls_the_one_before_it_reaches_that_once(heard):
    with uninterrupted:
        earlier = signal.getsignal(INT)
    signal.signal(INT, lambda *arguments: heard.append("new") or earlier(*arguments))
    with uninterrupted:
        press()
        assert heard == []
    assert heard == ["new", INT]


def test_the_script_has_its_own_handlers_again_when_the_run_has_ended(heard):
    own = signal.getsignal(INT), signal.getsignal(TERM)
    train([2, 1], stop={"type": "preemption", "signals": ["SIGINT"]})
    assert (signal.getsignal(INT), signal.getsignal(TERM)) == own


def test_it_is_passed_on_also_if_the_block_raises(heard):
    def fail():
        with uninterrupted:
            press()
            raise ValueError("inside")

    with pytest.raises(ValueError, match="inside"):
        fail()
    assert heard == [signal.SIGINT]


@pytest.mark.parametrize("action", [signal.SIG_IGN, signal.SIG_DFL])
def test_a_signal_without_a_handler_is_left_alone(heard, action):
    signal.signal(signal.SIGINT, action)
    with uninterrupted:
        assert signal.getsignal(signal.SIGINT) == action


def test_a_handler_that_is_installed_inside_stays(heard):
    with uninterrupted:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN


def test_another_thread_holds_nothing_back(heard):
    is_inside, may_leave = threading.Event(), threading.Event()

    def work():
        with uninterrupted:
            is_inside.set()
            may_leave.wait()

    thread = threading.Thread(target=work)
    thread.start()
    is_inside.wait()
    press()
    assert heard == [signal.SIGINT]
    may_leave.set()
    thread.join()
