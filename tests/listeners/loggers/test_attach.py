"""What holds for every foreign logger."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest import mock

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import MissingMetricError, ResultListenerAdapter, attach, describe_logger
from resultbus.listeners.loggers import patching
from resultbus.policies import BestCheckpointSchedule, EarlyStopping
from resultbus.trackers import ConfigError, MetricsLogged, ResultbusWarning, ResultTracker, StepError
from support import heard_on, kept, quiet_run, readers
from support.loggers import LOGGERS

pytestmark = pytest.mark.heavy

# Step 3 beats step 2 by less than float32, or one printed decimal, can show.
VALUES = [0.9, 0.3 + 1e-10, 0.3, 0.4, 0.5, 0.1]


@pytest.fixture(params=LOGGERS)
def foreign(request):
    with LOGGERS[request.param](request) as foreign:
        yield foreign


@pytest.mark.parametrize("give_steps", [True, False])
def test_one_sequence_gives_the_same_stop_and_the_same_best_on_every_logger(foreign, give_steps):
    is_best = BestCheckpointSchedule(foreign.logger, "val/loss", mode="min")
    should_stop = EarlyStopping(foreign.logger, "val/loss", mode="min", patience=2)
    heard, saved = heard_on(attach(foreign.logger)), []
    for step, value in enumerate(VALUES, start=1):
        foreign.log("val/loss", value, step if give_steps else None)
        saved += [step] * is_best(step)
        if should_stop(step):
            break
    assert (step, saved) == (5, [1, 2, 3])
    assert heard == [(step, {"val/loss": value}) for step, value in enumerate(VALUES[:5], start=1)]


def test_a_run_decides_and_records_from_an_attached_logger_until_it_ends(foreign):
    run, _ = quiet_run(stop={"type": "early_stopping", "patience": 2})
    with run:
        assert run.attach(foreign.logger) is run.attach(foreign.logger)
        for step in run.steps(6):
            foreign.log("loss", VALUES[step - 1], step * 10)
    assert patching._patches == {}
    foreign.log("loss", 0, 70)
    assert (run.stop.step, kept(run)) == (5, [3, 5])
    assert readers.from_journal(run.dir).series == {"loss": [(10 * n, VALUES[n - 1]) for n in range(1, 6)]}


def test_attaching_is_idempotent_and_detaching_puts_everything_back(foreign):
    def state():
        owners = [foreign.logger, *type(foreign.logger).__mro__]
        return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]

    foreign.log("a", 0, 0)
    before = state()
    tracker = attach(foreign.logger)
    assert attach(foreign.logger) is tracker
    heard = heard_on(tracker)
    tracker.detach()
    tracker.detach()
    foreign.log("a", 1, 1)
    assert (heard, state()) == ([], before)
    assert attach(foreign.logger) is not tracker


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_the_logger_is_put_back_when_the_last_listener_detaches_in_any_order(order):
    original = SummaryWriter.add_scalar
    with SummaryWriter("a") as a, SummaryWriter("b") as b:
        listeners = [ResultListenerAdapter(writer, "x", mode="max") for writer in (a, a, b)]
        for step, index in enumerate(order, start=1):
            a.add_scalar("x", step, step)
            b.add_scalar("x", 10 * step, step)
            listeners[index].detach()
    assert [listener.best for listener in listeners] == [(order.index(n) + 1) * [1, 1, 10][n] for n in range(3)]
    assert SummaryWriter.add_scalar is original


def test_somebody_elses_patch_on_top_of_ours_survives_our_detaching():
    original = SummaryWriter.add_scalar
    with SummaryWriter("tb") as writer:
        tracker = attach(writer)
        with mock.patch.object(SummaryWriter, "add_scalar", autospec=True, wraps=SummaryWriter.add_scalar) as theirs:
            tracker.detach()
            writer.add_scalar("a", 1, 1)
            assert theirs.call_count == 1
    SummaryWriter.add_scalar = original


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda logger: pickle.loads(pickle.dumps(logger))])
def test_an_attached_logger_can_be_copied_and_the_copy_is_not_heard(clone):
    logger = CSVLogger("logs")
    heard = heard_on(attach(logger))
    clone(logger).log_metrics({"copy": 1}, 1)
    logger.log_metrics({"original": 1}, 1)
    assert heard == [(1, {"original": 1})]


def test_a_method_of_an_attached_logger_can_be_pickled():
    logger = CSVLogger("logs")
    heard = heard_on(attach(logger))
    pickle.loads(pickle.dumps(logger.log_metrics))({"copy": 1}, 1)
    assert heard == []


def test_a_hundred_loggers_of_one_class_are_each_heard_and_put_back():
    original = CSVLogger.log_metrics
    loggers = [CSVLogger("logs", version=number) for number in range(100)]
    trackers = [attach(logger) for logger in loggers]
    for number, (logger, tracker) in enumerate(zip(loggers, trackers, strict=True)):
        heard = heard_on(tracker)
        logger.log_metrics({"a": number}, 1)
        tracker.detach()
        assert heard == [(1, {"a": number})]
    assert CSVLogger.log_metrics is original


def test_attaching_keeps_no_logger_alive():
    logger = CSVLogger("logs")
    tracker, reference = attach(logger), weakref.ref(logger)
    del logger
    gc.collect()
    assert (reference(), tracker.is_attached, patching._patches) == (None, False, {})


def test_a_value_that_passes_through_two_attached_loggers_is_heard_once_by_each_and_by_the_run():
    logger = TensorBoardLogger("logs", prefix="renamed")
    run, _ = quiet_run(checkpoints=False, monitor=None)
    with run:
        inner, outer = heard_on(run.attach(logger.experiment)), heard_on(run.attach(logger))
        logger.log_metrics({"a": 1, "b": 2}, 5)
        logger.experiment.add_scalar("direct", 3, 6)
    logger.finalize("success")
    assert outer == [(5, {"a": 1, "b": 2})]
    assert inner == [(5, {"renamed-a": 1}), (5, {"renamed-b": 2}), (6, {"direct": 3})]
    assert readers.from_journal(run.dir).series == {"a": [(5, 1)], "b": [(5, 2)], "direct": [(6, 3)]}


def test_a_run_numbers_an_attached_loggers_omitted_steps_like_its_own():
    logger = CSVLogger("logs")
    run, _ = quiet_run(monitor=None)
    with run:
        run.attach(logger)
        for step in run.steps(4):
            if step % 2 == 0:
                logger.log_metrics({"rare": 1})
    assert readers.from_journal(run.dir).series == {"rare": [(2, 1), (4, 1)]}


def test_a_run_does_not_hear_its_own_backend_writing_to_an_attached_logger():
    logger = CSVLogger("logs")

    class Backend(ResultTracker):
        def write(self, event):
            if isinstance(event, MetricsLogged):
                logger.log_metrics(event.metrics, event.step)

    run, _ = quiet_run(monitor=None, trackers=Backend())
    with run:
        run.attach(logger)
        run.log_metrics({"a": 1})
    assert readers.from_journal(run.dir).series == {"a": [(1, 1)]}


class Gauge:
    __slots__ = ()

    def report(self, name, value, *, at=None):
        if name == "refused":
            raise KeyError(name)
        return "receipt"


class LoudGauge(Gauge):
    def report(self, name, value, *, at=None):
        return super().report(name, value, at=at)


describe_logger(Gauge, {"report": lambda _, name, value, at=None: ({name: 1 / value}, at)})


@pytest.mark.parametrize("gauge", [Gauge(), LoudGauge()])
def test_a_described_logger_keeps_its_results_and_errors_and_never_gets_ours(gauge, reports):
    heard = heard_on(attach(gauge))
    assert gauge.report("a", 4, at=7) == gauge.report("a", 0) == "receipt"
    with pytest.raises(KeyError):
        gauge.report("refused", 1)
    assert heard == [(7, {"a": 0.25})]
    (message,) = reports()
    assert "ZeroDivisionError" in message


def test_a_method_that_was_replaced_on_the_object_is_heard_too():
    gauge = LoudGauge()
    gauge.report = theirs = gauge.report
    tracker = attach(gauge)
    heard = heard_on(tracker)
    gauge.report("a", 1)
    tracker.detach()
    assert (heard, gauge.report) == ([(1, {"a": 1})], theirs)


def test_a_metric_that_never_comes_is_not_silent():
    tracker = attach(gauge := LoudGauge())
    EarlyStopping(gauge, "f1", mode="max", patience=1)
    gauge.report("loss", 1)
    with pytest.warns(ResultbusWarning, match="ended without the monitored metric 'f1'"):
        tracker.detach()


def test_what_is_not_supported_is_refused_with_the_list_of_what_is():
    with pytest.raises(
        ConfigError, match=r"cannot listen to this dict\. Supported: .*MlflowClient.*SummaryWriter.*wandb"
    ):
        EarlyStopping({}, "loss", mode="min", patience=1)
    with pytest.raises(ConfigError, match="unknown setting 'pattern'"):
        attach(Gauge(), pattern="x")


@pytest.mark.parametrize(("logged_at", "question"), [(lambda epoch: None, 0), (lambda epoch: epoch - 1, 1)])
def test_a_question_about_another_step_than_the_value_has_is_refused_early(logged_at, question):
    with SummaryWriter("tb") as writer:
        is_best = BestCheckpointSchedule(writer, "loss", mode="min")
        for epoch in range(question):
            writer.add_scalar("loss", 1, logged_at(epoch))
            is_best(epoch)
        writer.add_scalar("loss", 1, logged_at(question))
        with pytest.raises(StepError, match="about step 0, so the best is missed"):
            is_best(question)


def test_without_a_step_the_best_schedule_answers_for_the_latest_value():
    with SummaryWriter("tb") as writer:
        is_best = BestCheckpointSchedule(writer, "loss", mode="min")
        answers = [is_best()] + [writer.add_scalar("loss", value) or is_best() for value in VALUES]
    assert answers == [False, True, True, True, False, False, True]


def test_a_monitored_value_that_is_no_number_is_refused_by_the_next_question_and_any_other_is_the_loggers_business():
    logger = CSVLogger("logs")
    stopper = EarlyStopping(logger, "f1", mode="max", patience=1)
    logger.log_metrics({"note": "text"}, 1)
    logger.log_metrics({"f1": [0.5, 0.25]}, 1)
    with pytest.raises(MissingMetricError, match=r"'f1'.*not a number.*such as the mean"):
        stopper(1)
    logger.log_metrics({"f1": 0.5}, 1)
    assert stopper(1) is None
