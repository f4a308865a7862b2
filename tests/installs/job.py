"""The main job, with only what is installed: train, pause, resume, restore, and run each command on the result.

python job.py [all]
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from resultbus.listeners import read_log
from resultbus.trackers import MetricsLogged, MissingExtraError, make_tracker
from resultbus.training import restore, start

CONFIG = """
dir: runs/main
resume: true
monitor: {metric: val/loss, mode: min}
stop: [{type: early_stopping, patience: 3}, {type: timer, duration: 1h}, preemption]
checkpoints: {keep: [{type: best, keep: 2}, last]}
"""
POLICY = ["--monitor", "val/loss", "--mode", "min"]
WATCHED = "import time; open('live.csv', 'w', buffering=1).write('step,val/loss\\n1,1\\n2,2\\n'); time.sleep(100)"


class Model:
    weights = 0

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def train(steps, trackers):
    model = Model()
    with start(["run.yaml", "params.toml"], {"trackers": trackers}) as run:
        run.register(model=model)
        for _ in run.steps(steps):
            model.weights += 1
            run.log_metrics({"loss": abs(model.weights - run.params["best_at"]), "größe": 1}, prefix="val")
    return run


def resultbus(*arguments, status=0):
    script = shutil.which("resultbus", path=sysconfig.get_path("scripts"))
    command = [script] if script else [sys.executable, "-m", "resultbus"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace", timeout=90)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def losses_in(source):
    return [event.metrics["val/loss"] for event in read_log(source) if "val/loss" in getattr(event, "metrics", ())]


def main(has_extras):
    Path("run.yaml").write_text(CONFIG)
    Path("params.toml").write_text("params.best_at = 5")
    trackers = ["console", "csv", *["tensorboard", "mlflow"] * has_extras]
    train(3, trackers)
    run, model = train(100, trackers), Model()
    assert (run.resumed_step, run.stop.step, [checkpoint.step for checkpoint in run.checkpoints]) == (3, 8, [4, 5, 8])
    assert (restore(run.dir, model=model).step, model.weights) == (5, 5)
    assert any(type(event) is MetricsLogged and "val/größe" in event.metrics for event in read_log(run.dir))
    resultbus("export", "runs/main", "--to", "csv", "-o", "exported.csv")
    for source in ["runs/main/metrics.csv", "exported.csv", *["runs/main/tensorboard", "runs/mlflow.db"] * has_extras]:
        assert losses_in(source) == [4, 3, 2, 1, 0, 1, 2, 3], source
    assert json.loads(resultbus("replay", "runs/main", "--config", "run.yaml", "--json"))["stop_step"] == 8
    assert "patience: 3" in resultbus("check", "run.yaml")
    assert "early_stopping" in resultbus("check", "--schema")
    assert "--monitor" in resultbus("watch", "--help")
    assert "stop at step 2" in resultbus(
        "watch", "live.csv", *POLICY, "--patience=1", "--settle=0", "--", sys.executable, "-c", WATCHED
    )
    if has_extras:
        use_extras()
    elif importlib.util.find_spec("mlflow") is None:
        miss_extras()


def use_extras():
    logs = [Path(f"{turn}.csv") for turn in range(3, 13)]
    for turn, log in enumerate(logs, 3):
        log.write_text("step,val/loss\n" + "".join(f"{step},{1 + abs(step - turn)}\n" for step in range(1, 40)))
    assert json.loads(resultbus("tune", *logs, *POLICY, "--json"))["training_saved"] > 0.5
    weights_of_two_checkpoints()
    assert "is up to date" in resultbus("sync", "runs/main")
    assert "Latest" in resultbus("show", "runs/main")
    resultbus("report", "runs/main")
    assert "val/loss" in Path("report.html").read_text(encoding="utf-8")


def weights_of_two_checkpoints():
    import numpy as np
    from safetensors.numpy import load_file

    checkpoints = {"background": True, "keep": {"type": "best", "keep": 2, "items": "model"}}
    with start("run.yaml", {"dir": "runs/arrays", "checkpoints": checkpoints}) as run:
        run.register(model=(model := {"w": np.zeros(2)}), optimizer={})
        for step in run.steps(3):
            model["w"] += 1
            run.log_metrics({"val/loss": step})
    resultbus("weights", "runs/arrays", "-o", "mean.safetensors", "--average=2")
    assert load_file("mean.safetensors")["w"].tolist() == [1.5, 1.5]


def miss_extras():
    assert 'pip install "resultbus[weights]"' in resultbus("weights", "runs/main", "-o", "out", status=2)
    assert 'pip install "resultbus[report]"' in resultbus("report", "runs/main", status=2)
    assert 'pip install "resultbus[show]"' in resultbus("show", "runs/main", status=2)
    for name in ("mlflow", "tensorboard"):
        try:
            make_tracker(name)
        except MissingExtraError as error:
            message = str(error)
        assert f'pip install "resultbus[{name}]"' in message


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    main(has_extras=sys.argv[1:] == ["all"])
