"""A checkpoint that holds our value types loads, whichever release saved it. The stored folders never change."""

import io
import pickle
from pathlib import Path

import pytest

from resultbus.listeners import MetricSelection
from resultbus.policies import Replay, Stop, Tuning
from resultbus.trackers import ConfigError, MetricsLogged, RunEnded
from resultbus.training import Checkpoint, CheckpointError, History, RunConfig, restore
from resultbus.training.checkpoints import unpickling
from support import ROOT, run_python

RELEASES = ["83f6234", "578b7ec"]


class Holder:
    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("item", ["plain", pytest.param("with_tensor", marks=pytest.mark.heavy)])
def test_each_value_comes_back(release, item):
    restore(ROOT / f"tests/fixtures/values-{release}", trust=True, **{item: (holder := Holder())})
    values, stop = holder.state, holder.state["stop"]

    assert (values["best"].step, values["best"].value) == (2, 0.5)
    assert (type(stop), stop.step, stop.reason) == (Stop, 3, "max_steps")
    assert values["checkpoint"] == Checkpoint(2, Path("/project/run/checkpoints/step-00000002"), {"loss": 0.5})
    logged = [(event.step, event.metrics) for event in values["events"] if type(event) is MetricsLogged]
    assert logged == [(1, {"loss": 1.5}), (2, {"loss": 0.5}), (3, {"loss": 1.5})]
    assert (type(values["events"][-1]), values["events"][-1].status) == (RunEnded, "finished")
    assert (type(values["history"]), values["history"].step(2), values["history"].updates) == (History, True, 3)
    assert values["selection"] == MetricSelection("loss", mode="min", smooth={"ema": 0.5})
    assert values["section"].build().width == 3
    assert (type(values["config"]), values["config"].checkpoints.pending) == (RunConfig, 2)
    assert (type(values["error"]), str(values["error"])) == (ConfigError, str(ConfigError("is wrong", "stop", 0)))
    assert (type(values["replay"]), values["replay"].stoppers[0].stop) == (Replay, stop)
    assert (type(values["tuning"]), values["tuning"].runs) == (Tuning, 8)


@pytest.mark.parametrize("release", RELEASES)
def test_only_a_section_needs_trust_since_it_imports_what_it_names(release):
    with pytest.raises(CheckpointError, match=r"holds resultbus[\w.]+\.Section, and loading"):
        restore(ROOT / f"tests/fixtures/values-{release}", plain=Holder())


@pytest.mark.parametrize("release", RELEASES)
def test_it_loads_in_a_process_that_has_imported_nothing_else(release):
    script = f"""
        import resultbus

        class Holder:
            state_dict = dict
            def load_state_dict(self, state):
                print(type(state["tuning"]).__name__)

        resultbus.restore({str(ROOT / f"tests/fixtures/values-{release}")!r}, trust=True, plain=Holder())
    """
    assert run_python(script).stdout.strip() == "Tuning"


@pytest.mark.parametrize(
    "path",
    [
        "listeners.series.Point",
        "listeners.selection.MetricSelection",
        "policies.base.Stop",
        "trackers.events.FrozenDict",
        "training.checkpoints.store.Checkpoint",
        "training.config.sections.Section",
    ],
)
def test_what_frameworks_pickle_among_their_hparams_stays_where_plain_pickle_finds_it(path):
    module, _, name = f"resultbus.{path}".rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_only_our_own_classes_are_looked_for():
    with pytest.raises(ModuleNotFoundError):
        unpickling.load(io.BytesIO(b"cthe_users_module\nStop\n."))
    with pytest.raises(CheckpointError, match="holds a Unknown"):
        unpickling.load(io.BytesIO(b"cresultbus.gone\nUnknown\n."))


def test_a_checkpoint_that_was_still_in_its_bucket_when_578b7ec_pickled_it():
    inner = pickle.dumps(Checkpoint(2, Path("run/checkpoints/step-00000002"), {}), protocol=2)[2:-1]
    stored = b"\x80\x02cresultbus.training.checkpoints.in_bucket\n_fetched_on_demand\n" + inner + b"\x85R."
    assert unpickling.load(io.BytesIO(stored)) == Checkpoint(2, Path("run/checkpoints/step-00000002"), {})
