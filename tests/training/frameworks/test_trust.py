"""A framework's weights load from another run, whatever else its checkpoint holds. None of that is run."""

import pytest

from resultbus.training import CheckpointError, restore, start
from support.payloads import has_run, payload

pytestmark = pytest.mark.heavy


@pytest.fixture
def lightning_run():
    from support.lightning import Net, whole_run

    class Theirs(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hyper_parameters"] = {"object": payload()}
            checkpoint["vocabulary"] = ["a"]

    run = whole_run(module := Theirs(), {"dir": "theirs"}, max_epochs=1)
    return run.checkpoints[-1], module


def test_lightnings_weights_load_past_unknown_hparams(lightning_run):
    from support.lightning import Net, weights, whole_run

    class Mine(Net):
        def on_load_checkpoint(self, checkpoint):
            self.vocabulary = checkpoint["vocabulary"]

        def on_train_start(self):
            self.first = weights(self)

    checkpoint, theirs = lightning_run
    restore("theirs", model=(restored := Mine(seed=1)))
    whole_run(tuned := Mine(seed=1), {"dir": "mine", "from_checkpoint": checkpoint}, max_epochs=1)
    assert weights(restored) == tuned.first == weights(theirs)
    assert (restored.vocabulary, tuned.vocabulary, has_run()) == (["a"], ["a"], False)


def test_a_hook_that_asks_for_an_unknown_object_gets_an_error_and_no_stand_in(lightning_run):
    from support.lightning import Net, weights

    class Mine(Net):
        def on_load_checkpoint(self, checkpoint):
            self.theirs = checkpoint.get("hyper_parameters")

    module = Mine(seed=1)
    with pytest.raises(CheckpointError, match=r"model\.ckpt holds os\.makedirs"):
        restore("theirs", model=module)
    assert (weights(module), has_run()) == (weights(Net(seed=1)), False)
    restore("theirs", trust=True, model=module)
    assert (module.theirs, has_run()) == ({"object": None}, True)


def test_pykeens_weights(monkeypatch):
    import torch

    from support import frameworks

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda state, *args, **kw: save(state | {"extra": payload()}, *args, **kw))
    with start({"dir": "theirs", "trackers": []}) as run:
        trained = frameworks.pykeen(run.callback("pykeen"), [1.0])
    assert b"makedirs" in (run.checkpoints[-1].path / "pykeen/checkpoint.pt").read_bytes()
    trained.trainer.model.reset_parameters_()
    restore("theirs", "last", model=trained.trainer.model)
    assert (trained.weights(), has_run()) == (trained.weights_at[1], False)


def test_stable_baselines_statistics():
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    theirs, mine = (A2C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), device="cpu") for _ in range(2))
    theirs.env.extra = payload()
    with start({"dir": "theirs", "trackers": []}) as run:
        theirs.learn(10, run.callback("sb3"))
    restore("theirs", "last", model=mine)
    assert (mine.env.obs_rms.mean.tolist(), has_run()) == (theirs.env.obs_rms.mean.tolist(), False)
