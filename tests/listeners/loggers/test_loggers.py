"""What is particular to each foreign logger."""

import logging
import threading

import numpy as np
import pytest
import tensorboardX
import torch
from mlflow import log_metric as bound_early
from mlflow.entities import Metric, Param
from pykeen.trackers import PythonResultTracker
from sklearn.linear_model import LinearRegression
from torch.utils import tensorboard

from resultbus.listeners import MetricSelection, MissingMetricError, ResultListenerAdapter, attach
from resultbus.policies import EarlyStopping
from resultbus.trackers import ConfigError, MLflowTracker
from support import INF, heard_on, readers, run_python

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("package", [tensorboard, tensorboardX])
def test_a_summary_writer_is_heard_with_original_names_and_writes_the_same_files(package):
    def write(writer):
        with writer:
            writer.add_scalar("hits@10", torch.tensor(0.5), global_step=np.int64(3), walltime=1)
            writer.add_scalar(tag="b", scalar_value=0.1, global_step=4.0)
            writer.add_scalars("g/m", {"train": 1, "val": 2}, 5)
            writer.add_text("note", "no number")
            writer.add_hparams({"lr": 1}, {"final": 9})
            with pytest.raises((NotImplementedError, TypeError)):
                writer.add_scalar("bad", object())

    attached = package.SummaryWriter("attached")
    heard = heard_on(attach(attached))
    write(attached)
    write(package.SummaryWriter("plain"))
    assert heard == [(3, {"hits@10": 0.5}), (4, {"b": 0.1}), (5, {"g/m/train": 1, "g/m/val": 2})]
    assert readers.from_tensorboard("attached") == readers.from_tensorboard("plain")


def test_each_way_to_log_to_mlflow_is_heard_once(fluent_mlflow):
    mlflow = fluent_mlflow
    tracker = attach(mlflow)  # Before the run, which the first call starts.
    heard = heard_on(tracker)
    mlflow.log_metrics({"a": 1, "b": "2.5"}, 0)
    run_id = mlflow.active_run().info.run_id
    mlflow.log_metric("a", 2, 1, synchronous=False).wait()
    mlflow.log_params({"lr": 1})
    mlflow.MlflowClient().log_batch(run_id, [Metric("a", 3, 0, 2), Metric("a", 4, 0, 3)], [Param("p", "1")])
    worker = threading.Thread(target=lambda: mlflow.log_metric("a", 5, step=4, run_id=run_id))
    worker.start()
    worker.join()
    assert heard == [(0, {"a": 1, "b": 2.5}), *((step, {"a": step + 1}) for step in range(1, 5))]
    assert attach(mlflow) is tracker


def test_omitted_steps_that_mlflow_has_made_zero_are_numbered_in_order(fluent_mlflow):
    heard = heard_on(attach(fluent_mlflow))
    for step in range(3):
        bound_early("omitted", 1)
        bound_early("given", 1, step)
    assert [step for step, _ in heard[::2]] == [0, 2, 3]
    assert [step for step, _ in heard[1::2]] == [0, 1, 2]


def test_the_mlflow_module_is_heard_for_one_run_and_never_for_our_own_writes(fluent_mlflow):
    mlflow = fluent_mlflow
    with mlflow.start_run() as parent:
        of_parent = heard_on(attach(mlflow))
        with mlflow.start_run(nested=True):
            of_child = heard_on(attach(mlflow))
            mlflow.log_metric("child", 1)
        mlflow.log_metric("parent", 1)
        with MLflowTracker(run_id=parent.info.run_id) as ours:
            ours.log_metrics({"ours": 1})
    assert (of_parent, of_child) == ([(1, {"parent": 1})], [(1, {"child": 1})])


def test_a_policy_that_is_left_on_an_earlier_mlflow_run_says_so(fluent_mlflow):
    should_stop = EarlyStopping(fluent_mlflow, "loss", mode="min", patience=1)
    for value in (1, 2):
        with fluent_mlflow.start_run():
            fluent_mlflow.log_metric("loss", value, value)
    with pytest.raises(MissingMetricError, match="but the values now go to"):
        should_stop()


def test_one_client_can_be_attached_once_per_run(fluent_mlflow):
    client = fluent_mlflow.MlflowClient()
    ids = [client.create_run("0").info.run_id for _ in range(2)]
    heard = [heard_on(attach(client, run_id=run_id)) for run_id in ids]
    client.log_metric(ids[1], "a", 1)
    fluent_mlflow.MlflowClient().log_metric(ids[0], "by another client", 1)
    assert heard == [[], [(1, {"a": 1})]]


def test_metrics_that_log_model_repeats_are_not_heard_again(fluent_mlflow):
    heard = heard_on(attach(fluent_mlflow))
    for step in (0, 1):
        fluent_mlflow.log_metric("loss", step, step)
    model = LinearRegression().fit([[0], [1]], [0, 1])
    info = fluent_mlflow.sklearn.log_model(model, name="m", step=0, pip_requirements=[])
    assert [metric.key for metric in fluent_mlflow.get_logged_model(info.model_id).metrics] == ["loss"]
    assert heard == [(0, {"loss": 0}), (1, {"loss": 1})]


def test_what_autolog_copies_from_tensorboard_reaches_a_run_once(sqlite_uri):
    # In a process of its own, since autolog patches torch for good.
    script = f"""
        import mlflow
        from torch.utils.tensorboard import SummaryWriter
        from resultbus.listeners import ResultListenerAdapter
        from resultbus.training import start

        mlflow.set_tracking_uri("{sqlite_uri}")
        mlflow.pytorch.autolog(log_every_n_step=1)
        config = {{"dir": "run", "monitor": {{"metric": "loss", "mode": "min"}}, "checkpoints": False}}
        with start(config) as run, mlflow.start_run(), SummaryWriter("tb") as writer:
            on_mlflow = ResultListenerAdapter(run.attach(mlflow), "loss", mode="min")
            run.attach(writer)
            for step in run.steps(4):
                writer.add_scalar("loss", abs(step - 2) + 0.1, step)
                if step == 3:  # Makes autolog copy now, and not inside the next add_scalar.
                    writer.add_text("note", "text")
        assert (run.best, on_mlflow.best_step) == ((2, 0.1), 2)
    """
    run_python(script, warm=True)
    assert readers.from_journal("run").series == {"loss": [(1, 1.1), (2, 0.1), (3, 1.1), (4, 2.1)]}


def test_pykeens_flat_and_nested_results_get_the_same_names():
    tracker = PythonResultTracker()
    listener = ResultListenerAdapter(tracker, MetricSelection("both.realistic.hits_at_10", "validation", maximize=True))
    tracker.log_metrics({"both.realistic.hits_at_10": 0.1}, 1, "validation")
    tracker.log_metrics({"both": {"realistic": {"hits_at_10": 0.2}}}, step=2, prefix="validation")
    assert (listener.best, listener.best_step) == (0.2, 2)


@pytest.fixture
def logger():
    logger = logging.getLogger("app")
    logger.setLevel(logging.INFO)
    yield logger
    logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("call", "heard"),
    [
        (("epoch=3, val/loss=1e-3; hits@10 = .5 acc=95%",), (3, {"val/loss": 0.001, "hits@10": 0.5, "acc": 95})),
        (("step=1,000 a=1,b=2 c=0,5",), (1000, {"a": 1, "b": 2})),
        (("epoch=2.5 a=1",), (1, {"epoch": 2.5, "a": 1})),
        (("Epoch=2 step=40 loss=inf.",), (40, {"Epoch": 2, "loss": INF})),
        (("100%% loss=%6.2f n=%d", 0.123456789, 3), (1, {"loss": 0.123456789, "n": 3})),
        (("loss=%(loss).1e", {"loss": 0.123}), (1, {"loss": 0.123})),
        (("a=1 model=resnet50 v=1.2.3 t=12:30 day=2026-01-02 size=5MB mode=infer",), (1, {"a": 1})),
        (("Epoch 3 val loss=2, best: 1",), (3, {"loss": 2})),
        (("Epoch %d/9 took 3.5 s - val loss: %.1f", 3, 0.125), (3, {"val loss": 0.125})),
        (("%s", {"step": 5, "loss": 0.5}), (5, {"loss": 0.5})),
    ],
)
def test_metrics_in_a_log_message(logger, call, heard):
    events = heard_on(attach(logger))
    logger.info(*call)
    logger.info("no metric here")
    assert events == [heard]


def test_metrics_in_extra_and_from_child_loggers_but_not_from_others(logger, caplog):
    heard = heard_on(attach(logger, pattern=None))
    logger.info("a=1", extra={"loss": torch.tensor(2), "step": 7, "user": "ann"})
    logger.getChild("eval").info("done", extra={"metrics": {"name": 3}, "epoch": 8})
    logger.info("done", extra={"odd": 4, "step": "validation"})
    logging.getLogger("other").warning("x", extra={"loss": 4})
    assert heard == [(7, {"loss": 2}), (8, {"name": 3}), (1, {"odd": 4})]
    assert logger.handlers == []
    assert {record.pathname for record in caplog.records} == {__file__}


def test_a_misspelt_monitor_is_found_out_by_a_name_without_a_mark(logger):
    should_stop = EarlyStopping(logger, "val_loss", mode="min", patience=1)
    logger.info("epoch 1 validation loss 0.5")
    with pytest.raises(MissingMetricError, match="but 'validation loss' has"):
        should_stop(1)


def test_a_monitored_name_needs_no_mark_before_its_number(logger):
    should_stop = EarlyStopping(logger, "val loss", mode="min", patience=1)
    for epoch, loss in [(5, 1), (6, 2)]:
        logger.info("epoch %d | val loss %.2f", epoch, loss)
    assert should_stop(6).reason == "early_stopping"


def test_two_kinds_of_message_with_a_monitored_name_are_refused_with_the_keys_that_pick_them(logger):
    either, picked = (EarlyStopping(attach(logger), key, mode="min", patience=1) for key in ("loss", "acc with ema"))
    for step in (1, 2):
        logger.info("[train] step=%d loss=%f acc=9.5", step, 9 - step)
        logger.info("[val] EMA: step=%d loss=%f acc=%f", step, step, step)
    with pytest.raises(MissingMetricError, match=r"'val loss' for .\[val\] EMA: step=2"):
        either(2)
    assert picked(2).reason == "early_stopping"


def test_a_single_message_of_another_kind_neither_counts_nor_raises(logger):
    should_stop = EarlyStopping(logger, "loss", mode="min", patience=1)
    for message in ["step=1 loss=3", "Reference: step=2 loss=0", "step=3 loss=2", "Saved: loss=2", "step=4 loss=1"]:
        logger.info(message)
    assert not should_stop(4)


def test_a_pattern_of_the_users_own(logger):
    with pytest.raises(ConfigError, match="pattern: needs named groups"):
        attach(logger, pattern=r"loss (\S+)")
    tracker = attach(logger, pattern=r"Epoch (?P<epoch>\d+): loss (?P<loss>\S+)")
    heard = heard_on(tracker)
    logger.info("Epoch 4: loss 0.25")
    assert (heard, attach(logger)) == ([(4, {"loss": 0.25})], tracker)


def test_a_logger_that_drops_info_records_is_not_silently_deaf():
    logger = logging.getLogger("never configured")
    should_stop = EarlyStopping(logger, "loss", mode="min", patience=1)
    logger.info("loss=1")
    with pytest.raises(MissingMetricError, match="drops INFO records"):
        should_stop(1)
