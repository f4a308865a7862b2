"""Using the report as a reader does: with the mouse and the keyboard, in Chromium."""

import signal
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from resultbus.cli.pages.shown_run import Reading, ShownRun
from support import LOSS, quiet_run, wait_for
from support.browser import browsing
from support.cli import resultbus
from support.logs import append, losses_csv, write

pytestmark = pytest.mark.heavy

RUNS, KEYS, SMOOTHING = "[name=runs]", "[name=keys]", "[name=smoothing]"
SLIDER = "[data-media] input"
HOSTILE = "</script><b>&amp;<img src=x>"


@pytest.fixture(scope="module")
def browser():
    with browsing() as tab:
        yield tab


@pytest.fixture
def report(browser):
    def opened(*arguments):
        resultbus("report", *arguments)
        browser.open("report.html")
        return browser

    return opened


def begin(lr, fold, **params):
    return quiet_run(dir=f"runs/{lr}-{fold}", params={"lr": lr, "fold": fold, **params}, checkpoints=False)[0]


def log_step(run, step):
    """The loss is ten times the rate, plus the fold, minus the step. The image is as wide as the step says."""
    run.log_metrics({"loss": 10 * run.params["lr"] + run.params["fold"] - step, "tokens": 100 * step**2})
    run.log_image("sample", np.zeros((5, 10 + step), np.uint8))


def finished(lr, fold, steps=3, **params):
    with begin(lr, fold, **params) as run:
        for step in run.steps(steps):
            log_step(run, step)
        run.log_metrics({"test/acc": lr + fold / 10})


@pytest.fixture
def sweep():
    for lr in (1, 2):
        for fold in (0, 2):
            finished(lr, fold)


def lines(page, chart=0):
    """Each name's topmost line."""
    traces = [trace for trace in page["charts"][chart] if not trace["symbol"] and not trace["is_band"]]
    return {trace["name"]: list(zip(trace["x"], trace["y"], strict=True)) for trace in traces}


def columns(table):
    return {heading: cells for heading, *cells in zip(*table, strict=True)}


@pytest.mark.usefixtures("sweep")
def test_one_table_has_params_and_test_scores_and_the_filter_chooses_rows_curves_and_images(report):
    tab = report("runs")
    (table,) = tab.look()["tables"]
    assert [columns(table)[name] for name in ("lr", "fold", "test/acc")] == [
        ["1", "1", "2", "2"],
        ["0", "2", "0", "2"],
        ["1", "1.2", "2", "2.2"],
    ]
    for text, names in (("lr>1", ["2-0", "2-2"]), ("FINISHED -fold=0 test/acc<2", ["1-2"]), ("2-0", ["2-0"])):
        tab.type(RUNS, text)
        page = tab.look()
        assert columns(page["tables"][0])["Run"] == sorted(lines(page)) == names
        assert page["captions"] == [f"{name}, step 3" for name in names]
    tab.type(RUNS, "rl>1")
    assert "No column is called rl" in tab.look()["remarks"]
    tab.type(RUNS, "")
    tab.click("th", "fold")
    assert columns(tab.look()["tables"][0])["Run"] == ["1-0", "2-0", "1-2", "2-2"]
    tab.click(".legendtoggle")
    wait_for(lambda: len(lines(tab.look(), -1)) == 3)
    tab.type(KEYS, "tok")
    assert tab.look()["headings"] == ["4 runs", "Other metrics", "tokens"]


@pytest.mark.usefixtures("sweep")
def test_a_setting_has_its_mean_in_a_band_that_follows_the_filter(report):
    finished(1, 7)
    finished(1, 4, steps=2)
    tab = report("runs", "--group-by", "lr", "--where", "fold<5", "--x", "tokens")
    page = tab.look()
    settings = columns(page["tables"][0])
    assert (settings["Runs"], settings["test/acc"]) == (["3", "2"], ["1.2 ± 0.2", "2.1 ± 0.14"])
    dotted, solid = (trace["y"] for trace in page["charts"][0] if trace["name"] == "lr=1" and not trace["is_band"])
    assert (dotted, solid) == ([11, 10, 8], [11, 10, None])
    (band,) = (trace for trace in page["charts"][0] if trace["name"] == "lr=1" and trace["is_band"])
    assert band["x"] == [100, 400, 900, 900, 400, 100]
    assert band["y"] == pytest.approx([13, 12, 8 + 2**0.5, 8 - 2**0.5, 8, 9])
    tab.type(RUNS, "fold=2")
    tab.click("[name=singly]")
    first, second = [(100, 11), (400, 10), (900, 9)], [(100, 21), (400, 20), (900, 19)]
    assert lines(tab.look()) == {"lr=1": first, "1-2": first, "lr=2": second, "2-2": second}


def test_smoothing_gives_the_mean_of_a_thinned_curve_and_leaves_its_spike_in_the_chart(report):
    values = [500 if step == 7001 else 10 * (step % 10 == 0) for step in range(1, 10_001)]
    tab = report(losses_csv(values))
    tab.click(SMOOTHING, across=0.98)
    logged, smooth = tab.look()["charts"][0]
    assert (7001, 500) in zip(logged["x"], logged["y"], strict=True)
    assert smooth["y"][50:] == pytest.approx([statistics.mean(values)] * len(smooth["y"][50:]), abs=0.35)
    assert tab.look()["ranges"][0][1] < 500
    tab.click(".scales button", "All")
    assert tab.look()["ranges"][0][1] > 500


def test_the_slider_goes_through_the_steps_of_an_image(report):
    finished(1, 0, steps=5)
    finished(2, 0, steps=2)
    tab = report("runs")
    assert tab.look()["images"] == [[15, 5], [12, 5]]
    tab.click(SLIDER, across=0.5)
    assert tab.look()["captions"] == ["1-0, step 3", "2-0, step 2"]
    tab.click(SLIDER, across=0.01)
    assert tab.look()["images"] == [[11, 5], [11, 5]]


def test_time_is_charted_in_a_unit_that_suits_it(report):
    write("log.csv", "step,time,loss\n" + "".join(f"{step},{2e9 + 7200 * step},{step}\n" for step in range(3)))
    tab = report("log.csv", "--x", "time")
    assert lines(tab.look()) == {"log.csv": [(0, 0), (2, 1), (4, 2)]}
    assert tab.run("document.querySelector('.xtitle').textContent") == "hours"
    assert "has no 'tokens' for --x" in resultbus("report", "log.csv", "--x", "tokens", status=2).err
    assert "no run meets" in resultbus("report", "log.csv", "--where", "loss>2", status=2).err


def test_params_tags_and_texts_stay_text_and_long_params_are_told_apart(report):
    for fold, kind in enumerate(["supervised", "contrastive"]):
        with begin(1, fold, init=f"{'pretrained/' * 6}{kind}.pt", **{HOSTILE: f"{HOSTILE}{fold}"}) as run:
            for step in run.steps(2):
                run.log_metrics({"loss": fold - step})
                run.log_text(f"{HOSTILE}'", HOSTILE)
    resultbus("tag", "runs", f"note={HOSTILE}")
    page = report("runs", "--group-by", HOSTILE).look()
    runs = columns(page["tables"][1])
    assert (runs[HOSTILE], runs["note"], page["code"]) == ([f"{HOSTILE}0", f"{HOSTILE}1"], [HOSTILE] * 2, [HOSTILE] * 2)
    assert [cell.rpartition("/")[2] for cell in runs["init"]] == ["supervised.pt", "contrastive.pt"]
    assert f"{HOSTILE}={HOSTILE}0" in page["labels"]
    assert page["elements"] == 0


def test_a_value_at_the_best_is_found_where_thinning_has_dropped_it(report):
    write("log.csv", "step,loss,acc\n" + "".join(f"{step},{abs(step - 1001)},{step}\n" for step in range(9000)))
    tab = report("log.csv", "--monitor", "loss", "--mode", "min", "--show", "at_best.acc")
    assert columns(tab.look()["tables"][0])["at_best.acc"] == ["1001"]


def test_an_open_page_follows_the_runs_and_keeps_what_the_reader_chose(browser):
    def parts():
        return set(Path("report.html.live").glob("part-*"))

    finished(2, 0)
    with subprocess.Popen([sys.executable, "-m", "resultbus", "report", "runs", "--watch"]) as command:
        try:
            wait_for(Path("report.html").exists)
            browser.open("report.html")
            browser.type(RUNS, "-3-0")
            browser.click(SLIDER, across=0.01)
            of_the_ended = {path: path.stat().st_mtime_ns for path in parts() if b'"body"' not in path.read_bytes()}
            finished(3, 0)
            with begin(1, 0) as run:
                for step in run.steps(2):
                    log_step(run, step)
                wait_for(lambda: lines(browser.look()).get("1-0") == [(1, 9), (2, 8)])
                page = browser.look()
                assert columns(page["tables"][0])["Status"] == ["running", "finished"]
                assert page["captions"] == ["1-0, step 1", "2-0, step 1"]
                assert "● live" in page["remarks"]
            assert of_the_ended == {path: path.stat().st_mtime_ns for path in of_the_ended}
            assert "another `resultbus report` keeps" in resultbus("report", "runs", "--watch", status=2).err
        finally:
            command.send_signal(signal.SIGTERM)
    assert command.returncode == 0
    assert not Path("report.html.live").exists()
    wait_for(lambda: "No longer live" in browser.look()["remarks"])
    browser.open("report.html")
    page = browser.look()
    assert (sorted(lines(page)), page["loaded"]) == (["1-0", "2-0", "3-0"], 0)


def test_a_live_run_is_replayed_again_even_if_nothing_follows_its_last_values():
    run = ShownRun(losses_csv([3, 2]), Reading({}, None, "step", {"monitor": LOSS}, ()), buckets=10)
    run.refresh(final=False)
    assert run.best == (2, 2)
    append(run.source, "3,1\n")
    wait_for(lambda: run.refresh(final=False) or run.row["best_step"] == 3)
    version = run.version
    run.refresh(final=False)
    assert run.version == version


def test_a_hidden_run_that_loses_its_colour_comes_back(report):
    for fold in range(9):
        finished(1, fold)
    tab = report("runs")
    tab.type(RUNS, "fold=8")
    tab.click(".legendtoggle")
    tab.type(RUNS, "")
    wait_for(lambda: "1-8" in lines(tab.look()))
