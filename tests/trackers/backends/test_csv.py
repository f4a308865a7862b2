from pathlib import Path

import pandas as pd
import pytest

from resultbus.trackers import ConfigError, CSVTracker
from support import readers


def test_pandas_reads_numbers_at_full_precision_even_when_keys_appear_late():
    with CSVTracker("m.csv") as tracker:
        tracker.log_params({"name": "a,b\nc", "shift": -1})
        tracker.log_metrics({"a": 0.123456789012})
        tracker.log_metrics({"a": -2, "b": 1e-300})
    table = pd.read_csv("m.csv")
    wide = table[table.kind == "metric"].pivot(index="step", columns="key", values="value")
    assert wide.fillna(0).to_dict() == {"a": {1: 0.123456789012, 2: -2}, "b": {1: 0, 2: 1e-300}}
    assert readers.from_csv("m.csv").params == {"name": "a,b\nc", "shift": "-1"}


@pytest.mark.parametrize("text", ["=1+1", "+x", "-log p", "@home", "\t=1", " =1", "'quoted"])
def test_text_stays_text_in_a_spreadsheet(text):
    with CSVTracker("m.csv") as tracker:
        tracker.log_metrics({text: 1})
        tracker.log_params({"note": text})
    _, metric, param, _ = readers.csv_rows("m.csv")
    assert metric["key"] == param["text"] == f"'{text}"


def test_a_second_run_continues_the_table_under_one_header():
    for value in (1, 2):
        with CSVTracker("m.csv") as tracker:
            tracker.log_metrics({"a": value})
    assert readers.from_csv("m.csv").series == {"a": [(1, 1), (1, 2)]}
    assert Path("m.csv").read_text().count("loop_step") == 1


def test_somebody_elses_table_is_refused():
    Path("m.csv").write_text("epoch,loss\n1,2\n")
    with pytest.raises(ConfigError, match="another table"):
        CSVTracker("m.csv")
