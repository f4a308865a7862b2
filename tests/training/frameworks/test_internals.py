"""What the callbacks use where a framework has no extension point."""

import functools
import pickle

import pytest

from resultbus.trackers import ConfigError
from resultbus.training.frameworks.internals import require_internals, variables_of_caller, wrap_method


class Base:
    def __init__(self):
        self._epoch = 3


class Trainer(Base):
    def evaluate(self):
        return self._epoch


def plain_train(callback, rounds=2):
    callbacks = [callback]
    return callbacks[0]()


@functools.wraps(plain_train)
def train(*args):
    return plain_train(*args)


def test_attributes_parameters_and_variables_are_found_and_each_missing_one_is_named():
    require_internals("keras", {Trainer: "evaluate _epoch", train: "rounds callbacks"})
    with pytest.raises(ConfigError, match="keras has no _step in Trainer, and no hooks in plain_train, which"):
        require_internals("keras", {Trainer: "evaluate _step", train: "hooks"})


def test_a_callback_sees_the_variables_of_the_call_that_it_is_in():
    assert train(lambda: variables_of_caller(train), 7)["rounds"] == 7
    assert variables_of_caller(train) == {}


def test_a_wrapped_method_reaches_no_other_object_and_no_pickle_and_is_undone_in_any_order():
    trainer = Trainer()
    undo_first = wrap_method(trainer, "evaluate", lambda method, *_: method() + 10)
    undo_second = wrap_method(trainer, "evaluate", lambda method, *_: method() + 100)
    copy = pickle.loads(pickle.dumps(trainer))
    copy._epoch = 4
    assert (trainer.evaluate(), Trainer().evaluate(), copy.evaluate()) == (113, 3, 4)
    undo_first()
    assert trainer.evaluate() == 103
    undo_second()
    assert trainer.evaluate() == 3
