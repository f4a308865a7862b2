"""A loaded optimizer or scheduler keeps its place, and takes the settings that the script has changed."""

import json
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.optim import lr_scheduler as schedules

from resultbus.trackers.journal.state import RunState
from resultbus.training import CheckpointError, Saver, sharded, start
from support.ranks import launch

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")]

SCHEDULERS = {
    "none": lambda optimizer, rate, length: None,
    "warm-up from 0": lambda optimizer, rate, length: schedules.LambdaLR(optimizer, lambda step: step / 8),
    "step": lambda optimizer, rate, length: schedules.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer, rate, length: schedules.CosineAnnealingLR(optimizer, length, 1e-4),
    "one cycle": lambda optimizer, rate, length: schedules.OneCycleLR(optimizer, rate, total_steps=length + 1),
    "cyclic": lambda optimizer, rate, length: schedules.CyclicLR(optimizer, rate / 10, 0.2, length / 2),
    "plateau": lambda optimizer, rate, length: schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
    "in sequence": lambda optimizer, rate, length: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, 0.1, 1, 2), schedules.CosineAnnealingLR(optimizer, length)], [2]
    ),
}


def start_in(folder, **config):
    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": {"type": "last", "keep": 9}}
    return start({"dir": folder, "resume": True, "trackers": [], "checkpoints": checkpoints} | config)


def learn(run, last, model, optimizer, scheduler=None):
    """Returns the learning rate of each step."""
    rates = []
    for _ in run.steps(last):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step(*[1.0] if isinstance(scheduler, schedules.ReduceLROnPlateau) else [])
    return rates


def job(folder, last, kind="none", rate=0.1, length=8, how="together", **config):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(rate) if how == "tensor" else rate)
    with start_in(folder, **config) as run:
        items = {"both": sharded(model, optimizer)} if how == "sharded" else {"model": model, "optimizer": optimizer}
        if how == "scheduler later":
            run.register(**items)
            items = {}
        scheduler = SCHEDULERS[kind](optimizer, rate, length)
        run.register(**items, **{"scheduler": scheduler} if scheduler else {})
        return learn(run, last, model, optimizer, scheduler)


def as_of_last_release(folder):
    for path in Path(folder).glob("checkpoints/*/manifest.json"):
        fields = json.loads(path.read_text())
        path.write_text(json.dumps({key: fields[key] for key in fields.keys() - {"settings", "checksums"}}))


def logged_changes(folder, step=None):
    params = RunState.read(Path(folder, "journal.jsonl")).params_at(step)
    return {key: value for key, value in params.items() if key.startswith("registered/")}


@pytest.mark.parametrize("how", ["together", "scheduler later", "sharded", "tensor"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_an_unchanged_script_keeps_its_rates_and_a_new_rate_takes_effect(kind, how):
    assert job("same", 3, kind, how=how) + job("same", 7, kind, how=how) == job("unbroken", 7, kind, how=how)
    assert logged_changes("same") == {}
    job("changed", 3, kind, how=how)
    rates = job("changed", 5, kind, 0.01, how=how) + job("changed", 7, kind, 0.01, how=how)
    assert rates == pytest.approx(job("lower", 7, kind, 0.01, how=how)[3:], rel=1e-5)


@pytest.mark.parametrize("how", ["together", "scheduler later"])
@pytest.mark.parametrize("kind", ["cosine", "one cycle", "cyclic", "in sequence"])
def test_a_schedule_that_has_run_out_can_be_made_longer(kind, how):
    job("run", 4, kind, length=4, how=how)
    assert job("run", 8, kind, length=8, how=how) == pytest.approx(job("long", 8, kind, length=8, how=how)[4:])


@pytest.mark.parametrize("how", ["together", "scheduler later"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_checkpoint_of_the_last_release_takes_a_new_rate(kind, how):
    for folder, rate in [("same", 0.1), ("changed", 0.01)]:
        job(folder, 2, kind, how=how, params={"lr": 0.1})
        as_of_last_release(folder)
        rates = job(folder, 7, kind, rate, how=how, params={"lr": rate}, may_change=["lr"])
        assert rates == pytest.approx(job(f"unbroken {folder}", 7, kind, rate, how=how)[2:])


def test_a_change_is_journaled_with_its_step_once_the_job_trains():
    job("run", 3)
    job("run", 3, rate=0.5)
    assert logged_changes("run") == {}
    job("run", 5, rate=0.01)
    assert logged_changes("run", 3) == {"registered/optimizer/lr": 0.1}
    assert logged_changes("run", 4) == {"registered/optimizer/lr": 0.01}


def test_going_back_to_an_earlier_checkpoint_keeps_the_new_settings():
    job("run", 3, "step")
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.5)
    with start_in("run") as run:
        run.register(model=model, optimizer=optimizer, scheduler=schedules.StepLR(optimizer, 2, 0.5))
        for step, rate in [(1, 0.01), (2, 0.005)]:
            run.restore(step)
            assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (rate, 0.5)


@pytest.mark.parametrize("how", ["together", "scheduler later"])
@pytest.mark.parametrize("kind", ["none", "warm-up from 0", "cosine", "one cycle"])
def test_another_runs_optimizer_without_its_scheduler_begins_todays_schedule(kind, how):
    job("source", 4, "cosine", length=4)
    source = {"from_checkpoint": "source/checkpoints/step-00000004", "resume_items": ["model", "optimizer"]}
    assert job("run", 4, kind, how=how, **source) == job("fresh", 4, kind, how=how)


def test_another_runs_schedule_goes_on_at_the_new_rate():
    job("source", 3, "step")
    rates = job("run", 3, "step", 0.01, from_checkpoint="source/checkpoints/step-00000003")
    assert rates == pytest.approx([0.005, 0.0025, 0.0025])


@pytest.mark.parametrize("kind", ["plateau", "cosine"])
def test_a_cell_that_is_run_again_with_the_same_objects(kind):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = SCHEDULERS[kind](optimizer, 0.1, 8)
    rates = []
    for last in (4, 6, 8):
        with start_in("run") as run:
            run.register(model=model, optimizer=optimizer, scheduler=scheduler)
            rates += learn(run, last, model, optimizer, scheduler)
        run.restore(1)
    assert rates == job("unbroken", 8, kind)


def test_a_rate_that_is_set_by_hand_between_two_runs_of_a_cell():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for last, rate in [(1, 0.1), (2, 0.01)]:
        optimizer.param_groups[0]["lr"] = rate
        with start_in("run") as run:
            run.register(model=model, optimizer=optimizer)
            assert learn(run, last, model, optimizer) == [rate]


def test_an_optimizer_that_several_items_hold_is_changed_once():
    for last, rate in [(1, 0.5), (2, 4.0)]:
        model = torch.nn.Linear(2, 1)
        model.optimizer = optimizer = torch.optim.SGD(model.parameters(), rate)
        with start_in("run") as run:
            run.register(optimizer=optimizer, again=optimizer)
            run.register(model=model)
            for _ in run.steps(last):
                optimizer.param_groups[0]["lr"] /= 2
    assert optimizer.param_groups[0]["lr"] == 1


def test_a_second_phase_with_its_own_optimizer_is_no_change():
    def two_phases(last):
        model = torch.nn.Linear(2, 1)
        with start_in("run") as run:
            for rate, end in [(0.1, 2), (0.01, last)]:
                run.register(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), rate)))
                rates = learn(run, end, model, optimizer)
        return rates

    assert (two_phases(3), two_phases(4), logged_changes("run")) == ([0.01], [0.01], {})


@pytest.mark.parametrize("kind", ["none", "warm-up from 0"])
def test_a_rate_that_a_saver_overrules_is_refused_and_the_remedy_works(kind):
    def accelerated(last, rate, *, shows_optimizer=False):
        accelerator = Accelerator(cpu=True)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, SCHEDULERS[kind](optimizer, rate, 8))
        shown = {"optimizer": optimizer} | ({"scheduler": scheduler} if scheduler else {})
        with start_in("run", params={"lr": rate}, may_change=["lr"]) as run:
            run.register(
                state=Saver(accelerator.save_state, accelerator.load_state), **shown if shows_optimizer else {}
            )
            return learn(run, last, model, optimizer, scheduler)

    assert accelerated(2, 0.1) + accelerated(3, 0.1) == job("unbroken", 3, kind)
    with pytest.raises(CheckpointError, match=r"built with the learning rate 0\.01, but 'state' has loaded"):
        accelerated(5, 0.01)
    with pytest.warns(match="registered after that save"):
        rates = accelerated(5, 0.01, shows_optimizer=True)
    rates += accelerated(6, 0.001, shows_optimizer=True)
    assert rates == pytest.approx(job("lower", 5, kind, 0.01)[3:] + job("lowest", 6, kind, 0.001)[5:])


def test_each_rank_has_its_own_rate():
    script = """
        for last, factor in [(1, 1), (2, 1), (3, 2)]:
            model = torch.nn.Linear(2, 1)
            own, shared = (torch.optim.SGD(model.parameters(), rate * factor) for rate in (RANK + 1, 4))
            with start({"dir": "run", "resume": True, "trackers": []}) as run:
                run.register(model=model, own=PerRank(own), shared=shared)
                for step in run.steps(last):
                    say(**{str(step): [own.param_groups[0]["lr"], shared.param_groups[0]["lr"]]})
                    own.param_groups[0]["lr"] /= 2
    """
    assert launch(script) == [
        {"1": [1, 4], "2": [0.5, 4], "3": [0.5, 8]},
        {"1": [2, 4], "2": [1, 4], "3": [1, 8]},
    ]
