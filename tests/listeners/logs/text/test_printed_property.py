"""Known series, printed in random formats among other lines, come back right or are refused."""

import json
import random
import re
from collections import Counter
from pathlib import Path

from resultbus.listeners import LogError
from resultbus.listeners.logs.base import Request
from resultbus.listeners.logs.reading import Log
from resultbus.listeners.logs.text.reader import StreamReader

PREFIXES = [
    "",
    "2026-01-{day:02} 03:{minute:02}:05,678 INFO ",
    "[01/{day:02} 03:{minute:02}:05] engine INFO: ",
    "I01{day:02} 03:{minute:02}:05.123456 4242 train.py:{source}] ",
    "{weekday} Jan {day} 03:{minute:02}:05 2026 | ",
    "INFO:root:",
]
COUNTS = ["epoch {}", "Epoch {}/900", "Epoch [{}/900]", "Epoch[{}]", "step: {}", "iter={}", "round {}", "t_env: {:>6}"]
NAMES = ["loss", "acc", "top1_acc", "mAP50", "Dice score", "coco/AP", "hits@10"]
NUMBERS = ["{:.4f}", "{:.3e}", "{!r}", "{:9.3f}", "{:,.2f}"]
ROWS = {"columns": "{:>8}  {:>8}  {:>24}", "pipes": "| {} | {} | {} |", "tabs": "{}\t{}\t{}"}
REMARKS = ["", "", "", " *", " (new best)", " - saved", " patience 2/5"]
NOISE = [
    "",
    "-" * 30,
    "Saving to /tmp/run-7/model_12.pt",
    "  warnings.warn(msg, stacklevel=2)",
    "\x1b[33mUserWarning\x1b[0m: 3 workers are too few",
    "lr: 0.001",
    "Loaded 5000 images in 3.5 s",
    " 50%|#####     | 5/10 [00:01<00:01,  4.2it/s]\r",
    "Namespace(epoch=3, {name}=9.5)",
    "# {name} 9.5",
    "best {name}: 9.5",
    "{name} did not improve from 9.5",
    "tensor([0.5, 0.25, 0.125])",
]
# The headings of the series that is wanted and of another with its name.
RIVALS = [("[val] ", "[train] "), ("EMA model: ", "model: "), ("", "teacher: "), ("cifar: ", "svhn: "), ("", "")]


class Printer:
    """One script's way to print."""

    def __init__(self, rng):
        self.rng = rng
        self.prefix, self.count, self.name, self.number = map(rng.choice, (PREFIXES, COUNTS, NAMES, NUMBERS))
        self.layout = rng.choice(["pairs", "pairs", "count above", "dict", "columns", "pipes", "tabs"])
        if self.layout == "tabs":  # Without a prefix it is a CSV file, whose step has one of the usual names.
            self.count = "epoch {}"
        self.mark, self.between = rng.choice([": ", "=", " ", " = ", ":"]), rng.choice([", ", " | ", "  ", "\t", " - "])
        self.headings = rng.choice(RIVALS) if self.is_in_pairs and rng.random() < 0.5 else None
        self.has_remarks, self.repeats_header, self.echoes = (rng.random() < 0.3 for _ in range(3))
        self.scale = rng.choice([1, 100, 20_000, -1])
        self.lines = []

    @property
    def is_in_pairs(self):
        return self.layout in ("pairs", "count above")

    def say(self, text):
        minutes = 7 * len(self.lines)
        day = 1 + minutes // 300 % 27
        clock = {"day": day, "minute": minutes % 60, "weekday": ["Mon", "Tue"][day % 2], "source": 9 + len(text) % 3}
        self.lines.append(self.prefix.format(**clock) + text)

    def evaluate(self, step, *, is_first):
        """Print one step, and return the value that is wanted."""
        rng = self.rng
        value, other = (self.number.format(self.scale * rng.uniform(*span)) for span in ((0.1, 0.5), (0.6, 0.9)))
        counter = re.match(r"\w+", self.count)[0]
        for noise in rng.sample(NOISE, rng.randint(0, 2)):
            self.lines.append(noise.format(name=self.name))
        if self.layout == "dict":
            self.say("stats " + json.dumps({counter: step, "lr": 0.1, self.name: float(value.replace(",", ""))}))
        elif self.is_in_pairs:
            count = self.count.format(step)
            if self.layout == "count above":
                self.say(count)
            shown = [*zip(self.headings or [""], (value, other), strict=False)]
            for heading, number in shown[:: -1 if len(self.name) % 2 else 1]:
                pairs = [count] * (self.layout == "pairs") + [f"{self.name}{self.mark}{number}", f"lr{self.mark}0.1"]
                self.say(heading + self.between.join(pairs) + (rng.choice(REMARKS) if self.has_remarks else ""))
            if self.echoes and not self.headings and rng.random() < 0.5:
                self.say(f"Saving the model, {self.name}: {value}")
        else:
            row = ROWS[self.layout]
            if is_first or self.repeats_header:
                self.say(row.format(counter, "lr", self.name))
            self.say(row.format(step, 0.1, value))
        return float(value.replace(",", ""))


def printed(seed):
    """The printer, its text, and the points that hold in the end."""
    rng = random.Random(seed)
    printer, stride = Printer(rng), rng.choice([1, 5, 20])
    steps = [stride * n for n in range(1, rng.randint(6, 30))]
    if rng.random() < 0.2:
        steps = steps[:4] + steps[rng.randint(0, 2) :]  # A restart.
    points = {step: printer.evaluate(step, is_first=not index) for index, step in enumerate(steps)}
    return printer, "\n".join([*printer.lines, ""]), sorted(points.items())


def stored(text, key, step=None):
    Path("out.txt").write_bytes(text.encode())
    return Log("out.txt", Request([key], only=True, step_column=step)).read()


def live(text, key, step=None):
    stream = StreamReader(Request([key], step_column=step))
    take = stream.add_stream()
    for line in text.encode().splitlines(keepends=True):
        take(line)
        yield from stream.poll(final=False)
    take(b"")
    yield from stream.poll(final=True)


def curve(events, key):
    """As a policy sees it: a value replaces those from its step on."""
    points = []
    for event in events:
        if key in event.metrics:
            points = [*(point for point in points if point[0] < event.step), (event.step, event.metrics[key])]
    return points


def curves_by_advice(read, text, name, key, step=None, *, tries=3):
    """What comes back for each way out that a refusal names."""
    try:
        return [curve(read(text, key, step), key)]
    except LogError as error:
        ways = [(key, chosen) for chosen in re.findall(r"say --step-column '(.*?)'", str(error))]
        ways += [(other, step) for other in re.findall(r"'([^']*)' for ", str(error)) if name in other]
        return [each for way in ways if tries for each in curves_by_advice(read, text, name, *way, tries=tries - 1)]


def outcome(seed, read):
    printer, text, expected = printed(seed)
    try:
        found = curve(read(text, printer.name), printer.name)
    except LogError:
        return "picked" if expected in curves_by_advice(read, text, printer.name, printer.name) else "refused"
    return "refused" if not found else "right" if found == expected and not printer.headings else "wrong"


def test_a_series_is_right_or_refused_and_seldom_refused_without_need(reports):
    outcomes = {(seed, read.__name__): outcome(seed, read) for seed in range(60) for read in (stored, live)}
    reports()
    assert [case for case, result in outcomes.items() if result == "wrong"] == []
    counts = Counter(outcomes.values())
    assert counts["right"] > 0.6 * len(outcomes), counts
    assert counts["right"] + counts["picked"] > 0.9 * len(outcomes), counts
