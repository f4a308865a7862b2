"""The tutorial and the frameworks' recipes, run as a reader would run them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from resultbus.listeners import read_runs
from resultbus.trackers import CheckpointSaved
from resultbus.training import restore
from support import ROOT, read_journal, wait_for
from support.cli import resultbus
from support.logs import write
from support.ranks import launch
from warm_python import warm_python_for

pytestmark = pytest.mark.heavy

AS_INSTALLED = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_tutorial_goes_as_it_says():
    from safetensors.torch import load_file

    script = blocks("tutorial.md", "python")[0]
    write("train.py", script)
    write("run.yaml", blocks("tutorial.md", "yaml")[0])
    quicker = {"PATH": f"{warm_python_for(script).parent}{os.pathsep}{AS_INSTALLED['PATH']}"}
    for commands in blocks("tutorial.md", "sh")[1:]:
        to_kill, _, rest = commands.rpartition("  # kill this one\n")
        if to_kill:
            with subprocess.Popen([sys.executable, *shlex.split(to_kill)[1:]], env=os.environ | AS_INSTALLED) as job:
                wait_for(lambda: any(Path("runs/long/checkpoints").glob("step-*")))
                job.kill()
        subprocess.run(["bash", "-ec", rest], env=os.environ | AS_INSTALLED | quicker, check=True)

    (first,), (resumed,) = read_runs("runs/try_1"), read_runs("runs/long")
    outcome = ("status", "step", "best_step", "best_value")
    assert [resumed[key] for key in outcome] == [first[key] for key in outcome]
    assert (first["status"], first["step"] < 80, len([*Path("runs/try_1/checkpoints").iterdir()])) == (
        "stopped",
        True,
        2,
    )
    assert Path("runs/try_2/metrics.csv").exists()
    lowest = [(row["params"]["lr"], row["reason"], row["step"]) for row in read_runs("runs/sweep")[2:]]
    assert lowest == [(0.0001, "halving", 10), (0.00001, "halving", 10)]
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    restore("runs/sweep/2", model=model)
    torch.testing.assert_close(load_file("digits.safetensors"), dict(model.state_dict()))


def recipe(word):
    return next(code for code in blocks("frameworks.md", "python") if word in code)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_recipe_for_lora():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    names = {"base_model": LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes)), "train_set": rows, "eval_set": rows}
    exec(recipe("LoraConfig"), names)
    resultbus("weights", "runs/lora", "-o", "adapter")
    assert (read_runs("runs/lora")[0]["step"], Path("adapter/adapter_config.json").exists()) == (3, True)


PRETRAINING = """
import itertools

from resultbus.training import PerRank, start

config = {
    "dir": "runs/pretrain",
    "resume": True,
    "stop": "preemption",
    "checkpoints": {"save": {"type": "every", "frequency": 100_000}},
}
batches = (batch for _epoch in itertools.count() for batch in loader)
with start(config) as run:
    run.register(model=model, optimizer=optimizer, loader=PerRank(loader))
    tokens = run.resumed_step
    while tokens < 250_000:
        for batch in itertools.islice(batches, 4):  # gradient accumulation
            loss = model(batch)
            (loss / 4).backward()
            run.average({"train/loss": loss})
            tokens += batch.numel()
        optimizer.step()
        optimizer.zero_grad()
        if run.end_step(tokens):
            break
"""


def test_a_loop_over_tokens_saves_at_the_first_update_past_each_multiple():
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch).square().mean()

    model, loader = Model(7500, 1), StatefulDataLoader(torch.zeros(3, 7500))
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "loader": loader}
    exec(PRETRAINING, names)
    saved = [event.step for event in read_journal("runs/pretrain") if type(event) is CheckpointSaved]
    assert saved == [120_000, 210_000, 270_000]


LIGHTNING_PROJECT = """
import lightning, torch

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def validation_step(self, batch):
        self.log("val_loss", abs(self.current_epoch - 1.0) + self.global_rank, sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

module = Module()
train_loader = val_loader = torch.utils.data.DataLoader(torch.ones(2, 1))
"""


def test_the_recipe_for_lightning_on_two_devices():
    code = recipe("LightningCallback").partition("trainer.validate")[0]
    script = LIGHTNING_PROJECT + code.replace("max_epochs=3", "max_epochs=3, devices=2, strategy='ddp'")
    write("train.py", script)
    on_loopback = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([warm_python_for(script), "train.py"], env=os.environ | AS_INSTALLED | on_loopback, check=True)
    (row,) = read_runs("runs/net")
    assert (row["status"], row["best_step"], row["best_value"]) == ("finished", 2, 0.5)


ACCELERATE_PROJECT = """
os.environ["ACCELERATE_USE_CPU"] = "true"

class Net(torch.nn.Sequential):
    def forward(self, batch):
        self.batches = getattr(self, "batches", 0) + self.training
        if self.batches == int(os.environ["KILLED_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)
        return (super().forward(batch)[:, 0] - batch[:, 0]).square()

torch.manual_seed(int(os.environ["SEED"]))
model = Net(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
data = torch.linspace(-1, 1, 7)[:, None]
train_loader, val_loader = (torch.utils.data.DataLoader(data, 2, shuffle) for shuffle in (True, False))
"""
SCORING = """
say(resumed=run.resumed_step, best=run.best.value, scores=model.module.eval()(data).mean().item())
run.restore("last")
say(last=[each.tolist() for each in model.parameters()])
"""


def test_the_recipe_for_accelerate():
    script = ACCELERATE_PROJECT + recipe("Accelerator") + SCORING
    unbroken = launch(script.replace("runs/accelerate", "unbroken"), KILLED_AT=-1, SEED=0)
    launch(script, returncodes=[-9, -9], KILLED_AT=5, SEED=0)
    for said, expected in zip(launch(script, KILLED_AT=-1, SEED=1), unbroken, strict=True):
        assert said["resumed"] > 0
        assert (said["last"], said["best"]) == (expected["last"], expected["best"])
        assert said["scores"] == pytest.approx(said["best"])


PLATEAU = """
import torch

import resultbus

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
config = {"monitor": {"metric": "val/loss", "mode": "min"}, "stop": {"type": "early_stopping", "patience": 8}}
with resultbus.start(config) as run:
    run.register(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in run.steps(100):
        scheduler.step(loss := validate())
        run.log_metrics({"val/loss": loss, "lr": scheduler.get_last_lr()})
assert scheduler.get_last_lr() == [0.025]
"""


def test_a_rate_falls_twice_on_a_plateau_before_the_run_stops():
    exec(PLATEAU, names := {"validate": lambda: 1.0})
    assert names["run"].stop.step == 9


@pytest.mark.parametrize("config", blocks("clusters.md", "yaml")[:2], ids=["slurm", "spot"])
def test_a_config_for_a_cluster_is_valid(config, s3):
    assert resultbus("check", write("run.yaml", config.replace("s3://my-bucket", s3.url))).out
