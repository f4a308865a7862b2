import csv
import io
import math
from pathlib import Path

import pandas as pd
import pytest

from resultbus.trackers import ConfigError, CSVTracker, MetricsLogged, ParamsLogged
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


def test_the_bytes_are_those_of_pythons_own_writer():
    texts = ["plain", "a,b", 'say "x"', "a\nb", "a\rb", " é ", "-log p", "a\0b"]
    numbers = [0.1, -0.0, 1e-300, 1e22, 3.0, math.inf, math.nan, 2 / 3]
    with CSVTracker("m.csv") as tracker:
        start = Path("m.csv").stat().st_size
        for loop_step in (None, 7):
            tracker.emit(MetricsLogged(dict(zip(texts, numbers, strict=True)), -3, loop_step, time=1.5))
        tracker.emit(ParamsLogged({"n": -1, "x": 1e-5, "empty": "", **{text: text for text in texts}}, time=2.5))
        written = Path("m.csv").read_bytes()[start:]
    cells = [*texts[:-2], "'-log p", "a\\x00b"]
    expected = io.StringIO()
    writer = csv.writer(expected)
    for loop_step in (None, 7):
        for cell, number in zip(cells, numbers, strict=True):
            writer.writerow([1.5, "metric", -3, loop_step, cell, number, '"a\\u0000b"' if "x00" in cell else None])
    params = [("n", -1, None), ("x", 1e-5, None), ("empty", None, ""), *((cell, None, cell) for cell in cells)]
    writer.writerows([2.5, "param", None, None, *param] for param in params)
    assert written == expected.getvalue().encode()
