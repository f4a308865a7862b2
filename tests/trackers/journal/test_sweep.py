"""Which runs are one sweep."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from resultbus.trackers.journal.state import RunState
from resultbus.trackers.journal.sweep import sweep_of
from support import LOSS, train
from support.logs import write

SCRIPT = """
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import resultbus


def job(place):
    config = {"dir": place, "resume": "<" not in place, "trackers": [], "monitor": {"metric": "loss", "mode": "min"}}
    with resultbus.start(config, {"checkpoints": False}) as run:
        for step in run.steps(run.resumed_step + 1):
            run.log_metrics({"loss": 1.0})


if __name__ == "__main__":
    job(sys.argv[1])
    for method in sys.argv[2:]:
        with ProcessPoolExecutor(1, get_context(method)) as pool:
            pool.submit(job, sys.argv[1]).result()
"""


def python(*words, cwd="."):
    subprocess.run([sys.executable, *map(str, words)], cwd=cwd, check=True)


def sweep(run_dir):
    return sweep_of(Path(run_dir), RunState.read(Path(run_dir, "journal.jsonl")))


def sweeps(pattern):
    """The names of the runs, grouped by their sweep."""
    groups = {}
    for run in sorted(Path().glob(pattern)):
        groups.setdefault(sweep(run), []).append(run.name)
    return list(groups.values())


def folder_of(place, **config):
    return Path(sweep(train([1], dir=place, **config)[0].dir).folder).relative_to(Path.cwd()).as_posix()


def as_an_earlier_release_wrote(run_dir):
    journal = Path(run_dir, "journal.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    earlier = [line for line in lines if json.loads(line).get("event") != "experiment"]
    assert len(earlier) < len(lines)
    journal.write_text("".join(earlier))


def test_each_setting_of_the_monitor_that_bears_on_the_best_makes_another_sweep():
    for more in [{}, {"expect_within": 5}, {"mode": "max"}, {"smooth": {"ema": 0.5}}, {"warmup_steps": 1}]:
        train([1, 2], monitor=LOSS | more)
    assert sweeps("runs/*") == [["1", "2"], ["3"], ["4"], ["5"]]


@pytest.mark.parametrize(
    ("place", "left_by_launcher", "folder"),
    [
        ("runs/a", [], "runs"),
        ("runs/mnist/run", [], "runs/mnist"),
        ("runs/2026/baseline", [], "runs/2026"),
        ("runs/try_<autoindex>/a/b", [], "runs"),
        ("runs/trial_1/<autoindex>", [], "runs/trial_1"),
        ("tune/trial_x/run", [], "tune"),
        ("array/17/run", [], "array"),
        ("tune/fit_3f2a1_00000_lr=0.1/runs/<autoindex>", ["tune/tuner.pkl"], "tune"),
        ("outputs/day/time/run", ["outputs/day/time/.hydra/config.yaml"], "outputs/day"),
        ("m/0", ["m/multirun.yaml", "m/0/.hydra/config.yaml"], "m"),
        ("m/0/runs/<autoindex>", ["m/multirun.yaml", "m/0/.hydra/config.yaml"], "m"),
        ("m/data=a/b,model/size=1/seed=0/run", ["m/multirun.yaml"], "m"),
        ("m/0/run", ["m/multirun.yaml", "m/0/.hydra/config.yaml", "m/0/pyproject.toml"], "m"),
        ("project/runs/mnist/1", ["project/multirun.yaml", "project/.git/HEAD"], "project/runs/mnist"),
        ("project/runs/mnist/1", ["multirun.yaml", "project/pyproject.toml"], "project/runs/mnist"),
        ("project/first", ["project/.hydra/config.yaml", "project/pyproject.toml"], "project"),
    ],
)
def test_the_folder_of_a_sweep(place, left_by_launcher, folder):
    for name in left_by_launcher:
        write(name, "")
    assert folder_of(place) == folder


def test_a_numbered_run_stays_in_its_sweep_when_it_is_resumed_by_name_and_not_when_it_is_moved_out():
    for _ in range(2):
        train([1], dir="runs/<autoindex>/out")
    train([1, 2], dir="runs/2/out", resume=True)
    assert sweeps("runs/*/out") == [["out", "out"]]
    Path("kept").mkdir()
    assert sweep(shutil.move("runs/1/out", "kept/best")).folder == str(Path("kept").resolve())


def test_links_lead_to_the_same_sweep():
    Path("scratch").mkdir()
    Path("runs").symlink_to("scratch")
    train([1], dir="runs/a")
    train([1], dir="scratch/b")
    Path("latest").symlink_to("runs/a")
    assert sweep("runs/a") == sweep("scratch/a") == sweep("runs/b") == sweep("latest")


def test_sweeps_that_are_moved_into_one_folder_stay_apart():
    for place in ["mnist/a", "mnist/b", "cifar/c"]:
        train([1], dir=place)
    shutil.move("mnist", "all")
    shutil.move("cifar/c", "all")
    assert sweeps("all/*") == [["a", "b"], ["c"]]


@pytest.mark.heavy
def test_a_script_is_the_same_however_it_is_started_and_wherever_its_project_is_moved():
    for name in ["src/train.py", "other/train.py"]:
        write(f"project/{name}", SCRIPT)
    Path("link").symlink_to("project")
    python("src/train.py", "runs/<autoindex>", "fork", "spawn", cwd="project")
    python("-m", "src.train", "runs/module", cwd="project")
    python("train.py", "../runs/inside", cwd="project/src")
    python(Path("link/src/train.py").absolute(), "project/runs/linked")
    python("other/train.py", "runs/other", cwd="project")
    Path("project").rename("moved")
    python("src/train.py", "runs/new", cwd="moved")
    python("src/train.py", "runs/1", cwd="moved")
    same = ["1", "2", "3", "inside", "module", "new"]
    assert [run for run in sweeps("moved/runs/*")[0] if run != "linked"] == same
    Path("moved").rename("project")
    assert sweeps("project/runs/*") == [sorted([*same, "linked"]), ["other"]]


@pytest.mark.heavy
def test_runs_of_an_earlier_release_are_of_the_same_sweep_as_new_ones():
    write("src/train.py", SCRIPT)
    write("src/__main__.py", SCRIPT)
    write("m/multirun.yaml", "")
    python("src/train.py", "m/0/relative")
    python("./src/train.py", Path("m/1/absolute").absolute())
    python("-m", "src.train", "m/2/module")
    python("-m", "src", "m/3/package")
    for run in Path("m").glob("*/*"):
        as_an_earlier_release_wrote(run)
    python("src/train.py", "m/4/new")
    python("-m", "src", "m/5/new package")
    assert sweeps("m/*/*") == [["relative", "absolute", "module", "new"], ["package", "new package"]]
