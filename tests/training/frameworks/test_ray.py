"""A run inside a trial of Tune, whose session is stood in for. `tests/compat/on_ray.py` has the real Ray."""

import sys
from types import SimpleNamespace

import pytest

from support import kept, quiet_run, train


class Session:
    world_rank = storage = None

    def __init__(self):
        self.reports = []

    def report(self, metrics, checkpoint=None):
        self.reports.append((metrics, checkpoint))
        if metrics["loss"] > 1:
            raise SystemExit  # As Tune ends a trial.


@pytest.fixture
def session(monkeypatch):
    session = Session()
    tune = SimpleNamespace(
        report=lambda *args, **kwargs: session.report(*args, **kwargs),
        Checkpoint=SimpleNamespace(from_directory=lambda path: path.name),
    )
    monkeypatch.setitem(sys.modules, "ray.train._internal.session", SimpleNamespace(get_session=lambda: session))
    monkeypatch.setitem(sys.modules, "ray.tune", tune)
    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    return session


def test_each_evaluation_is_reported_with_its_checkpoint(session):
    train([0.5, None, 0.25], report_to_ray=True)
    assert session.reports == [
        ({"step": 1, "loss": 0.5}, "step-00000001"),
        ({"step": 3, "loss": 0.25}, "step-00000003"),
    ]
    assert "report" not in vars(session)


def test_a_trial_that_is_ended_inside_its_own_report_is_pruned_and_keeps_its_best(session):
    run, _ = quiet_run()

    def trial():
        with run:
            for step in run.steps(5):
                run.log_metrics({"loss": 3 - step / 2})
                session.report({"loss": step})

    with pytest.raises(SystemExit):
        trial()
    assert (run.stop.reason, run.stop.step, kept(run)[-1]) == ("pruned", 2, 2)
