"""Cells that are run twice, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT
from support.webhooks import serving_webhook

pytestmark = pytest.mark.heavy

SET_UP = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from resultbus.policies import EarlyStopping
from resultbus.training import start
from support import LOSS, Model
"""
START = """
run = start({"dir": "run", "resume": True, "monitor": LOSS, "stop": {"type": "early_stopping", "patience": 2}})
run.register(model=Model())
run
"""


def outputs(*cells):
    """What each cell shows, as text."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in (SET_UP, *cells)])
    NotebookClient(notebook, allow_errors=True, timeout=120).execute()
    return [
        "".join(out.get("text") or out.get("ename") or out["data"]["text/plain"] for out in cell.outputs)
        for cell in notebook.cells[1:]
    ]


def loop(steps, loss="abs(step - 2)"):
    return f"for step in run.steps({steps}):\n    run.log_metrics({{'loss': {loss}}})"


def test_a_run_survives_typos_and_cells_that_are_run_again():
    _, typo, _, mended, again, restarted, stopped, after = outputs(
        START, loop(2, "oops"), loop(2, "oops"), loop(2), loop(2), START, loop(9), loop(9)
    )
    assert "NameError" in typo
    assert mended.startswith("step 1/2")
    assert "run.steps(2) has no steps, since the run is at step 2 already" in again
    assert "Resuming after step 2" in restarted
    assert restarted.endswith("<Run run: open, best 0 at step 2>")
    assert "Stopped at step 4 by early_stopping" in stopped
    assert "since the run has stopped at step 4 (early_stopping)" in after


def test_a_policy_that_was_left_on_an_earlier_writer_raises_and_a_new_one_starts_anew():
    writer = "from tensorboardX import SummaryWriter\nwriter = SummaryWriter('tb')\nimport gc\n_ = gc.collect()"
    policy = "should_stop = EarlyStopping(writer, 'loss', mode='min', patience=2)\nshould_stop"
    train = "for step in range(9):\n    writer.add_scalar('loss', step, step)\n    if should_stop(step): break\nstep"
    _, shown, first, _, stale, _, anew = outputs(
        writer, policy, train, f"writer.close()\n{writer}", train, policy, train
    )
    assert shown.startswith("EarlyStopping(metric_selection='loss', patience=2")
    assert (first, anew) == ("2", "2")
    assert stale == "MissingMetricError"


def test_what_a_failed_step_logged_stops_nothing_and_a_break_is_no_failure():
    failing = loop(9, "step") + "\n    assert step < 3"
    breaking = "from tqdm import tqdm\nfor step in tqdm(run.steps(9), disable=True): break"
    *_, redone, _, _, after = outputs(START, failing, loop(4, "-step"), breaking, "oops", loop(6, "-step"))
    assert redone.startswith("step 3/4")
    assert after.startswith("step 6/6")


def test_an_interrupt_of_the_kernel_spares_the_helper_whose_reports_reach_the_cell():
    with serving_webhook() as webhook:
        trackers = [{"type": "notify", "urls": [webhook.url, "json://127.0.0.1:1"]}]
        _, interrupted, ended = outputs(
            f"run = start({{'trackers': {trackers}, 'checkpoints': False}})",
            "import os, signal, time\nos.killpg(0, signal.SIGINT)\ntime.sleep(9)",
            "run.end_run()",
        )
    assert (interrupted, len(webhook.messages)) == ("KeyboardInterrupt", 1)
    assert ended == "resultbus: the notification could not be sent through JSON\n"
