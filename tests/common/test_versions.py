import re
from pathlib import Path

import pytest
import tomli

from compat.environments import OLDEST_MLFLOW_SERVER
from resultbus.common import versions
from resultbus.trackers import MLflowTracker, ResultbusWarning
from support import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setitem(versions.SUPPORTED, "example", versions.Range("4.9", 5))


@pytest.mark.parametrize("version", ["4.9", "4.9.0rc1", "4.10.2", "5.0.0.dev0", "5.99.1+cpu", "unknown"])
def test_a_version_in_the_range_or_one_that_says_nothing_passes_in_silence(example, version, recwarn):
    versions.check_version("example", version)
    assert not recwarn


@pytest.mark.parametrize("version", ["3.99", "4.8.9", "6.0.0rc1", "10.1"])
def test_any_other_gets_a_warning_with_the_range_and_the_command(example, version):
    expected = rf'example {re.escape(version)} is not supported.* 4\.9 to 5\.x.*pip install "example>=4\.9,<6"'
    with pytest.warns(ResultbusWarning, match=expected):
        versions.check_version("example", version)


@pytest.mark.heavy
def test_the_mlflow_tracker_checks_its_client_when_it_is_built(monkeypatch):
    (installed := Path("mlflow_skinny-2.22.1.dist-info")).mkdir()
    (installed / "METADATA").write_text("Name: mlflow-skinny\nVersion: 2.22.1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.warns(ResultbusWarning, match=r"mlflow 2\.22\.1 is not supported"):
        MLflowTracker()


def test_the_extra_and_the_manual_give_the_same_mlflow_versions():
    oldest = versions.SUPPORTED["mlflow"].oldest
    extras = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["mlflow"] == [f"mlflow>={oldest}"]
    manual = (ROOT / "docs/trackers.md").read_text()
    assert f"| The client | {oldest} to" in manual
    assert f"| The server | {OLDEST_MLFLOW_SERVER} to" in manual
