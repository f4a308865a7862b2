"""Steps and keys that a foreign logger gets from somewhere other than the log call."""

import pytest

from resultbus.listeners import ResultListenerAdapter, attach
from resultbus.trackers import ResultbusWarning, StepError
from support import heard_on, quiet_run, readers
from support.logs import series

pytestmark = pytest.mark.heavy


def test_tensorboardx_is_heard_at_the_step_that_it_stores():
    from tensorboardX import SummaryWriter

    with SummaryWriter("tb") as writer:
        heard = heard_on(attach(writer))
        with writer.use_metadata(global_step=100):
            writer.add_scalar("a", 1)
            writer.add_scalar("a", 2, 150)
            writer.add_scalars("group", {"b": 3})
        with writer.use_metadata(walltime=5):
            writer.add_scalar("c", 4)
    assert heard == [(100, {"a": 1}), (150, {"a": 2}), (1, {"group/b": 3}), (1, {"c": 4})]
    assert series("tb") == {"a": [(100, 1), (150, 2)], "group/b/group": [(0, 3)], "c": [(0, 4)]}


@pytest.fixture
def wandb():
    import wandb

    with wandb.init(dir=".", settings=wandb.Settings(console="off")):
        yield wandb


def steps_of(key, heard):
    return [step for step, metrics in heard if key in metrics]


def test_wandb_is_heard_at_the_step_metric(wandb):
    heard = heard_on(attach(wandb.run))
    wandb.define_metric("*", step_metric="batch")
    wandb.define_metric("val/*", step_metric=wandb.define_metric("epoch"))
    wandb.run.define_metric("test.acc", "epoch")
    wandb.log({"val/loss": 3, "epoch": 10, "loss": 1, "batch": 500, "test": {"acc": 1}})
    wandb.log({"val/loss": 1}, commit=False)
    wandb.log({"epoch": 20})
    wandb.log({"epoch": 30})
    wandb.log({"val/loss": 2})
    wandb.log({"val/loss": 2, "epoch": 40}, step=77)
    wandb.log({"epoch": 80})
    wandb.log({"val/loss": 2}, commit=False)
    wandb.finish()
    assert steps_of("val/loss", heard) == [10, 20, 30, 77, 80]
    assert (steps_of("loss", heard), steps_of("test/acc", heard)) == ([500], [10])


@pytest.mark.parametrize("axis", [[0.5, 1, 1.5], [1, 0, -1]])
def test_a_wandb_axis_that_is_no_step_leaves_the_values_counted(wandb, axis):
    heard = heard_on(attach(wandb.run))
    wandb.define_metric("loss", step_metric="x")
    for x in axis:
        wandb.log({"loss": 1, "x": x})
    assert steps_of("loss", heard) == [1, 2, 3]


def test_a_nested_wandb_key_is_heard_in_wandbs_spelling_too_if_a_policy_asks_for_that(wandb):
    run, _ = quiet_run(monitor={"metric": "test.top.1", "mode": "max"})
    with run:
        run.attach(wandb.run)
        ours = ResultListenerAdapter(wandb.run, "test/top.1", mode="max")
        wandb.log({"test": {"top.1": 0.5, "f1": 0.25}})
    assert (run.best, ours.best) == ((1, 0.5), 0.5)
    assert set(readers.from_journal(run.dir).series) == {"test.top.1", "test/top.1", "test/f1"}


def test_a_wandb_step_metric_that_cannot_be_followed_is_warned_of(wandb):
    wandb.define_metric("loss", step_metric="epoch")
    loss = ResultListenerAdapter(wandb.run, "loss", mode="min")
    wandb.log({"loss": 1, "epoch": 10})
    with pytest.warns(ResultbusWarning, match="define_metric was called before it was attached"):
        loss.is_best()


def test_asking_before_a_wandb_row_has_its_step_is_refused(wandb):
    loss = ResultListenerAdapter(wandb.run, "loss", mode="min")
    wandb.define_metric("loss", step_metric="epoch")
    wandb.log({"loss": 1}, commit=False)
    with pytest.raises(StepError, match="'loss' waits for its step metric 'epoch'"):
        loss.is_best()
