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


@pytest.mark.parametrize("checkpoints", [{}, {"keep": {"type": "best", "keep": 3}}, EVERY_OTHER])
@pytest.mark.parametrize("asks_to_stop", [True, False])
def test_at_any_moment_at_which_a_run_could_be_killed_its_best_is_found(checkpoints, asks_to_stop):
    (run, _), found = quiet_run(checkpoints=checkpoints), []
    run.bus.subscribe(lambda _: run.checkpoints and found.append((restore(run.dir).step, run.best_checkpoint.step)))
    with run:
        for step, loss in enumerate([9, 8, 5, 7, 2, 3, 4, 6], 1):
            run.log_metrics({"loss": loss}, step)
            run.checkpoint(step)
            assert not (asks_to_stop and run.should_stop(step))
    assert len({best for _, best in found}) > 2
    assert all(restored == best for restored, best in found)


def test_a_score_that_came_after_its_save_counts():
    run, _ = quiet_run(checkpoints=EVERY_OTHER)
    with run:
        for step, loss in [(2, 2), (4, 1), (6, 3)]:
            run.checkpoint(step)
            run.log_metrics({"loss": loss}, step)
            run.should_stop(step)
        assert restore(run.dir).step == 4


def test_what_is_not_there_is_named():
    run, _ = train([1, 2])
    for call, message in [
        (lambda: restore("nowhere"), "nowhere is neither a run folder nor a checkpoint"),
        (lambda: restore(run.dir, "bset"), "expected 'best', 'last' or one of the steps 1, 2"),
        (lambda: restore(run.dir, modle=Model()), "unknown item 'modle'; did you mean 'model'"),
        (lambda: restore(train([1], checkpoints=False)[0].dir), "has no checkpoint"),
        (lambda: restore(train([1], monitor=None)[0].dir), "has ranked no checkpoint; restore 'last'"),
        (lambda: restore(run.checkpoints[0].path, 2), "one of the steps 1$"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
