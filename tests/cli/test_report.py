import json
from pathlib import Path

import pytest

from support import train
from support.browser import opened
from support.cli import resultbus
from support.logs import losses_csv, write

pytestmark = pytest.mark.heavy

HOSTILE = "</script><script>document.title='run'</script><b>&amp;<img src=x><a href='x'>%{y}$1$</a>"


def marked(chart):
    assert all(trace["is_drawn"] for trace in chart)
    return [(trace["symbol"], list(zip(trace["x"], trace["y"], strict=True))) for trace in chart]


def test_runs_stand_side_by_side_with_their_decisions_marked_and_names_stay_text():
    for name, losses in (("<b>one", [3, 1, 2, 4, 0]), ("two", [5, "nan", 4])):
        write(f"logs/{name}", "".join(json.dumps({HOSTILE: loss, f"{HOSTILE}2": 1}) + "\n" for loss in losses))
    resultbus(
        "report", "logs/<b>one", "logs/two", "--monitor", HOSTILE, "--mode", "min", "--patience", 2, "-o", "out/a.html"
    )
    page = opened("out/a.html")
    assert marked(page["charts"][0]) == [
        (None, [(1, 5), (2, None), (3, 4)]),
        (None, [(1, 3), (2, 1), (3, 2), (4, 4), (5, 0)]),
        ("triangle-up", [(2, 0.98)]),
        ("circle-open", [(3, 4)]),
        ("star", [(3, 4)]),
        ("circle-open", [(2, 1), (4, 4)]),
        ("x", [(4, 4)]),
        ("star", [(5, 0)]),
    ]
    assert page["headings"] == ["2 runs", HOSTILE, "Other metrics", f"{HOSTILE}2"]
    assert sorted(page["labels"]) == sorted(["<b>one", "two", HOSTILE])
    assert page["cells"][:2] == ["<b>one", "0"]
    assert (page["title"], page["elements"], page["loaded"]) == ("2 runs", 0, 0)


def test_without_a_policy_a_run_folder_shows_what_it_decided_and_a_long_curve_keeps_its_spike():
    run, _ = train([2, 1, 3, 4], stop={"type": "early_stopping", "patience": 1})
    resultbus("report", run.dir, losses_csv([99 if step == 12_345 else 1 for step in range(1, 20_001)]))
    (_, long), line, kept, stop, best = marked(opened("report.html")["charts"][0])
    assert [points for _, points in (line, kept, stop, best)] == [
        [(1, 2), (2, 1), (3, 3)],
        [(2, 1), (3, 3)],
        [(3, 3)],
        [(2, 1)],
    ]
    assert len(long) < 2100
    assert {(1, 1), (12_345, 99), (20_000, 1)} <= set(long)


def test_it_charts_the_chosen_keys_and_says_how_many_it_leaves_out():
    log = write("log", json.dumps({f"k{n}": n for n in range(40)}) + "\n")
    Path(log).write_text(Path(log).read_text() * 2)
    resultbus("report", log)
    assert "4 more keys are left out" in Path("report.html").read_text()
    resultbus("report", log, "--metrics", "k39")
    assert Path("report.html").read_text().count("<h3>k") == 1


def test_it_replaces_no_log():
    assert "is no output of `resultbus report`" in resultbus("report", losses_csv([1]), "-o", "log.csv", status=2).err
    assert Path("log.csv").read_text().startswith("epoch")


def test_a_pattern_that_matches_no_key_is_refused():
    run, _ = train([2, 1])
    error = resultbus("report", run.dir, "--metrics", "loss", "--metrics", "los,acc", status=2).err
    assert "--metrics: 'los,acc' matches no key; the closest keys are 'loss'" in error
    assert not Path("report.html").exists()


def test_a_param_and_a_tag_of_one_name_have_the_headings_of_ls():
    for depth in (None, 3):
        train([depth or 1], params={"depth": depth}, tags={"depth": "deep"})
    resultbus("report", "runs", "--group-by", "depth")
    settings, (headings, *_) = opened("report.html")["tables"]
    assert [row[0] for row in settings] == ["depth", "None", "3"]
    assert [heading for heading in headings if "depth" in heading] == ["depth", "tags.depth"]
