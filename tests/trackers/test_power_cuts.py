"""What was not synced may be cut off or read as zeros. The next job goes on, and every file ends up whole."""

import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest

from resultbus.policies import replay
from resultbus.trackers import CSVTracker, JournalError, JournalTracker, MLflowTracker
from resultbus.training import start as start_run
from support import LOSS, contents, log_points, long, points, quiet_run, readers
from support.cli import resultbus
from support.logs import series

JOURNAL, TABLE, EVENTS = Path("run/journal.jsonl"), Path("run/metrics.csv"), Path("run/tensorboard")
STEPS = 6


def job(dies_in=None, trackers=("csv", "tensorboard"), saves=(2, 4)):
    """With `dies_in`, the folder is left as it was at the end of that step's body."""
    checkpoints = {"save": {"type": "explicit", "steps": list(saves)}, "keep": {"type": "last", "keep": 9}}
    params = {"note": 'two "quoted"\nlines, \N{GREEK SMALL LETTER ALPHA}'}
    run, _ = quiet_run(dir="run", resume=True, trackers=list(trackers), checkpoints=checkpoints, params=params)
    with run:
        for step in run.steps(STEPS):
            for batch in range(3 * step - 2, 3 * step + 1):
                run.log_metrics({"train": batch / 8}, batch)
            run.log_metrics({"loss": step / 8, "f,1": -step / 8})
            if step == dies_in:
                shutil.copytree("run", "frozen")
    if Path("frozen").exists():
        shutil.rmtree("run")
        Path("frozen").rename("run")
    return run


EXPECTED = {
    "train": [(batch, batch / 8) for batch in range(1, 3 * STEPS + 1)],
    "loss": [(step, step / 8) for step in range(1, STEPS + 1)],
    "f,1": [(step, -step / 8) for step in range(1, STEPS + 1)],
}


def cut(data, start, end):
    return data[:start]


def zeroed_tail(data, start, end):
    return data[:start] + bytes(len(data) - start)


def zeroed_stretch(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


def damage(path, how, start, end=None):
    data = path.read_bytes()
    path.write_bytes(how(data, start, min(len(data), start + 200 if end is None else end)))


def synced():
    manifests = Path("run").glob("checkpoints/*/manifest.json")
    return max((json.loads(path.read_text())["journal_position"] for path in manifests), default=0)


def once_each(stored):
    return {key: sorted(set(logged)) for key, logged in stored.items()}


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [*range(20), *map(long, range(20, 60))])
def test_after_any_power_cuts_each_file_has_every_point(seed, reports):
    chance = random.Random(seed)
    for dies_in in sorted(chance.choices(range(1, STEPS + 1), k=chance.randint(1, 3))):
        earlier = {*EVENTS.glob("*[0-9a-f]")}
        job(dies_in)
        for path in [JOURNAL, TABLE, *sorted({*EVENTS.glob("*tfevents*")} - earlier)]:
            safe, size = synced() if path == JOURNAL else 0, path.stat().st_size
            if path == JOURNAL and (resumed := path.read_bytes().rfind(b'"run_resumed"')) > safe:
                safe = path.read_bytes().index(b"\n", resumed) + 1
            start = chance.choice([safe, chance.randint(safe, size), size])
            damage(path, chance.choice([cut, zeroed_tail, zeroed_stretch]), start, start + chance.choice([2, 40, 900]))
    run = job()
    assert all("as after a power cut" in message for message in reports())

    assert replay("run", monitor=LOSS).best == run.best == (1, 1 / 8)
    table = pd.read_csv(TABLE)
    assert len(table) == len(readers.csv_rows(TABLE))
    assert table.time.between(1e9, 1e10).all()
    for stored in (readers.from_journal("run"), readers.from_csv(TABLE), readers.from_tensorboard(EVENTS)):
        assert once_each(stored.series) == EXPECTED
        assert "note" in stored.params
    assert once_each(series(TABLE)) == once_each(series(EVENTS)) == EXPECTED


def test_a_table_that_is_cut_at_any_byte_is_written_again_as_it_was(reports):
    job(4, ["csv"])
    whole = TABLE.read_bytes()
    shutil.copytree("run", "killed")
    for length in [*range(0, len(whole) - 120, 97), *range(len(whole) - 120, len(whole) + 1, 3)]:
        shutil.rmtree("run")
        shutil.copytree("killed", "run")
        TABLE.write_bytes(whole[:length])
        start_run("run/config.yaml").end_run()
        assert TABLE.read_bytes().startswith(whole)
        assert TABLE.read_bytes()[len(whole) :].split(b",")[1] == b"run_started"
    reports()


def test_a_row_with_two_zeros_inside_its_key_is_written_again(reports):
    job(4, ["csv"])
    inside = TABLE.read_bytes().rindex(b",train,") + 2
    damage(TABLE, zeroed_stretch, inside, inside + 2)
    job(trackers=["csv"])
    assert once_each(readers.from_csv(TABLE).series) == EXPECTED
    assert len(reports()) == 1


@pytest.mark.heavy
def test_what_is_written_again_is_thinned_as_before(reports):
    trackers = [{"type": name, "metrics": "loss"} for name in ("csv", "tensorboard")]
    job(5, trackers)
    for path in [TABLE, *EVENTS.iterdir()]:
        damage(path, zeroed_tail, 0)
    job(trackers=trackers)
    assert len(reports()) == 3
    assert once_each(readers.from_csv(TABLE).series) == {"loss": EXPECTED["loss"]}
    assert readers.from_tensorboard(EVENTS).series == {"loss": EXPECTED["loss"]}


@pytest.mark.parametrize("how", [zeroed_tail, zeroed_stretch])
def test_a_journal_that_was_never_synced_is_set_aside(how, reports):
    job(1, [])
    damage(JOURNAL, how, 0)
    damaged = JOURNAL.read_bytes()
    assert job(trackers=[]).best == (1, 1 / 8)
    (message,) = reports()
    assert "journal.jsonl is cut short or zeroed from byte 0" in message
    assert [path.read_bytes() for path in Path("run").glob("*.damaged-1")] == [damaged] * (how is zeroed_stretch)


def test_a_test_score_after_zeros_is_not_taken_for_an_evaluation(reports):
    run, _ = quiet_run(dir="run")
    with run:
        for step in run.steps(2):
            run.log_metrics({"loss": step})
        run.log_metrics({"loss": -1}, 2)
    start = JOURNAL.read_bytes().index(b'{"event":"loop_ended"')
    damage(JOURNAL, zeroed_stretch, start, start + 20)
    with quiet_run(dir="run", resume=True)[0] as resumed:
        assert resumed.best == (1, 1)
    assert "set aside in journal.jsonl.damaged-1" in reports()[0]


@pytest.mark.parametrize(
    ("how", "start"), [(zeroed_tail, 0), (zeroed_tail, 900), (zeroed_stretch, 0), (zeroed_stretch, 900)]
)
def test_zeros_in_what_led_to_a_checkpoint_are_refused(how, start, reports):
    job(5, [])
    damage(JOURNAL, how, start)
    before = contents("run")
    with pytest.raises(JournalError, match="Put the whole journal back"):
        job(trackers=[])
    assert how is zeroed_tail or contents("run") == before
    reports()


def test_zeros_that_an_earlier_version_resumed_over_are_left_alone(reports):
    job(4, [])
    position = synced()
    job(6, [])
    damage(JOURNAL, zeroed_stretch, position + 300)
    whole = JOURNAL.read_bytes()
    assert job(trackers=[]).resumed_step == 4
    assert JOURNAL.read_bytes().startswith(whole)
    assert all("skipped a damaged line" in message for message in reports())


@pytest.mark.parametrize("start", [0, 10, 300])
@pytest.mark.parametrize("how", [zeroed_tail, zeroed_stretch])
@pytest.mark.parametrize(("kind", "read"), [(JournalTracker, readers.from_journal), (CSVTracker, readers.from_csv)])
def test_without_a_run_folder_only_the_zeroed_lines_are_lost(kind, read, how, start, reports):
    with kind("log") as tracker:
        log_points(tracker, range(1, 21))
    damage(Path("log"), how, start)
    with kind("log") as tracker:
        log_points(tracker, [21])
    assert len(reports()) == 1
    logged = read("log").series
    steps = [step for step, _ in logged["loss"]]
    assert logged == series("log") == points(steps)
    assert (steps[-1], 20 in steps) == (21, how is zeroed_stretch)
    assert how is zeroed_tail or len(steps) >= 14


@pytest.mark.parametrize("how", [cut, zeroed_tail, zeroed_stretch])
def test_a_damaged_table_is_read_without_a_resume(how, reports):
    with CSVTracker("log") as tracker:
        for step in range(1, 21):
            tracker.log_metrics({"loss": step + 0.125}, step)
    damage(Path("log"), how, Path("log").read_bytes().index(b"10.125") + 4)
    logged = series("log")["loss"]
    assert (logged[8], (logged[-1][0] == 20)) == ((9, 9.125), how is zeroed_stretch)
    assert all(value == step + 0.125 for step, value in logged)
    assert "line 12 is cut short or zeroed" in reports()[0]


@pytest.mark.parametrize("start", [0, 300])
def test_sync_delivers_what_is_left_of_a_trackers_own_journal(sqlite_uri, start, reports):
    with MLflowTracker(sqlite_uri, experiment="cut", offline=True) as tracker:
        log_points(tracker, range(1, 21))
    (journal,) = Path(".resultbus").glob("*/journal.jsonl")
    damage(journal, zeroed_stretch, start)
    assert "lacks a part of the run" in resultbus("sync", journal.parent, status=1).err
    (run,) = readers.runs_of(sqlite_uri, "cut")
    assert readers.from_mlflow(sqlite_uri, run.info.run_id).series == readers.from_journal(journal).series
    assert any("damaged line" in message for message in reports())
