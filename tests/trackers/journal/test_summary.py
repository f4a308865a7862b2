"""`glance` says what the whole journal does, whatever has become of its summary file."""

import os
import shutil
import tempfile
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resultbus.common import locks
from resultbus.trackers.events import FrozenDict
from resultbus.trackers.journal import format as journal_format
from resultbus.trackers.journal import snapshot, summary
from resultbus.trackers.journal.state import RunState
from resultbus.trackers.journal.summary import SUMMARY_NAME, Glance, glance
from resultbus.training import reopen
from support import NAN, ROOT, change_a_byte, contents, quiet_run, train, wait_for
from support.cli import resultbus

pytestmark = pytest.mark.disk

JOURNAL, SUMMARY = Path("run/journal.jsonl"), Path("run", SUMMARY_NAME)
# Enough for a snapshot to give the list a line of its own, and to cut the keys into two pieces.
LARGE = {
    "classes": [f"class {number}" for number in range(200, 300)],
    "each": {f"k{n}": n if n < 256 else [n, {"a": n}] for n in range(260)},
}
SMALL = {"classes": LARGE["classes"][:9], "each": {f"k{n}": n if n < 12 else [n, {"a": n}] for n in range(14)}}


@pytest.fixture
def small_parts(monkeypatch):
    """Makes `SMALL` as large to a snapshot as `LARGE` is otherwise, for the tests that read thousands of journals."""
    monkeypatch.setattr(snapshot, "_LONG", 64)
    monkeypatch.setattr(snapshot, "_KEYS_IN_A_PIECE", 6)


def whole_fold(journal):
    seen = Glance()
    for event, position in journal_format.read_from(journal, 0):
        if event is not None:
            seen.note(event, position)
    return seen


def as_text(seen):
    """Text tells a list from a tuple and 1 from True, and takes NaN for itself."""
    # A visit holds its events back, and a line that stands twice may be held once.
    seen.state._visit = [list(alike)[-1] for _, alike in groupby(seen.state._visit, lambda held: repr(held[0]))]
    return repr(seen).split(", ")


def assert_right(journal=JOURNAL):
    assert as_text(glance(journal)) == as_text(whole_fold(journal))


def assert_right_results(journal):
    cached, fresh = glance(journal, with_results=True).results, whole_fold(journal)
    fresh.read_results(journal, journal_format.end_of_whole_lines(journal))
    for name in ("last", "at_best"):
        assert repr(sorted(getattr(cached, name).items())) == repr(sorted(getattr(fresh.results, name).items()))


@pytest.fixture
def decoded(monkeypatch):
    """The lines that are parsed from now on."""
    lines, decode = [], journal_format._decode
    monkeypatch.setattr(journal_format, "_decode", lambda line, *rest: lines.append(line) or decode(line, *rest))
    return lines


def histories(params=SMALL):
    """The journal of a run with resumes, visits, changed params and later values, and those of earlier releases."""
    if not Path("history").exists():
        config = {
            "dir": "history",
            "resume": True,
            "may_change": ["lr"],
            "stop": {"type": "early_stopping", "patience": 9},
        }
        run, _ = quiet_run(**config, params={"lr": 1, **params})
        with suppress(ZeroDivisionError), run:
            for step in run.steps(9):
                run.log_metrics({"loss": [3, 2, NAN, 4, 5][step - 1]})
                run.log_text("sample", "text")
                run.log_params({"late": step // (5 - step)})
        for last in (6, 0, 20, 20):
            train([[1, 0][step == 4] for step in range(last)], **config, params={"lr": 0.5, **params})
            with reopen("history") as reopened:
                reopened.log_metrics({"test": 1})
    return [
        path.read_bytes()
        for path in [Path("history/journal.jsonl"), *sorted(ROOT.glob("tests/fixtures/*/journal.jsonl"))]
    ]


@pytest.mark.usefixtures("small_parts")
@given(st.data())
def test_a_glance_with_any_summary_equals_the_fold_of_the_whole_journal(data):
    journals = histories()
    with tempfile.TemporaryDirectory(dir=".") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "_LEAST_BYTES", 0)
        patch.setattr(journal_format, "report_loss", lambda _: None)
        journal, cache = Path(folder, "journal.jsonl"), Path(folder, SUMMARY_NAME)
        text, caches = data.draw(st.sampled_from(journals[:1] * 3 + journals)), []
        for action in data.draw(
            st.lists(st.sampled_from(["cut"] * 5 + ["line", "other", "flip", "trim", "old"]), min_size=3)
        ):
            lines = text.splitlines(keepends=True)
            number = data.draw(st.integers(1, len(lines) - 1))
            if action == "line":
                lines[number] = data.draw(st.sampled_from([b"", lines[number][:-9] + b"}\n", lines[number] * 2]))
                text = b"".join(lines)
            elif action == "other":
                text = data.draw(st.sampled_from(journals))
            elif action == "flip" and cache.exists() and cache.stat().st_size:
                change_a_byte(cache, data.draw(st.floats(0, 0.999)))
            elif action == "trim" and cache.exists():
                os.truncate(cache, data.draw(st.integers(0, cache.stat().st_size)))
            elif action == "old" and caches:
                cache.write_bytes(data.draw(st.sampled_from(caches)))
            end = sum(map(len, lines[: number + 1])) - data.draw(st.sampled_from([0, 0, 1, 7]))
            journal.write_bytes(text[:end])
            if data.draw(st.booleans()):
                snapshot._known_parts.clear()
            assert_right(journal)
            assert_right(journal)
            caches += [cache.read_bytes()] if cache.exists() else []
        assert_right_results(journal)


@pytest.mark.usefixtures("small_parts")
def test_skimming_any_start_of_a_journal_gives_the_state_that_all_its_lines_do():
    for text in histories():
        lines = text.splitlines(keepends=True)
        for count in range(1, len(lines) + 1):
            (journal := Path("start.jsonl")).write_bytes(b"".join(lines[:count]))
            assert repr(RunState.read(journal)) == repr(glance(journal).state) == repr(whole_fold(journal).state)


def test_each_state_on_the_way_survives_a_snapshot():
    histories(LARGE)
    state = RunState()
    for event, position in journal_format.read_from(Path("history/journal.jsonl"), 0):
        state.note(event, position)
        stored = snapshot.value_in(iter(snapshot.snapshot_of(state).splitlines()))
        assert (repr(stored), type(stored.params)) == (repr(state), dict)
    assert type(stored.experiment.params) is FrozenDict


def test_two_readers_share_nothing_that_can_change():
    value = ({"long": list(range(1000))},)
    lines = snapshot.snapshot_of(value).splitlines()
    snapshot.value_in(iter(lines))[0]["long"].clear()
    assert snapshot.value_in(iter(lines)) == value


def test_the_journal_of_a_run_that_has_ended_is_not_read_however_long_or_large(decoded):
    train([1] * 2000, dir="run", checkpoints=False, params=LARGE)
    with reopen("run") as run:
        run.log_params({"late": 1})
    decoded.clear()
    seen = glance(JOURNAL)
    assert (seen.step, seen.state.params["late"], decoded) == (2000, 1, [])
    assert SUMMARY.read_bytes().count(b"class 299") == 1


def test_a_live_job_keeps_its_summary_near_the_end_and_a_reader_goes_on_from_there(decoded, monkeypatch):
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.01)
    run, _ = quiet_run(dir="run", checkpoints=False)
    with run:
        for step in run.steps(1000):
            run.log_metrics({"loss": 1})
            if step == 999:
                wait_for(SUMMARY.exists)
                decoded.clear()
                assert glance(JOURNAL).step in (998, 999)
                assert not [line for line in decoded if b"run_started" in line]


def test_a_run_without_a_summary_gets_one_from_its_first_reader(decoded):
    train([1] * 200, dir="run", checkpoints=False)
    SUMMARY.unlink()
    JOURNAL.chmod(0o600)
    assert_right()
    decoded.clear()
    assert (glance(JOURNAL).step, decoded, SUMMARY.stat().st_mode & 0o777) == (200, [], 0o600)


@pytest.mark.parametrize("then", ["nothing", "reopen", "grow"])
def test_an_edit_in_the_middle_of_a_long_journal_shows(then):
    run, _ = quiet_run(dir="run", checkpoints=False)
    with run:
        for step in run.steps(1000):
            run.log_metrics({"loss": 1})
            if step == 500:
                run.log_params({"note": "before"})
    edited = JOURNAL.read_bytes().replace(b"before", b"edited")
    if then == "grow":  # As `sed -i` does it.
        Path("new").write_bytes(edited + b"\n")
        Path("new").replace(JOURNAL)
    else:
        JOURNAL.write_bytes(edited)
        os.utime(JOURNAL, (0, 1))  # The clock of a file system may not have ticked.
    if then == "reopen":
        with reopen("run") as reopened:
            reopened.log_metrics({"test": 1})
    assert glance(JOURNAL).state.params["note"] == "edited"


def test_the_summary_of_another_version_is_not_believed(decoded, monkeypatch):
    train([1] * 200, dir="run", checkpoints=False)
    monkeypatch.setattr(summary, "_header", lambda: b'{"format": "resultbus-summary", "version": "other"}\n')
    decoded.clear()
    assert (glance(JOURNAL).step, bool(decoded)) == (200, True)


@pytest.mark.parametrize("obstacle", ["read-only", "folder"])
def test_a_folder_that_takes_no_summary_is_read_in_full_only_once(obstacle, monkeypatch, decoded):
    def refuse(*_):
        raise PermissionError

    train([1] * 200, dir="run", checkpoints=False)
    SUMMARY.unlink()
    if obstacle == "folder":
        SUMMARY.mkdir()
    else:
        monkeypatch.setattr(Path, "touch", refuse)  # Permissions would not hold root back.
    before = contents("run")
    assert_right()
    assert contents("run") == before
    decoded.clear()
    assert (glance(JOURNAL).step, decoded) == (200, [])


def test_a_summary_upsets_no_command():
    train([1] * 200, dir="runs/a")
    shutil.copytree("runs/a", "runs/b")
    assert Path("runs/b", SUMMARY_NAME).exists()
    for words in (["verify", "runs/a"], ["replay", "runs"], ["clean", "runs", "--best-only", "--yes"], ["ls", "runs"]):
        said = resultbus(*words)
        assert SUMMARY_NAME not in said.out + said.err
    assert_right(Path("runs/b/journal.jsonl"))
