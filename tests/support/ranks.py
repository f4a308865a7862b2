"""Running a script as several ranks, with the environment that torchrun gives them.

torchrun's own store listens on every interface. This is the same store, on loopback only.
"""

import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

from warm_python import warm_python_for

_PRELUDE = """
import json, os, pathlib, signal, warnings
import torch, torch.distributed as dist
from resultbus.trackers import ResultbusWarning
from resultbus.training import *
from support import LOSS, Model

warnings.simplefilter("error", ResultbusWarning)
torch.set_num_threads(1)
RANK = int(os.environ["RANK"])

def say(**results):
    with open(f"rank-{RANK}.jsonl", "a") as file:
        print(json.dumps(results, default=str), file=file)
"""


# The store that torchrun asks for exists already then, so it opens no other.
_PYTHON_FOR_TORCHRUN = """
import os, runpy, socket, sys
from torch.distributed import TCPStore

if os.environ["PET_NODE_RANK"] == "0":
    port = int(os.environ["PET_MASTER_PORT"])
    listener = socket.create_server(("127.0.0.1", port)).detach()
    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener}
    store = TCPStore("127.0.0.1", port, None, True, **options)
_, option, *sys.argv = sys.argv
assert option == "-m"
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def on_loopback_for_torchrun():
    """Write a `python` into this folder, under which the real torchrun listens on loopback. Returns its variables."""
    Path("python").write_text(f"#!{sys.executable}\n{_PYTHON_FOR_TORCHRUN}")
    Path("python").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def listen_on_loopback():
    """Have the store of `init_process_group` listen on loopback, in this process and its forks."""
    import importlib

    rendezvous = importlib.import_module("torch.distributed.rendezvous")

    def store(host, port, rank, world_size, timeout, *_):
        own = {"master_listen_fd": socket.create_server(("127.0.0.1", port)).detach()} if rank == 0 else {}
        return rendezvous.TCPStore("127.0.0.1", port, world_size, rank == 0, timeout, **own)

    rendezvous._create_c10d_store = store


def launch(script, size=2, returncodes=None, **variables):
    """Returns for each rank what it gave to `say`."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_RESTART_COUNT": 0}
    shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0, "OMP_NUM_THREADS": 1} | variables
    ranks = []
    try:
        for rank in range(size):
            Path(f"rank-{rank}.jsonl").write_text("")
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            with Path(f"rank-{rank}.log").open("w") as log:
                command = [warm_python_for(script), "-c", _PRELUDE + textwrap.dedent(script)]
                ranks.append(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
        codes = [process.wait(150) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
        del store
    assert codes == (returncodes or [0] * size), "\n".join(Path(f"rank-{n}.log").read_text() for n in range(size))
    lines = (Path(f"rank-{rank}.jsonl").read_text().splitlines() for rank in range(size))
    return [{key: value for line in of_rank for key, value in json.loads(line).items()} for of_rank in lines]
