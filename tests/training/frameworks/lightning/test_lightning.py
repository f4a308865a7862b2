"""Lightning's steps, evaluations, resuming and launchers. test_frameworks.py has what it shares with the others."""

import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder

from resultbus.listeners import read_runs
from resultbus.trackers import ConfigError, ResultbusWarning
from support import kept, readers, skip_before
from support.lightning import INPUTS, Net, fit, loader, new_run, trainer_with, weights, whole_run

pytestmark = pytest.mark.heavy

PATIENT = {"stop": {"type": "early_stopping", "patience": 2}}


class Manual(Net):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(loss := self.loss(batch))
        self.log("loss", loss)
        self.update(index)
        self.zero_grad()


class RawOptimizer(Manual):
    def update(self, index):
        self.optimizers(use_pl_optimizer=False).step()


class NoOptimizer(Manual):
    def update(self, index):
        with torch.no_grad():
            for parameter in self.parameters():
                parameter -= 0.05 * parameter.grad

    def configure_optimizers(self):
        return None


class IdleOptimizer(NoOptimizer):
    configure_optimizers = Net.configure_optimizers


class SteppingFirstThroughLightning(Manual):
    def update(self, index):
        self.optimizers(use_pl_optimizer=self.current_epoch == 0).step()


@pytest.mark.parametrize("kind", [RawOptimizer, NoOptimizer, IdleOptimizer, SteppingFirstThroughLightning])
def test_where_global_step_stands_still_a_batch_is_a_step_also_over_a_resume(kind):
    run = whole_run(unbroken := kind(), PATIENT | {"dir": "unbroken"}, max_epochs=8)
    assert (run.best, run.stop.step, kept(run), len(unbroken.trained)) == ((12, 1), 20, [12, 20], 20)
    assert (run.restore("best").step, weights(unbroken)) == (12, unbroken.trained[11])

    whole_run(kind(), PATIENT, max_epochs=2)
    run = whole_run(resumed := kind(seed=1), PATIENT, max_epochs=8)
    assert (run.best, run.stop.step, kept(run), resumed.trained) == ((12, 1), 20, [12, 20], unbroken.trained[8:])


def test_a_module_that_steps_its_own_optimizer_can_be_paused_in_its_first_epoch():
    warning = LambdaCallback(on_train_batch_start=lambda *call: call[-1] == 1 and signal.raise_signal(signal.SIGUSR1))
    run = whole_run(RawOptimizer(), {"stop": "preemption", "monitor": None}, after=[warning])
    assert (run.stop.step, kept(run)) == (2, [2])


def test_a_validation_inside_the_first_epoch_counts_though_no_optimizer_was_seen_to_step():
    run = whole_run(IdleOptimizer(), max_epochs=1, val_check_interval=2)
    assert readers.from_journal(run.dir).series["val_loss"] == [(2, 5), (4, 5)]


class Accumulating(Manual):
    def update(self, index):
        if index % 2:
            self.optimizers().step()


class WithUncountedCritic(Manual):
    def update(self, index):
        critic, generator = self.optimizers()
        (generator if index % 2 else critic.optimizer).step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.05) for layer in self.net]


@pytest.mark.parametrize("kind", [Accumulating, WithUncountedCritic])
def test_where_global_step_moves_now_and_then_it_stays_the_step(kind):
    assert whole_run(kind()).best == (6, 1)


def test_steps_that_jump_are_logged_once_per_interval():
    class Twice(WithUncountedCritic):
        def update(self, index):
            for optimizer in self.optimizers():
                optimizer.step()

    run = whole_run(Twice(), max_epochs=1, log_every_n_steps=3)
    assert [step for step, _ in readers.from_journal(run.dir).series["loss"]] == [4, 6, 8]


def test_an_alert_hears_each_step_whatever_the_interval_of_logging():
    class Spiking(Net):
        def training_step(self, batch):
            self.log("norm", 9.0 if self.global_step == 1 else 1.0)
            return self.loss(batch)

    alert = {"type": "divergence", "threshold": 5, "monitor": {"metric": "norm", "mode": "min"}}
    run = whole_run(Spiking(), {"alert": alert}, max_epochs=1)
    assert [alert["step"] for alert in read_runs(run.dir)[0]["alerts"]] == [2]


class Scheduled(Net):
    def build(self):
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def score(self):
        return float(self.current_epoch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


def test_a_resume_has_the_batches_dropout_and_plateau_schedule_of_an_unbroken_run():
    def job(folder, epochs):
        with new_run(dir=folder, checkpoints={"save": {"type": "every", "frequency": 4}}) as run:
            module = Scheduled()
            run.register(torch=torch)
            fit(run, module, train=loader(shuffle=True), max_epochs=epochs)
        return module.trained

    assert job("broken", 2) + job("broken", 4) == job("unbroken", 4)


def test_the_trial_steps_of_a_tuner_inside_fit_do_not_count():
    skip_before("lightning", "2.5", "after the search, it validates out of turn")

    class EachEpoch(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    run = whole_run(Net(), after=[EachEpoch(num_training_steps=3, update_attr=False)])
    assert (run.best, kept(run)) == ((12, 1), [12, 16])


def batches_before_the_warning(module, key, **options):
    """How many batches were trained when `key` was first reported missing, or None."""
    seen = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: seen.append((len(module.trained), str(message)))
        whole_run(module, {"monitor": {"metric": key, "mode": "min"}}, **options)
    return next((batches for batches, message in seen if "the first evaluation is over" in message), None)


class LoggingLate(Net):
    def on_train_epoch_end(self):
        self.log("late", 1.0)


class LoggingMeans(Net):
    def training_step(self, batch):
        self.log("mean", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(INPUTS.split(1))


@pytest.mark.parametrize(
    ("kind", "key", "options", "batches"),
    [
        (Net, "missing", {}, 4),
        (Net, "missing", {"val_check_interval": 2}, 2),
        (Net, "missing", {"check_val_every_n_epoch": 2}, 8),
        (Net, "val_loss", {"check_val_every_n_epoch": 2}, None),
        (Net, "missing", {"limit_val_batches": 0}, 4),
        (Net, "missing", {"limit_val_batches": 0, "train": Stream(), "log_every_n_steps": 3}, 3),
        (LoggingLate, "late", {"val_check_interval": 2}, None),
        (LoggingLate, "late", {"limit_val_batches": 0, "log_every_n_steps": 1}, None),
        (LoggingLate, "missing", {"val_check_interval": 2}, 4),
        (LoggingMeans, "mean", {"val_check_interval": 2}, None),
    ],
)
def test_a_missing_key_is_reported_as_soon_as_it_can_no_longer_come(kind, key, options, batches):
    assert batches_before_the_warning(kind(), key, max_epochs=2, **options) == batches


def test_an_unsupported_version_gets_a_warning_when_the_callback_is_built(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.1.4")
    with new_run(monitor=None) as run, pytest.warns(ResultbusWarning, match=r"lightning 2\.1\.4 is not supported"):
        run.callback("lightning")


@pytest.mark.parametrize(("strategy", "devices"), [("ddp", 2), ("ddp_spawn", 2), ("ddp_spawn", 1), ("ddp_fork", 1)])
def test_lightnings_own_launchers_are_refused_when_the_trainer_is_built(strategy, devices):
    with new_run(monitor=None) as run, pytest.raises(ConfigError, match="launch the script with torchrun"):
        trainer_with(run.callback("lightning"), strategy=strategy, devices=devices)


@pytest.fixture
def hpc_weights(monkeypatch):
    """Those of a checkpoint at step 8, which Lightning has left in the folder of a SLURM job."""
    (trainer := trainer_with(max_epochs=2)).fit(module := Net(seed=1), loader(), loader())
    trainer.save_checkpoint("hpc_ckpt_1.ckpt")
    for name in ("NTASKS", "JOB_NAME", "JOB_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID", "NODEID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    return weights(module)


def test_a_new_slurm_job_neither_trains_from_nor_tests_a_stale_hpc_checkpoint(hpc_weights):
    with new_run() as run, pytest.warns(ResultbusWarning, match=r"hpc_ckpt_1\.ckpt is not loaded"):
        trainer = fit(run, module := Net(), limit_test_batches=1)
    run.restore("best")
    trainer.test(module, loader(), verbose=False)
    assert (len(module.trained), module.tested) == (16, [module.scored[2]])


def test_a_job_that_lightning_has_requeued_goes_on_from_its_hpc_checkpoint(hpc_weights, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.warns(ResultbusWarning, match="this run is new, but Lightning goes on from"):
        whole_run(module := Net())
    assert len(module.trained) == 8


@pytest.mark.filterwarnings("ignore:this run is new")
def test_a_requeued_job_does_not_go_on_from_the_hpc_checkpoint_of_another(hpc_weights, monkeypatch):
    with new_run(dir="first") as run, pytest.warns(ResultbusWarning, match="is not loaded"):
        fit(run, Net()).save_checkpoint("hpc_ckpt_2.ckpt")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with new_run(dir="requeued") as run:
        assert fit(run, Net(), max_epochs=5).ckpt_path.endswith("hpc_ckpt_2.ckpt")
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    before = weights(module := Net(seed=3))
    with pytest.raises(ConfigError, match=r"which another job \(1\) has saved"):
        whole_run(module, {"monitor": None})
    assert weights(module) == before


def test_an_hpc_checkpoint_that_is_asked_for_is_loaded(hpc_weights):
    with new_run(monitor=None) as run:
        trainer_with(run.callback("lightning")).test(module := Net(), loader(), ckpt_path="hpc", verbose=False)
    assert module.tested[0] == hpc_weights
