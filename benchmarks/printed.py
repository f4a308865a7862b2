"""How the time and the memory of replaying a printed log grow with its size, and with that of one odd line."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from resultbus.listeners import LogError
from resultbus.listeners.logs.base import MAX_LINE
from resultbus.policies import replay

ODD_LINES = ["a ", "a 1 ", "loss=1.5 ", "1", "a", "val ", "\x1b[", "\x1b]", "a      ", "a:'", "1,000", "\r", "best: "]


AS_LETTERS = str.maketrans("0123456789", "bcdfghjklm")


def write_log(path: Path, megabytes: int, ending: str = "") -> None:
    """Each step has a line with three values, and every hundredth an evaluation. `ending` gets a new word each time."""
    with path.open("w") as file:
        step = 0
        while file.tell() < megabytes * 10**6:
            for step in range(step + 1, step + 101):  # noqa: B020
                file.write(f"2026-01-01 12:00:00 INFO step {step} | loss {1 / step:.4f} | lr 3e-4 | tokens/s 51234.5")
                file.write(ending.format(str(step).translate(AS_LETTERS)) + "\n")
            file.write(f"2026-01-01 12:00:00 INFO step {step} | val loss {1 / step:.6f}\n")


def peak() -> float:
    """In MB. `getrusage` would give the parent's, if that was higher."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def read(path: Path) -> tuple[float, float]:
    """The seconds, and the MB by which the process's peak grows."""
    before, began = peak(), time.perf_counter()
    with suppress(LogError):  # An odd line may be ambiguous.
        replay(path, monitor={"metric": "val loss", "mode": "min"})
    return time.perf_counter() - began, peak() - before


def compare(title: str, small: Path, large: Path) -> None:
    """Each is read in a process of its own, for its peak."""
    results = []
    for path in (small, large):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(read, path).result())
    (short, little), (long, much) = results
    print(
        f"  {title:<22} {long:6.2f} s, {long / short:5.1f} times as long; {much:4.0f} MB, from {little:.0f}", flush=True
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        print("Beside one of a tenth of the size")
        write_log(small, 10)
        write_log(large, 100)
        compare("A log of 100 MB", small, large)
        write_log(small, 1, " | {} 0.5")
        write_log(large, 10, " | {} 0.5")
        compare("10 MB of new shapes", small, large)
        for piece in ODD_LINES:
            for path, length in ((small, MAX_LINE // 10), (large, MAX_LINE)):
                path.write_text(f"step 1 val loss 0.5\n{piece * (length // len(piece))}\n", newline="")
            compare(f"A line of {piece!r}", small, large)
