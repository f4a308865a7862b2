"""Loading a checkpoint in another script, with no run."""

import pytest

from resultbus.training import CheckpointError, restore
from support import Model, contents, quiet_run, train

EVERY_OTHER = {"save": {"type": "every", "frequency": 2}, "keep": {"type": "last", "keep": 9}}


def test_it_loads_only_what_is_named_and_changes_nothing():
    run, model = quiet_run(checkpoints=EVERY_OTHER)
    with run:
        run.register(optimizer=Model())
        for model.weights in run.steps(6):
            run.log_metrics({"loss": [9, 3, 1, 2, 4, 5][model.weights - 1]})
    before, loaded = contents(run.dir), Model()
    assert restore(run.dir) == run.best_checkpoint
    for arguments, step in [
        ((run.dir,), 4),
        ((run.dir, "last"), 6),
        ((run.dir, 2), 2),
        ((run.checkpoints[1].path,), 4),
    ]:
        assert (restore(*arguments, model=loaded).step, loaded.weights) == (step, step)
    assert contents(run.dir) == before
    assert (run.restore(run.checkpoints[0].path).step, run.restore(str(run.checkpoints[1].path)).step) == (2, 4)


def test_the_best_of_a_run_that_has_not_ended_is_found_and_never_guessed():
    run, _ = quiet_run(checkpoints=EVERY_OTHER)
    with run:
        for step in run.steps(4):
            run.log_metrics({"loss": -step})
            if step == 3:
                assert restore(run.dir).step == 2
        # The loop is over, and the run is still open.
        assert restore(run.dir).step == 4
        for step in run.steps(6):
            run.log_metrics({"loss": -step})
            if step == 6:
                with pytest.raises(CheckpointError, match=r"step 5 is best, but has no checkpoint; .* steps 2, 4$"):
                    restore(run.dir)


def test_what_is_not_there_is_named():
    run, _ = train([1, 2])
    for call, message in [
        (lambda: restore("nowhere"), "nowhere is neither a run folder nor a checkpoint"),
        (lambda: restore(run.dir, "bset"), "expected 'best', 'last' or one of the steps 1, 2"),
        (lambda: restore(run.dir, modle=Model()), "unknown item 'modle'; did you mean 'model'"),
        (lambda: restore(train([1], checkpoints=False)[0].dir), "has no checkpoint"),
        (lambda: restore(train([1], monitor=None)[0].dir), "the run has none; restore 'last'"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
