"""`run.average`, and the warning that points to it."""

import gc
import weakref

import numpy as np
import pytest

from resultbus.policies import replay
from resultbus.trackers import InvalidValueError
from support import LOSS, NAN, kept, quiet_run, readers
from support.ranks import launch

# By its last batch, the second epoch would be the better one.
EPOCHS = [[1.0, 1.0, 4.0], [5.0, 5.0, 2.0]]


def history(run, key="loss"):
    return run.trackers[0].history(key)


def test_an_epoch_is_ranked_by_the_mean_of_its_batches():
    run, _ = quiet_run(checkpoints={"keep": "best"})
    with run:
        for step in run.steps(2):
            for loss in EPOCHS[step - 1]:
                run.average({"loss": loss})
                assert run.should_stop() is None
    assert (history(run), run.best, kept(run)) == ([(1, 2), (2, 4)], (1, 2), [1, 2])
    assert run.best_checkpoint.metrics == {"loss": 2}
    assert replay(run.dir, monitor=LOSS).best == run.best


def test_a_key_that_ranks_nothing_may_come_as_often_as_it_likes():
    run, _ = quiet_run(stop={"type": "divergence", "monitor": "train", "mode": "min"})
    with run:
        for step in run.steps(2):
            for loss in EPOCHS[step - 1]:
                run.log_metrics({"train": loss})
            run.log_metrics({"loss": 1})
    assert len(history(run, "train")) == 6


def test_each_key_has_its_own_weights():
    run, _ = quiet_run(monitor=None)
    with run:
        for _ in run.steps(1):
            run.average({"loss": 1, "f1": {"macro": np.float32(0.5)}}, "val", weight=3)
            run.average({"loss": 5}, "val", np.int64(1))
            run.average({"loss": NAN, "empty": NAN}, "val", weight=0)
            run.average({"broken": NAN})
            run.average({"broken": 1})
    (event,) = (event for event in run.trackers[0].events if hasattr(event, "metrics"))
    assert repr(dict(event.metrics)) == repr({"val/loss": 2.0, "val/f1/macro": 0.5, "broken": NAN})


@pytest.mark.parametrize("weight", [-1, NAN, "3", None, [1, 2]])
def test_a_bad_weight_or_value_is_refused(weight):
    run, _ = quiet_run(monitor=None)
    with run:
        with pytest.raises(InvalidValueError, match="the weight must be a finite number"):
            run.average({"loss": 9}, weight=weight)
        with pytest.raises(InvalidValueError, match="'text' is 'a'"):
            run.average({"loss": 1, "text": "a"})
    assert history(run) == [(1, 1)]
    with pytest.raises(RuntimeError, match="has ended"):
        run.average({"loss": 1})


@pytest.mark.parametrize("first", ["checkpoint", "should_stop"])
def test_in_a_loop_of_ones_own_the_first_question_logs_it(first):
    run, _ = quiet_run()
    with run:
        for step in (10, 20):
            for loss in EPOCHS[step // 10 - 1]:
                run.average({"loss": loss})
            getattr(run, first)(step)
            assert history(run)[-1][0] == step
            run.checkpoint(step)
    assert (history(run), run.best_checkpoint.step) == ([(10, 2), (20, 4)], 10)


def test_a_baseline_counts_and_a_step_that_is_cut_short_or_a_test_does_not():
    run, _ = quiet_run()
    with run:
        run.average({"loss": 3})
        for step in run.steps(5):
            run.average({"loss": 4 if step == 1 else 0})
            if step == 2:
                break
        for value in (1, 2):
            run.restore("best")
            run.average({"loss": value})
    assert (history(run), run.best) == ([(0, 3), (1, 4), (2, 0), (0, 1), (0, 2)], (0, 3))


@pytest.mark.heavy
def test_it_holds_no_graph_and_waits_for_the_accelerator_once():
    import jax.numpy as jnp
    import torch

    from support.tensors import Waits, accelerator

    run, _ = quiet_run(monitor=None)
    with run, Waits() as waits:
        for _ in run.steps(1):
            reused = torch.zeros((), device=accelerator())
            for value, weight in [(1.0, 3), (5.0, 1)]:
                for device in ("cpu", accelerator()):
                    loss = (leaf := torch.tensor(value, device=device, requires_grad=True)) * 1
                    run.average({device: loss, "plain": value}, weight=torch.tensor(weight, device=device))
                run.average({"reused": reused.fill_(value), "jax": jnp.array(value)}, weight=weight)
            graph = weakref.ref(leaf)
            del loss, leaf
            gc.collect()
            assert (graph(), waits.count) == (None, 0)
    assert waits.count == 1
    assert [history(run, key) for key in ("cpu", accelerator(), "plain", "reused", "jax")] == [[(1, 2)]] * 5


@pytest.mark.heavy
def test_the_mean_is_over_all_ranks_whichever_of_them_have_values():
    script = """
        with start({"dir": "run", "trackers": [], "monitor": LOSS}) as run:
            run.register(model=Model())
            for step in run.steps(3):
                for _ in range([[1, 3], [0, 1], [1, 0]][step - 1][RANK]):
                    run.average({"loss": 4.0 * RANK + step}, weight=2)
            run.average({"test": RANK})
        say(best=run.best, kept=run.best_checkpoint.step)

        seldom = {"type": "max_steps", "steps": 99, "check_every": 3}
        with start({"dir": "quiet", "trackers": [], "checkpoints": False, "stop": seldom}) as run:
            for step in run.steps(4):
                run.average({"loss": step + RANK})
            if run.is_main:
                run.average({"test": 7})
    """
    assert launch(script) == [{"best": [3, 3], "kept": 3}] * 2
    assert readers.from_journal("run").series == {"loss": [(1, 4), (2, 6), (3, 3)], "test": [(3, 0.5)]}
    assert readers.from_journal("quiet").series == {"loss": [(n, n + 0.5) for n in (1, 2, 3, 4)], "test": [(4, 7)]}
