"""A framework that a package adds by entry point gets all that the built-in ones get, from the driver alone."""

import importlib
from pathlib import Path

import pytest

from resultbus.policies import replay
from resultbus.trackers import ConfigError
from resultbus.training import CheckpointError, start
from resultbus.training.frameworks.finding import import_framework
from support import LOSS, kept

PLUGIN = """
class Callback:
    def __init__(self, driver):
        self.driver, self.weights = driver, 0

    def load(self, folder):
        self.weights = int((folder / "weights").read_text())

    def fit(self, losses, fails_at=None):
        self.driver.register(lambda folder: (folder / "weights").write_text(str(self.weights)), self.load)
        if folder := self.driver.resume_path():
            self.load(folder)
        if self.driver.begin(self.weights, "nothing"):
            for self.weights in range(self.weights + 1, len(losses) + 1):
                if self.weights == fails_at:
                    return self.driver.abandon()
                self.driver.log({"loss": losses[self.weights - 1], "note": "text"}, self.weights)
                if self.driver.decide(self.weights):
                    break
            self.driver.end()
"""
CONFIG = {
    "dir": "run",
    "resume": True,
    "trackers": [],
    "monitor": LOSS,
    "stop": {"type": "early_stopping", "patience": 2},
}


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    Path("site/toy-1.dist-info").mkdir(parents=True)
    Path("site/toy_framework.py").write_text(PLUGIN)
    Path("site/toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    entries = "[resultbus.frameworks]\nToy = toy_framework:Callback\nbroken = no_such_module:Callback\n"
    Path("site/toy-1.dist-info/entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(Path("site").absolute())


def test_it_saves_resumes_stops_and_restores():
    losses = [5, 3, 4, 2, 6, 7, 0]
    with start(CONFIG) as run:
        run.callback("toy").fit(losses, fails_at=4)
    with start(CONFIG) as run:
        callback = run.callback("TOY")
        callback.fit(losses)
    assert (run.resumed_step, run.stop.step, kept(run), callback.weights) == (2, 6, [4, 6], 6)
    assert (run.restore("best").step, callback.weights) == (4, 4)
    replayed = replay("run", **run.config)
    assert (replayed.stop, replayed.kept_checkpoints) == (run.stop, [4, 6])


def test_the_end_of_a_fit_stays_saved_in_a_replay_after_the_run_has_trained_on():
    config = CONFIG | {"stop": [], "checkpoints": {"keep": {"type": "last", "keep": 9}}}
    for losses in ([1, 2, 3], [1, 2, 3, 4, 5]):
        with start(config) as run:
            run.callback("toy").fit(losses)
    assert replay("run", **run.config).kept_checkpoints == kept(run) == [1, 3, 5]


@pytest.mark.parametrize(
    ("name", "message"),
    [("tyo", "unknown framework 'tyo'; did you mean 'toy'"), ("broken", "cannot import 'no_such_mod")],
)
def test_a_name_that_gives_no_callback_is_refused(name, message):
    with start({"trackers": []}) as run, pytest.raises(ConfigError, match=message):
        run.callback(name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "pip install needy$"),
        ("import its_backend", "'its_backend'.*Its own import fails$"),
        ("int.gone", "'gone'.*Its own import fails$"),
    ],
)
def test_only_a_framework_that_is_missing_gets_the_advice_to_install_it(source, message):
    if source:
        Path("site/needy.py").write_text(source)
        importlib.invalidate_caches()
    with pytest.raises(ImportError, match=message):
        import_framework("needy")


def test_a_fit_that_fails_gets_no_warning_about_the_metric_that_it_never_reached(recwarn):
    with pytest.raises(ZeroDivisionError), start(CONFIG) as run:
        run.callback("toy").fit([1 / 0])
    assert not recwarn.list


def test_steps_that_jump_are_saved_once_per_interval_and_a_replay_agrees():
    checkpoints = {"save": {"type": "every", "frequency": 5}, "keep": {"type": "last", "keep": 9}}
    with start(CONFIG | {"checkpoints": checkpoints}) as run:
        driver = run.callback("toy").driver
        driver.register(lambda folder: (folder / "weights").touch(), print)
        driver.begin(0, "nothing")
        for step in range(2, 24, 2):
            driver.log({"loss": -step}, step)
            driver.decide(step)
        driver.end()
    assert kept(run) == replay("run", **run.config).kept_checkpoints == [6, 10, 16, 20, 22]


def test_a_save_that_has_written_nothing_is_not_committed():
    with start(CONFIG) as run:
        driver = run.callback("toy").driver
        driver.register(print, print)
        driver.begin(0, "nothing")
        driver.log({"loss": 1}, 1)
        with pytest.raises(CheckpointError, match="had written nothing when its save returned"):
            driver.decide(1)
        assert kept(run) == []
        driver.register(lambda folder: (folder / "weights").touch(), print)
        driver.end()
