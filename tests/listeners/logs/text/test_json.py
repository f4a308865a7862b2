import json
import math

import pytest

from resultbus.listeners import LogError, follow_log, read_log
from resultbus.policies import replay
from resultbus.trackers import JournalTracker
from support import LOSS, log_points, points, read_journal, train
from support.logs import append, poller, series, write

RECORDS = [
    {"step": 2, "epoch": 0.5, "val": {"loss": 3}, "note": "text", "list": [1]},
    {"step": 4, "val": {"loss": "NaN"}},
]
EXPECTED = repr({"epoch": [(2, 0.5)], "val/loss": [(2, 3.0), (4, math.nan)]})
TEXTS = {
    "lines": "\n\n".join(map(json.dumps, RECORDS)) + "\n",
    "list": json.dumps(RECORDS, indent=1),
    "trainer state": json.dumps({"best_metric": 1, "log_history": RECORDS, "max_steps": 9}, indent=2),
    "in one line": json.dumps({"best_metric": 1, "log_history": RECORDS}),
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        {"loss": {"steps": [5, 9], "values": [3, 2]}, "acc": {"steps": [7], "values": [0.5]}},
        {"acc": [{"dtype": "float64", "value": 0.5}], "acc_T": [7], "loss": [3, 2], "loss_T": [5, 9]},
    ],
)
def test_each_metric_of_sacred_has_its_own_steps(document, indent):
    assert series(write("a.json", json.dumps(document, indent=indent))) == {"loss": [(5, 3), (9, 2)], "acc": [(7, 0.5)]}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("document", [{"loss": [3, 2]}, [{"loss": 3}, {"loss": 2}]])
@pytest.mark.parametrize("around", ["# run 7, loss 9.5\n\n{}", "# Run 7\n```json\n{}\n```\n"])
def test_a_document_may_stand_below_comments_or_in_a_fence(document, indent, around):
    text = around.format(json.dumps(document, indent=indent))
    assert series(write("a.json", text)) == {"loss": [(1, 3), (2, 2)]}


def test_a_journal_that_was_made_into_a_list_is_refused():
    records = [{"format": "resultbus-journal", "version": 1}, {"event": "metrics", "metrics": {"loss": 1}, "step": 1}]
    with pytest.raises(LogError, match="is a journal that has been reformatted"):
        series(write("a.json", json.dumps(records, indent=1)))


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_form_as_people_save_it(form, encoding, newline):
    assert repr(series(write("log.csv", TEXTS[form].rstrip(), encoding=encoding, newline=newline))) == EXPECTED


@pytest.mark.parametrize("form", TEXTS)
def test_each_form_as_it_grows_byte_by_byte(form):
    poll, steps = poller("log"), []
    for character in TEXTS[form]:
        append("log", character)
        steps += [step for step, _ in poll().get("val/loss", [])]
    assert steps == [2, 4]


def test_a_record_without_a_step_has_the_one_before_or_else_its_number():
    assert series(write("a", '{"a": 1}\n{"a": 2}\n')) == {"a": [(1, 1), (2, 2)]}
    assert series(write("a", '{"epoch": 7, "a": 1}\n{"b": 2}\n')) == {"a": [(7, 1)], "b": [(7, 2)]}
    assert series(write("a", '{"epoch": 7, "a": 1}\n'), step_column="row") == {"epoch": [(1, 7)], "a": [(1, 1)]}


def test_other_lines_and_a_torn_one_are_reported_and_left_out(reports):
    assert series(write("a", 'Training\n{"a": 1}\n[1]\n{"a": 2}\n{"a": 3')) == {"a": [(1, 1), (2, 2)]}
    assert [report.split(": ")[2][:24] for report in reports()] == ["line 1 is no JSON object", "line 5 is cut short"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"step": 1, "loss": "tensor(1.)"}\n', "line 1: in 'loss', 'tensor(1.)' is no number"),
        ('{"step": 9, "loss": 1}\n{"epoch": 1, "loss": 1}\n', "line 2: 'loss' goes by 'step' and by 'epoch'"),
        ('{"epoch": 0.5, "loss": 1}\n', "line 1: the step ('epoch') is '0.5'"),
        ('{"a":' * 40 + "1" + "}" * 40, "line 1: is nested more than 32 levels deep"),
        ('{"a":' + "[" * 500_000, "line 1: is nested more than 32 levels deep"),
        ('[{"a":' + "[" * 500_000, "is nested more than 32 levels deep"),
        ('[{"loss": 1}, {"loss": 2', "is cut short or damaged after record 1"),
        ('[{"loss": 1}, 2]', "after record 1: is no JSON object"),
        ('[{"a": "' + "x" * 10_000_001, "has no whole record within 10,000,000 characters"),
        ('{\n"loss": 1}', "neither JSON Lines, nor a list of records"),
        ('{"format":"resultbus-journal","version":9}\n', "has journal format 9"),
        ('{"format":"resultbus-journal","version":1}\n' + "x" * 10_000_001, "has a line of more than 10,000,000 bytes"),
    ],
    ids=lambda value: value[:25],
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, message):
    with pytest.raises(LogError, match=r"^log") as error:
        replay(write("log", text), monitor=LOSS)
    assert message in str(error.value)


def test_a_run_folder_and_its_journal_under_any_name_give_all_its_events():
    run, _ = train([3, 1, 2], trackers=["tensorboard", "csv"])
    write("copy.csv", (run.dir / "journal.jsonl").read_text())
    assert list(read_log(run.dir)) == list(read_log("copy.csv")) == list(read_journal(run.dir))


def test_a_journal_is_followed_from_before_it_exists():
    poll = poller("folder")
    assert poll() == {}
    with JournalTracker("folder/journal.jsonl") as tracker:
        log_points(tracker, [1, 2])
        assert poll() == points([1, 2])
        log_points(tracker, [3])
        assert (poll(), poll()) == (points([3]), {})


def test_follow_log_goes_on_as_the_log_grows():
    events = follow_log(write("a", '{"a": 1}\n'), interval=0.01)
    assert next(events).metrics == {"a": 1}
    append("a", '{"a": 2}\n')
    assert next(events).metrics == {"a": 2}


@pytest.mark.parametrize("source", ["", "sqlite:///", "~nobody-of-that-name/log"])
def test_a_source_that_names_nothing_is_refused(source):
    write("metrics.csv", "a\n1\n")
    with pytest.raises(LogError):
        series(source)


def test_what_is_no_log_says_what_is_there():
    write("folder/a.txt", "")
    write("folder/b.txt", "")
    with pytest.raises(LogError, match=r"^folder: is no log; name one of its files or folders \(a.txt, b.txt\)"):
        series("folder")
    with pytest.raises(LogError, match=r"^folder/a.tx: does not exist; did you mean 'a.txt'"):
        series("folder/a.tx")
