"""What becomes of each value that is given to `log_image` and its siblings."""

import json
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resultbus.trackers import InvalidValueError, JournalError, JournalTracker, MemoryTracker
from resultbus.trackers.media import Histogram
from support import INF, NAN, quiet_run, read_journal
from support.media import PIXELS, pixels_of

GREY = PIXELS[..., 0]


def content(kind, value):
    tracker = MemoryTracker()
    getattr(tracker, f"log_{kind}")("key", value)
    return tracker.media("key")[0].read()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS.transpose(2, 0, 1), PIXELS),
        (PIXELS / 255, PIXELS),
        ((PIXELS / 255).astype("float16"), PIXELS),
        (PIXELS.astype("float32"), PIXELS),
        (PIXELS.astype("int64"), PIXELS),
        (PIXELS.tolist(), PIXELS),
        (PIXELS[None], PIXELS),
        (GREY, GREY),
        (GREY[None], GREY),
        (GREY[..., None], GREY),
        (GREY > 100, (GREY > 100) * 255),
        (Image.fromarray(PIXELS), PIXELS),
        (Image.fromarray(GREY).convert("F"), GREY),
        (np.array([[-2.0, 0.0], [2.0, 2.0]]), [[0, 128], [255, 255]]),
        (np.array([[NAN, 0.5], [INF, -INF]]), [[128, 128], [128, 128]]),
        (np.array([[-1e308, 1e308], [NAN, 0]]), [[0, 255], [0, 128]]),
    ],
)
def test_an_image_has_its_pixels(value, expected):
    assert np.array_equal(pixels_of(content("image", value)), expected)


@pytest.mark.parametrize("shape", [(5, 3, 6, 7), (5, 6, 7, 3), (5, 6, 7)])
def test_a_batch_becomes_a_grid(shape):
    batch = np.zeros(shape, "uint8") + np.arange(5, dtype="uint8").reshape(5, *[1] * (len(shape) - 1))
    for value in (batch, list(batch)):
        grid = np.atleast_3d(pixels_of(content("image", value)))[..., 0]
        assert grid.shape == (2 * 6 + 2, 3 * 7 + 2 * 2)
        assert grid[::8, ::9].tolist() == [[0, 1, 2], [3, 4, 128]]


def test_a_list_becomes_a_grid_whatever_its_images_sizes_and_kinds():
    images = [np.full((3, 6, 5), 0.2), np.ones((2, 7)), Image.new("RGBA", (2, 2), (1, 2, 3, 4)), Image.new("P", (1, 1))]
    grid = pixels_of(content("image", images))
    assert grid.shape == (2 * 6 + 2, 2 * 7 + 2, 4)
    assert grid[::8, ::9].tolist() == [[[51, 51, 51, 255], [255] * 4], [[1, 2, 3, 4], [0, 0, 0, 255]]]
    assert pixels_of(content("image", [np.zeros((5, 6))] * 3)).shape == (12, 14), "three images are no channels"
    with pytest.raises(InvalidValueError, match=r"^.{,450}its parts differ in size$"):
        content("image", [np.ones((3, 24, 32)).tolist(), np.ones((3, 32, 24)).tolist()])


@pytest.mark.parametrize("cell", [Image.new("RGB", (2, 2)), {"in": [Image.new("L", (2, 2))]}, object()])
def test_a_table_refuses_a_cell_that_it_would_lose(cell):
    with pytest.raises(InvalidValueError, match="a cell cannot hold"):
        content("table", [{"label": "cat", "sample": cell}])


@pytest.mark.heavy
def test_tensors_and_figures_are_images():
    import jax.numpy as jnp
    import torch
    from matplotlib.figure import Figure

    tensor = torch.tensor(PIXELS).permute(2, 0, 1) / 256
    for value in (tensor.requires_grad_(), tensor.bfloat16(), [tensor], jnp.array(PIXELS, "bfloat16")):
        assert np.abs(pixels_of(content("image", value)) - PIXELS.astype(int)).max() <= 1
    square = np.arange(27, dtype="uint8").reshape(3, 3, 3)  # Either end could be the channels.
    assert np.array_equal(pixels_of(content("image", square)), square)
    assert np.array_equal(pixels_of(content("image", torch.tensor(square))), square.transpose(1, 2, 0))
    axes = Figure((2, 1), dpi=50).subplots()
    assert pixels_of(content("image", axes.figure)).shape == pixels_of(content("image", axes)).shape == (50, 100, 4)
    assert json.loads(content("histogram", torch.nn.Parameter(torch.ones(2, 3)).half()))["sum"] == 6
    assert json.loads(content("table", [{"loss": torch.tensor(0.5)}]))["data"] == [[0.5]]


@given(st.lists(st.floats(), max_size=20))
def test_a_histogram_counts_each_number_once(numbers):
    stored = json.loads(content("histogram", numbers))
    finite = [number for number in numbers if abs(number) < INF]
    assert (sum(stored["counts"]), stored["not_finite"]) == (len(finite), len(numbers) - len(finite))
    assert stored["edges"] == sorted(set(stored["edges"]))
    assert stored["edges"][0] <= stored["min"] <= stored["max"] <= stored["edges"][-1]


def test_a_histogram_leaves_the_callers_array_as_it_was():
    weights = np.array([1.0, 1e300])
    content("histogram", weights)
    assert weights.tolist() == [1.0, 1e300]


def test_a_histogram_has_its_numbers_in_their_bins():
    stored = json.loads(content("histogram", np.array([[0, 1], [1, 64]])))
    assert (stored["counts"], stored["edges"]) == ([1, 2, *[0] * 61, 1], list(range(65)))
    assert [stored[name] for name in ("min", "max", "sum", "sum_of_squares")] == [0, 64, 66, 4098]


@pytest.mark.parametrize(
    ("value", "columns", "data"),
    [
        ([{"a": 1}, {"b": NAN, "a": np.int64(2)}], ["a", "b"], [[1, None], [2, "nan"]]),
        ([{1: [1, 2], "uri": "http://me:pw@host"}], ["1", "uri"], [["[1, 2]", "http://me:***@host"]]),
        ([], [], []),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).iloc[::-1], ["a", "b"], [[2, "y"], [1, "x"]]),
        (pd.DataFrame([[3, 0]], index=["cat"], columns=["cat", "dog"]), ["index", "cat", "dog"], [["cat", 3, 0]]),
        (pd.crosstab(pd.Series([7], name="true"), pd.Series([1])), ["true", "1"], [[7, 1]]),
    ],
)
def test_a_table_has_its_cells(value, columns, data):
    assert json.loads(content("table", value)) == {"columns": columns, "data": data}


@pytest.mark.parametrize(
    ("kind", "value", "advice"),
    [
        ("image", "cat.png", "a PIL image or a matplotlib figure, .*got 'cat.png'"),
        ("image", np.zeros(9), r"got the shape \(9,\)"),
        ("image", np.zeros((2, 5, 6, 7)), "1, 3 or 4 channels"),
        ("image", np.zeros((0, 3)), "got the shape"),
        ("image", np.broadcast_to(0, (10**5, 10**5)), "the limit is"),
        ("text", 3, "expected a str, got 3"),
        ("text", b"bytes", "expected a str"),
        ("histogram", ["a"], "a list of numbers"),
        ("histogram", {"a": 1}, "a list of numbers"),
        ("histogram", [1j], "a list of numbers"),
        ("table", [[1, 2]], "a list of dicts or a DataFrame, but row 0 is"),
        ("table", {"a": [1]}, "a list of dicts or a DataFrame"),
        ("table", [{"a": 1}] * 1_000_001, "1,000,001 rows, and the limit is 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_of_the_kind_is_refused_with_what_would_do(kind, value, advice):
    tracker = MemoryTracker()
    with pytest.raises(InvalidValueError, match=f"the {kind} 'val/key' is not logged: .*{advice}"):
        getattr(tracker, f"log_{kind}")("key", value, prefix="val")
    assert tracker.events == []


@pytest.mark.parametrize(
    ("path", "problem"),
    [("absent", "No such file"), (".", "is a folder"), ("pipe", "no regular file"), (3, "the path")],
)
def test_what_is_no_file_is_refused(path, problem):
    os.mkfifo("pipe")
    with pytest.raises(InvalidValueError, match=problem):
        MemoryTracker().log_file(path, "key")


@pytest.mark.parametrize(
    ("value", "method"),
    [("hello", "log_text"), (PIXELS, "log_image"), (np.zeros(3), "log_histogram"), ([{}, {}], "log_table")],
)
def test_log_metrics_points_to_the_right_method(value, method):
    with pytest.raises(InvalidValueError, match=f"use {method}"):
        MemoryTracker().log_metrics({"key": value})


def test_log_metrics_takes_a_list_of_one_number():
    (tracker := MemoryTracker()).log_metrics({"lr": [0.1], "nested": {"lr": (np.float32(0.5),)}})
    assert tracker.events[-1].metrics == {"lr": 0.1, "nested/lr": 0.5}


def test_an_omitted_step_is_as_for_a_metric():
    run, _ = quiet_run(monitor=None)
    with run:
        run.log_text("a", "before")
        for step in run.steps(5):
            if step > 3:
                run.log_text("a", "inside")
    assert [(each.step, each.loop_step) for each in run.trackers[0].media("a")] == [(1, None), (4, 4), (5, 5)]


@given(st.text(min_size=1) | st.sampled_from(["../../x", "/etc/x", "..", "a/" * 300, "C:\\x", "\0", "\udcff", "-x"]))
def test_no_key_names_a_path_outside_the_folder(key):
    with JournalTracker("deep/er/journal.jsonl") as tracker:
        events = []
        tracker.bus.subscribe(events.append)
        tracker.log_text(key, "text")
    assert Path("deep/er", events[0].path).resolve().parent == Path("deep/er/media/texts").resolve()
    assert [event.read() for event in read_journal("deep/er") if event == events[0]] == [b"text"]
    Path("deep/er/journal.jsonl").unlink()


def test_a_journal_that_names_another_file_gives_nothing_of_it(reports):
    with JournalTracker("run/journal.jsonl") as tracker:
        tracker.log_text("a", "text")
        tracker.log_text("b", "text")
    _, first, second, _ = read_journal("run")
    Path("secret").write_text("text")
    Path("run/journal.jsonl").write_text(Path("run/journal.jsonl").read_text().replace(first.path, "../secret"))
    Path("run", second.path).write_text("else")
    (_, left, _) = read_journal("run")
    assert "skipped a damaged line" in reports()[0]
    with pytest.raises(JournalError, match="the text 'b' of step 1, is missing or no longer has the checksum"):
        left.read()


def test_a_large_file_is_copied_and_is_not_held_in_memory():
    Path("model.tar.gz").write_bytes(data := os.urandom(17 << 20))
    run, _ = quiet_run(dir="run", monitor=None)
    with run:
        run.log_file("model.tar.gz")
    (event,) = run.trackers[0].media("model.tar.gz")
    assert len(pickle.dumps(event)) < 1000
    Path("model.tar.gz").unlink()
    assert event.path.endswith(".tar.gz")
    assert Path("run", event.path).read_bytes() == data


def test_masked_numbers_are_left_out_of_a_histogram():
    histogram = Histogram.of(np.ma.array([1.0, 2, -9999], mask=[0, 0, 1]))
    assert (histogram.min, histogram.not_finite) == (1, 1)


def test_a_table_of_an_unknown_kind_is_refused():
    with pytest.raises(InvalidValueError):
        MemoryTracker().log_table("k", SimpleNamespace(columns=[[1]], shape=(1, 1)))
