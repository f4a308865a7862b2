"""Plays many generated scripts: ``python -m careless --scripts 20000 --seed 1``. It prints each kind of failure.

With ``--folders`` they are histories of a folder of runs.
"""

import argparse
import logging
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from careless.folders import FolderPlayer, History, write_history
from careless.oracle import WrongResultError
from careless.player import CORRECT, REFUSED, SET_RIGHT, Player
from careless.scripts import plainer, write_script
from resultbus import Run

# Most of a script's time would go into syncing its checkpoints to a disk.
MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


def player_of(script, folder):
    return (FolderPlayer if type(script) is History else Player)(script, Path(folder))


def outcome_of(script):
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        try:
            return player_of(script, folder).play()
        except WrongResultError as error:
            return error.kind
        except Exception as error:
            return f"{type(error).__name__} is raised"


def shrunk(script, outcome):
    while plain := next((each for each in plainer(script) if outcome_of(each) == outcome), None):
        script = plain
    return script


def show(script):
    print(f"\n{script}")
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        player = player_of(script, folder)
        try:
            player.play()
        except Exception as error:
            print("   ", "; ".join(player.trace), f"\n    {error!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", type=int, default=20_000)
    parser.add_argument("--folders", action="store_true")
    parser.add_argument("--recover", action="store_true", help="only scripts that have `recover`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=1, help="how many failures of each kind to shrink and print")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()

    began, outcomes, passes = time.monotonic(), Counter(), {CORRECT, SET_RIGHT, REFUSED}
    for number in range(options.scripts):
        pick = random.Random(f"{options.seed} {number}").choice
        script = write_history(pick) if options.folders else write_script(pick, has_end_step=hasattr(Run, "end_step"))
        while options.recover and script.recover is None:
            script = write_script(pick)
        outcome = outcome_of(script)
        outcomes[outcome] += 1
        if outcome not in passes and outcomes[outcome] <= options.show:
            show(shrunk(script, outcome))
    print(f"\n{options.scripts} scripts in {time.monotonic() - began:.0f} s, {time.process_time():.0f} s of CPU time")
    for outcome, count in outcomes.most_common():
        print(f"{count:7}  {outcome if outcome in passes else f'FAILED: {outcome}'}")
    return not outcomes.keys() <= passes


if __name__ == "__main__":
    sys.exit(main())
