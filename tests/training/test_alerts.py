"""The config key `alert`: stoppers that only tell, once for each episode."""

import json
import math
from pathlib import Path

import pytest

from resultbus.cli.pages.runs import _marks
from resultbus.listeners import read_runs
from resultbus.listeners.logs.reading import Log
from resultbus.policies import Stop, replay
from resultbus.policies.offline.watch import Watcher
from resultbus.trackers import AlertEnded, AlertRaised, ConfigError
from resultbus.trackers.journal.format import read_journal
from resultbus.training import start
from support import quiet_run, train
from support.cli import resultbus
from support.logs import write
from support.ranks import launch
from support.report import shown_run
from support.webhooks import serving_webhook

PLATEAU = {"type": "early_stopping", "patience": 2}
EACH_STEP = {"type": "every", "frequency": 1}
# It stands still from step 4 to 6, and again from step 10 on.
TWO_PLATEAUS = [5, 4, 4, 4, 4, 4, 3, 2, 2, 2, 2, 2]


def episodes(folder="run"):
    """The steps at which they begin, and as negative numbers those at which they end."""
    signs = {AlertRaised: 1, AlertEnded: -1}
    return [signs[type(event)] * event.step for event in read_journal(folder) if type(event) in signs]


def job(values, fails_after=None, **config):
    run, _ = quiet_run(dir="run", resume=True, **config)
    try:
        with run:
            for step in run.steps(len(values)):
                if step - 1 == fails_after:
                    raise InterruptedError
                run.log_metrics({"loss": values[step - 1]})
    except InterruptedError:
        pass


def test_each_episode_is_told_once_on_the_console_through_notify_and_in_ls(capsys):
    with serving_webhook() as webhook:
        trackers = ["console", {"type": "notify", "urls": webhook.url}]
        run, _ = train(TWO_PLATEAUS, dir="run", alert=PLATEAU, trackers=trackers)
    assert (run.stop, episodes()) == (None, [4, -7, 10])
    told = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("Alert")]
    assert told == ["Alert at step 4 by early_stopping", "Alert at step 10 by early_stopping"]
    titles = [message["title"] for message in webhook.messages]
    assert titles == [*2 * ["Run run has an alert: early_stopping"], "Run run finished"]
    assert "loss has not improved for 2 evaluations" in webhook.messages[0]["message"]

    for flags in ([], ["--csv"]):
        assert "early_stopping at 10" in resultbus("ls", "run", *flags).out
    assert "early_stopping at 10" in resultbus("show", "run").out
    resultbus("report", "run", "--output", "report.html")
    assert "early_stopping at 10" in Path("report.html").read_text("utf-8")
    (alert,) = json.loads(resultbus("ls", "run", "--json").out)["alerts"]
    assert (alert["reason"], alert["step"], alert["is_over"]) == ("early_stopping", 10, False)


@pytest.mark.parametrize(("when", "titles"), [("alert", ["Run run has an alert: max_steps"]), ("failed", [])])
def test_when_chooses_whether_alerts_are_sent(when, titles):
    with serving_webhook() as webhook:
        notify = {"type": "notify", "urls": webhook.url, "when": when}
        train([1, 2], dir="run", alert={"type": "max_steps", "steps": 2}, trackers=[notify])
    assert [message["title"] for message in webhook.messages] == titles


def test_an_alert_changes_no_decision():
    def kept(**config):
        with start({"trackers": [], "checkpoints": {"save": EACH_STEP}, **config}) as run:
            run.register(state={})
            for step in run.steps(4):
                run.log_metrics({"norm": math.nan if step > 2 else step})
        return run.best, run.stop, run.timer, [checkpoint.step for checkpoint in run.checkpoints]

    on_norm = {"monitor": {"metric": "norm", "mode": "min"}}
    alerts = [PLATEAU | on_norm, {"type": "divergence"} | on_norm, {"type": "timer", "duration": 1e-6}]
    assert kept(dir="run", alert=alerts) == kept(dir="plain") == (None, None, None, [4])
    assert episodes() == [1, 3, 3]


def test_a_stopper_that_is_silent_between_its_checks_is_one_episode():
    train(TWO_PLATEAUS, dir="run", alert={"type": "any", "of": [PLATEAU | {"check_every": 2}]})
    assert episodes() == [4, -7, 10]


@pytest.mark.parametrize("saved", [2, 5, 8, 10])
@pytest.mark.parametrize("fails_after", [4, 6, 8, 11])
def test_a_resume_tells_nothing_twice_and_misses_nothing(saved, fails_after):
    config = {"alert": PLATEAU, "checkpoints": {"save": {"type": "explicit", "steps": [saved]}}}
    job(TWO_PLATEAUS, fails_after, **config)
    job(TWO_PLATEAUS, min(saved + 1, fails_after), **config)  # It does not get as far as the first.
    job(TWO_PLATEAUS, **config)
    job(TWO_PLATEAUS, **config)
    assert episodes() == [4, -7, 10]


def test_trouble_that_is_new_in_steps_that_are_trained_again_is_told():
    config = {"alert": "divergence", "checkpoints": {"save": {"type": "explicit", "steps": [1]}}}
    job([3, 2, 1, 1, 1], 4, **config)
    job([3, 2, math.nan, 1, 1], **config)
    assert episodes() == [3]


def test_trouble_that_comes_again_after_a_rewind_is_told_again():
    config = {"alert": "divergence", "checkpoints": {"save": EACH_STEP, "keep": {"type": "last", "keep": 9}}}
    job([3, 2, 1, math.nan, math.nan], **config)
    resultbus("rewind", "run", "--to", "2", "--yes")
    job([3, 2, 1, math.nan, math.nan], **config)
    assert episodes() == [4, -3, 4]


def test_each_rollback_is_told_and_ends_the_episode_of_its_trouble(capsys):
    with serving_webhook() as webhook:
        config = {
            "recover": {"when": PLATEAU, "lr_factor": 1, "items": "state"},
            "alert": [{"type": "divergence", "threshold": 50}, {"type": "max_steps", "steps": 1}],
            "checkpoints": {"save": EACH_STEP},
            "trackers": ["console", {"type": "notify", "urls": webhook.url, "when": "rollback"}],
        }
        with start({"dir": "run", "monitor": {"metric": "loss", "mode": "min"}} | config) as run:
            run.register(state={})
            for step in run.steps(7):
                run.log_metrics({"loss": [3, 2, 99, 99, 1, 99, 99][step - 1]})
    assert episodes() == [1, 3, -4, 6, -7]
    assert [alert.step for alert in replay("run", **run.config).alerts] == [1, 3, 6]
    assert [message["title"] for message in webhook.messages] == 2 * ["Run run has gone back: early_stopping"]
    printed = capsys.readouterr().out
    assert "Went back at step 7 to the weights of step 5 (attempt 2) by early_stopping: loss has not" in printed
    assert "4 to 2, 7 to 5" in resultbus("ls", "run").out
    assert [each["target"] for each in json.loads(resultbus("ls", "run", "--json").out)["rollbacks"]] == [2, 5]
    marked = [(kind, x) for kind, x, *_ in _marks(shown_run("run")) if kind == "alert"]
    assert marked == [("alert", 1), ("alert", 6)]


def test_a_later_job_knows_an_alert_in_another_place_of_the_list():
    job(TWO_PLATEAUS, 5, alert=[PLATEAU])
    job(TWO_PLATEAUS[:6], alert=[{"type": "target", "value": 0}, PLATEAU])
    assert episodes() == [4]


@pytest.mark.parametrize("ends_steps", [True, False])
def test_a_loop_of_ones_own_and_a_script_that_only_logs(ends_steps):
    run, _ = quiet_run(dir="run", alert=PLATEAU, checkpoints=False)
    with run:
        for step, value in enumerate(TWO_PLATEAUS, 1):
            run.log_metrics({"loss": value}, step)
            assert not (ends_steps and run.end_step(step))
    assert episodes() == [4, -7, 10]


def fails(step):
    return 1 / 0 if step > 1 else None


def test_an_alert_that_fails_says_so_once_and_the_run_goes_on():
    misspelt = PLATEAU | {"monitor": {"metric": "Loss", "mode": "min"}}
    with pytest.warns(UserWarning, match="Loss"):
        run, _ = train([3, 2, 1], dir="run", alert=[fails, misspelt])
    assert (run.best.step, episodes()) == (3, [1, 2])
    first, second = (alert["message"] for alert in read_runs("run")[0]["alerts"])
    assert ("ZeroDivisionError" in first, "but 'loss' has" in second) == (True, True)


def test_a_users_own_stopper_tells_with_its_onset():
    train([1, 2, 3], dir="run", alert=lambda step: Stop(step, "mine", "Look.", onset=1) if step == 2 else None)
    (alert,) = (event for event in read_journal("run") if type(event) is AlertRaised)
    assert (alert.step, alert.reason, alert.onset) == (2, "mine", 1)
    assert "mine at 2 (over)" in resultbus("ls", "run").out


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ("alert: [stall, preemption]", "alert.1: this Preemption would take the job's signals"),
        ("alert: {type: any, of: [preemption]}", "alert.0: this Preemption"),
        ("alert: {type: timer, duration: 1h, reserve: 1m}", "alert.0: this Timer plans a stop"),
        ("alert: {type: halving, max_steps: 9}", "alert.0: this Halving"),
        ("alert: {type: stall, min_steps: 5}", "alert.0: `stall` has to be an entry of its own"),
        ("alert: [stall, stall]", "alert: takes only one"),
        ("alert: {type: stall, after: 1h, at_least: 1m}", "alert.0.at_least: give either"),
        ("alert: stal", "did you mean 'stall'"),
        ("stop: {type: stall, after: 1h}", "stop: a job that hangs cannot stop itself"),
    ],
)
def test_what_makes_no_sense_is_refused_at_set_up(config, error):
    write("run.yaml", f"monitor: {{metric: loss, mode: min}}\n{config}")
    assert error in resultbus("check", "run.yaml", status=2).err
    with pytest.raises(ConfigError):
        start("run.yaml")
    assert not Path("runs").exists()


def test_replay_and_watch_show_where_alerts_would_have_come(reports):
    run, _ = train(TWO_PLATEAUS, dir="run", alert=[PLATEAU, {"type": "max_steps", "steps": 5}])
    assert [alert.step for alert in replay("run", **run.config).alerts] == [4, 5, 10]
    stopped = replay("run", **run.config | {"stop": {"type": "max_steps", "steps": 4}})
    assert [alert.step for alert in stopped.alerts] == [4]

    write("log.csv", "step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(TWO_PLATEAUS, 1)))
    write("alert.yaml", "alert: [stall, {type: early_stopping, patience: 2, monitor: {metric: loss, mode: min}}]")
    assert "at step 10; early_stopping" in resultbus("replay", "log.csv", "--config", "alert.yaml").out
    as_json = resultbus("replay", "log.csv", "--config", "alert.yaml", "--json")
    assert [alert["step"] for alert in json.loads(as_json.out)["alerts"]] == [4, 10]
    assert "`stall` is not replayed" in as_json.err + "".join(reports())
    assert resultbus("watch", "run", "--config", "alert.yaml").err.count("Alert at step") == 2


def test_watch_tells_nothing_again_when_a_resume_has_the_log_heard_anew():
    watcher = Watcher({"monitor": {"metric": "loss", "mode": "min"}, "alert": PLATEAU})
    log, told = Log("run", watcher.request()), []
    for fails_after in (8, None):
        job(TWO_PLATEAUS, fails_after, checkpoints={"save": {"type": "explicit", "steps": [2]}})
        assert watcher.hear(log.poll()) is None
        told.append([alert.step for alert in watcher.take_alerts()])
    assert told == [[4], [10]]


@pytest.mark.heavy
def test_several_ranks_tell_once():
    launch(
        f"""
        import resultbus
        config = {{"dir": "run", "monitor": {{"metric": "loss", "mode": "min"}}, "alert": [{PLATEAU}, "stall"]}}
        with resultbus.start(config | {{"trackers": [], "checkpoints": False}}) as run:
            for step in run.steps(12):
                run.log_metrics({{"loss": {TWO_PLATEAUS}[step - 1]}})
        say()
        """
    )
    assert episodes() == [4, -7, 10]


def test_a_blowup_that_is_charted_by_batch_is_dated_by_the_loops_step():
    run, _ = quiet_run(dir="run", alert={"type": "blowup", "monitor": {"metric": "batch loss", "mode": "min"}})
    with run:
        for epoch in (1, 2, 3):
            for batch in range(10 * epoch, 10 * epoch + 10):
                run.log_metrics({"batch loss": math.nan if batch == 25 else 1}, batch)
            run.log_metrics({"loss": 1}, epoch)
            run.end_step(epoch)
    assert [event.onset for event in read_journal("run") if type(event) is AlertRaised] == [2]
