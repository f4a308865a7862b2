"""The page of a tuning: the rule, its trade-off, and where it stops the runs."""

from pathlib import Path

from ...policies.tuning.inputs import Curve, Tuning
from ..tuning_text import as_config, expectation_rows, trade_off_rows
from .charts import COLOURS, Chart, library
from .page import element, html_table, write_page

_MOST_RUNS_DRAWN = 60


def write_tuning_page(path: Path, tuning: Tuning, stopped: list[tuple[Curve, int]]) -> None:
    """`stopped` has each run with the evaluation at which the rule stops it."""
    header, *rows = trade_off_rows(tuning)
    drawn = stopped[:: -(-len(stopped) // _MOST_RUNS_DRAWN)]
    parts = [
        element("pre", "\n".join(as_config(tuning))),
        *(element("p", f"{label}: {text}") for label, text in expectation_rows(tuning)),
        *(element("p", f"{note}.") for note in tuning.notes),
        element("h2", "The trade-off"),
        element("p", "On held-out runs. \N{BLACK STAR} is the rule above."),
        _trade_off_chart(tuning).as_html(),
        html_table(header, ((None, row) for row in rows)),
        element("h2", "Where the rule stops"),
        element("p", f"{len(drawn)} of the {tuning.runs} runs. What comes after a stop is grey."),
        _runs_chart(str(tuning.monitor["metric"]), drawn).as_html(),
    ]
    write_page(path, f"A stopping rule for {tuning.monitor['metric']}", library(), parts)


def _trade_off_chart(tuning: Tuning) -> Chart:
    chart, others = Chart("mean regret, %", "training saved, %", height=360, legend=False), tuning.trade_off
    regrets, saved = [100 * other.mean_regret for other in others], [100 * other.training_saved for other in others]
    chart.line("held out", COLOURS[0], regrets, saved)
    chart.markers("held out", COLOURS[1], "star", [(100 * tuning.mean_regret, 100 * tuning.training_saved, "chosen")])
    return chart


def _runs_chart(metric: str, stopped: list[tuple[Curve, int]]) -> Chart:
    chart = Chart("step", metric, height=480, legend=False)
    for run, stop in stopped:
        if stop < len(run.steps) - 1:
            chart.line(run.name, "#cccccc", run.steps[stop:], run.values[stop:])
    for run, stop in stopped:
        chart.line(run.name, COLOURS[0], run.steps[: stop + 1], run.values[: stop + 1])
    return chart
