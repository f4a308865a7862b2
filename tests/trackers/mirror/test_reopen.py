"""`reopen` of a folder that has a mirror."""

import pytest

from resultbus.trackers import ConfigError
from resultbus.training import reopen
from support import quiet_run, readers, train

pytestmark = pytest.mark.heavy


def test_a_folder_that_is_behind_is_first_brought_up_to_date(s3):
    config = {"resume": True, "mirror": s3.url}
    train([3, 2], dir="workstation", **config)
    train([3, 2, 1], dir="elsewhere", **config)
    with reopen("workstation") as run:
        run.log_metrics({"test": 0.5}, run.best.step)
    assert b'"test"' in s3.journal()
    assert readers.from_journal("workstation").series == {"loss": [(1, 3), (2, 2), (3, 1)], "test": [(3, 0.5)]}


def test_it_is_refused_while_a_job_elsewhere_has_the_run(s3, reports):
    config = {"resume": True, "mirror": {"url": s3.url, "lease": 1}}
    train([3, 2], dir="workstation", **config)
    run, _ = quiet_run(dir="elsewhere", **config)
    with run, pytest.raises(ConfigError, match="is still writing"):
        reopen("workstation")
    reports()
