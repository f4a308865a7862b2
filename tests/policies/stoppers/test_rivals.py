"""Which siblings `halving` takes as rivals, live and in `replay_sweep`."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import pytest

import support
from resultbus.policies import replay_sweep
from resultbus.trackers import ConfigError, SiblingsSeen
from support import LOSS, quiet_run, read_journal, run_python, wait_for
from support.cli import resultbus
from support.logs import write

STEPS = 20
HALVING = {"type": "halving", "max_steps": STEPS}

train = partial(support.train, checkpoints=False)


def curve(level, steps=STEPS):
    return [level + 1 / step for step in range(1, steps + 1)]


def stop_step(run):
    return run.stop and run.stop.step


def seen(run):
    return {event.rung: event.values for event in read_journal(run.dir) if type(event) is SiblingsSeen}


def are_rivals(good, bad, **settings):
    """Whether the run with the params `bad` is stopped. A replay of the sweep must agree."""
    stop = HALVING | settings
    live = [train(curve(level), params=params, stop=stop)[0] for level, params in [(0, good), (5, bad)]]
    assert [stop_step(run) for run in replay_sweep("runs", monitor=LOSS, stop=stop)] == [*map(stop_step, live)]
    return live[1].stop is not None


@pytest.mark.parametrize(
    "key",
    [
        *["fold", "cv_fold", "foldIdx", "cv/fold", "dataset", "dataset_name", "dataset_config_name", "data", "corpus"],
        *["data/name", "data.name", "data/_target_", "data_dir", "task", "env_id", "validation_file", "data/split"],
    ],
)
def test_runs_on_other_data_are_no_rivals_and_it_says_so(key, reports):
    assert not are_rivals({"lr": 1, key: 0}, {"lr": 2, key: 1})
    assert [text.rpartition("It left out ")[2] for text in reports()] == [f"1 with another `{key}`"] * 2


@pytest.mark.parametrize("key", ["lr", "data/batch_size", "model/name", "min_samples_split", "data_augmentation"])
def test_runs_with_other_settings_are_rivals(key):
    assert are_rivals({"fold": 0, "seed": 0, key: 0}, {"fold": "0", "seed": 1, key: 1})


def test_a_flag_names_no_data_set():
    assert are_rivals({"split": True}, {"split": False})


@pytest.mark.parametrize("key", ["seed", "trainer/seed", "data_seed", "random_state"])
def test_repeats_with_another_seed_are_no_rivals(key):
    shared = {"lr": 1, "betas": (0.9, 0.99), "clip": float("inf")}
    assert not are_rivals(*(shared | {key: n, "output_dir": f"out/{n}", "run_name": f"s{n}"} for n in (0, 1)))


@pytest.mark.parametrize("same", ["clinic/site", "clinic.site", ["clinic"], ["lr", "*/site"]])
def test_same_names_more_params(same, reports):
    assert not are_rivals(*({"lr": 1, "clinic": {"site": site}} for site in "ab"), same=same)
    assert "another `clinic/site`" in reports()[0]
    shutil.rmtree("runs")
    assert are_rivals(*({"lr": 1, "width": width, "clinic": {"site": "a"}} for width in (1, 2)), same=same)


def test_a_misspelt_name_in_same_is_refused_at_the_first_evaluation():
    stop = {"type": "halving", "max_steps": 100, "same": ["hopsital"]}
    with pytest.raises(ConfigError, match="no such param; did you mean 'hospital'"):
        train(curve(0, 100), params={"hospital": 1}, stop=stop)
    assert json.loads(resultbus("ls", "runs", "--json").out)["step"] == 1
    train(curve(0), dir="whole/1", params={"hospital": 1})
    with pytest.raises(ConfigError, match="did you mean 'hospital'"):
        replay_sweep("whole", monitor=LOSS, stop=stop)


def test_params_count_that_are_logged_after_the_start_on_either_side(reports):
    def job(level, **params):
        run, _ = quiet_run(stop=HALVING | {"same": "site"})
        with run:
            for step in run.steps(STEPS):
                if step == 1:
                    run.log_params(params)
                run.log_metrics({"loss": level + 1 / step})
        return stop_step(run)

    assert [job(0, site=1, fold=0), job(5, site=1, fold=1), job(5, site=2, fold=0)] == [None] * 3
    assert len(reports()) == 2
    assert job(3, site=1, fold=0) == 2
    assert job(3, site=1, fold=1) is None


def test_another_script_is_no_rival_wherever_siblings_points(reports):
    Path("other.py").write_text(f"from support import train; train({curve(0)})")
    run_python("import runpy; runpy.run_path('other.py', run_name='__main__')")
    assert train(curve(5), stop=HALVING | {"siblings": "."})[0].stop is None
    assert reports()[0].endswith("1 with another script")


def test_runs_are_compared_at_the_same_share_of_their_length():
    train([*range(200, 0, -1)], stop=HALVING | {"max_steps": 200})
    train([-1, -2, -3, -4, -5])
    run, _ = train([-9] * STEPS, stop=HALVING)
    assert {rung: sorted(values) for rung, values in seen(run).items()} == {
        2: [181],
        4: [-1, 161],
        8: [-2, 121],
        16: [-4, 41],
    }


def test_a_short_schedule_does_not_stop_a_long_one():
    def cosine_like(steps):
        return [2 - step / steps for step in range(1, steps + 1)]

    train(cosine_like(20), stop=HALVING)
    assert train(cosine_like(200), stop=HALVING | {"max_steps": 200})[0].stop is None


def test_nor_where_max_steps_was_not_changed_with_the_loop(reports):
    for steps in (20, 200):
        assert train([2 - step / steps for step in range(steps)], stop=HALVING)[0].stop is None
    assert not any(map(stop_step, replay_sweep("runs", monitor=LOSS, stop=HALVING)))
    assert reports()[0].endswith("1 with a shorter loop for its `max_steps`")


def test_a_sibling_of_unknown_length_is_a_rival_once_it_has_finished(reports):
    sibling, _ = quiet_run()
    with sibling:
        for step in range(1, 41):
            sibling.log_metrics({"loss": -step})
            sibling.end_step(step)
        assert train(curve(5), stop=HALVING)[0].stop is None
        assert reports()[0].endswith("1 with no known length")
    assert sorted(seen(train(curve(5), stop=HALVING)[0])[2]) == [-4, 5.5]


def test_a_visit_changes_nothing_and_a_job_that_trains_is_judged_again(reports):
    def job(steps, **config):
        run, _ = quiet_run(dir="runs/sibling", resume=True, may_change=["fold"], stop=HALVING, **config)
        with run:
            for step in run.steps(steps):
                run.log_metrics({"loss": -step})
            if not steps:
                run.log_metrics({"loss": 99}, 2)

    def known():
        return [(entrant.data, marks.get(2)) for entrant, marks in lookout._known]

    job(STEPS, params={"fold": 0})
    job(0, params={"fold": 1}, monitor={"metric": "loss", "mode": "max"})
    run, _ = quiet_run(dir="runs/own", stop=HALVING, params={"fold": 0})
    lookout = run._loop.policies.stoppers[0]._look.__self__
    assert known() == [({"fold": "0"}, (-2, -2))]
    job(STEPS + 1, params={"fold": 1})
    wait_for(lambda: known() == [({"fold": "1"}, (-2, -2))])
    with run:
        for _ in run.steps(STEPS):
            run.log_metrics({"loss": 5})
    assert run.stop is None
    assert reports()[-1].endswith("1 with another `fold`")


def test_the_first_run_says_nothing_but_runs_that_are_each_alone_in_a_folder_do(reports):
    train(curve(0), dir="sweep/lr=1/out", stop=HALVING)
    assert reports() == []
    assert train(curve(5), dir="sweep/lr=2/out", stop=HALVING)[0].stop is None
    assert reports()[0].endswith(f"set `siblings: {Path('sweep').resolve()}`")
    assert train(curve(5), dir="sweep/lr=3/out", stop=HALVING | {"siblings": "sweep"})[0].stop is None
    assert train(curve(9), dir="sweep/lr=4/out", stop=HALVING | {"siblings": "sweep"})[0].stop.step == 2


def test_a_replay_of_several_sweeps_with_folds_and_seeds_decides_as_the_live_runs_do(reports):
    rng = random.Random(0)
    grid = [{"lr": lr, "fold": fold, "seed": seed} for lr in range(3) for fold in (0, 1) for seed in (0, 1)]
    live = []
    for place, level in [("a", 0), ("b", 10)]:
        for params in rng.sample(grid, len(grid)):
            values = curve(level + 5 * params["fold"] + params["lr"] + rng.random())
            train(values, dir=f"whole/{place}/<autoindex>", params=params)
            live.append(stop_step(train(values, dir=f"live/{place}/<autoindex>", params=params, stop=HALVING)[0]))
    reports()
    assert 2 < sum(step is not None for step in live) < 20
    assert [stop_step(run) for run in replay_sweep("whole", monitor=LOSS, stop=HALVING)] == live
    write("halving.yaml", f"monitor: {LOSS}\nstop: {HALVING}")
    lines = resultbus("replay", "whole", "--config", "halving.yaml", "--workers", 1, "--json").out.splitlines()
    assert [json.loads(line)["stop_step"] for line in lines] == live
    everywhere = replay_sweep("whole", monitor=LOSS, stop=HALVING | {"siblings": "whole"})
    assert all(run.stop for run in everywhere[len(grid) :])
