"""The words for a tuning, in the terminal and on its page."""

from ..policies.tuning.inputs import ENOUGH_RUNS, Tuning
from ..training.config.files import to_yaml_line


def as_config(tuning: Tuning) -> list[str]:
    """The rule as lines to paste into a config."""
    stop = ["stop:", *(f"  - {to_yaml_line(entry)}" for entry in tuning.stop)]
    return [f"monitor: {to_yaml_line(tuning.monitor)}", *(stop if tuning.stop else ["stop: []  # Do not stop early."])]


def expectation_rows(tuning: Tuning) -> list[tuple[str, str]]:
    """What to expect of the rule, and how sure that is."""
    if not tuning.stop:
        return [
            ("Why", f"no rule saves training within a regret of {_percent(tuning.max_regret)} on {tuning.runs} runs")
        ]
    (least, most), (lowest, highest) = tuning.training_saved_interval, tuning.mean_regret_interval
    sure = "90% sure: " if tuning.runs >= ENOUGH_RUNS else ""
    return [
        ("Judged on", f"{tuning.runs} runs, each held out of the search in turn"),
        ("Training saved", f"{tuning.training_saved:.1%} ({sure}{least:.1%} to {most:.1%})"),
        ("Mean regret", f"{_percent(tuning.mean_regret)} ({sure}{_percent(lowest)} to {_percent(highest)})"),
        ("Worst regret", _percent(tuning.worst_regret)),
    ]


def trade_off_rows(tuning: Tuning) -> list[tuple[str, ...]]:
    """A header, and a row for each regret around the one that was asked for."""
    rows = [
        (
            f"{other.max_regret:g}{' (chosen)' * (other.max_regret == tuning.max_regret)}",
            f"{other.training_saved:.1%}",
            _percent(other.mean_regret),
            _percent(other.worst_regret),
        )
        for other in tuning.trade_off
    ]
    return [("--max-regret", "Training saved", "Mean regret", "Worst regret"), *rows]


def _percent(regret: float) -> str:
    return f"{regret:.2%}" if regret >= 1e-4 or not regret else f"{100 * regret:.1g}%"
