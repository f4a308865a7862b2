"""Each foreign logger, for real, behind one way to log a value."""

import logging
from collections.abc import Callable
from contextlib import contextmanager
from typing import Any, NamedTuple


class Foreign(NamedTuple):
    logger: Any
    log: Callable
    """Takes a key, a value, and a step or None."""


@contextmanager
def summary_writer(package):
    with __import__(package, fromlist=["SummaryWriter"]).SummaryWriter("tb") as writer:
        yield Foreign(writer, lambda *point: writer.add_scalar(*point))


@contextmanager
def mlflow_module(request):
    mlflow = request.getfixturevalue("fluent_mlflow")
    with mlflow.start_run():
        yield Foreign(mlflow, lambda key, value, step: mlflow.log_metric(key, value, step=step))


@contextmanager
def mlflow_client(request):
    client = request.getfixturevalue("fluent_mlflow").MlflowClient()
    run_id = client.create_run("0").info.run_id
    yield Foreign(client, lambda key, value, step: client.log_metric(run_id, key, value, step=step))


@contextmanager
def lightning_logger(package, name):
    logger = getattr(__import__(f"{package}.loggers", fromlist=[name]), name)("logs")
    yield Foreign(logger, lambda key, value, step: logger.log_metrics({key: value}, step))
    logger.finalize("success")


@contextmanager
def pykeen_tracker(_):
    from pykeen.trackers import MultiResultTracker, PythonResultTracker

    tracker = MultiResultTracker([PythonResultTracker()])
    yield Foreign(tracker, lambda key, value, step: tracker.log_metrics({key: value}, step=step))


@contextmanager
def accelerator(_):
    from accelerate import Accelerator

    accelerator = Accelerator(log_with="tensorboard", project_dir="logs", cpu=True)
    accelerator.init_trackers("project")
    yield Foreign(accelerator, lambda key, value, step: accelerator.log({key: value}, step=step))
    accelerator.end_training()


@contextmanager
def wandb_run(_):
    import wandb

    with wandb.init(dir=".", settings=wandb.Settings(console="off")) as run:
        yield Foreign(run, lambda key, value, step: wandb.log({key: value}, step=step))


@contextmanager
def python_logger(_):
    logger = logging.getLogger("training")
    logger.setLevel(logging.INFO)
    yield Foreign(logger, lambda key, value, step: logger.info(f"step=%s {key}=%.1f", step, value))
    logger.setLevel(logging.NOTSET)


LOGGERS = {
    "torch": lambda _: summary_writer("torch.utils.tensorboard"),
    "tensorboardX": lambda _: summary_writer("tensorboardX"),
    "mlflow": mlflow_module,
    "MlflowClient": mlflow_client,
    "lightning": lambda _: lightning_logger("lightning.pytorch", "TensorBoardLogger"),
    "pytorch_lightning": lambda _: lightning_logger("pytorch_lightning", "CSVLogger"),
    "fabric": lambda _: lightning_logger("lightning.fabric", "CSVLogger"),
    "pykeen": pykeen_tracker,
    "accelerate": accelerator,
    "wandb": wandb_run,
    "logging": python_logger,
}
