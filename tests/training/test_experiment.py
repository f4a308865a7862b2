"""A run knows its experiment: another is refused, an allowed change is recorded, and a visit changes nothing."""

import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from resultbus import restore, start
from resultbus.listeners import read_log, read_runs
from resultbus.policies import replay
from resultbus.trackers import (
    CheckpointDeleted,
    CheckpointSaved,
    ConfigError,
    ExperimentDescribed,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    ResultbusError,
    ResultbusWarning,
    RunEnded,
    RunResumed,
    RunStarted,
    StepError,
)
from resultbus.trackers.journal.sifter import Sifter
from resultbus.trackers.journal.state import RunState
from resultbus.training import follow_checkpoints, reopen
from support import LOSS, NAN, ROOT, Model, contents, kept, quiet_run, read_journal, readers, run_python, train
from support.cli import resultbus
from support.ranks import launch

RUN = {"dir": "runs/a", "resume": True}
PARAMS = {"lr": 0.1, "model": {"layers": [4, 2], "clip": NAN}}
TIMER = {"type": "timer", "duration": "1h"}
EVERY_2 = {"save": {"type": "every", "frequency": 2}}


def row():
    return read_runs("runs/a")[0] | dict.fromkeys(["age", "last", "at_best"])  # The values of any job are the run's.


def state():
    return RunState.read(Path("runs/a/journal.jsonl"))


def values_of(key):
    events = read_log("runs/a")
    return [event.metrics[key] for event in events if type(event) is MetricsLogged and key in event.metrics]


def job(values, *, is_own=False, dies_after=None, logged=None, **config):
    """A script that trains on `values`. If it `dies_after` a step, the folder is left as a kill would leave it."""
    run, model = quiet_run(**RUN | config)
    with run:
        run.log_params(logged or {})
        for step in range(run.resumed_step + 1, len(values) + 1) if is_own else run.steps(len(values)):
            model.weights = step
            run.log_metrics({"loss": values[step - 1]}, step)
            if is_own or step == dies_after:
                run.end_step(step)
            if step == dies_after:
                shutil.copytree(run.dir, "killed")
    if dies_after is not None:
        shutil.rmtree(run.dir)
        Path("killed").rename(run.dir)
    return run


# The record


def test_the_record_has_the_monitor_the_params_the_script_and_the_place():
    Path("train.py").write_text(
        "import resultbus\n"
        "monitor = {'metric': 'loss', 'mode': 'min', 'smooth': {'mean': 3}, 'warmup_steps': 2}\n"
        "resultbus.start({'dir': 'runs/a', 'monitor': monitor, 'params': {'a': {'b': 1}}}).end_run()\n"
    )
    run_python("import runpy; runpy.run_path('train.py', run_name='__main__')")
    record = state().experiment
    assert record.monitor == LOSS | {"smooth": {"mean": 3}, "warmup_steps": 2}
    assert (record.params, record.script, record.place) == ({"a/b": 1}, str(Path("train.py").absolute()), "runs/a")


def test_a_journal_without_the_record_gives_the_same_facts():
    source = train([1], dir="base")[0].checkpoints[0].path.relative_to(Path.cwd())
    monitor = LOSS | {"smooth": {"ema": 0.5}, "warmup_steps": 1}
    config = {"dir": "runs/a", "monitor": monitor, "params": {"a": [1, 2]}, "from_checkpoint": str(source)}
    Path("train.py").write_text(f"import resultbus\nresultbus.start({config}).log_params({{'later': 1}})\n")
    run_python("import subprocess, sys; subprocess.run([sys.executable, '-u', '-X', 'utf8', './train.py'], check=True)")
    journal, recorded = Path("runs/a/journal.jsonl"), state().experiment
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if '"event":"experiment"' not in line))
    facts = ("monitor", "params", "script", "place", "source")
    assert [getattr(state().experiment, name) for name in facts] == [getattr(recorded, name) for name in facts]


def test_a_run_of_an_earlier_release_refuses_another_experiment():
    shutil.copytree(ROOT / "tests/fixtures/format-1-extended", "runs/a")
    assert state().monitor is not None
    with pytest.raises(ConfigError, match="other was not set, and is now 1"):
        start(RUN | {"params": {"other": 1}})


# Another experiment


def test_other_params_are_refused_by_name_before_anything_changes():
    job([3, 1, 2], params=PARAMS)
    before = contents("runs")
    with pytest.raises(ConfigError) as refusal:
        start(RUN | {"params": {"lr": 0.2, "model": {"layers": [4, 2]}, "seed": 1}})
    differences = "lr was 0.1, and is now 0.2; model/clip was nan, and is now not set; seed was not set, and is now 1"
    assert differences in str(refusal.value)
    assert "may_change: [lr, model/clip, seed]" in str(refusal.value)
    assert contents("runs") == before


def test_of_many_differences_all_are_named_and_ten_are_shown():
    job([3], params=dict.fromkeys(map(str, range(25)), "x" * 1000))
    with pytest.raises(ConfigError, match=r"and so for 10, 11, .*, 24\.") as refusal:
        job([3])
    assert len(str(refusal.value)) < 1500


def test_equal_params_in_another_form_are_the_same():
    @dataclass
    class Params:
        lr: float
        sizes: tuple[int, ...]
        limit: float = float("inf")

    job([3], params={"lr": 1, "sizes": [1, 2], "limit": float("inf")}, logged={"model": object(), "clip": NAN})
    with start(RUN | {"params": {"sizes": (1, 2), "lr": 1.0}, "monitor": LOSS}, params=Params) as run:
        run.register(model=Model())
        run.log_params({"model": object(), "clip": NAN})
        for _ in run.steps(2):
            run.log_metrics({"loss": 1})
    assert row()["step"] == 2


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("change", [{"logged": {"fold": 1}, "params": PARAMS}, {"logged": {"fold": 0}}], ids=str)
def test_params_that_are_logged_or_left_out_are_refused_at_the_loop(change, is_own):
    job([3, 1], params=PARAMS, logged={"fold": 0}, is_own=is_own)
    before = row()
    with pytest.raises(ConfigError, match="other params"):
        job([3, 1, 0], is_own=is_own, **change)
    assert (row(), restore("runs/a", "last").step) == (before, 2)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_fold_that_is_only_logged_does_not_get_the_first_folds_result(is_own):
    job([3, 1], logged={"fold": 0}, is_own=is_own)
    with pytest.raises(ConfigError, match="fold was 0, and is now 1"):
        job([3, 1], logged={"fold": 1}, is_own=is_own)


def test_logged_facts_about_the_job_may_differ():
    def facts(number):
        return dict.fromkeys(["slurm_job_id", "startTime", "args/local_rank", "resume", "num_epochs"], number)

    job([3], logged=facts(1))
    assert job([3, 2], logged=facts(2)).best.step == 2


@pytest.mark.parametrize("key", ["lora_rank", "out_channels", "warmup_steps"])
def test_a_setting_of_the_model_is_no_fact_about_the_job(key):
    job([3], logged={key: 1, "world_size": 1})
    with pytest.raises(ConfigError, match=rf"may_change: \[{key}\]"):
        job([3, 2], logged={key: 2, "world_size": 2})


@pytest.mark.parametrize("key", ["fold_id", "model_name_or_path", "data_dir", "env_id", "diffusion_steps"])
def test_a_name_of_the_data_or_the_model_is_none_either(key):
    job([3], logged={key: "one"})
    with pytest.raises(ConfigError, match=f"{key} was 'one'"):
        job([3, 2], logged={key: "other"})


def test_data_that_is_copied_to_each_jobs_disk_is_the_same():
    job([3], logged={"data_dir": "/scratch/101/cifar"})
    assert job([3, 2], logged={"data_dir": "/scratch/102/cifar"}).best.step == 2
    with pytest.raises(ConfigError, match="mnist"):
        job([3, 2, 1], logged={"data_dir": "/scratch/102/mnist"})


def test_a_loop_of_ones_own_is_refused_before_it_logs_and_may_log_anything_afterwards():
    job([3, 1], logged={"seed": 0}, is_own=True)
    with pytest.raises(ConfigError, match="seed was 0"):
        job([3, 1, 0], logged={"seed": 1}, is_own=True)
    assert values_of("loss") == [3, 1]
    with quiet_run(**RUN)[0] as run:
        assert run.resumed_step == 2
        run.log_params({"seed": 5})


def test_a_phase_that_the_run_had_not_reached_may_have_any_params():
    job([3, 2], logged={"lr": 0.1})
    with quiet_run(**RUN)[0] as run:
        for lr, end in [(0.1, 2), (0.01, 3)]:
            run.log_params({"lr": lr})
            for _ in run.steps(end):
                run.log_metrics({"loss": 1})
    assert row()["params"] == {"lr": 0.01}


def test_another_script_that_logs_none_of_the_params_may_not_train(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    job([3], logged={"lr": 1})
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "test.py")
    with pytest.raises(ConfigError, match="lr was 1, and is now not set"):
        job([3, 2])
    assert job([3, 2], logged={"lr": 1}).best.step == 2


@pytest.mark.heavy
def test_the_rate_of_a_loaded_optimizer_is_no_other_param():
    import torch

    for last in (2, 3):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
        with quiet_run(**RUN, monitor=None)[0] as run:
            run.register(optimizer=optimizer)
            run.log_params({"lr": optimizer.param_groups[0]["lr"], "optimizer": str(optimizer)})
            for _ in run.steps(last):
                optimizer.param_groups[0]["lr"] /= 2
    assert row()["step"] == 3


def test_a_script_that_logs_a_rate_for_each_phase_resumes():
    for last in (3, 4):
        with quiet_run(**RUN)[0] as run:
            for lr, end in [(0.1, 2), (0.01, last)]:
                run.log_params({"lr": lr})
                for step in run.steps(end):
                    run.log_metrics({"loss": step})
    assert (row()["step"], row()["params"], state().params) == (4, {"lr": 0.1}, {"lr": 0.01})


def test_a_run_without_a_result_binds_no_job():
    with suppress(MemoryError), quiet_run(**RUN, params={"batch": 512, "typo": 1}, monitor=None)[0]:
        raise MemoryError
    job([1], params={"batch": 8})
    assert (row()["status"], row()["params"]) == ("finished", {"batch": 8})


def test_a_run_that_only_logs_is_bound_too():
    with start(RUN | {"params": {"C": 1}, "trackers": []}) as run:
        run.log_metrics({"score": 1})
    with pytest.raises(ConfigError, match="C was 1, and is now 2"):
        start(RUN | {"params": {"C": 2}})


@pytest.mark.parametrize("new", ["model", "fold"])
def test_folds_inside_one_run_are_refused(new):
    run, _ = quiet_run(**RUN, monitor=None)
    with run:
        run.log_params({"fold": 0})
        list(run.steps(2))
        run.register(model=Model()) if new == "model" else run.log_params({"fold": 1})
        with pytest.raises(StepError, match=f"train nothing with the new {new}"):
            run.steps(2)


RANKS = """
    def job(last, lr=1):
        config = {"dir": "run", "resume": True, "trackers": [], "params": {"lr": lr, "shard": RANK}}
        with start(config) as run:
            run.register(model=Model())
            run.log_params({"seed": 42 + RANK})
            return list(run.steps(last))

    dist.init_process_group("gloo")
    say(steps=[job(1), job(2), job(2)])
    try:
        job(3, lr=2)
    except Exception as error:
        say(refusal=str(error))
"""


@pytest.mark.heavy
def test_ranks_may_have_params_of_their_own_and_are_all_refused_for_another_experiment():
    for said in launch(RANKS):
        assert said["steps"] == [[1], [2], []]
        assert "lr was 1, and is now 2" in said["refusal"]


# Changes that are allowed


@pytest.mark.parametrize("pattern", ["optim/lr", "optim.lr", "optim", "*/lr", ["x", "optim/*"]], ids=str)
def test_an_allowed_change_is_journaled_with_its_step_and_a_best_keeps_its_params(pattern):
    job([3, 1, 2], params={"optim": {"lr": 0.1}})
    job([3, 1, 2, 2], params={"optim": {"lr": 0.01}}, may_change=pattern)
    records = [event for event in read_journal("runs/a") if type(event) is ExperimentDescribed]
    assert [(each.step, each.params["optim/lr"]) for each in records] == [(0, 0.1), (3, 0.01)]
    assert row()["params"] == {"optim/lr": 0.1}
    job([3, 1, 2, 2, 0], params={"optim": {"lr": 0.01}})
    assert row()["params"] == {"optim/lr": 0.01}


def test_steps_that_are_trained_again_have_the_new_params():
    job([3, 2, 1, 1], params={"lr": 1}, dies_after=3, checkpoints=EVERY_2)
    job([3, 2, 1, 1], params={"lr": 2}, may_change="lr")
    assert (row()["best_step"], row()["params"]) == (3, {"lr": 2})


def test_the_best_of_each_earlier_monitor_stays():
    values = [2, 1, 3, 4, 5, 6]
    job(values[:4])
    job(values[:5], monitor=LOSS | {"mode": "max"})
    assert kept(job(values, monitor=LOSS | {"mode": "max"})) == [2, 6]


def test_a_checkpoint_of_the_run_itself_is_refused_as_its_source_unless_it_is_the_latest():
    first, last = job([1, 2]).checkpoints
    with pytest.raises(ConfigError, match=r"would go on after its own step 2.*give another `dir`"):
        start(RUN | {"from_checkpoint": first})
    assert job([1, 2, 3], from_checkpoint=last).resumed_step == 2


def test_the_source_of_another_experiment_is_refused():
    small, large = (train([1, 2], dir=name)[0].checkpoints for name in ("small", "large"))
    job([1], from_checkpoint=small[0])
    with pytest.raises(ConfigError, match="not from"):
        start(RUN | {"from_checkpoint": large[0]})
    assert job([1, 2], from_checkpoint=small[1]).resumed_step == 1


# Visits


def visit(how, **config):
    with suppress(KeyError), start(RUN | {"trackers": []} | config) as run:
        run.register(model=Model())
        run.log_params({"lr": 7})
        run.restore("last")
        run.log_metrics({"test/loss": 0.5, "loss": -1})
        if how == "killed":
            shutil.copytree(run.dir, "killed")
        elif how == "fails":
            raise KeyError
    if how == "killed":
        shutil.rmtree(run.dir)
        Path("killed").rename(run.dir)


@pytest.mark.parametrize("how", ["ends well", "fails", "killed"])
@pytest.mark.parametrize("monitor", [None, LOSS, LOSS | {"mode": "max"}], ids=str)
@pytest.mark.parametrize("dies_after", [None, 3])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_job_that_trains_nothing_changes_nothing(how, monitor, dies_after, is_own):
    job([3, 2, 1, 4], params=PARAMS, checkpoints=EVERY_2, dies_after=dies_after, is_own=is_own)
    with reopen("runs/a") as reopened:
        reopened.log_metrics({"test/loss": 0.25})
    before = repr(row()), restore("runs/a"), Path("runs/a/config.yaml").read_text(), values_of("loss")
    visit(how, monitor=monitor)
    assert (repr(row()), restore("runs/a"), Path("runs/a/config.yaml").read_text(), values_of("loss")[:-1]) == before
    assert values_of("test/loss") == [0.25, 0.5]


@pytest.mark.parametrize(
    ("later", "losses"),
    [({}, [1, 2]), ({"test": 9}, [1, 2]), ({"loss": 3}, [1, 2, 3]), ({"loss": 1}, [1])],
    ids=["nothing", "another key", "further steps", "from the start"],
)
def test_a_run_that_only_logs_loses_its_values_only_to_a_job_that_starts_over(later, losses):
    for values in ([("loss", 1), ("loss", 2)], later.items()):
        with start(RUN | {"trackers": ["csv", "tensorboard"]}) as run:
            for key, step in values:
                run.log_metrics({key: step}, step)
    assert values_of("loss") == losses
    assert [step for step, _ in readers.from_tensorboard("runs/a/tensorboard").series["loss"]] == losses
    assert [step for step, _ in readers.from_csv("runs/a/metrics.csv").series["loss"]] == losses


def test_what_is_added_after_a_killed_visit_is_the_runs():
    job([1])
    visit("killed")
    with reopen("runs/a") as reopened:
        reopened.log_params({"note": "kept"})
    assert (row()["status"], row()["params"]) == ("finished", {"note": "kept"})


@pytest.mark.parametrize("is_own", [False, True])
def test_a_job_that_finds_all_steps_done_finishes_a_killed_run(is_own):
    job([2, 1], dies_after=2, is_own=is_own)
    assert row()["status"] == "killed"
    job([2, 1], is_own=is_own)
    assert (row()["status"], row()["step"], row()["best_step"]) == ("finished", 2, 2)


def test_another_command_or_a_job_without_a_loop_does_not_finish_a_killed_run(monkeypatch):
    job([1, 2, 3, 4], dies_after=3, is_own=True, checkpoints={"save": {"type": "every", "frequency": 1}})
    monkeypatch.setattr(sys, "orig_argv", [*sys.orig_argv, "--only-evaluate"])
    for stop in ([], {"type": "early_stopping", "patience": 1}):
        with quiet_run(**RUN, stop=stop)[0] as run:
            assert run.resumed_step == 3
        assert row()["status"] == "killed"


@pytest.mark.parametrize("is_own", [False, True])
def test_a_job_that_asks_for_fewer_steps_than_were_scored_does_not_finish_a_killed_run(is_own):
    job([3, 2, 1], dies_after=3, is_own=is_own, checkpoints=EVERY_2)
    job([3, 2], is_own=is_own)
    assert row()["status"] == "killed"


@pytest.mark.filterwarnings("ignore:the run ended without the monitored metric")
def test_scores_count_for_which_a_killed_job_was_still_waiting():
    def script(is_killed):
        with quiet_run(**RUN, checkpoints={"save": {"type": "every", "frequency": 1}})[0] as run:
            run.follow("scores.csv")
            for step in run.steps(2):
                if is_killed and step == 2:
                    run.end_step(step)
                    shutil.copytree(run.dir, "killed")
            if is_killed:
                Path("scores.csv").write_text(f"step,time,loss\n1,{time.time()},1\n2,{time.time()},2\n")

    script(is_killed=True)
    shutil.rmtree("runs/a")
    Path("killed").rename("runs/a")
    script(is_killed=False)
    assert (row()["status"], row()["best_step"], restore("runs/a").step) == ("finished", 1, 1)


def test_an_evaluator_does_not_wait_for_a_visit_that_was_killed():
    job([1])
    visit("killed")
    assert [each.step for each in follow_checkpoints("runs/a", timeout=5)] == [1]


@pytest.mark.parametrize("trains_on", [False, True])
def test_a_backend_learns_of_each_checkpoint_that_goes_before_a_job_trains(trains_on):
    paths = {step: f"checkpoints/step-{step:08}" for step in (1, 2, 3)}
    resumed = RunResumed(3, 0, 0.0, ((2, paths[2]), (3, paths[3])), is_tentative=True)
    events = [RunStarted("id"), *(CheckpointSaved(*each) for each in paths.items()), RunStarted("id"), resumed]
    events += [CheckpointDeleted(2, paths[2]), LoopStarted(4, 4) if trains_on else RunEnded("finished")]
    sifter, known = Sifter(), set()
    for event in (counted for logged in events for counted in sifter.sift(logged)):
        match event:
            case CheckpointSaved():
                known.add(event.step)
            case CheckpointDeleted():
                known.discard(event.step)
            case RunResumed():
                known = set(dict(event.checkpoints))
    assert known == {3}


def test_a_job_without_a_monitor_restores_the_runs_best():
    job([3, 1, 2])
    run, model = quiet_run(**RUN, monitor=None)
    with run:
        assert (run.restore("best").step, model.weights) == (2, 2)


@pytest.mark.parametrize("is_own", [False, True])
def test_test_scores_outlive_further_training_and_decide_nothing(is_own):
    job([3, 2], is_own=is_own, trackers="csv")
    with reopen("runs/a") as reopened:
        reopened.log_metrics({"test/loss": 7, "loss": 0}, 2)
    for values in ([3, 2, 4], [3, 2, 4, 5]):
        assert job(values, is_own=is_own, trackers="csv").best == (2, 2)
    assert (values_of("test/loss"), replay("runs/a", monitor=LOSS).best) == ([7], (2, 2))
    assert readers.from_csv("runs/a/metrics.csv").series["test/loss"] == [(2, 7)]


def test_a_score_that_is_logged_again_takes_no_curve_from_a_run_that_only_logs():
    for losses in ([3, 2], []):
        with start(RUN | {"trackers": []}) as run:
            for loss in losses:
                run.log_metrics({"loss": loss})
            run.log_metrics({"test/accuracy": 1})
    assert values_of("loss") == [3, 2]


def test_a_timers_totals_are_no_curve_that_a_later_job_begins_again():
    for values in ({1: "loss", 2: "loss"}, {3: "loss", 4: "loss"}, {0: "test/accuracy"}):
        with start(RUN | {"trackers": [], "stop": TIMER}) as run:
            for step, key in values.items():
                run.log_metrics({key: step}, step)
                run.should_stop()
    assert (values_of("loss"), values_of("test/accuracy")) == ([1, 2, 3, 4], [0])


def test_a_job_that_starts_a_curve_over_keeps_what_it_has_logged_before():
    for number in (1, 2):
        with start(RUN | {"trackers": ["csv", "tensorboard"]}) as run:
            run.log_metrics({"baseline": number}, 2)
            run.log_text("notes", f"job {number}")
            for step in (1, 2):
                run.log_metrics({"loss": number}, step)
    assert (values_of("baseline"), values_of("loss")) == ([2], [2, 2])
    [notes] = [event for event in read_log("runs/a") if type(event) is MediaLogged]
    assert Path("runs/a", notes.path).read_text() == "job 2"
    assert readers.from_csv("runs/a/metrics.csv").series["baseline"] == [(2, 2)]
    assert readers.from_tensorboard("runs/a/tensorboard").series["baseline"] == [(2, 2)]


@pytest.mark.parametrize(("config", "params"), [({"stop": TIMER}, {}), ({}, {"metrics": ["accuracy"]})])
def test_a_job_that_fails_before_any_result_binds_the_run_to_nothing(config, params):
    with pytest.raises(FileNotFoundError), start(RUN | config | {"params": params | {"data": "tpyo"}}):
        raise FileNotFoundError
    with start(RUN | config | {"params": params | {"data": "typo"}}) as run:
        run.register(model=Model())
        for _ in run.steps(1):
            run.log_metrics({"loss": 1})
    assert row()["params"]["data"] == "typo"


# Runs that were cleaned


@pytest.fixture(params=[["--best-only"], ["--keep", "1"]], ids=str)
def clean(request):
    train([0], dir="runs/winner")
    return lambda: resultbus("clean", "runs", "--yes", *request.param)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_finished_run_stays_finished_after_a_cleaning_and_cannot_train_on(clean, is_own, reports):
    job([3, 1, 2], is_own=is_own)
    before = row()
    clean()
    for _ in range(2):
        run = job([3, 1, 2], is_own=is_own)
        assert (run.resumed_step, run.best, row(), values_of("loss")) == (3, (2, 1), before, [3, 1, 2])
    with pytest.raises(ResultbusError, match="cleaned away"):
        job([3, 1, 2, 0], is_own=is_own)
    assert sum("loss stays" in message for message in reports()) == is_own  # Such a loop has logged a loss by then.
    assert row() == before


def test_a_model_that_could_not_be_loaded_replaces_no_test_score(clean, reports):
    def script():
        run, model = quiet_run(**RUN)
        with run:
            for step in run.steps(2):
                model.weights = step
                run.log_metrics({"loss": step})
            run.log_metrics({"test/score": model.weights})

    script()
    clean()
    script()
    assert values_of("test/score") == [2]
    assert "its earlier test/score stays" in reports()[-1]


def test_a_cleaned_run_saves_no_untrained_weights(clean, reports):
    job([3, 1, 2])
    clean()
    with quiet_run(**RUN)[0] as run:
        assert (list(run.steps(3)), run.checkpoint(3, force=True)) == ([], None)
    assert not Path("runs/a/checkpoints/step-00000003").exists()
    assert len(reports()) == (not any(Path("runs/a/checkpoints").iterdir()))


def test_a_loop_of_ones_own_that_an_exit_has_left_goes_on_after_a_cleaning(clean):
    with suppress(SystemExit), quiet_run(**RUN, checkpoints=EVERY_2)[0] as run:
        for step in range(1, 5):
            run.log_metrics({"loss": step}, step)
            run.end_step(step)
        raise SystemExit(0)
    clean()
    assert job([1, 2, 3, 4, 5], is_own=True).resumed_step == 4


def test_the_same_steps_for_a_model_that_was_reset_in_place_are_not_skipped_in_silence():
    with start(RUN | {"trackers": []}) as run:
        run.register(model=Model())
        assert list(run.steps(2)) == [1, 2]
        with pytest.warns(ResultbusWarning, match=r"run.steps\(2\) has no steps"):
            assert list(run.steps(2)) == []
