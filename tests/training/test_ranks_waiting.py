"""Real ranks that wait for each other, or that never met."""

from pathlib import Path

import pytest

from support.ranks import launch

pytestmark = pytest.mark.heavy

IMPATIENT = """
    import time
    from datetime import timedelta
    from resultbus.training import ranks

    def be_impatient():
        ranks._MARK_AFTER, ranks._REPORT_AFTER = timedelta(seconds=0.05), timedelta(seconds=1.5)

    def wait_until_said(rank, words):
        deadline = time.monotonic() + 60
        while words not in pathlib.Path(f"rank-{rank}.log").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.02)
"""


def reports_of(rank):
    return [line for line in Path(f"rank-{rank}.log").read_text().splitlines() if line.startswith("resultbus: ")]


@pytest.mark.parametrize("size", [2, 3])
def test_a_long_wait_is_explained_once_and_goes_on(size):
    script = """
    late = int(os.environ["WORLD_SIZE"]) - 1
    with start({"dir": "run", "trackers": []}) as run:
        run.register(model=Model())
        be_impatient()
        for step in (1, 2):
            if RANK == late and step == 1:
                wait_until_said(0, "has waited")
            elif RANK == late:
                time.sleep(2)
            say(saved=run.checkpoint(step, force=True).step)
    """
    assert launch(IMPATIENT + script, size) == [{"saved": 2}] * size
    (said,) = reports_of(0)
    assert f"step 1, and has waited 1.5 s for rank {size - 1}. " in said
    assert "all ranks must make the same calls" in said
    assert not any(map(reports_of, range(1, size)))


@pytest.mark.parametrize("has_group", [False, True])
def test_a_rank_that_waits_in_start_says_so(has_group):
    script = f"""
    if {has_group}:
        dist.init_process_group("gloo")
    be_impatient()
    if RANK == 1:
        wait_until_said(0, "to call start()")
    start({{"dir": "run", "trackers": []}}).end_run()
    """
    launch(IMPATIENT + script)
    assert "set `distributed: false`" in reports_of(0)[0]


def test_processes_that_form_a_group_after_start_are_refused():
    script = """
    from resultbus.training.ranks import find_ranks

    del os.environ["RANK"]  # As under srun.
    warnings.filterwarnings("ignore", "this is one of 2 processes")
    ranks = find_ranks()
    ranks.require_all_joined()
    dist.init_process_group("gloo", rank=RANK)
    try:
        ranks.require_all_joined()
    except RankError as error:
        say(error=error)
    """
    assert ["init_process_group before start()" in said["error"] for said in launch(script)] == [True, True]
