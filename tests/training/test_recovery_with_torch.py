"""`recover` with real optimizers and schedulers, on several ranks, and under Lightning and the Trainer."""

import math

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.optim import lr_scheduler

from resultbus import read_metrics
from resultbus.policies import replay
from resultbus.trackers import ConfigError
from resultbus.training import start
from support import lightning, trainer
from support.ranks import launch

pytestmark = pytest.mark.heavy


def recover_on(key, **settings):
    return {"when": {"type": "blowup", "monitor": {"metric": key, "mode": "min"}}} | settings


def config_with(key="loss", every=2, **settings):
    saves = {"save": {"type": "every", "frequency": every}}
    return {"dir": "run", "resume": True, "trackers": [], "checkpoints": saves, "recover": recover_on(key, **settings)}


def rollbacks():
    return [(each.step, each.target) for each in replay("run", checkpoints={"save": []}).rollbacks]


SCHEDULES = {
    "none": lambda optimizer: None,
    "by hand": lambda optimizer: None,
    "from the last rate": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "from the first rate": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, 20, cycle_momentum=False),
}


def rates_used(schedule, config, last, bad_steps=(), *, is_own=False):
    """The gradient is 1, so each update is the rate that was used."""
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler, rates = SCHEDULES[schedule](optimizer), {}
    with start(config) as run:
        run.register(model=model, optimizer=optimizer, **{"scheduler": scheduler} if scheduler else {})
        for step in range(run.resumed_step + 1, last + 1) if is_own else run.steps(last):
            if schedule == "by hand":
                optimizer.param_groups[0]["lr"] = 1 / step
            before, shown = model.weight.item(), optimizer.param_groups[0]["lr"] * run.lr_factor
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            rates[step] = before - model.weight.item()
            assert rates[step] == pytest.approx(shown)
            run.log_metrics({"loss": math.nan if step in bad_steps else 1.0})
            if is_own:
                run.end_step(step)
    return rates


def test_a_resumed_loop_of_ones_own_has_the_scaled_rate_in_its_first_step():
    rates_used("none", config_with(), 8, [3, 7], is_own=True)
    assert rates_used("none", config_with(), 10, is_own=True) == pytest.approx({9: 0.5, 10: 0.5})


def test_a_job_without_recover_says_once_that_its_rate_is_unscaled(reports):
    rates_used("none", config_with(), 8, [3, 7])
    for last in (9, 10):
        assert rates_used("none", config_with() | {"recover": None}, last) == pytest.approx({last: 1})
    assert sum("had scaled the learning rate by 0.5" in report for report in reports()) == 1


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_schedule_goes_on_and_is_scaled_from_the_second_attempt_also_after_a_resume(schedule):
    healthy = rates_used(schedule, {"trackers": []}, 16)
    rates = rates_used(schedule, config_with(), 11, [3, 7]) | rates_used(schedule, config_with(), 16, [13])
    factors = [1] * 7 + [0.5] * 6 + [0.25] * 3
    assert [rates[step] / healthy[step] for step in healthy] == pytest.approx(factors)
    assert rates_used(schedule, {"trackers": []}, 16) == pytest.approx(healthy)


def test_weights_and_their_averages_go_back_and_progress_does_not():
    model = torch.nn.Linear(1, 1)
    optimizer, average = torch.optim.Adam(model.parameters()), torch.optim.swa_utils.AveragedModel(model)
    generator, counts, center, draws = torch.Generator(), {"tokens": 0}, torch.zeros(1), set()
    with start(config_with()) as run:
        run.register(net=model, adam=optimizer, ema=average, generator=generator, counts=counts, center=center)
        for step in run.steps(8):
            inputs = torch.rand(1, generator=generator) * (math.nan if step == 6 else 1)
            (loss := model(inputs).sum()).backward()  # The gradients pile up, as when they are accumulated.
            optimizer.step()
            average.update_parameters(model)
            center += inputs
            counts["tokens"] += 1
            draws.add(inputs.item())
            run.log_metrics({"loss": loss})
    assert (rollbacks(), counts, len(draws)) == ([(6, 4)], {"tokens": 8}, 8)
    assert optimizer.state[model.weight]["step"] == average.n_averaged == 6
    assert all(each.isfinite().all() for each in [center, *average.parameters()])


def test_a_checkpoint_with_a_nan_that_the_loss_did_not_show_is_passed_over(reports):
    model = torch.nn.BatchNorm1d(1)
    with start(config_with()) as run:
        run.register(model=model, optimizer=torch.optim.SGD(model.parameters()))
        for step in run.steps(7):
            model.running_mean += math.nan if step == 4 else 1
            run.log_metrics({"loss": math.nan if step == 5 else 1.0})
    assert (rollbacks(), model.running_mean.item()) == ([(5, 2)], 4)
    assert reports() == ["resultbus: cannot go back to the checkpoint of step 4 (it holds a NaN)"]


def test_if_no_checkpoint_is_sound_it_stops_and_saves_nothing(reports):
    model = torch.nn.BatchNorm1d(1)
    model.running_mean += math.nan
    with start(config_with(every=1)) as run:
        run.register(model=model, optimizer=torch.optim.SGD(model.parameters()))
        for step in run.steps(7):
            run.log_metrics({"loss": math.nan if step == 3 else 1.0})
    assert run.stop.message.endswith("No checkpoint from before that is sound.")
    assert ([each.step for each in run.checkpoints], len(reports())) == ([0, 1, 2], 3)


def test_a_model_without_its_optimizer_is_refused():
    with pytest.raises(ConfigError, match="register the optimizer"), start(config_with()) as run:  # noqa: PT012
        run.register(model=torch.nn.Linear(1, 1))
        next(run.steps(1))


def test_all_ranks_go_back_together_also_with_sharded_state_and_background_saves():
    script = f"""
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        for kind in ("ddp", "fsdp"):
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 2)
            model = torch.nn.parallel.DistributedDataParallel(model) if kind == "ddp" else fully_shard(model)
            optimizer = torch.optim.Adam(model.parameters())
            config = {config_with()!r} | {{"dir": kind}}
            config["checkpoints"]["background"] = kind == "ddp"
            with start(config) as run:
                items = dict(model=model, optimizer=optimizer)
                run.register(**items if kind == "ddp" else dict(model=sharded(model, optimizer)))
                for step in run.steps(14):
                    optimizer.zero_grad()
                    loss = model(torch.ones(2) * (float("nan") if RANK == 1 and step in (5, 9) else 1)).sum()
                    loss.backward()
                    optimizer.step()
                    run.log_metrics({{"loss": loss.item()}})
            updates = int(next(iter(optimizer.state.values()))["step"])
            say(**{{kind: [run.stop, run.lr_factor, updates, loss.item()]}})
    """
    first, second = launch(script)
    assert first == second
    assert first["ddp"][:3] == first["fsdp"][:3] == [None, 0.5, 10]
    assert math.isfinite(first["ddp"][3] + first["fsdp"][3])


class Poisoned(lightning.Net):
    def __init__(self, bad_steps):
        super().__init__()
        self.bad_steps, self.rates = bad_steps, []

    def training_step(self, batch):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        loss = self.loss(batch) * (math.nan if self.global_step + 1 in self.bad_steps else 1)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


@pytest.mark.parametrize("averages", [False, True] if hasattr(pl.callbacks, "WeightAveraging") else [False])
def test_lightning_goes_back_and_resumes(averages):
    def fit(epochs):
        module, averaging = Poisoned([6, 12]), [pl.callbacks.WeightAveraging()] if averages else []
        with lightning.new_run(**config_with()) as run:
            fitted = lightning.fit(run, module, before=averaging, max_epochs=epochs)
        return run, module, fitted

    _, module, _ = fit(2)
    assert module.rates == pytest.approx([0.05 * 0.9**step for step in range(8)])
    run, module, fitted = fit(4)
    assert (rollbacks(), run.stop, fitted.global_step) == ([(6, 4), (12, 10)], None, 16)
    assert next(iter(fitted.optimizers[0].state.values()))["step"] == 12
    assert all(each.isfinite().all() for each in module.parameters())
    assert run.best == (16, 2.0)  # Step 12 has scored 1.0, but with weights that were NaN.


def test_lightning_goes_back_to_its_best_on_a_plateau():
    module, recover = lightning.Net(), {"when": {"type": "early_stopping", "patience": 2}, "attempts": 1}
    run = lightning.whole_run(module, {"recover": recover}, max_epochs=8)
    assert (rollbacks(), run.stop.step, run.best_checkpoint.step) == ([(20, 12)], 28, 12)
    assert module.trained[20] == module.trained[12]


def test_lightning_refuses_what_it_cannot_load_in_mid_fit():
    swa = pl.callbacks.StochasticWeightAveraging(0.1)
    with pytest.raises(ConfigError, match=r"recover: .* with StochasticWeightAveraging"):
        lightning.whole_run(Poisoned([]), config_with(), before=[swa])


class Poison(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 in (5, 11):
            model.head.weight.grad.fill_(math.nan)


@pytest.mark.parametrize(
    "settings", [{}, {"logging_steps": 3}, {"logging_steps": 3, "logging_nan_inf_filter": False}], ids=str
)
def test_the_trainer_goes_back_and_resumes(settings):
    def train(steps):
        with trainer.run_with(**config_with()) as run:
            made = trainer.trainer_for(run, trainer.Plain(), max_steps=steps, lr_scheduler_type="constant", **settings)
            made.add_callback(Poison())
            made.fit()
        return run, made

    train(8)
    run, made = train(16)
    assert [
        (step <= onset + 1, target < onset) for (step, target), onset in zip(rollbacks(), (5, 11), strict=True)
    ] == [(True, True)] * 2
    assert (run.stop, run.lr_factor, made.state.global_step) == (None, 0.5, 16)
    lost = sum(step - target for step, target in rollbacks())
    assert next(iter(made.optimizer.state.values()))["step"] == 16 - lost
    assert math.isfinite(run.checkpoints[-1].metrics["eval_loss"])
    assert math.isfinite([each["loss"] for each in made.state.log_history if "loss" in each][-1])


def test_blowup_gets_each_loss_of_a_trainer_that_logs_seldom():
    def train(name, logging_steps, **config):
        torch.manual_seed(0)
        with trainer.run_with(dir=name, **config) as run:
            settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "logging_steps": logging_steps}
            trainer.trainer_for(run, trainer.Plain(), **settings).fit()
        return read_metrics(name).query("key == 'loss'")["value"].tolist()

    own = train("own", 1)
    assert len(own) == 4
    assert train("recover", 500, recover=recover_on("loss")) == pytest.approx(own, abs=1e-4)
    assert train("alert", 3, alert=recover_on("loss")["when"]) == pytest.approx(own, abs=1e-4)
    assert len(train("ranked", 2, monitor="loss", stop="blowup")) == 2  # One batch's luck must not choose the best.


@pytest.mark.parametrize("key", ["train/loss", "train_loss"])
def test_the_trainer_refuses_another_name_for_its_loss(key):
    with pytest.raises(ConfigError, match="training loss as 'loss'"), trainer.run_with(**config_with(key)) as run:
        trainer.trainer_for(run, trainer.Plain())


def test_the_trainer_refuses_to_recover_without_its_optimizer():
    config = config_with() | {"resume": False}
    with pytest.raises(ConfigError, match="recover: has to load the optimizer too"), trainer.run_with(**config) as run:
        trainer.trainer_for(run, trainer.Plain(), save_only_model=True).fit()


def test_another_framework_is_refused_before_it_trains():
    import xgboost

    data = xgboost.DMatrix([[0], [1]], label=[0, 1])
    with pytest.raises(ConfigError, match=r"recover: .* but not under xgboost"), start(config_with()) as run:
        xgboost.train({}, data, callbacks=[run.callback("xgboost")])
