"""Windows refuses to rename what a virus scanner has open. Its error is raised here in the place of the system call."""

from pathlib import Path

import pytest

import resultbus
from resultbus.common import files

pytestmark = pytest.mark.disk


def refusal(winerror):
    error = PermissionError(13, "Access is denied")
    error.winerror = winerror
    return error


@pytest.mark.parametrize("winerror", [5, 32])
def test_a_run_goes_on_though_every_rename_is_refused_at_first(tmp_path, monkeypatch, winerror):
    refused = set()

    def refusing_once(rename):
        def attempt(source, target):
            if (source, target) not in refused:
                refused.add((source, target))
                raise refusal(winerror)
            return rename(source, target)

        return attempt

    monkeypatch.setattr(Path, "rename", refusing_once(Path.rename))
    monkeypatch.setattr(Path, "replace", refusing_once(Path.replace))
    with resultbus.start({"dir": tmp_path / "run", "trackers": []}) as run:
        run.register(state={"weight": 1})
        for step in run.steps(2):
            run.log_text("sample", f"of step {step}")
            run.checkpoint(step, force=True)
    assert [path.name for path in (run.dir / "checkpoints").iterdir()] == ["step-00000002"]
    assert {"step-00000001", "step-00000002", "config.yaml"} <= {target.name for _, target in refused}


@pytest.mark.parametrize(("winerror", "seconds"), [(5, 10), (None, 0)])
def test_a_refusal_that_lasts_is_raised(tmp_path, monkeypatch, winerror, seconds):
    def refuse(source, target):
        raise refusal(winerror)

    pauses = []
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(files.time, "sleep", pauses.append)
    with pytest.raises(PermissionError):
        files.rename(tmp_path / "old", tmp_path / "new")
    assert round(sum(pauses)) == seconds
