import json
import math
from itertools import accumulate
from pathlib import Path
from types import MappingProxyType

import pytest

from resultbus import trackers
from resultbus.common.checksums import checksum_of_bytes, checksums_up_to
from resultbus.trackers import ConfigError, Event, JournalError, JournalTracker, MemoryTracker, MultiTracker
from resultbus.trackers.journal.format import event_in
from resultbus.trackers.journal.repair import lines_as_written
from support import INF, NAN, quiet_run, read_journal, readers, run_python

JOURNAL = Path("journal.jsonl")


def write_points(count):
    with JournalTracker(JOURNAL) as tracker:
        for value in range(count):
            tracker.log_metrics({"a": value})


def test_every_kind_of_event_reads_back_equal():
    params = {"a": [1, {"b": None}], "big": 2**80}
    with quiet_run(dir="run", monitor=None, params=params)[0] as first:
        pass
    checkpoints = {"background": True, "keep": {"type": "last", "keep": 2, "items": "model"}}
    run, _ = quiet_run(dir="run", resume=True, stop="timer", checkpoints=checkpoints, params=params, tags={"x": "y"})
    run.register(optimizer={})
    with run:
        run.start_run("renamed")
        for step in run.steps(5):
            run.log_metrics({"loss": 1 / (step + 2)})
            if step == 3:
                run.request_stop("enough")
        run.restore("best")
        run.log_text("note", "done")
        run.emit(trackers.SiblingsSeen("loss", 2, 2.0, (0.5, INF), (0.5,)))
        run.emit(trackers.MirrorUpdated(3, 30))
        run.emit(trackers.ValuesRecounted(3, 2, {"other": (0.5, INF), "none": ()}))
        run.emit(trackers.SteppedBack(9))
        standing = trackers.MonitorUpdated("loss", 3, INF, 2, 0.25, None)
        run.emit(trackers.RunRewound(3, 0, 1.5, ((3, "a"),), ("b",), ("c",), standing, "a"))
        run.emit(trackers.RolledBack(3, 3, 4, "reason", "Text.", 1, 0.5))
        run.emit(trackers.AlertRaised(3, "rule", "reason", "Text.", 2))
        run.emit(trackers.AlertEnded(4, "rule"))
        run.emit(trackers.PaceMeasured(None, 1.5))
        run.emit(trackers.RunTagged({"note": "text", "removed": None}))
    events = run.trackers[0].events
    public = [getattr(trackers, name) for name in trackers.__all__]
    assert {type(event) for event in events} == {cls for cls in public if Event in getattr(cls, "__bases__", ())}
    assert list(read_journal(run.dir)) == first.trackers[0].events + events


def test_each_event_is_in_the_file_when_the_call_returns():
    with JournalTracker(JOURNAL) as tracker:
        tracker.log_metrics({"a": 0.1}, 3)
        header, _, line = map(json.loads, JOURNAL.read_text().splitlines())
    assert header == {"format": "resultbus-journal", "version": 1}
    assert line == {"event": "metrics", "time": line["time"], "metrics": {"a": 0.1}, "step": 3, "loop_step": None}


def test_non_finite_values_are_strict_json_and_read_back():
    with JournalTracker(JOURNAL) as tracker:
        tracker.log_metrics({"nan": NAN, "up": INF, "down": -INF})
        tracker.log_params({"clip": INF})
    for line in JOURNAL.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    nan, up, down = (points[0][1] for points in readers.from_journal(JOURNAL).series.values())
    assert math.isnan(nan)
    assert (up, down) == (INF, -INF)


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (
            trackers.MetricsLogged(
                MappingProxyType({'"\N{GREEK SMALL LETTER ALPHA}': 0.1 + 0.2, "n": 1}), 2**63 - 1, time=1.5
            ),
            '{"event":"metrics","time":1.5,"metrics":{"\\"\N{GREEK SMALL LETTER ALPHA}":0.30000000000000004,"n":1.0},'
            '"step":9223372036854775807,"loop_step":null}',
        ),
        (
            trackers.MonitorUpdated("loss", 3, NAN, 2, -INF, None, time=1.5),
            '{"event":"monitor","time":1.5,"metric":"loss","step":3,"value":"NaN",'
            '"best_step":2,"best_value":"-Infinity","patience_left":null}',
        ),
        (
            trackers.ParamsLogged({"metrics": ("a", INF), "seed": 2**80}, time=1.5),
            '{"event":"params","time":1.5,"params":{"metrics":["a","Infinity"],"seed":1208925819614629174706176}}',
        ),
    ],
)
def test_a_line_has_the_very_bytes_that_the_quick_readers_search_for(event, line):
    with JournalTracker(JOURNAL) as tracker:
        tracker.emit(event)
    assert JOURNAL.read_bytes().splitlines()[2] == line.encode()


def test_a_journal_cut_at_any_byte_gives_the_events_before_the_cut():
    write_points(2)
    whole, events = JOURNAL.read_bytes(), list(read_journal(JOURNAL))
    for length in range(len(whole)):
        JOURNAL.write_bytes(whole[:length])
        assert list(read_journal(JOURNAL)) == events[: max(0, whole[: length + 1].count(b"\n") - 1)]


def test_appending_after_a_torn_line_loses_only_that_line(reports):
    write_points(1)
    JOURNAL.write_bytes(JOURNAL.read_bytes() + b'{"event":"met')
    write_points(2)
    assert readers.from_journal(JOURNAL).series == {"a": [(1, 0), (1, 0), (2, 1)]}
    (message,) = reports()
    assert "damaged line" in message


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: b"\n" + data,
        lambda data: data.rstrip(),
    ],
)
def test_a_journal_that_went_through_an_editor_reads_the_same(resave):
    write_points(2)
    events = list(read_journal(JOURNAL))
    JOURNAL.write_bytes(resave(JOURNAL.read_bytes()))
    assert list(read_journal(JOURNAL)) == events


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format":"resultbus-journal","version":2}\n', "format 2"), ('{"loss": 1}\n', "not a resultbus journal")],
)
def test_another_file_is_neither_read_nor_written(content, message):
    JOURNAL.write_text(content)
    with pytest.raises(JournalError, match=message):
        list(read_journal(JOURNAL))
    with pytest.raises(ConfigError, match=message):
        JournalTracker(JOURNAL)
    assert JOURNAL.read_text() == content


def test_what_a_later_version_adds_does_not_get_in_the_way(reports):
    write_points(1)
    events = list(read_journal(JOURNAL))
    JOURNAL.write_bytes(JOURNAL.read_bytes().replace(b'"step"', b'"new":1,"step"') + b'{"event":"novel"}\n' * 2)
    assert list(read_journal(JOURNAL)) == events
    (message,) = reports()
    assert "'novel'" in message


def test_a_missing_journal_is_an_error_at_once():
    with pytest.raises(JournalError, match="no journal"):
        read_journal(".")


def test_backends_without_a_path_share_one_new_folder():
    journal, table = JournalTracker(), trackers.CSVTracker()
    with MultiTracker([journal, table, MemoryTracker()]):
        pass
    assert journal.path.parent == table.path.parent
    assert journal.path.parent.parent == Path("runs").absolute()


def test_a_full_disk_neither_stops_the_loop_nor_tears_a_line():
    result = run_python("""
        import resource
        from resultbus.trackers import JournalTracker

        with JournalTracker("journal.jsonl") as tracker:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
            for value in range(20):
                tracker.log_metrics({"a": value})
            assert not tracker.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert tracker.flush()
    """)
    assert readers.from_journal(JOURNAL).series == {"a": [(value + 1, value) for value in range(20)]}
    failed, recovered = result.stderr.splitlines()
    assert "cannot write" in failed
    assert "nothing was lost" in recovered


@pytest.mark.parametrize(
    "fields",
    [
        '"time":1.5,"step":3',
        '"time":1,"step":"3","later":[]',
        '"time":1.5,"step":3.0',
        '"time":1.5,"step":3.5',
        '"time":1.5,"step":null',
        '"time":1.5',
        '"time":NaN,"step":3',
        f'"time":1.5,"step":{2**63}',
        '"time":1.5,"step":3}',
    ],
)
def test_the_end_of_a_step_reads_the_same_as_we_write_it_and_in_any_other_order(fields):
    ours, other = f'{{"event":"step_ended",{fields}}}', f'{{{fields},"event":"step_ended"}}'
    assert event_in(ours.encode()) == event_in(other.encode())


def test_checksums_of_a_long_journal_that_an_editor_has_saved_are_those_of_its_lines_as_written():
    lines = [f'{{"n":{n},"text":"{"é" * (n == 9000)}"}}\n'.encode() for n in range(10_000)]
    whole = b"".join(lines)
    Path("saved").write_bytes(b"\xef\xbb\xbf" + b"".join(lines[:5000]).replace(b"\n", b"\r\n") + b"".join(lines[5000:]))
    ends = list(accumulate(map(len, lines)))
    asked = [0, *ends, *(end + 1 for end in ends)]
    found = checksums_up_to(asked, lines_as_written(Path("saved")))
    assert list(found) == ends
    assert all(found[end] == checksum_of_bytes(whole[:end]) for end in ends[::-99])
