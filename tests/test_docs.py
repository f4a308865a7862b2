"""The examples in the README and the manual run, and the manual's tables match the code."""

import dataclasses
import inspect
import itertools
import re
import sys
import types
from pathlib import Path

import pytest

from resultbus import trackers
from resultbus.policies import keeper_resolver, schedule_resolver, stopper_resolver
from resultbus.training import start
from support import ROOT, Model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = ((page, re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES)
    return [pytest.param(block, id=f"{page.name}-{n}") for page, texts in found for n, block in enumerate(texts)]


def run_example(code):
    """Run `code` with the names that it leaves to the reader. Validation is best at its third call."""
    losses, saves = (abs(n - 3) for n in itertools.count(1)), []
    names = vars(module := types.ModuleType("example"))
    sys.modules["example"] = module
    names |= {"model": Model(), "optimizer": Model(), "loader": [1, 2], "train": float, "validate": losses.__next__}
    names |= {"save": lambda: saves.append(names["epoch"]), "saves": saves}
    exec(code, names)
    return names


@pytest.mark.parametrize("code", [block for block in blocks("python") if not block.id.startswith("README")])
def test_an_example_of_the_manual_runs(code):
    run_example(code)


def test_the_readme_examples_stop_early_and_keep_the_best(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    Path("run.yaml").write_text(blocks("yaml")[0].values[0])
    with_config, without = (run_example(block.values[0]) for block in blocks("python") if block.id.startswith("README"))
    assert [checkpoint.step for checkpoint in with_config["run"].checkpoints] == [2, 3, 4, 8]
    assert (without["saves"], without["epoch"]) == ([0, 1, 2], 7)


def test_the_config_of_the_manual_starts():
    Path("run.yaml").write_text(next(block.values[0] for block in blocks("yaml") if block.id == "config.md-0"))
    with start("run.yaml") as run:
        run.log_metrics({"loss": 1, "accuracy": 1}, prefix="val")
    assert run.best == (1, 1)


def test_every_name_and_setting_is_in_the_manual():
    explained = [page for page in PAGES if page.name != "reference.md"]
    words = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", "\n".join(page.read_text() for page in explained)))))
    classes = [*trackers.tracker_resolver, *schedule_resolver, *keeper_resolver, *stopper_resolver]
    settings = {name for cls in classes for name in inspect.signature(cls).parameters}
    expected = {cls.__name__ for cls in classes} | settings
    assert expected - words == set()


def test_the_table_of_events_matches_their_fields():
    rows = re.findall(r"^\| `\w+` \| `(\w+)` \| (.*) \|$", (ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    events = [getattr(trackers, name) for name in trackers.__all__]
    assert {name: re.findall(r"\w+", fields) for name, fields in rows} == {
        cls.__name__: [field.name for field in dataclasses.fields(cls)][1:]
        for cls in events
        if trackers.Event in getattr(cls, "__bases__", ())
    }
