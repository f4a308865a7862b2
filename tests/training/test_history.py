import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resultbus.trackers import InvalidValueError
from resultbus.training import History, start


def test_it_says_to_update_after_each_so_many_batches():
    history = History()
    assert [history.step(3) for _ in range(7)] == [False, False, True, False, False, True, False]
    assert (history.batches, history.updates) == (7, 2)
    assert history.num_training_steps(10**18, 3) == (10**18 + 1) // 3


@given(st.lists(st.integers(1, 6)), st.integers(0, 20), st.integers(1, 6))
def test_the_number_of_updates_is_that_of_stepping_on(past, num_batches, accumulation):
    history = History()
    for earlier in past:
        history.step(earlier)
    ahead = copy.copy(history)
    assert history.num_training_steps(num_batches, accumulation) == sum(
        ahead.step(accumulation) for _ in range(num_batches)
    )


def test_it_survives_a_resume_in_the_middle_of_an_accumulation():
    updates = []
    for epochs in (1, 3):
        with start({"dir": "run", "resume": True, "trackers": []}) as run:
            run.register(history=(history := History()))
            for _ in run.steps(epochs):
                updates += [history.batches for _ in range(5) if history.step(4)]
    assert updates == [4, 8, 12]


@pytest.mark.parametrize("accumulation", [0, -1, 1.5, True, "2"])
def test_a_bad_number_is_refused_and_counts_nothing(accumulation):
    history = History()
    with pytest.raises(InvalidValueError, match="gradient_accumulation"):
        history.step(accumulation)
    assert history.batches == 0
