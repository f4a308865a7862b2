"""Whatever we write, we can read."""

import math
import struct
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from resultbus import read_metrics, start
from resultbus.listeners import read_log
from resultbus.listeners.logs.base import MAX_KEYS, MAX_LINE
from resultbus.trackers import MemoryTracker, MultiTracker, ParamsLogged, make_tracker
from support import readers
from support.logs import append, poller, series

pytestmark = [pytest.mark.heavy, pytest.mark.disk]

PLACES = {"journal": "path", "csv": "path", "tensorboard": "log_dir"}
WORDS = [
    *"\0\n\r\t \"',;|#=/\\\ufeff\x85\x1a\ud800",
    *["\r\n", "\0" * 5, "step", "time", "key", "1,5", "1.234", "nan", "# ", "epoch,loss\n", "https://a:b@c/"],
    *["\n1798193124.5,metric,1,,a,1,\r\n", '{"step": 1}\n', '"resultbus-journal"'],
]
texts = st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=4).map("".join)
params = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
values = st.floats(width=32) | st.sampled_from([1.125, 0.5])
calls = st.lists(st.tuples(texts.filter(bool), values, st.integers(-(2**63), 2**63 - 1).filter(bool)), max_size=4)


def written(folder, log):
    """The three logs of the calls that `log` makes, and what the bus carried."""
    memory, paths = MemoryTracker(), {kind: Path(folder, kind) for kind in PLACES}
    backends = [make_tracker({"type": kind, PLACES[kind]: path}) for kind, path in paths.items()]
    with MultiTracker([memory, *backends]) as tracker:
        log(tracker)
    return paths, readers.from_events(memory.events)


def bits(logged):
    """Comparable, also with NaN."""
    return {
        key: [(step, None if math.isnan(value) else struct.pack("d", value)) for step, value in points]
        for key, points in logged.items()
    }


def param_keys(path):
    return {key for event in read_log(path) if type(event) is ParamsLogged for key in event.params}


@settings(max_examples=settings().max_examples // 2)
@given(st.dictionaries(texts, params, max_size=3), calls, texts)
@example({"a": "1,5", "b": 1.5, "big": 10**5000}, [("a\0b", 1.125, 2**53 + 1), ("a\\x00b", 1, 1), (" a\r", 2, 1)], "")
def test_any_keys_and_params(tmp_path_factory, settings, logged, name):
    def log(tracker):
        tracker.start_run(name)
        tracker.log_params(settings)
        for key, value, step in logged:
            tracker.log_metrics({key: value}, step)
        tracker.log_metrics({"last": 1}, 1)

    paths, heard = written(tmp_path_factory.mktemp("logs"), log)
    for path in paths.values():
        assert bits(series(path)) == bits(heard.series), path.name
    assert bits(poller(paths["csv"])()) == bits(heard.series)
    assert param_keys(paths["journal"]) == param_keys(paths["tensorboard"]) == set(heard.params)
    table = pd.read_csv(paths["csv"], dtype=str, keep_default_na=False)
    assert table.to_dict("records") == readers.csv_rows(paths["csv"])
    assert (table.kind == "metric").sum() == len(logged) + 1


@pytest.mark.parametrize("piece", ['"n01440764", ', "line\n", "x"])
def test_a_param_of_any_length_as_earlier_releases_stored_it(piece):
    text = piece * (MAX_LINE // len(piece) + 1 if piece != "line\n" else 50_000)

    def log(tracker):
        tracker.start_run()
        tracker.emit(ParamsLogged({"long": text}))
        tracker.log_metrics({"loss": 0.5}, 1)

    paths, _ = written(".", log)
    for kind, path in paths.items():
        stored = readers.from_events(read_log(path))
        assert stored.series == {"loss": [(1, 0.5)]}
        assert kind == "csv" or stored.params["long"] == text


def test_any_number_of_keys():
    paths, heard = written(".", lambda tracker: tracker.log_metrics(dict.fromkeys(map(str, range(MAX_KEYS + 1)), 1)))
    assert all(series(path) == heard.series for path in paths.values())


def test_a_table_with_a_nul_as_earlier_versions_wrote_it_and_with_rows_that_were_edited():
    paths, _ = written(".", lambda tracker: tracker.log_metrics({"loss": 1}, 1))
    append(paths["csv"], '1798193124.5,metric,2,,a\0b,2.0,\r\n\r\n1798193125,Metric, 3,,loss,"0,5",\r\n')
    expected = {"loss": [(1, 1), (3, 0.5)], "a\0b": [(2, 2)]}
    assert series(paths["csv"]) == expected
    with make_tracker({"type": "csv", "path": paths["csv"]}):
        pass
    assert series(paths["csv"]) == expected


def test_a_table_beside_runs_does_not_hide_them():
    for name in "ab":
        with start({"dir": f"runs/{name}", "checkpoints": False, "trackers": []}) as run:
            run.log_metrics({"loss": 1})
    Path("runs/summary.csv").write_text("lr,best\n0.1,3\n")
    assert set(read_metrics("runs").run) == {"runs/a", "runs/b"}
