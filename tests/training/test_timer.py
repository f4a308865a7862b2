"""Time limits. The clock is passed in."""

import time

import pytest

from resultbus.policies import Timer
from resultbus.trackers import ConfigError, InvalidValueError
from support import Clock, kept, quiet_run, readers

MINUTE, HOUR = 60, 3600


def job(step_seconds, *timers, steps=100, **config):
    """One job, with a clock of its own. Returns its run and the seconds that it took."""
    clock = Clock()
    clock.now = began = 12345.0
    stop = [{"type": "timer", "clock": clock} | timer for timer in timers]
    run, _ = quiet_run(dir="run", resume=True, monitor=None, stop=stop, **config)
    with run:
        for _ in run.steps(steps):
            clock.now += step_seconds
    return run, clock.now - began


def test_a_budget_is_spread_over_jobs_and_only_the_last_stop_is_final():
    jobs = [job(HOUR, {"duration": "4h", "scope": "job"}, {"duration": "10:00:00"}) for _ in range(4)]
    assert [(seconds / HOUR, run.stop.step, run.stop.resumable) for run, seconds in jobs] == [
        (4, 4, True),
        (4, 8, True),
        (2, 10, False),
        (0, 10, False),
    ]
    assert readers.from_journal("run").series["time/total"][-1] == (10, 10 * HOUR)


def test_a_timer_stops_when_one_more_epoch_and_a_save_would_not_fit_and_stays_stopped():
    timer = {"duration": "60m", "reserve": "5m"}
    run, seconds = job(25 * MINUTE, timer)
    assert (seconds / MINUTE, kept(run), run.stop.reason) == (50, [2], "timer")
    assert run.stop.message == "The run has used 50m00s of its 1h00m. One more step and a save would take 30m00s."
    assert job(25 * MINUTE, timer)[1] == 0


def test_a_job_always_tries_one_step_even_if_the_last_jobs_steps_were_too_long_for_it():
    assert [job(50, {"duration": 60, "scope": "job", "reserve": 20})[0].stop.step for _ in range(3)] == [1, 2, 3]


def test_time_that_a_killed_job_spent_after_its_last_save_counts():
    clock = Clock()
    run, _ = quiet_run(dir="run", monitor=None, stop={"type": "timer", "clock": clock})
    for step in run.steps(3):
        clock.now += HOUR
        if step == 3:
            left_by_a_kill = (run.dir / "journal.jsonl").read_bytes()
    run.end_run()
    (run.dir / "journal.jsonl").write_bytes(left_by_a_kill)
    run.checkpoints[0].path.rename("elsewhere")
    assert job(HOUR, {"duration": "5h"})[1] == 3 * HOUR


@pytest.mark.parametrize(
    ("steps", "save", "stops_at"),
    [([40, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5], 0, 12), ([5, 5, 30, 5, 5, 5, 5, 5, 5], 0, 9), ([10] * 9, 25, 5)],
    ids=["a slow first step", "a slow step now and then", "a slow save"],
)
def test_the_look_ahead_goes_by_the_longest_step_and_save_but_forgets_the_first_step(steps, save, stops_at):
    timer = Timer(100, reserve=1, clock=(clock := Clock()))
    with timer.saving():
        clock.now += save
    answers = []
    for step, seconds in enumerate(steps, start=1):
        clock.now += seconds
        answers.append(timer(step))
    assert next(filter(None, answers)).step == stops_at


def test_stages_are_measured_apart_and_their_totals_are_logged():
    run, _ = quiet_run(monitor=None, stop=Timer(clock=(clock := Clock())))
    with run:
        clock.now += 100
        for _ in run.steps(2):
            clock.now += 10
            with run.stage("validate"):
                clock.now += 3
                assert run.timer.end_time("validate") is None
        with run.stage("test"):
            clock.now += 1
        with pytest.raises(ConfigError, match="did you mean 'validate'"), run.stage("validation"):
            pass
    timer, stages = run.timer, ("train", "validate", "test")
    assert [(timer.start_time(s), timer.end_time(s), timer.time_elapsed(s)) for s in stages] == [
        (100, 126, 20),
        (110, 126, 6),
        (126, 127, 1),
    ]
    assert (run.stop, timer.time_remaining()) == (None, None)
    totals = {"train": 20, "validate": 6, "test": 1, "total": 127}
    assert readers.from_journal(run.dir).series == {f"time/{name}": [(2, value)] for name, value in totals.items()}


@pytest.mark.parametrize(("scope", "remaining"), [("run", 25), ("job", 55)])
def test_a_timer_goes_on_from_its_state(scope, remaining):
    old = Timer(60, clock=(clock := Clock()))
    clock.now = 30
    state, clock.now = old.state_dict(), 5000
    new = Timer(60, scope=scope, clock=clock)
    new.load_state_dict(state)
    clock.now += 5
    assert (new.time_remaining(), new.time_elapsed("train")) == (remaining, 60 - remaining)


def test_check_every_can_be_a_duration():
    assert job(MINUTE, {"duration": "1m", "check_every": "10m"})[0].stop.step == 10


def test_the_end_of_the_job_comes_from_slurm(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_JOB_END_TIME"):
        monkeypatch.delenv(name, raising=False)
    assert Timer("slurm", reserve="5m").time_remaining() is None
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(ConfigError, match="SLURM_JOB_END_TIME is not set"):
        Timer("slurm")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(round(time.time() + 3.5 * HOUR)))
    run, _ = job(HOUR, {"duration": "SLURM", "reserve": "5m"})
    assert (run.stop.step, run.stop.resumable) == (3, True)


@pytest.mark.parametrize(("check_every", "minutes"), [(50, 50), (10, 50), ("25m", 50)])
def test_the_look_ahead_reaches_to_the_next_check(check_every, minutes):
    timer = {"duration": "60m", "scope": "job", "reserve": "5m", "check_every": check_every}
    assert job(MINUTE, timer)[1] == minutes * MINUTE


def test_a_spent_budget_stops_before_the_first_step_also_between_two_checks():
    timer = {"duration": "10m", "check_every": 50}
    assert [job(MINUTE, timer, steps=steps)[1] / MINUTE for steps in (20, 40)] == [20, 0]


def test_a_timer_that_only_measures_does_not_hide_the_budgets_pace_from_the_next_job():
    assert [job(25 * MINUTE, {}, {"duration": "1h", "reserve": "5m"})[1] / MINUTE for _ in range(2)] == [50, 0]


def test_a_long_setup_does_not_keep_a_job_from_its_first_step():
    timer = Timer("30m", scope="job", reserve="10m", clock=(clock := Clock()))
    with quiet_run(monitor=None, stop=timer)[0] as run:
        clock.now += 21 * MINUTE
        assert list(run.steps(9)) == [1]


def test_its_own_older_state_neither_adds_time_nor_gives_it_back_and_looking_ahead_needs_steps():
    timer = Timer(100, reserve=1, clock=(clock := Clock()))
    clock.now = 40
    state, clock.now = timer.state_dict(), 60
    timer.load_state_dict(state)
    assert timer.time_elapsed() == 60
    with pytest.raises(InvalidValueError, match="cannot know the step"):
        timer()
