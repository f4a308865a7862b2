"""A Lightning run over several jobs: where it may be broken, and how each job ends."""

import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from torchdata.stateful_dataloader import StatefulDataLoader

from resultbus.callbacks import LightningCallback
from resultbus.listeners import read_runs
from resultbus.listeners.loggers import patching
from resultbus.trackers import ConfigError, MediaLogged
from resultbus.trackers.journal.state import RunState
from resultbus.training.frameworks.lightning import resuming
from support import kept, readers, skip_before
from support.frameworks import as_if_requeued
from support.lightning import INPUTS, Net, fit, loader, new_run, trainer_with, whole_run

pytestmark = pytest.mark.heavy

CONFIG = {"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": "val_loss", "mode": "min"}}


def state():
    return RunState.read(Path("run/journal.jsonl"))


def signal_in(step, number=signal.SIGUSR1):
    def send(trainer, *_):
        if trainer.global_step + 1 == step:
            signal.raise_signal(number)

    return LambdaCallback(on_train_batch_start=send)


class Everything(Net):
    """It has dropout, values of whole epochs, and a rate that falls at each step of its plateau scheduler."""

    interval, frequency = "epoch", 1

    def build(self):
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.mean, self.highest = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()

    def on_train_start(self):
        self.highest.reset()

    def training_step(self, batch):
        self.mean.update(loss := self.loss(batch))
        self.log_dict({"mean": loss, "metric": self.mean}, on_step=False, on_epoch=True)
        self.log("max", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def score(self):
        self.highest.update(-self.global_step)
        self.log("highest", self.highest.compute())
        return float(self.global_step)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        when = {"interval": self.interval, "frequency": self.frequency}
        return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss", **when}]


class PlateauByStep(Everything):
    interval, frequency = "step", 2


def stateful():
    return StatefulDataLoader(INPUTS, batch_size=2, shuffle=True)


def shuffled():
    return loader(shuffle=True)


def with_swa():
    return [StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3)]


@pytest.mark.filterwarnings("ignore:the run ended without")
@pytest.mark.parametrize(
    ("kind", "make_loader", "others", "options"),
    [
        (Everything, shuffled, list, {}),
        (Everything, stateful, list, {}),
        (Everything, shuffled, list, {"max_steps": 16, "max_epochs": None}),
        (Everything, stateful, list, {"max_steps": 16, "max_epochs": None}),
        (PlateauByStep, shuffled, list, {"val_check_interval": 2}),
        (Everything, shuffled, list, {"accumulate_grad_batches": 2, "max_epochs": 6}),
        (Everything, shuffled, with_swa, {}),
    ],
)
def test_a_run_that_is_paused_in_and_between_epochs_equals_an_unbroken_one(kind, make_loader, others, options):
    skip_before("lightning", "2.5", "it makes the iterators of a resumed fit in another way")

    def job(folder, pause=None):
        module = kind()
        callback = LightningCallback(CONFIG | {"dir": folder, "stop": "preemption"})
        trainer_with(*others(), callback, signal_in(pause), **options).fit(module, make_loader(), loader())
        return module.trained

    assert [each for pause in (1, 3, 4, 6, 7, 8, 10, None) for each in job("run", pause)] == job("unbroken")
    broken, unbroken = (readers.from_journal(folder).series for folder in ("run", "unbroken"))
    for key in ("val_loss", "highest", "mean", "max", "metric"):
        assert dict(broken[key]) == pytest.approx(dict(unbroken[key])), key


def test_a_job_with_more_steps_goes_on_inside_the_epoch():
    def job(folder, steps):
        whole_run(module := Everything(), {"dir": folder}, train=shuffled(), max_steps=steps)
        return module.trained

    assert job("run", 6) + job("run", 12) == job("unbroken", 12)


class Falling(Net):
    """Its epochs have the means 3, 2, 1 and so on. The first and the last batch of each are far better."""

    def training_step(self, batch, index):
        self.log("mean", 3.0 - self.current_epoch + [-9, 9, 9, -9][index], on_step=False, on_epoch=True)
        return self.loss(batch)


BY_MEAN = {"monitor": {"metric": "mean", "mode": "min"}}


def test_the_mean_of_an_epoch_that_is_cut_short_is_not_the_best():
    assert whole_run(Falling(), BY_MEAN, max_steps=9).best == (8, 2)


def test_nor_is_that_of_an_epoch_whose_sums_the_checkpoint_lacks(monkeypatch):
    config = BY_MEAN | {"stop": "preemption"}
    with monkeypatch.context() as patch:
        patch.setattr(resuming.EpochState, "save", lambda *_: None)
        whole_run(Falling(), config, after=[signal_in(7)])
    assert whole_run(Falling(), config).best == (16, 0)


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 3}])
def test_a_run_that_lightnings_early_stopping_has_ended_trains_no_further(options):
    def job():
        as_if_requeued()
        run = whole_run(module := Net(), after=[EarlyStopping("val_loss", patience=1)], max_epochs=8, **options)
        return len(module.trained), kept(run)

    batches, checkpoints = job()
    assert (batches, job(), state().status) == (checkpoints[-1], (0, checkpoints), "finished")


def test_after_lightnings_early_stopping_a_resumed_run_still_trains_its_min_epochs():
    def job(module, *others):
        whole_run(module, after=[EarlyStopping("val_loss", 9, 1), *others], **limits)

    limits = {"min_epochs": 5, "max_epochs": 8}
    with pytest.raises(ZeroDivisionError):
        job(Net(), LambdaCallback(on_train_epoch_start=lambda trainer, _: 1 / (trainer.current_epoch - 3)))
    job(resumed := Net())
    assert len(resumed.trained) == 8


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


def test_sigterm_without_a_stopper_kills_the_run_and_keeps_the_score_of_its_step():
    before = handlers()
    trainer = trainer_with(callback := LightningCallback(CONFIG), signal_in(6, signal.SIGTERM), val_check_interval=2)
    with pytest.raises(SystemExit) as ending:
        trainer.fit(Net(), loader(), loader())
    assert (ending.value.code, state().status, callback.run.best_checkpoint.step) == (143, "killed", 6)
    assert handlers() == before


def test_after_a_crash_the_script_has_its_own_signal_handlers():
    before = handlers()
    crash = LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer_with(LightningCallback(CONFIG | {"stop": "preemption"}), crash).fit(Net(), loader(), loader())
    assert (state().status, handlers()) == ("failed", before)


def test_min_epochs_of_one_is_taken_and_does_not_overrule_a_pause():
    run = whole_run(module := Net(), {"stop": "preemption", "monitor": None}, after=[signal_in(2)], min_epochs=1)
    assert (run.stop.step, len(module.trained)) == (2, 2)
    with pytest.raises(ConfigError, match="overrule a stop"):
        whole_run(Net(), {"stop": "preemption", "monitor": None}, min_epochs=1, val_check_interval=1)


def test_a_stop_inside_an_epoch_scores_the_last_weights():
    with new_run() as run:
        stop = LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == 9 and run.request_stop())
        fit(run, module := Net(), after=[stop])
    assert (run.best, run.best_checkpoint.step, len(module.trained)) == ((10, 1), 10, 10)


def test_a_job_without_a_monitor_has_the_earlier_best_and_no_score():
    with new_run() as first:
        fit(first, Net())
    with new_run(monitor=None) as run:
        trainer = trainer_with(run.callback("lightning"))
        trainer.validate(Net(), loader(), ckpt_path="best", verbose=False)
        assert trainer.checkpoint_callback.best_model_path.startswith(str(first.best_checkpoint.path))
        assert trainer.checkpoint_callback.best_model_score is None


@pytest.mark.parametrize("theirs", [None, {}, {"monitor": "val_loss"}])
def test_best_model_path_is_the_runs(theirs):
    others = [] if theirs is None else [ModelCheckpoint("theirs", **theirs)]
    trainer = trainer_with(callback := LightningCallback(CONFIG), *others, enable_checkpointing=bool(others))
    assert trainer.checkpoint_callback.best_model_path == ""
    trainer.fit(module := Net(), loader(), loader())
    best = trainer.checkpoint_callback
    assert best.best_model_path == str(callback.run.best_checkpoint.path / "lightning/model.ckpt")
    assert best.best_model_score == 1
    if others:
        best.filename = "renamed"
        assert (best.dirpath, others[0].filename) == (others[0].dirpath, "renamed")

    trainer_with(LightningCallback(CONFIG)).validate(other := Net(seed=1), loader(), "best", verbose=False)
    assert other.scored == [module.scored[2]]


def test_a_callback_from_configure_callbacks_works_too():
    class WithCallback(Net):
        def configure_callbacks(self):
            return callback

    callback = LightningCallback(CONFIG)
    (trainer := trainer_with()).fit(module := WithCallback(), loader(), loader())
    trainer.test(module, loader(), "best", verbose=False)
    assert module.tested[0] == module.scored[2]


def test_a_score_after_the_fit_stands_at_the_step_of_its_weights_and_each_epoch_at_that_of_its_scores():
    class Scoring(Net):
        def test_step(self, batch):
            self.log(self.key, 1.0)

    def score(trainer, key, ckpt_path=None):
        module.key = key
        trainer.test(module, loader(), ckpt_path, verbose=False)

    callback = LightningCallback(CONFIG)
    (trainer := trainer_with(callback)).fit(module := Scoring(), loader(), loader())
    score(trainer, "trained")
    score(trainer, "best", "best")
    score(trainer, "still best")
    score(trainer, "last", "last")
    callback.run.restore("best")
    score(trainer, "restored")
    for which in ("best", "last"):
        score(trainer_with(LightningCallback(CONFIG)), f"later {which}", which)
    at_best = ("best", "still best", "restored", "later best")
    series = readers.from_journal("run").series
    assert {key: [step for step, _ in points] for key, points in series.items()} == {
        **{key: [4, 8, 12, 16] for key in ("val_loss", "epoch")},
        **{key: [12] for key in at_best},
        **{key: [16] for key in ("trained", "last", "later last")},
    }
    assert read_runs("run")[0]["at_best"] == {"val_loss": 1, "epoch": 2, **dict.fromkeys(at_best, 1)}


def test_the_images_of_the_sanity_check_are_left_out():
    class Drawing(Net):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.logger.experiment.log_image("sample", torch.zeros(4, 4))

    steps = []
    with new_run() as run:
        run.bus.subscribe(lambda image: steps.append(image.step), MediaLogged)
        fit(run, Drawing(), logger=run.logger("lightning"), num_sanity_val_steps=1, max_epochs=2)
    assert steps == [4, 8]


def test_a_fit_and_a_test_patch_no_class_and_no_module():
    seen = []
    looking = LambdaCallback(on_save_checkpoint=lambda *_: seen.append(dict(patching._patches)))
    looking.on_load_checkpoint = looking.on_save_checkpoint
    before = dict(patching._patches)
    trainer = trainer_with(LightningCallback(CONFIG | {"checkpoints": {"background": True}}), looking, max_epochs=1)
    trainer.fit(module := Net(), loader(), loader())
    trainer.test(module, loader(), "best", verbose=False)
    assert seen in ([before], [before, before])  # The oldest Lightning calls the second hook only in a fit.


def test_a_release_that_lacks_what_is_wrapped_is_refused_when_the_callback_is_built(monkeypatch):
    connector = pl.trainer.connectors.checkpoint_connector._CheckpointConnector
    for name in ("_parse_ckpt_path", "_select_ckpt_path"):
        monkeypatch.delattr(connector, name)
    with pytest.raises(ConfigError, match="has no _parse_ckpt_path in _CheckpointConnector"):
        LightningCallback(CONFIG)
