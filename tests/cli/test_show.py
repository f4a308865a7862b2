"""`resultbus show`: what it draws of runs and other logs, and what it reads and sends while it watches."""

import io
import itertools
import re
import sys
from pathlib import Path

import pytest
from rich.console import Console

from resultbus.cli import show as show_module
from resultbus.cli import terminal
from support import INF, NAN, quiet_run, train
from support.cli import resultbus

pytest.importorskip("plotille")

DOT = re.compile("[\u2801-\u28ff]")


@pytest.fixture(autouse=True)
def screen_of_100_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("LINES", "40")
    monkeypatch.setattr(show_module, "Console", lambda: console(terminal=False))


def console(*, terminal, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    return Console(file=file, force_terminal=terminal, legacy_windows=False, **options)


def shown(*words):
    lines = resultbus("show", *words).out.splitlines()
    assert max(map(len, lines)) <= 100
    return lines


def cell(lines, heading, run):
    header = next(line for line in lines if " Step " in f"{line} ")
    (line,) = (line for line in lines if f" {run} " in f" {line} ")
    return line[header.index(heading) :].split("  ")[0]


def table(path, values):
    Path(path).write_text("step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values, 1)))
    return path


def test_a_live_run_has_its_curves_its_speed_its_best_and_its_patience():
    with quiet_run(dir="run", checkpoints=False, stop={"type": "early_stopping", "patience": 5})[0] as run:
        for step in run.steps(9):
            if step == 5:
                lines = shown("run")
                break
            run.log_metrics({"tokens": step * 1000, "norm": step % 2, "loss": [4, 1, 2, 3][step - 1]})
    titles = [title for line in lines if re.fullmatch(r"[ a-z]+", line) for title in line.split()]
    assert titles == ["loss", "norm"]
    cells = [cell(lines, heading, "run") for heading in ("Status", "Step", "Best loss", "At", "Patience")]
    assert cells == ["running", "4/9", "1", "2", "3 left"]
    assert re.fullmatch(r"\S+ steps/s|\S+/step", cell(lines, "Speed", "run"))
    assert lines[-1] == "Latest  tokens 4000  norm 0  loss 3"


def test_no_spike_is_lost_to_thinning():
    values = [1.0] * 30_000
    values[7_500], values[15_000], values[22_500] = 9, -7, NAN
    _, top, *_, bottom = itertools.takewhile(lambda line: "└" not in line, shown(table("log.csv", values)))
    assert (top[:8].strip(), bottom[:8].strip()) == ("9┤", "-7┤")
    places = [DOT.search(top).start(), DOT.search(bottom).start(), top.index("!")]
    assert [(place - 8) / 92 for place in places] == pytest.approx([0.25, 0.5, 0.75], abs=0.02)


@pytest.mark.parametrize(
    "values", [[NAN, INF, -INF], [2, 2], [1e308, -1e308], [1e-320, 1e300, 1], [1, 1 + 1e-15], [0, 5e-324]], ids=str
)
def test_any_values_are_drawn(values):
    text = "\n".join(shown(table("log.csv", values)))
    assert DOT.search(text) or text.count("!") == 3


def test_the_x_axis_is_any_key_and_the_speed_is_counted_in_it():
    rows = (f"{step},{1.7e9 + 2 * step},{step * 500_000},{1 / step}\n" for step in range(1, 61))
    Path("log.csv").write_text("step,timestamp,tokens,loss\n" + "".join(rows))
    lines = shown("log.csv", "--x", "tokens")
    assert ["500k", "tokens", "30M"] in [line.split() for line in lines]
    assert cell(lines, "Speed", "log.csv") == "250k tokens/s"
    lines = shown("log.csv", "--x", "time", "--metrics", "loss")
    assert re.search(r"0\.0s +time +1m ?58s\n", "\n".join(lines))
    assert cell(lines, "Speed", "log.csv") == "2.0s/step"


def test_of_a_sweep_it_draws_the_best_and_the_live_runs():
    for best in range(1, 10):
        train([20, best], dir=f"runs/r{best}", checkpoints=False, params={"lr": best / 10})
    with quiet_run(dir="runs/live", checkpoints=False)[0] as run:
        run.log_metrics({"loss": 99}, step=1)
        lines = shown("runs")
    assert re.findall(r"^\d  (?:runs/)?(\w+)", "\n".join(lines), re.MULTILINE) == [
        *(f"r{best}" for best in range(1, 8)),
        "live",
    ]
    assert "8 of 10 runs" in lines[-1]
    lines = shown("runs", "--where", "lr>0.7")
    assert [cell(lines, heading, "runs/r9") for heading in ("Best loss", "Last", "lr")] == ["9", "9", "0.9"]
    assert sorted(line[-1] for line in lines if re.search(r"[\u2801-\u28ff] ?\d$", line)) == ["1", "2"]


def test_a_run_stands_beside_another_log():
    train([3, 1, 2], dir="run")
    lines = shown("run", table("log.csv", [5, 7, 6]), "--monitor", "loss", "--mode", "max")
    assert [[cell(lines, each, name) for each in ("Best loss", "At")] for name in ("run", "log.csv")] == [
        ["3", "1"],
        ["7", "2"],
    ]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["nowhere"], "nowhere: does not exist"),
        (["run", "nowhere"], "nowhere: does not exist"),
        (["run", "--x", "los"], "has no 'los' for --x"),
        (["run", "--metrics", "val/*"], "--metrics: 'val/*' matches no key"),
        (["run", "--metrics", "*", "--metrics", "los"], "--metrics: 'los' matches no key"),
        (["run", "--monitor", "los", "--mode", "min"], "no log has 'los'"),
        (["run", "--monitor", "loss"], "--mode"),
        (["run", "--where", "step>9"], "no run meets the conditions"),
        (["log.csv", "--where", "step>1"], "log.csv is none"),
        (["log.csv", "--x", "time"], "has no times"),
    ],
)
def test_a_flag_works_or_is_refused(words, problem):
    train([2, 1], dir="run", checkpoints=False)
    table("log.csv", [2, 1])
    assert problem in resultbus("show", *words, status=2).err


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_key_stays_text(encoding, monkeypatch):
    Path("[b]log.csv").write_text("step,[red]a\x1b[2J\n1,1\n2,2\n")
    screen = console(terminal=True, encoding=encoding, color_system=None)
    monkeypatch.setattr(show_module, "Console", lambda: screen)
    resultbus("show", "[b]log.csv")
    sent = screen.file.buffer.getvalue().decode(encoding)
    assert (sent.count(r"[red]a\x1b[2J"), "[b]log.csv" in sent, "\x1b" in sent) == (2, True, False)


def test_watching_follows_a_run_from_before_its_start_and_sends_only_what_changes(monkeypatch):
    pyte = pytest.importorskip("pyte")
    monkeypatch.setenv("TERM", "xterm-256color")
    watched = console(terminal=True, width=100, height=16)
    screens, sent = [], []

    def job():
        yield
        with quiet_run(dir="runs/a", checkpoints=False)[0] as run:
            for step in run.steps(3):
                run.log_metrics({"loss": 4 - step, "b": step % 2, "c": step % 2})
                yield
        print("a message", file=sys.stderr)
        yield
        print("a message", file=sys.stderr)
        yield

    def between_refreshes(_, steps=job()):  # noqa: B008
        sent.append(watched.file.buffer.getvalue())
        screen = pyte.Screen(100, 16)
        pyte.ByteStream(screen).feed(sent[-1].replace(b"\n", b"\r\n"))
        screens.append([line.rstrip() for line in screen.display if line.strip()])
        if next(steps, "ended"):
            raise KeyboardInterrupt

    monkeypatch.setattr(show_module, "Console", lambda: watched)
    monkeypatch.setattr(terminal, "time", type("Time", (), {"sleep": between_refreshes, "monotonic": float}))
    assert resultbus("show", "runs", "--watch").err == "a message\n"
    assert "runs: does not exist" in screens[0][-1]
    assert [line for screen in screens[2:5] for line in screen if "Latest" in line] == [
        "Latest  loss 3  b 1  c 1",
        "Latest  loss 2  b 0  c 0",
        "Latest  loss 1  b 1  c 1",
    ]
    assert (screens[-1][0].split(), cell(screens[-1], "Status", "runs/a")) == (["loss", "b"], "finished")
    assert screens[-1][-1] == "not drawn: c, see --metrics"
    assert sent[-1] == sent[-2]
    assert sent[4].removeprefix(sent[3]).startswith(b"\x1b[H")
    assert b"Latest" in watched.file.buffer.getvalue().partition(b"\x1b[?1049l")[2]  # It stays after the second screen.
