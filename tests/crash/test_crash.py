import pytest

from crash import lost_machines
from crash.job import is_for_large_models
from crash.rounds import KINDS, SCENARIOS, CrashTest
from support import long

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def crash_test(empty_database, server_uri):
    return CrashTest(empty_database, server_uri)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_has_a_fault_and_is_resumed_ends_like_an_unbroken_one(crash_test, kind):
    is_large = KINDS.index(kind) % 2 == 0  # Every other kind meets background saves and slim checkpoints.
    # A few scenarios serve all kinds. If a job ends before a moment that depends on timing, the next seed is tried.
    scenarios = [scenario for scenario in range(6) if is_for_large_models(scenario) == is_large]
    seeds = (seed for seed in range(5000) if seed % SCENARIOS in scenarios and KINDS[seed % len(KINDS)] == kind)
    assert any(crash_test.round(seed)[kind] for seed in seeds)


@pytest.fixture(scope="module")
def mirror_crash_test(crash_test, server_uri, object_store):
    return lost_machines.MirrorCrashTest(crash_test, server_uri, object_store)


@pytest.mark.parametrize("kind", [long(kind) if "outage" in kind else kind for kind in lost_machines.KINDS])
def test_a_run_that_loses_its_machine_and_goes_on_from_its_mirror_ends_like_an_unbroken_one(mirror_crash_test, kind):
    number, kinds = lost_machines.KINDS.index(kind), len(lost_machines.KINDS)
    seeds = range(number + kinds * (number % 2), 5000, kinds * SCENARIOS)  # Two scenarios serve all kinds.
    assert any(mirror_crash_test.round(seed)[kind] for seed in seeds)
