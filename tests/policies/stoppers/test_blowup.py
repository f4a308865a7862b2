import random

from support import LOSS, NAN, kept, train


def noisy(count, level=3.0, noise=0.05, seed=0):
    generator = random.Random(seed)
    return [generator.gauss(level, noise) for _ in range(count)]


def test_a_run_stops_on_a_jump_that_lasts_and_does_not_save_that_step():
    run, _ = train([*noisy(100), *noisy(100, 4.5)], stop="blowup")
    assert (run.stop.step, run.stop.reason) == (161, "blowup")
    assert 161 not in kept(run)


def test_what_it_watches_does_not_become_the_runs_monitor():
    run, _ = train([2, 1, NAN, 1], monitor=None, stop={"type": "blowup", "monitor": LOSS})
    assert (run.best, run.stop.step) == (None, 3)
