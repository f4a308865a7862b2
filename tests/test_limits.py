"""What is over a limit is refused soon and in little memory, and the run goes on. Zeros are passed over."""

import json
import resource
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from resultbus.common import limits, manifest, oversize
from resultbus.common.limits import LONGEST_KEY, LONGEST_LINE, MOST_VALUES
from resultbus.listeners import LogError, read_log
from resultbus.trackers import ConfigError, InvalidValueError, JournalError, JournalTracker, MemoryTracker, ParamsLogged
from resultbus.trackers.exits import DataLossError
from resultbus.trackers.journal import format as journal_format
from resultbus.trackers.journal import lines
from resultbus.training import CheckpointError, start
from support import ROOT, quiet_run
from support.caps import MEMORY, add_zeros, capped_processes
from support.cli import resultbus
from support.logs import series

JOURNAL = Path("run/journal.jsonl")


@pytest.fixture(scope="module")
def capped():
    with capped_processes() as call:
        yield call


def figure(inches):
    from matplotlib.figure import Figure

    return Figure((inches, inches))


def holding_itself():
    items = []
    items += [items, items]
    return items


TOO_MUCH = {
    "a list of images": ("image", lambda: [np.zeros((1000, 1000, 3), "f4")] * 3000, "9,000,000,000 numbers"),
    "a list of PIL images": ("image", lambda: [PIL.Image.new("RGB", (1000, 1000))] * 3000, "9,000,000,000 numbers"),
    "lists of pixels": ("image", lambda: [[0.0] * 20_000] * 20_000, "400,000,000 numbers"),
    "a list that holds itself": ("image", holding_itself, "numbers"),
    "a PIL image": ("image", lambda: PIL.Image.new("1", (20_000, 20_000)), "400,000,000 numbers"),
    "a PIL image with a palette": ("image", lambda: PIL.Image.new("P", (10_000, 10_000)), "400,000,000 numbers"),
    "a figure": ("image", lambda: figure(300), "3,600,000,000 numbers"),
    "lists for a histogram": ("histogram", lambda: [[0.0] * 30_000] * 10_000, "300,000,000 numbers"),
    "a range for a histogram": ("histogram", lambda: range(10**12), "1,000,000,000,000 numbers"),
    "an array for a histogram": ("histogram", lambda: np.broadcast_to(0.0, 10**12), "1,000,000,000,000 numbers"),
    "a text": ("text", lambda: "x" * 300_000_000, "300,000,000 characters"),
    "a table of text": ("table", lambda: [{"a": "x" * 1_000_000}] * 1000, "characters or more"),
    "a row of text": ("table", lambda: [dict.fromkeys(range(1000), "é" * 1_000_000)], "characters or more"),
    "a wide table": ("table", lambda: [dict.fromkeys(range(100_000))] * 100_000, "10,000,000,000 cells"),
    "an array in a cell": ("table", lambda: [{"a": np.zeros(30_000_000, "f4")}], "a cell is over"),
    "a text in a cell": ("table", lambda: [{"a": "x" * 20_000_000}], "a cell is over"),
}


def refusal_of(name):
    kind, make, _ = TOO_MUCH[name]
    with start({"dir": "run", "trackers": [], "checkpoints": False}) as run:
        with pytest.raises(InvalidValueError) as refused:
            getattr(run, f"log_{kind}")("a", make())
        run.log_metrics({"loss": 0.5})
    return str(refused.value)


@pytest.mark.parametrize("name", TOO_MUCH)
def test_media_over_a_limit_are_refused_and_the_run_goes_on(capped, name):
    message = capped(refusal_of, name)
    assert TOO_MUCH[name][2] in message
    assert "the limit" in message
    assert series("run") == {"loss": [(1, 0.5)]}
    assert not Path("run/media").exists()


def job_with_embeddings(way, first):
    params = {"embeddings": np.zeros(30_000_000, "f4"), "lr": 0.1}
    params["embeddings"][0] = first
    try:
        run, _ = quiet_run(dir="run", resume=True, params=params if way == "config" else {})
        with run:
            run.log_params(params)
            for _ in run.steps(run.resumed_step + 1):
                run.log_metrics({"loss": 1})
    except ConfigError as error:
        return str(error)
    return run.resumed_step


@pytest.mark.parametrize("way", ["config", "log_params"])
def test_a_large_param_becomes_a_note_which_still_tells_a_change(capped, way):
    assert [capped(job_with_embeddings, way, 1) for _ in range(2)] == [0, 1]
    assert "embeddings has changed" in capped(job_with_embeddings, way, 2)
    assert JOURNAL.stat().st_size + Path("run/config.yaml").stat().st_size < 50_000


def test_a_note_is_never_used_as_a_param():
    start({"dir": "run", "trackers": [], "params": {"embeddings": np.zeros(MOST_VALUES + 1)}}).end_run()
    with pytest.raises(ConfigError, match=r"params\.embeddings: was too large"):
        start("run/config.yaml", overrides=["dir=again"])


def test_a_param_that_was_stored_whole_equals_its_note(monkeypatch):
    def job():
        run, _ = quiet_run(dir="run", resume=True, params={"weights": [0.5] * 5000})
        with run:
            for _ in run.steps(run.resumed_step + 1):
                run.log_metrics({"loss": 1})
        return run.resumed_step

    job()
    monkeypatch.setattr(oversize.within_limit, "__defaults__", (oversize.note_for, 100))
    assert job() == 1
    assert "too large" in JOURNAL.read_text()


def histogram_of_many():
    tracker = MemoryTracker()
    tracker.log_histogram("a", np.broadcast_to(np.array([[1], [3], [np.nan]], "f4"), (3, 40_000_000)))
    return json.loads(tracker.media("a")[0].read())


def test_an_array_for_a_histogram_is_not_copied(capped):
    counted = capped(histogram_of_many)
    assert counted["counts"] == [40_000_000, *[0] * 62, 40_000_000]
    assert [counted[name] for name in ("min", "max", "sum", "not_finite")] == [1, 3, 160_000_000, 40_000_000]


def test_a_key_over_the_limit_is_refused_and_the_others_are_logged():
    tracker, longest = MemoryTracker(), "k" * LONGEST_KEY
    for value in (1.0, 1):
        with pytest.raises(InvalidValueError, match="has 10,001 characters, and the limit is 10,000") as refused:
            tracker.log_metrics({longest: value, f"{longest}k": value})
        assert len(str(refused.value)) < 300
    assert tracker.history(longest) == [(1, 1), (2, 1)]
    with pytest.raises(InvalidValueError, match="has 10,002 characters"):
        tracker.log_text(longest, "text", prefix="p")


def test_long_keys_of_params_are_shortened_and_stay_apart():
    tracker = MemoryTracker()
    tracker.log_params({"k" * LONGEST_KEY + "a": 1, "k" * LONGEST_KEY + "b": 2})
    assert sorted(tracker.params.values()) == [1, 2]
    assert max(map(len, tracker.params)) < 200


def test_too_many_values_in_one_call_are_refused():
    tracker, many = MemoryTracker(), dict.fromkeys(range(MOST_VALUES + 1), 0.5)
    with pytest.raises(InvalidValueError, match="the call has 1,048,577 values, and the limit is 1,048,576"):
        tracker.log_metrics(many)
    with pytest.raises(InvalidValueError, match="with 'class' the call has 1,048,577 values"):
        tracker.log_metrics({"class": many, "loss": 1})
    assert tracker.last_steps == {"loss": 1}


def test_the_params_beyond_the_most_keys_become_one_note(monkeypatch):
    monkeypatch.setattr("resultbus.trackers.values.MOST_VALUES", 3)

    def stored(words):
        tracker = MemoryTracker()
        tracker.log_params({"words": words, "lr": 0.1})
        return tracker.params

    params = stored({"a": 1, "b": 2, "c": 3})
    assert params.keys() == {"lr", "words/a", "<others>"}
    assert params == stored({"c": 3, "b": 2, "a": 1}) != stored({"a": 1, "b": 2, "c": 4})


def train(steps=2, trackers=()):
    run, _ = quiet_run(dir="run", resume=True, trackers=list(trackers))
    with run:
        for step in run.steps(steps):
            run.log_metrics({"loss": 1 / step})
    return run.resumed_step


def in_little_memory(function, *arguments):
    """The cap does not count a file that is mapped."""
    result = function(*arguments)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < MEMORY / 3
    return result


def read_in_all_ways(status_of_verify):
    Path("stop.yaml").write_text("monitor: {metric: loss, mode: min}\nstop: {type: early_stopping, patience: 5}")
    assert "finished" in resultbus("ls", ".").out
    assert "0.5" in resultbus("replay", "run", "--config", "stop.yaml").out
    resultbus("verify", "run", status=status_of_verify)
    return series("run")


@pytest.mark.heavy
@pytest.mark.parametrize(("after", "status_of_verify"), [(b"", 0), (b"\n", 1)], ids=["a tail", "a line"])
def test_a_journal_with_many_zeros_is_read(capped, after, status_of_verify):
    train()
    add_zeros(JOURNAL, after)
    assert capped(in_little_memory, read_in_all_ways, status_of_verify) == {"loss": [(1, 1), (2, 0.5)]}


def test_a_journal_with_a_long_tail_of_zeros_is_resumed(capped):
    train()
    with JOURNAL.open("ab") as file:
        file.write(b'{"event":"metrics","ti')
    add_zeros(JOURNAL)
    assert capped(in_little_memory, train, 4) == 2
    assert series("run") == {"loss": [(step, 1 / step) for step in range(1, 5)]}
    assert b"\0" not in JOURNAL.read_bytes()


def continue_journal():
    with JournalTracker("log.jsonl") as tracker:
        tracker.log_metrics({"loss": 1})


def test_a_journal_that_is_no_runs_own_is_continued_after_many_zeros(capped):
    continue_journal()
    add_zeros("log.jsonl")
    capped(in_little_memory, continue_journal)
    assert series("log.jsonl") == {"loss": [(1, 1), (1, 1)]}


def test_the_event_after_a_long_stretch_of_zeros_is_kept(reports):
    line = b'{"event":"metrics","time":1.0,"metrics":{"loss":7.0},"step":9}\n'
    Path("log.jsonl").write_bytes(journal_format.HEADER + bytes(3 * lines.BLOCK - 20) + line)
    continue_journal()
    assert series("log.jsonl") == {"loss": [(9, 7), (1, 1)]}
    assert "zeroed" in reports()[0]


def test_an_event_file_with_a_long_tail_of_zeros_is_resumed(capped):
    train(2, ["tensorboard"])
    for path in Path("run/tensorboard").glob("*[!s]"):
        add_zeros(path)
    assert capped(train, 3, ["tensorboard"]) == 2
    assert series("run/tensorboard")["loss"][:2] == [(1, 1), (2, 0.5)]
    assert all(path.stat().st_size < 100_000 for path in Path("run/tensorboard").iterdir())


def test_a_long_line_that_is_no_event_is_refused_by_every_reader_and_left_as_it_is():
    train()
    with JOURNAL.open("ab") as file:
        file.write(b"x" * (LONGEST_LINE + 1))
    before = JOURNAL.read_bytes()
    for read in (train, lambda: list(read_log("run"))):
        with pytest.raises((JournalError, LogError), match="has a line of more than 10,000,000 bytes"):
            read()
    resultbus("verify", "run", status=1)
    assert JOURNAL.read_bytes() == before


def test_an_event_is_written_just_if_it_can_be_read(monkeypatch, reports):
    event = ParamsLogged({"a": "x" * 3 * lines.BLOCK})
    size = len(journal_format.encode(event))
    for module in (journal_format, lines):
        monkeypatch.setattr(module, "LONGEST_EVENT", size)
    tracker = JournalTracker("log.jsonl")
    tracker.start_run()
    tracker.emit(event)
    tracker.emit(ParamsLogged({"ab": event.params["a"]}, time=event.time))
    with pytest.raises(DataLossError, match="the limit is"):
        tracker.end_run()
    assert "the limit is" in reports()[0]
    assert [each for each in read_log("log.jsonl") if type(each) is ParamsLogged] == [event]
    monkeypatch.setattr(lines, "LONGEST_EVENT", size - 1)
    with pytest.raises(LogError, match="has a line of more than"):
        list(read_log("log.jsonl"))


@pytest.mark.parametrize("length", [1, lines.BLOCK - 1, lines.BLOCK, lines.BLOCK + 1, 2 * lines.BLOCK, 200_000])
@pytest.mark.parametrize("last", [b"", b"cut", b"c" * 150_000], ids=["whole", "cut", "long and cut"])
def test_lines_come_whole_and_with_their_positions_wherever_a_block_ends(length, last):
    written = [b"a" * (length - 1) + b"\n", b"b\r\n", b"\n", b"a" * (length - 1) + b"\n", *filter(None, [last])]
    Path("file").write_bytes(b"".join(written))
    ends = np.cumsum([len(line) for line in written]).tolist()
    for end in {near for each in ends for near in (each - 1, each, each + 1)}:
        with Path("file").open("rb") as file:
            expected = [(line, after) for line, after in zip(written, ends, strict=True) if after - len(line) < end]
            assert list(lines.lines_in(file, end)) == expected


def problem_of_verify():
    return resultbus("verify", "run", status=1).out


def test_a_manifest_over_the_limit_is_damaged(capped):
    train()
    (path,) = Path("run/checkpoints").glob("*2/manifest.json")
    add_zeros(path)
    assert "the limit is 268,435,456" in capped(problem_of_verify)


def test_no_manifest_is_written_that_could_not_be_read(monkeypatch):
    monkeypatch.setattr(manifest, "LARGEST_MANIFEST", 100)
    with pytest.raises(CheckpointError, match="the limit is 100; save fewer files"):
        train()
    assert not list(Path("run/checkpoints").glob("step-*"))


def problem_of_reading(source):
    try:
        list(read_log(source))
    except LogError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("start_of_file", "problem"),
    [
        ("step,loss\n" + "1,0.5\n" * 100_000, "NUL"),
        ('{"step": 1, "loss": 0.5}\n' * 20_000, "NUL"),
        ("step 1 loss 0.5\n" * 20_000, ""),  # The line of zeros is left out.
    ],
    ids=["table", "JSON", "printed"],
)
def test_another_log_with_many_zeros(capped, start_of_file, problem):
    Path("log").write_text(start_of_file)
    add_zeros("log")
    assert problem in capped(problem_of_reading, "log")


def test_a_param_of_mlflows_folder_over_the_limit_is_refused(capped):
    for name, text in {"meta.yaml": "run_id: a\nstart_time: 1", "metrics/loss": "1 0.5 1\n", "params/lr": "1"}.items():
        Path("a", name).parent.mkdir(parents=True, exist_ok=True)
        Path("a", name).write_text(text)
    add_zeros("a/params/lr")
    assert "the limit is 67,108,864" in capped(problem_of_reading, "a")


def problem_of_config():
    return resultbus("check", "config.yaml", status=2).err


def test_a_config_over_the_limit_is_refused(capped):
    Path("config.yaml").write_text("monitor: loss\n")
    add_zeros("config.yaml")
    assert "larger than 1,000,000 bytes" in capped(problem_of_config)


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/guarantees.md").read_text("utf-8")
    assert [name for name, value in vars(limits).items() if name.isupper() and f"{value:,}" not in page] == []
