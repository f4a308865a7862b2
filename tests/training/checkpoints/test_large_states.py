"""Real torch states: what a snapshot holds, how much memory saving and loading take, and their progress."""

import io
import sys
import time

import numpy as np
import pytest
import torch

from resultbus.common import terminal as progress
from resultbus.training import Saver, restore, start
from support import run_python, wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.disk]


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(500, 50), torch.nn.Linear(50, 500, bias=False))
    model[1].weight = model[0].weight
    return model


def test_a_snapshot_is_of_its_step_stores_ties_once_and_opens_with_plain_torch_load():
    model, state = tied_model(), {"array": np.zeros(1000), "objects": [{1}], "tensor": torch.zeros(3)}
    before = model[0].weight.detach().clone()
    with start({"dir": "run", "trackers": [], "checkpoints": {"background": True}}) as run:
        run.register(model=model, state=state)
        checkpoint = run.checkpoint(1, force=True)
        model[0].weight.data += 1
        state["array"] += 1
        state["tensor"] += 1
        state["objects"][0].add(2)
    for options in ({}, {"mmap": True}):
        weights = torch.load(checkpoint.path / "model.pt", **options)
        assert torch.equal(weights["0.weight"], before)
        assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()
    assert (checkpoint.path / "model.pt").stat().st_size < 1.1 * before.nbytes
    run.restore("last")
    assert (state["array"].sum(), state["tensor"].sum(), state["objects"]) == (0, 0, [{1}])
    assert torch.serialization.get_crc32_options(), "the script's own saves keep their CRC"


MEASURING = """
    import re, warnings
    from pathlib import Path
    import numpy as np, torch
    from resultbus.training import export_weights, start

    def status(name):
        return int(re.search(rf"{name}:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def extra_items(call):
        "By how many times the size of an item the call raises the peak."
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        call()
        return (status("VmHWM") - before) / ITEM

    ITEM = 40 * 4_000_000
    tensors = {str(number): torch.ones(1_000_000) for number in range(40)}
    arrays = {str(number): np.ones(1_000_000, "float32") for number in range(40)}
    checkpoints = {"background": True, "keep": {"type": "best", "keep": 3}}
    monitor = {"metric": "loss", "mode": "min"}
    with start({"dir": "run", "trackers": [], "monitor": monitor, "checkpoints": checkpoints}) as run:
        run.register(model=tensors, arrays=arrays)
        def save_three():
            for step in (1, 2, 3):
                run.log_metrics({"loss": step}, step)
                run.checkpoint(step, force=True)
            run.flush()
        print(extra_items(save_three))
    print(extra_items(run.restore))
    for item in ("model", "arrays"):
        print(extra_items(lambda: export_weights("run", "mean.safetensors", item=item, average=3)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_the_memory_that_it_takes():
    saving, restoring, *averaging = map(float, run_python(MEASURING).stdout.split())
    assert 1.9 < saving < 2.3, "one copy of both items, however many saves there are"
    assert restoring < 1.3
    assert max(averaging) < 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_long_saves_and_loads_show_a_line_on_a_terminal_and_take_it_away(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def save(folder):
        (folder / "data").write_bytes(bytes(3_000_000))
        wait_for(lambda: "Saving step 2  3.0 MB" in terminal.getvalue() or not is_slow)

    def load(folder):
        (folder / "data").read_bytes()
        wait_for(lambda: "Loading step 2  3.0 MB" in terminal.getvalue())

    with start({"dir": "run", "trackers": []}) as run:
        run.register(slow=Saver(save, load))
        is_slow = False
        monkeypatch.setattr(progress, "_SILENT_SECONDS", 60)
        run.checkpoint(1, force=True)
        assert terminal.getvalue() == ""
        is_slow = True
        monkeypatch.setattr(progress, "_SILENT_SECONDS", 0)
        run.checkpoint(2, force=True)
    restore("run", "last", slow=Saver(save, load))
    assert "\n" not in terminal.getvalue()
    assert terminal.getvalue().split("\r")[-2].isspace()


def test_a_pipe_gets_no_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0)
    with start({"dir": "run", "trackers": []}) as run:
        run.register(slow=Saver(lambda _: time.sleep(0.05), id))
        run.checkpoint(1, force=True)
    assert capsys.readouterr().err == ""


def test_an_interrupted_write_leaves_nothing_that_crashes_the_garbage_collector():
    said = run_python("""
        import gc, types
        from resultbus.common.checksums import ChecksummingWriter

        def interrupt(data):
            raise KeyboardInterrupt

        def save():
            try:
                ChecksummingWriter(types.SimpleNamespace(write=interrupt)).write(memoryview(bytes(9)))  # As torch does.
            except KeyboardInterrupt as error:
                cycle = error

        save()
        gc.collect()
    """)
    assert said.stderr == ""
