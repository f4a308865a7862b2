"""The words for a tuning, in the terminal and on its page."""

from ..policies.tuning.outcomes import Tuning
from ..training.config.files import to_yaml_line


def as_config(tuning: Tuning) -> list[str]:
    """The lines to paste."""
    stop = ["stop:", *(f"  - {to_yaml_line(entry)}" for entry in tuning.stop)]
    return [f"monitor: {to_yaml_line(tuning.monitor)}", *(stop if tuning.stop else ["stop: []  # Do not stop early."])]


def expectation_rows(tuning: Tuning) -> list[tuple[str, str]]:
    """What to expect of the rule, and how sure that is."""
    if not tuning.stop:
        return [("Why", f"no rule saves training within a regret of {tuning.max_regret:.2%} on {tuning.runs} runs")]
    (least, most), (lowest, highest) = tuning.training_saved_interval, tuning.mean_regret_interval
    return [
        ("Judged on", f"{tuning.runs} runs, each held out of the search in turn"),
        ("Training saved", f"{tuning.training_saved:.1%} (90% sure: {least:.1%} to {most:.1%})"),
        ("Mean regret", f"{tuning.mean_regret:.2%} (90% sure: {lowest:.2%} to {highest:.2%})"),
        ("Worst regret", f"{tuning.worst_regret:.2%}"),
    ]


def trade_off_rows(tuning: Tuning) -> list[tuple[str, ...]]:
    """A header, and a row for each regret around the one that was asked for."""
    rows = [
        (
            f"{other.max_regret:g}{' (chosen)' * (other.max_regret == tuning.max_regret)}",
            f"{other.training_saved:.1%}",
            f"{other.mean_regret:.2%}",
            f"{other.worst_regret:.2%}",
        )
        for other in tuning.trade_off
    ]
    return [("--max-regret", "Training saved", "Mean regret", "Worst regret"), *rows]
