"""The Trainer's own token."""

from pathlib import Path

import pytest

from support.trainer import bert, run_with, trainer_for

pytestmark = pytest.mark.heavy


def test_it_is_in_no_file_of_the_run_and_may_be_rotated():
    for epochs in (1, 2):
        with run_with(trackers=["csv"]) as run:
            trainer = trainer_for(run, bert(), hub_token=f"PLANTED-{epochs}", num_train_epochs=epochs)
            trainer.fit()
        assert (trainer.args.hub_token, len(trainer.seen)) == (f"PLANTED-{epochs}", 4)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert "training_args.bin" in [path.name for path in files]
    assert [path for path in files if b"PLANTED" in path.read_bytes()] == []
