import sys
from pathlib import Path

import pytest

from resultbus.trackers import (
    ConfigError,
    CSVTracker,
    MemoryTracker,
    MissingExtraError,
    MultiTracker,
    TensorBoardTracker,
    make_tracker,
)
from support import run_python, train

PLUGIN = """
from resultbus.policies import CheckpointKeeper, CheckpointSchedule, Stop, Stopper
from resultbus.listeners import ResultListenerAdapter
from resultbus.trackers import MetricsLogged, ResultTracker

class Counting(ResultTracker):
    def __init__(self, start=0):
        super().__init__()
        self.count = start

    def write(self, event):
        self.count += isinstance(event, MetricsLogged)

class Odd(CheckpointSchedule):
    def __call__(self, step):
        return step % 2 == 1

class Everything(CheckpointKeeper):
    def __call__(self, steps):
        yield from steps

class Below(Stopper):
    def __init__(self, result_tracker, metric_selection, value):
        self.listener = ResultListenerAdapter(result_tracker, metric_selection)
        self.value = value

    def __call__(self, step=None):
        return Stop(step, "below", "low enough") if (self.listener.best or 9) < self.value else None
"""
ENTRY_POINTS = """
[resultbus.trackers]
tally = acme:Counting
broken = acme_is_missing:Tracker
[resultbus.schedules]
odd = acme:Odd
[resultbus.keepers]
everything = acme:Everything
[resultbus.stoppers]
below = acme:Below
"""


@pytest.fixture
def installed_plugin(monkeypatch):
    Path("site/acme-1.dist-info").mkdir(parents=True)
    Path("site/acme.py").write_text(PLUGIN)
    Path("site/acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    Path("site/acme-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(Path("site").absolute())
    yield
    sys.modules.pop("acme", None)


@pytest.mark.parametrize(
    "name", ["tensorboard", "TensorBoard", "tensor_board", "TensorBoardTracker", TensorBoardTracker]
)
def test_a_name_in_any_spelling(name):
    assert type(make_tracker(name)) is type(make_tracker({"type": name})) is TensorBoardTracker


def test_a_list_gives_one_tracker_and_building_it_writes_nothing():
    memory = MemoryTracker()
    tracker = make_tracker([memory, {"type": "csv", "path": "out/m.csv"}, "tensorboard"])
    assert isinstance(tracker, MultiTracker)
    assert tracker.trackers[0] is memory is make_tracker(memory)
    assert [type(member) for member in tracker.trackers[1:]] == [CSVTracker, TensorBoardTracker]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("tensorbord", "unknown tracker 'tensorbord'; did you mean 'tensorboard'?"),
        (["memory", {"type": "mlfow"}], "1.type: unknown tracker 'mlfow'; did you mean 'mlflow'?"),
        ({"type": "tensorboard", "logdir": "x"}, "logdir: unknown setting 'logdir'; did you mean 'log_dir'?"),
        ({"type": "console", "interval": -1}, "interval: a duration must be positive and finite, got -1"),
        ({"typ": "csv"}, "typ: unknown setting 'typ'; did you mean 'type'?"),
        ({"type": "tensorboard", "log_dir": "gs://bucket/tb"}, "log_dir: expected a local path"),
        ({"type": "csv", "path": "<autoindex>.csv"}, "path: <autoindex> works only in a run's `dir`"),
        ({"path": "x"}, "a tracker needs the key 'type' or 'classpath'"),
        ({"type": "csv", "classpath": "a.B"}, "not both"),
        ({"classpath": "no.such.Thing"}, "classpath: cannot import 'no.such.Thing'"),
        ({"classpath": "pathlib.Path"}, "not a subclass of ResultTracker"),
        (["csv", {"type": "CSV"}], "1: repeats entry 0"),
        (None, "expected the name of a tracker, got None"),
    ],
)
def test_a_bad_config_names_the_place_and_the_nearest_spelling(config, message):
    with pytest.raises(ConfigError) as error:
        make_tracker(config)
    assert message in str(error.value)


@pytest.mark.parametrize("entry", [{"type": "tally"}, {"classpath": "acme.Counting"}, {"classpath": "acme:Counting"}])
def test_a_backend_plugs_in_by_entry_point_or_classpath(installed_plugin, entry):
    with make_tracker(entry | {"start": 10}) as tracker:
        tracker.log_metrics({"a": 1})
    assert tracker.count == 11


@pytest.mark.parametrize("stopper", [{"type": "below"}, {"classpath": "acme.Below"}])
def test_policies_plug_in_and_get_the_runs_tracker_and_monitor(installed_plugin, stopper):
    run, _ = train([5, 4, 3, 2, 1], stop=stopper | {"value": 2.5}, checkpoints={"save": "odd", "keep": "everything"})
    assert (run.stop.step, run.stop.reason) == (4, "below")
    assert [checkpoint.step for checkpoint in run.checkpoints] == [1, 3, 4]


def test_a_plugin_is_imported_only_when_named_and_is_suggested_like_a_built_in(installed_plugin):
    with pytest.raises(ConfigError, match="did you mean 'tally'"):
        make_tracker("taly")
    assert "acme" not in sys.modules
    with pytest.raises(ConfigError, match="No module named 'acme_is_missing'"):
        make_tracker("broken")


@pytest.mark.parametrize(("extra", "package"), [("mlflow", "mlflow"), ("tensorboard", "google_crc32c")])
def test_a_missing_extra_gives_the_install_command_and_leaves_no_folder(extra, package):
    script = f"""
        import sys
        sys.modules["{package}"] = None
        from resultbus.training import start
        start({{"trackers": "{extra}"}})
    """
    last_line = run_python(script, returncode=1).stderr.splitlines()[-1]
    assert MissingExtraError.__name__ in last_line
    assert f'pip install "resultbus[{extra}]"' in last_line
    assert list(Path().iterdir()) == []
