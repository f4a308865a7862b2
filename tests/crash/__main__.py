"""Many rounds of the crash test: `make crash-test`."""

import argparse
import itertools
import logging
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from support import readers
from support.buckets import running_object_store
from support.servers import running_mlflow_server

from .job import recovers
from .lost_machines import MirrorCrashTest
from .rounds import IN_ROLLBACK, CrashTest

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=500, help="how many runs to give at least one fault")
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--mirror", action="store_true", help="lose whole machines, and resume from an object store")
parser.add_argument("--recover", action="store_true", help="only runs that have rollbacks")
arguments = parser.parse_args()

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It tells of each purge.
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    readers.client(f"sqlite:///{folder}/empty.db")
    shutil.copy("empty.db", "mlflow.db")
    with running_mlflow_server(Path(folder)) as uri, ExitStack() as servers:
        test, faults, passed, failed = CrashTest(Path(folder, "empty.db"), uri), Counter(), 0, []
        if arguments.mirror:
            (objects := Path(folder, "objects")).mkdir()
            test = MirrorCrashTest(test, uri, servers.enter_context(running_object_store(objects)))
        for seed in itertools.count(arguments.first_seed):
            if passed + len(failed) == arguments.rounds:
                break
            if arguments.recover and not recovers(test.scenario_of(seed)):
                continue
            try:
                hits = test.round(seed)
            except Exception:
                failed.append(seed)
                print(f"seed {seed} failed:\n{traceback.format_exc()}", flush=True)
            else:
                faults += hits
                passed += bool(hits)  # A run that ended before its moment came proves nothing.
                if hits and passed % 25 == 0:
                    print(f"{passed} rounds passed", flush=True)

print(f"{passed} rounds passed and {len(failed)} failed {failed or ''}")
in_rollbacks = faults.pop(IN_ROLLBACK, 0)
print(f"{faults.total()} faults: {', '.join(f'{count} {kind}' for kind, count in faults.most_common())}")
if in_rollbacks:
    print(f"{in_rollbacks} of them were aimed between the start of a rollback and the end of its save")
sys.exit(bool(failed))
