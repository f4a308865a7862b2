"""Running a job of the suite on two CPU ranks."""

import os
import tempfile
import threading
import traceback
from pathlib import Path

import torch

from conformance.subject import Script


def _join(rank, store):
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) | {"GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)


def on_two_ranks(framework, job, *arguments, **keywords):
    """This process is rank 0, and gives the result. Rank 1 is its fork, must not fail, and dies with it."""
    store = Path(tempfile.mkdtemp(dir="."), "store").absolute().as_uri()
    lifeline, held = os.pipe()
    if other := os.fork():
        _join(0, store)
        result = job(framework, *arguments, **keywords)
        assert os.waitpid(other, 0)[1] == 0
        return result
    try:
        os.close(held)
        threading.Thread(target=lambda: (os.read(lifeline, 1), os._exit(1)), daemon=True).start()
        for script in arguments:
            if isinstance(script, Script):
                script.killed_in = None  # If it died first, rank 0 would end with an error.
        _join(1, store)
        job(framework, *arguments, **keywords)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
