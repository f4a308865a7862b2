"""The recipe for Hydra, with Hydra itself."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from resultbus.listeners import read_runs
from resultbus.trackers.journal.state import RunState
from resultbus.trackers.journal.sweep import sweep_of
from resultbus.training import restore
from support import ROOT, Model, train
from support.cli import resultbus
from support.logs import write

pytestmark = pytest.mark.heavy

RECIPE = (ROOT / "docs/frameworks.md").read_text().partition("## Hydra")[2]
CONFIG, SCRIPT, COMMANDS = re.findall(r"```\w+\n(.*?)```", RECIPE, re.DOTALL)[:3]
SUBMIT, LIST, CLEAN = (shlex.split(line)[1:] for line in COMMANDS.splitlines())

# The harder fold and the worse seed trail by far more than a worse learning rate does.
PROJECT = """
import os
import signal
from pathlib import Path

from support import Model

TRAINED = Path(__file__).with_name("trained.txt")


def build_model(lr, fold, seed):
    model = Model()
    model.name, model.level = f"{lr} {fold} {seed}", {0.1: 0, 0.01: 2, 0.001: 20}[lr] + 100 * fold + seed
    return model


def train_one_epoch(model):
    model.weights += 1
    if f"{model.name} {model.weights}" == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    with TRAINED.open("a") as file:
        print(model.name, model.weights, file=file)


def validate(model):
    return model.level + abs(model.weights - 15) / 100
"""


@pytest.fixture(autouse=True)
def project():
    write("config.yaml", CONFIG)
    write("train.py", SCRIPT)
    write("project.py", PROJECT)


def launch(*words, **variables):
    return subprocess.Popen([sys.executable, *words], env=os.environ | variables)


def submit(*words, returncode=0, **variables):
    """The epochs that were trained."""
    trained = write("trained.txt", "")
    with launch(*words, **variables) as job:
        assert job.wait() == returncode
    return Path(trained).read_text().splitlines()


def outcomes():
    fields = ("status", "reason", "step", "best_step", "best_value")
    rows = read_runs("multirun/first")
    return {"{lr} {fold} {seed}".format(**row["params"]): tuple(row[field] for field in fields) for row in rows}


def in_mlflow(store):
    return {
        run.info.run_name: run.info.status for run in MlflowClient(f"sqlite:///{store.absolute()}").search_runs("0")
    }


def test_a_multirun_is_swept_killed_resubmitted_and_cleaned_with_the_right_winner():
    submit(*SUBMIT, returncode=-signal.SIGKILL, KILL_AT="0.1 0 0 12")
    assert [outcome[0] for outcome in outcomes().values()].count("finished") == 4
    assert outcomes()["0.1 0 0"][0] == "killed"

    trained = submit(*SUBMIT)
    assert trained[0] in ("0.1 0 0 11", "0.1 0 0 12"), "the save of step 11 may have been under way"
    swept = outcomes()
    for fold in (0, 1):
        for seed in (0, 1):
            for lr, level in [(0.01, 2), (0.1, 0)]:
                assert swept[f"{lr} {fold} {seed}"] == ("finished", None, 20, 15, level + 100 * fold + seed)
            assert swept[f"0.001 {fold} {seed}"][:3] == ("stopped", "halving", 2)
    winner = "multirun/first/params.fold=0,params.lr=0.1,params.seed=0/run"
    assert re.search(r"multirun/\S+/run", resultbus(*LIST).out)[0] == winner

    resultbus(*CLEAN)
    left = [Path(winner.replace("fold=0", f"fold={fold}"), "checkpoints/step-00000015") for fold in (0, 1)]
    assert sorted(Path("multirun").rglob("step-*")) == left

    assert submit(*SUBMIT) == []
    assert outcomes() == swept
    assert sorted(Path("multirun").rglob("step-*")) == left
    restore(winner, model=(model := Model()))
    assert model.weights == 15
    (store,) = Path().rglob("mlflow.db")
    assert store.parent == Path("multirun/first")
    assert in_mlflow(store) == {f"{job.name}/run": "FINISHED" for job in store.parent.glob("params.*")}


@pytest.mark.parametrize(
    "layout",
    [
        ["hydra.job.chdir=true", "run.dir='runs/<autoindex>'", "run.resume=false"],
        ["hydra.output_subdir=null", "hydra.sweep.subdir='lr=${params.lr}/seed=${params.seed}'"],
        ["hydra.sweep.dir=.", "hydra.sweep.subdir=job${hydra.job.num}"],
    ],
    ids=["chdir", "nested and bare", "in the project"],
)
def test_halving_works_in_other_layouts(layout):
    trained = submit("train.py", "--multirun", "params.lr=0.1,0.001", "run.trackers=[]", *layout)
    assert (len(trained), trained[-1]) == (22, "0.001 0 0 2")


def test_single_jobs_side_by_side_are_one_sweep():
    for lr in (0.1, 0.001):
        trained = submit("train.py", f"params.lr={lr}", "run.trackers=[]", f"hydra.run.dir=outputs/lr_{lr}")
    assert len(trained) == 2
    sweeps = {sweep_of(journal.parent, RunState.read(journal)) for journal in Path().rglob("journal.jsonl")}
    assert [Path(sweep.folder).name for sweep in sweeps] == ["outputs"]


def test_parallel_jobs_create_and_share_one_store():
    jobs = [launch("train.py", "--multirun", f"params.seed={seed}", "epochs=5") for seed in range(3)]
    assert [job.wait() for job in jobs] == [0] * 3
    (store,) = Path().rglob("mlflow.db")
    assert in_mlflow(store) == {f"epochs=5,params.seed={seed}/run": "FINISHED" for seed in range(3)}


def test_sync_finds_the_store_of_the_multirun_and_a_run_keeps_one_that_lies_beside_it(empty_database, reports):
    shared, own = Path("m/mlflow.db"), Path("m/0/mlflow.db")
    own.parent.mkdir(parents=True)
    for store in (shared, own):
        shutil.copy(empty_database, store)
    train([1], dir="m/0/run", resume=True, trackers=["mlflow"])  # Where an earlier release has put it.
    write("m/multirun.yaml", "")
    train([1, 2], dir="m/0/run", resume=True, trackers=["mlflow"])
    train([1], dir="m/1/run", trackers=[{"type": "mlflow", "offline": True}])
    assert "m/mlflow.db" in reports()[0]
    resultbus("sync", "m/0/run", "m/1/run")
    assert (in_mlflow(own), in_mlflow(shared)) == ({"run": "FINISHED"}, {"1/run": "FINISHED"})
    assert sorted(Path().rglob("mlflow.db")) == [own, shared]
