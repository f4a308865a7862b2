import random

import numpy as np
import pytest
import torch

from resultbus.trackers import ConfigError
from resultbus.training import start

pytestmark = pytest.mark.heavy

# How to make each generator from a seed, and how to draw from it. A normal draw leaves a second one in the state.
GENERATORS = {
    "random": (lambda seed: random.seed(seed) or random, lambda rng: rng.gauss(0, 1)),
    "random.Random": (random.Random, lambda rng: rng.gauss(0, 1)),
    "numpy.random": (lambda seed: np.random.seed(seed) or np.random, lambda rng: rng.randn()),
    "numpy RandomState": (np.random.RandomState, lambda rng: rng.randn()),
    "numpy Generator": (np.random.default_rng, lambda rng: rng.normal()),
    "torch": (lambda seed: torch.manual_seed(seed) and torch, lambda _: torch.randn(1).item()),
    "torch.Generator": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda rng: torch.randn(1, generator=rng).item(),
    ),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_resumed_run_draws_what_an_unbroken_one_does_whatever_its_setup_draws(name):
    make, draw = GENERATORS[name]

    def job(folder, last_step):
        rng = make(7)
        with start({"dir": folder, "resume": True, "trackers": []}) as run:
            run.register(rng=rng)
            draw(rng), draw(rng)
            return [draw(rng) for _ in run.steps(last_step)]

    assert job("broken", 3) + job("broken", 6) == job("unbroken", 6)


def test_a_loop_of_the_users_own_gets_the_state_on_registering_and_is_never_rewound():
    def job(folder, last_step):
        rng, drawn = random.Random(7), []
        with start({"dir": folder, "resume": True, "trackers": []}) as run:
            run.register(rng=rng)
            for step in range(run.resumed_step + 1, last_step + 1):
                drawn.append(rng.random())
                run.checkpoint(step, force=True)
        return drawn

    assert job("broken", 2) + job("broken", 5) == job("unbroken", 5)


def test_a_generator_without_a_state_is_refused():
    with start({"trackers": []}) as run, pytest.raises(ConfigError, match="cannot register 'rng'"):
        run.register(rng=random.SystemRandom())
