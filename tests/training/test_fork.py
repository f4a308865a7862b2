"""`keep_step`: a fork goes on as its source would have, but for what the script has changed."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from resultbus.listeners import read_runs
from resultbus.trackers import ConfigError, StepError
from resultbus.training import CheckpointError, Saver, start
from support import LOSS, NAN, Model, contents, kept, quiet_run
from support.cli import resultbus
from support.ranks import launch

EVERY_THIRD = {"save": {"type": "every", "frequency": 3}, "keep": {"type": "last", "keep": 9}}
SOURCE = {"dir": "source", "resume": True, "trackers": [], "checkpoints": EVERY_THIRD}
FORK = SOURCE | {"dir": "fork", "from_checkpoint": "source/checkpoints/step-00000003", "keep_step": True}
LOOPS = pytest.mark.parametrize("is_own", [False, True], ids=["run.steps", "run.end_step"])


def job(config, steps=8, *, is_own=False, fails_at=None):
    """Returns the weights after each step that it has trained. They depend on the global generator."""
    random.seed(0)
    run, model = quiet_run(**config)
    trained = {}
    with suppress(ZeroDivisionError), run:
        run.log_metrics({"loss": -1.0 if run.resumed_from else 99.0}, 0)  # A baseline.
        for step in range(run.resumed_step + 1, steps + 1) if is_own else run.steps(steps):
            if step == fails_at:
                raise ZeroDivisionError
            trained[step] = model.weights = model.weights + random.random()
            run.log_metrics({"loss": 10 - step}, step)
            if is_own:
                run.end_step(step)
    return trained


def after(step, trained):
    return {later: weights for later, weights in trained.items() if later > step}


@LOOPS
def test_it_equals_the_unbroken_run_and_leaves_that_alone(is_own):
    unbroken, before = job(SOURCE, is_own=is_own), contents("source")
    pruning = {"checkpoints": EVERY_THIRD | {"keep": "last"}, "trackers": ["console", "csv", "tensorboard"]}
    assert job(FORK | pruning, is_own=is_own) == after(3, unbroken)
    assert contents("source") == before
    (row,) = read_runs("fork")
    assert (row["status"], row["step"], row["best_step"]) == ("finished", 8, 8)
    assert [path.name for path in Path("fork/checkpoints").iterdir()] == ["step-00000008"]
    resultbus("verify", "fork", "source")


@LOOPS
@pytest.mark.parametrize(("fails_at", "saved"), [(4, 3), (5, 3), (7, 6)])
def test_it_resumes_without_its_source_also_before_its_first_save(is_own, fails_at, saved):
    unbroken = job(SOURCE, is_own=is_own)
    job(FORK, is_own=is_own, fails_at=fails_at)
    resultbus("verify", "fork")
    shutil.rmtree("source")
    assert job(FORK, is_own=is_own) == after(saved, unbroken)
    assert read_runs("fork")[0]["best_step"] == 8


def test_it_can_be_rewound_to_its_beginning_and_be_forked_in_turn():
    unbroken = job(SOURCE)
    job(FORK)
    assert job(FORK | {"dir": "next", "from_checkpoint": "fork/checkpoints/step-00000006"}) == after(6, unbroken)
    resultbus("rewind", "fork", "--to", 3, "--yes")
    assert job(FORK) == after(3, unbroken)


def test_a_job_that_died_before_its_journal_began_leaves_nothing_in_the_way():
    unbroken = job(SOURCE)
    job(FORK, fails_at=4)
    Path("fork/journal.jsonl").write_text("")
    assert job(FORK) == after(3, unbroken)


def test_its_params_bind_it_only_once_it_has_trained():
    job(SOURCE)
    start(FORK, {"params.lr": 1}).end_run(success=False)
    job(FORK | {"params": {"lr": 2}}, fails_at=5)
    with pytest.raises(ConfigError, match="lr was 2"):
        job(FORK | {"params": {"lr": 3}})


def test_a_metric_is_expected_within_so_many_of_its_own_steps():
    job(SOURCE)
    run, _ = quiet_run(**FORK | {"monitor": LOSS | {"expect_within": 2}})
    with run:
        for step in run.steps(6):
            run.log_metrics({"loss" if step > 4 else "other": 1.0})
    assert run.best.step == 5


@LOOPS
def test_a_loop_that_ends_before_its_step_is_refused(is_own):
    job(SOURCE)
    with pytest.raises(StepError, match="has to go beyond step 3"):
        job(FORK, steps=3, is_own=is_own)
    assert list(job(FORK, steps=4, is_own=is_own)) == [4]


def test_what_cannot_be_forked_is_refused_and_leaves_no_folder():
    run, _ = quiet_run(**SOURCE | {"checkpoints": EVERY_THIRD | {"keep": {"type": "best", "items": ["model"]}}})
    run.register(optimizer=Model())
    with run:
        for step in run.steps(6):
            run.log_metrics({"loss": abs(step - 3)})
    assert kept(run) == [3, 6]
    refusals = {"slim": {}, "which is not set": {"from_checkpoint": None}, "combined": {"resume_items": "model"}}
    for problem, change in refusals.items():
        with pytest.raises(ConfigError, match=f"keep_step: .*{problem}"):
            start(FORK | change)
    assert not Path("fork").exists()


def test_its_copy_is_trusted_no_more_than_the_source():
    import pickle

    def own_file(config):
        saver = Saver(
            save=lambda folder: (folder / "state").write_bytes(pickle.dumps(Model())),
            load=lambda folder: pickle.loads((folder / "state").read_bytes()),
        )
        with start(config) as run:
            run.register(model=saver)
            list(run.steps(4))

    own_file(SOURCE)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="could run any code"):
            own_file(FORK)
    own_file(FORK | {"trust": True})


def test_it_goes_from_a_bucket_to_a_bucket_and_on_to_another_machine(s3):
    unbroken = job(SOURCE | {"mirror": f"{s3.url}/source"})
    fork = FORK | {"mirror": f"{s3.url}/fork", "from_checkpoint": f"{s3.url}/source/checkpoints/step-00000003"}
    job(fork, fails_at=5)
    shutil.rmtree("fork")
    assert job(fork) == after(3, unbroken)


def torch_job(config, lr=0.1, *, hides=False, fails_at=None, bad_steps=()):
    """Returns the rate of each step, and the weights after it."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    trained = {}
    with suppress(ZeroDivisionError), start(config, {"params.lr": lr}) as run:
        if hides:
            saver = Saver(
                save=lambda folder: torch.save(optimizer.state_dict(), folder / "state.pt"),
                load=lambda folder: optimizer.load_state_dict(torch.load(folder / "state.pt")),
            )
            run.register(model=model, state=saver)
        else:
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
            run.register(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in run.steps(8):
            if step == fails_at:
                raise ZeroDivisionError
            optimizer.zero_grad()
            model(torch.randn(4, 4)).square().mean().backward()
            optimizer.step()
            trained[step] = optimizer.param_groups[0]["lr"], model[1].weight.tolist()
            hides or scheduler.step()
            run.log_metrics({"loss": NAN if step in bad_steps else 1.0})
    return trained


@pytest.mark.heavy
def test_a_new_rate_scales_the_schedule_in_each_job():
    unbroken = torch_job(SOURCE)
    assert torch_job(FORK | {"dir": "same"}) == after(3, unbroken)
    halved = torch_job(FORK | {"dir": "halved"}, 0.05)
    assert [halved[step][0] / unbroken[step][0] for step in range(4, 9)] == pytest.approx([0.5] * 5)
    torch_job(FORK, 0.05, fails_at=5)
    assert torch_job(FORK, 0.05) == halved


@pytest.mark.heavy
def test_a_saver_that_would_overrule_a_new_rate_is_refused_in_each_job():
    unbroken = torch_job(SOURCE, hides=True)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="has loaded the earlier one"):
            torch_job(FORK, 0.05, hides=True)
    assert torch_job(FORK, hides=True) == after(3, unbroken)


@pytest.mark.heavy
def test_the_rate_stays_as_the_sources_rollbacks_have_scaled_it():
    recover = {"recover": {"when": {"type": "divergence", "monitor": LOSS}}}
    unbroken = torch_job(SOURCE | recover, bad_steps=(2, 3))
    assert torch_job(FORK | recover, fails_at=8) == {step: unbroken[step] for step in range(4, 8)}
    assert torch_job(FORK | recover) == after(6, unbroken)


def lightning_job(config, lr):
    import torch

    from support.lightning import Net, fit, loader

    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=lr)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), "interval": "step"}]

    with start(config) as run:
        trainer = fit(run, module := Scheduled(), train=loader(shuffle=True), max_epochs=2)
    return module.trained, trainer.optimizers[0].param_groups[0]["lr"]


def trainer_job(config, lr):
    import torch

    from support.trainer import bert, trainer_for

    torch.manual_seed(0)
    with start(config) as run:
        trainer = trainer_for(run, bert(), learning_rate=lr)
        trainer.fit()
    return trainer.seen, [each["learning_rate"] for each in trainer.state.log_history if "loss" in each][-1]


@pytest.mark.heavy
@pytest.mark.parametrize("fit", [lightning_job, trainer_job])
def test_a_framework_goes_on_inside_the_epoch_and_at_the_new_rate(fit):
    (weights, rate), before = fit(SOURCE, 0.05), contents("source")
    assert fit(FORK, 0.05) == (weights[3:], rate)
    other_weights, other_rate = fit(FORK | {"dir": "halved"}, 0.025)
    assert other_rate == pytest.approx(rate / 2)
    assert len(other_weights) == 5
    assert other_weights[0] != weights[3]
    assert contents("source") == before


@pytest.mark.heavy
def test_a_frameworks_file_that_holds_more_than_data_needs_trust():
    from support.lightning import Net, fit

    class WithObject(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = Model()

    with start(SOURCE) as run:
        fit(run, WithObject(), max_epochs=1)
    with pytest.raises(ConfigError, match=r"holds support\.Model"):
        start(FORK)
    with start(FORK | {"trust": True}) as run:
        assert fit(run, WithObject(), max_epochs=1).global_step == 4


@pytest.mark.heavy
def test_another_framework_is_refused():
    from support import frameworks

    with start(SOURCE) as run:
        frameworks.xgboost(run.callback("xgboost"), [3.0, 2.0, 1.0])
    with pytest.raises(ConfigError, match="a run of xgboost cannot"):
        start(FORK)


@pytest.mark.heavy
def test_each_rank_goes_on_with_its_own_part_and_generator():
    said = launch(f"""
        def job(config):
            torch.manual_seed(RANK)
            with start(config) as run:
                run.register(part=PerRank(model := Model()))
                for step in run.steps(5):
                    model.weights += torch.rand(1).item()
            return run.resumed_step, model.weights

        dist.init_process_group("gloo")
        say(source=job({SOURCE}), fork=job({FORK}))
    """)
    assert [each["fork"] for each in said] == [[3, each["source"][1]] for each in said]
    assert said[0]["fork"] != said[1]["fork"]
