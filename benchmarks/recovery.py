"""Whether `recover` saves a transformer that really diverges: the last validation loss of examples/recovery.py."""

import runpy
import sys
import tempfile
from pathlib import Path

from resultbus.policies import replay

EXAMPLE = Path(__file__).parents[1] / "examples" / "recovery.py"
SEEDS = (4, 5, 6)  # Neither the example nor the stopper was set up on these.
BAD_BATCHES, HIGH_RATE = "params.bad_batches=[400,430]", "params.lr=0.1"
CASES = {
    "healthy": [],
    "bad batches": [BAD_BATCHES, "recover=false"],
    "bad batches, recover": [BAD_BATCHES],
    "high rate": [HIGH_RATE, "recover=false"],
    "high rate, recover": [HIGH_RATE],
}


def outcome(seed: int, overrides: list[str]) -> str:
    """The loss of one run, and what it took."""
    with tempfile.TemporaryDirectory() as folder:
        sys.argv = [str(EXAMPLE), f"dir={folder}/run", "trackers=[]", f"params.seed={seed}", *overrides]
        names = runpy.run_path(str(EXAMPLE))
        run, loss = names["run"], names["model"](names["val"]).item()
        stop = f", stopped at step {run.stop.step}" if run.stop else ""
        return f"{loss:.2f} ({len(replay(run.dir, **run.config).rollbacks)} rollbacks{stop})"


for case, overrides in CASES.items():
    print(f"{case:22}", *(outcome(seed, overrides) for seed in SEEDS), sep="  ", flush=True)
