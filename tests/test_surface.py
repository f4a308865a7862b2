"""surface.txt lists all that is public. A line there is a promise: it may gain optional parts, and never go."""

import inspect
import re

import pytest

from resultbus import trackers
from resultbus.trackers import MemoryTracker
from support import ROOT, api, surface

pytestmark = pytest.mark.heavy  # The classes of `resultbus.callbacks` import their frameworks.


def test_each_listed_name_is_as_promised():
    problems = {line: surface.problem_with(surface.parse(line)) for line in surface.NAME_LINES}
    assert {line: problem for line, problem in problems.items() if problem} == {}


def test_the_packages_export_the_listed_names_and_no_others():
    listed = {entry.path for entry in surface.ENTRIES if not entry.path.startswith("<")}
    assert set(surface.exported_names()) == listed


def test_the_config_keys_and_flags_are_the_listed_ones():
    assert set(surface.setting_lines()) == set(surface.SETTING_LINES)


def needs_a_docstring(entry):
    """An attribute may be explained by its class, and a special method by Python."""
    if not entry.member:
        return entry.path != "resultbus.__version__"
    is_property = isinstance(inspect.getattr_static(surface.find(entry.path), entry.member, None), property)
    return is_property or (bool(entry.signature) and not entry.member.startswith("__"))


def test_everything_public_has_a_docstring_of_its_own():
    assert [entry for entry in surface.ENTRIES if needs_a_docstring(entry) and not surface.docstring_of(entry)] == []


def test_every_public_name_is_in_the_manual():
    manual = " ".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    names = {name.rpartition(".")[2] for name in surface.exported_names()} - {"__version__"}
    assert names - set(re.findall(r"\w+", manual)) == set()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("resultbus.trackers.Gone", "module 'resultbus.trackers' has no attribute 'Gone'"),
        ("<Gone>", "there must be one class <Gone>, and there are 0"),
        ("resultbus.trackers.MemoryTracker.gone", "is gone"),
        ("resultbus.trackers.MemoryTracker extends Event", "has lost a base"),
        ("resultbus.trackers.MemoryTracker(every=None)", "is now: (*, every=None, metrics=None)"),
        ("resultbus.trackers.MemoryTracker.history(name)", "is now: (key)"),
        ("resultbus.trackers.MemoryTracker.history", "is now: (key)"),
        ("resultbus.trackers.MemoryTracker.params()", "is now: cannot be called"),
        ("resultbus.trackers.make_tracker(config=None)", "is now: (config)"),
    ],
)
def test_a_broken_promise_is_noticed(line, problem):
    assert surface.problem_with(surface.parse(line)) == problem


def test_a_new_method_or_a_move_to_a_base_class_changes_neither_the_promises_nor_the_reference(monkeypatch):
    class Grown(MemoryTracker):
        def new_method(self):
            """Not on the list."""

    entries = [entry for entry in surface.ENTRIES if entry.path == "resultbus.trackers.MemoryTracker"]
    members_before = re.findall(r"(?m)^- .*", api.render())
    monkeypatch.setattr(trackers, "MemoryTracker", Grown)
    assert [entry for entry in entries if surface.problem_with(entry)] == []
    assert re.findall(r"(?m)^- .*", api.render()) == members_before
