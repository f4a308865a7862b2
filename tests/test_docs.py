"""The examples in the README and the manual run, and the manual's tables match the code."""

import dataclasses
import itertools
import re
import shlex
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

from resultbus import trackers
from resultbus.training import restore, start
from support import LOSS, ROOT, Model, api, python_command, train
from support.cli import resultbus
from support.logs import write

pytestmark = pytest.mark.heavy

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_APART = ("README", "clusters", "frameworks", "tutorial")


def blocks(language):
    found = ((page, re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES)
    return [pytest.param(block, id=f"{page.name}-{n}") for page, texts in found for n, block in enumerate(texts)]


def blocks_of(page, language):
    return [block.values[0] for block in blocks(language) if block.id.startswith(page)]


def run_example(code, **more):
    """Run `code` with the names that it leaves to the reader. Validation is best at its third call."""
    losses, saves = (abs(n - 3) for n in itertools.count(1)), []
    names = vars(module := types.ModuleType("example"))
    sys.modules["example"] = module
    names |= {"model": Model(), "optimizer": Model(), "loader": [1, 2], "train": float, "validate": losses.__next__}
    names |= {"save": lambda: saves.append(names["epoch"]), "saves": saves} | more
    exec(code, names)
    return names


@pytest.mark.parametrize("code", [block for block in blocks("python") if not block.id.startswith(RUN_APART)])
def test_an_example_of_the_manual_runs(code):
    run_example(code)


def test_the_readme_examples_stop_early_and_keep_the_best(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    Path("run.yaml").write_text(blocks_of("README", "yaml")[0])
    with_config, without = map(run_example, blocks_of("README", "python"))
    assert [checkpoint.step for checkpoint in with_config["run"].checkpoints] == [2, 3, 4, 8]
    assert (without["saves"], without["epoch"]) == ([0, 1, 2], 7)


def test_the_config_of_the_manual_starts():
    Path("run.yaml").write_text(blocks_of("config", "yaml")[0])
    with start("run.yaml") as run:
        run.log_metrics({"loss": 1, "accuracy": 1}, prefix="val")
    assert run.best == (1, 1)


def test_the_config_of_a_mirror_resumes_on_an_empty_disk(s3):
    Path("run.yaml").write_text(blocks_of("clusters", "yaml")[1].replace("s3://my-bucket", s3.url))
    code = blocks_of("README", "python")[0]
    run_example(code)
    shutil.rmtree("runs")
    names = run_example(code)
    assert (names["run"].resumed_step, names["run"].best_checkpoint.step) == (8, 3)


def test_the_trainer_and_the_evaluator_of_the_manual_work_together():
    Path("run.yaml").write_text(blocks_of("clusters", "yaml")[2])
    trainer, evaluator = blocks_of("clusters", "python")
    threading.Thread(target=run_example, args=[evaluator], daemon=True).start()
    assert run_example(trainer)["run"].best_checkpoint.step == 3


@pytest.mark.parametrize("code", blocks_of("frameworks", "python")[:2], ids=["own_run", "one_line"])
def test_a_lightning_example_of_the_manual_keeps_the_best(code):
    from lightning import LightningModule

    class Module(LightningModule):
        def training_step(self, batch):
            return None

        def validation_step(self, batch):
            self.log("val_loss", abs(self.current_epoch - 1.0), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])

    run_example(code, module=Module(), train_loader=[1], val_loader=[1])
    assert restore(*Path("runs").iterdir()).step == 2


COMMANDS = sorted(
    {
        line
        for block in blocks("sh")
        for line in block.values[0].splitlines()
        if line.startswith("resultbus ") and not block.id.startswith("tutorial")
    }
)
TRAIN_PY = """
import dataclasses, os, time

Params = dataclasses.make_dataclass("Params", [])
if __name__ == "__main__":
    os.mkdir("runs/new")
    with open("runs/new/metrics.csv", "w") as file:
        print("step,val/loss", *(f"{step},{step}" for step in range(9)), sep="\\n", file=file)
    print(*(f"step {step}: val loss {step}.5" for step in range(9)), sep="\\n", flush=True)
    time.sleep(100)
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_of_the_manual_runs(command, request, monkeypatch):
    monkeypatch.delitem(sys.modules, "train", raising=False)
    config = "monitor: {metric: val/loss, mode: min}\nstop: {type: early_stopping, patience: 2}"
    for name, text in {
        "train.py": TRAIN_PY,
        "stop.yaml": config,
        "base.yaml": config,
        "large.yaml": "name: large",
    }.items():
        write(name, text)
    write("old_runs/1/metrics.csv", "epoch,val_loss\n1,1\n")
    for turn, name in enumerate(["exp1", "run_1", "run_2", "run_3", "run_4"], 2):
        values = [{"val/loss": 1 + abs(step - turn), "val/accuracy": 9 - abs(step - turn)} for step in range(12)]
        train(values, dir=f"runs/{name}", trackers=["tensorboard"], monitor=None, params={"lr": turn % 2})
    shutil.copytree("runs/exp1/tensorboard", "old_tensorboard_run")
    if " weights " in command:
        shutil.rmtree("runs/exp1")
        with start({"dir": "runs/exp1", "monitor": LOSS, "checkpoints": {"keep": {"type": "best", "keep": 3}}}) as run:
            run.register(model=torch.nn.Linear(1, 1))
            for step in run.steps(3):
                run.log_metrics({"loss": step})
    if "multirun/first" in command:  # test_hydra.py has a real one.
        shutil.copytree("runs", "multirun/first")
    if "mlflow.db" in command:
        shutil.copy(request.getfixturevalue("empty_database"), ".")
        resultbus("export", "runs/exp1", "--to", "mlflow", "-o", "mlflow.db", "--name", "baseline")
    if "localhost" in command:
        command = command.replace("http://localhost:5000", request.getfixturevalue("server_uri"))
    with subprocess.Popen(python_command("import time; time.sleep(100)"), stderr=subprocess.DEVNULL) as job:
        command = re.sub(r"--pid \d+", f"--pid {job.pid} --grace 0", command.partition(" > ")[0].partition("  #")[0])
        command = re.sub(r"( watch \S+)", r"\1 --settle 0", command)
        words = (("*" in word and sorted(map(str, Path().glob(word)))) or [word] for word in shlex.split(command)[1:])
        try:
            said = resultbus(*(sys.executable if word == "python" else word for word in itertools.chain(*words)))
            assert "stop at step" in said.err if " watch - " in command else said.out
        finally:
            job.kill()


def test_each_setting_for_those_who_come_from_elsewhere_is_valid():
    table = (ROOT / "docs/frameworks.md").read_text().partition("## Moving your settings over")[2]
    settings = re.findall(r"`(\w+: .*?)`", table)
    assert len(settings) > 10
    for setting in settings:
        write("setting.yaml", setting)
        resultbus("check", write("base.yaml", "dir: run\nmonitor: {metric: loss, mode: min}"), "setting.yaml")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"(?:\]\(|src=\")(?!https:)([^#)\"]*)#?([^)\"]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_built_in_tracker_and_policy_is_in_a_written_page():
    written = "".join(page.read_text() for page in PAGES if page.name not in ("reference.md", "api.md"))
    names = re.findall(r"^### (`\w+`)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert len(names) > 20
    assert [name for name in names if name not in written] == []


def test_the_api_reference_is_made_from_the_docstrings():
    assert api.PAGE.read_text() == api.render(), "run `make reference`"


def test_the_table_of_events_matches_their_fields():
    rows = re.findall(r"^\| `\w+` \| `(\w+)` \| (.*) \|$", (ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    events = [getattr(trackers, name) for name in trackers.__all__]
    assert {name: re.findall(r"\w+", fields) for name, fields in rows} == {
        cls.__name__: [field.name for field in dataclasses.fields(cls) if field.compare][1:]
        for cls in events
        if trackers.Event in getattr(cls, "__bases__", ())
    }
