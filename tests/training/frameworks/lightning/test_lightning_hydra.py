"""The recipe for Hydra with Lightning, in a project that knows nothing of resultbus."""

import re
import runpy
import shlex
import sys
import textwrap

import pytest

from resultbus.listeners import read_runs
from resultbus.trackers.journal.format import read_journal
from support import ROOT, readers
from support.logs import write

pytestmark = pytest.mark.heavy

RECIPE = (ROOT / "docs/frameworks.md").read_text().partition("## Hydra with Lightning")[2]
ENTRY, EVALUATE = re.findall(r"```\w+\n(.*?)```", RECIPE, re.DOTALL)[:2]

CONFIG = """
tags: [baseline]
ckpt_path: null
model:
  _target_: hydra_project.Regressor
  net: {_target_: torch.nn.Linear, in_features: 1, out_features: 1}
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.1}
trainer: {_target_: lightning.Trainer, accelerator: cpu, min_epochs: 1, max_epochs: 3, enable_progress_bar: false}
hydra:
  sweep: {dir: multirun}
callbacks:
  theirs: {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val/loss}
"""
PROJECT = """
import lightning, torch

DATA = torch.utils.data.DataLoader(torch.ones(2, 1))

class Regressor(lightning.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.register_buffer("batches", torch.zeros(()))

    def training_step(self, batch):
        self.batches += 1
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val/loss", (self.batches - 4).abs())

    def test_step(self, batch):
        self.log("test/batches", self.batches)

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())
"""
SCRIPT = """
import pathlib
import hydra
from hydra.utils import instantiate
from hydra_project import DATA

@hydra.main(config_path=str(pathlib.Path.cwd()), config_name="config", version_base=None)
def main(cfg):
    model = instantiate(cfg.model)
    {}

main()
"""
TRAIN = """trainer = instantiate(cfg.trainer, callbacks=[instantiate(each) for each in cfg.callbacks.values()])
    trainer.fit(model, DATA, DATA, ckpt_path=cfg.ckpt_path)
    trainer.test(model, DATA, ckpt_path=trainer.checkpoint_callback.best_model_path)"""


@pytest.fixture
def python(monkeypatch):
    """Runs a script in this process, where Hydra must leave the logging as it is."""
    monkeypatch.syspath_prepend(".")

    def run(*words):
        monkeypatch.setattr(sys, "argv", [*words, "hydra/job_logging=none", "hydra/hydra_logging=none"])
        runpy.run_path(words[0], run_name="__main__")

    yield run
    from hydra.core.hydra_config import HydraConfig

    HydraConfig.instance().cfg = None
    del sys.modules["hydra_project"]


def test_one_entry_records_a_sweep_and_its_best_is_tested(python):
    write("config.yaml", CONFIG + textwrap.indent(ENTRY, "  "))
    write("hydra_project.py", PROJECT)
    write("train.py", SCRIPT.format(TRAIN))
    write("eval.py", SCRIPT.format("instantiate(cfg.trainer).test(model, DATA, ckpt_path=cfg.ckpt_path)"))

    python("train.py", "--multirun", "model.net.out_features=1,2")
    rows = sorted((row["params"]["model/net/out_features"], row["best_step"]) for row in read_runs("multirun"))
    assert rows == [(1, 4), (2, 4)]

    python(*shlex.split(EVALUATE)[1:])
    logged = readers.from_journal("multirun/0/run")
    assert [value for _, value in logged.series["test/batches"]] == [4, 4]
    assert next(iter(read_journal("multirun/0/run"))).tags["baseline"] == "true"
