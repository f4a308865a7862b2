"""Whole runs on a real disk, with any values under any mix of schedules and keepers."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resultbus.trackers import CheckpointDeleted, CheckpointSaved
from support import INF, NAN, kept, quiet_run

pytestmark = pytest.mark.filterwarnings("ignore:the run ended without")

sequences = st.lists(st.integers(0, 9) | st.sampled_from([None, NAN, -INF]), min_size=3, max_size=14)
small = st.integers(1, 4)
some_steps = st.lists(st.integers(1, 14), max_size=3)


def entry(kind, **strategies):
    return st.fixed_dictionaries({"type": st.just(kind), **strategies})


schedules = st.lists(entry("best") | entry("every", frequency=small) | entry("explicit", steps=some_steps), max_size=3)
single_keepers = st.one_of(
    entry("last", keep=small),
    entry("best", keep=small),
    entry("best", keep=small, monitor=st.just({"metric": "loss", "mode": "max"})),
    entry("modulo", divisor=small),
    entry("explicit", keep=some_steps),
    st.just(lambda steps: []),
)
keepers = st.lists(single_keepers | entry("union", bases=st.lists(single_keepers, max_size=2)), max_size=3)


def best_first(values, steps):
    scored = [step for step in steps if values[step - 1] is not None and math.isfinite(values[step - 1])]
    return sorted(scored, key=lambda step: (values[step - 1], step))


def train_checking(values, check, **checkpoints):
    run, model = quiet_run(checkpoints=checkpoints)
    saved = []
    run.bus.subscribe(lambda event: saved.append(event.step), CheckpointSaved)
    missing = []
    run.bus.subscribe(lambda _: missing.extend(check(saved) - set(kept(run))), CheckpointDeleted)
    with run:
        for step in run.steps(len(values)):
            model.weights = step
            if values[step - 1] is not None:
                run.log_metrics({"loss": values[step - 1]})
    assert missing == []
    assert check(saved) <= set(kept(run))
    return run, model, saved


@settings(max_examples=200)
@given(sequences, st.none() | schedules, st.none() | keepers)
def test_the_best_and_the_newest_checkpoint_always_survive(values, save, keep):
    run, model, saved = train_checking(
        values, lambda saved: {*best_first(values, saved)[:1], saved[-1]}, save=save, keep=keep
    )
    assert saved == sorted(set(saved))
    assert run.restore("last").step == model.weights == len(values)
    if ranked := best_first(values, saved):
        assert run.restore("best").step == model.weights == ranked[0]
    if save is None or {"type": "best"} in save:
        assert ranked[:1] == best_first(values, range(1, len(values) + 1))[:1]


@settings(max_examples=100)
@given(sequences, small)
def test_keeping_the_best_n_ends_with_the_best_n_of_the_whole_run(values, count):
    run, _, _ = train_checking(values, lambda saved: {saved[-1]}, keep={"type": "best", "keep": count})
    assert set(kept(run)) == {*best_first(values, range(1, len(values) + 1))[:count], len(values)}
