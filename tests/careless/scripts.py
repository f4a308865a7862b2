"""What a generated script is made of. The default of each field is what a careful user would write."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace

KEY, LOSS = "val/loss", "train/loss"

# The places in a step's body: an update, IN_TRAINING, an update, TRAINED, a batch, IN_EVALUATION, a batch, EVALUATED.
PLACES = IN_TRAINING, TRAINED, IN_EVALUATION, EVALUATED = "in training", "trained", "in evaluation", "evaluated"


class Part:
    def __repr__(self):
        """Python that makes it again, without the defaults."""
        given = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclass(frozen=True, repr=False)
class Step(Part):
    value: float | None = None
    """What its weights score, if they are evaluated."""
    logs: str = "once"
    """Or `twice` the same, by `average`, a value for each of two `batches`, or `late`: during the next step."""
    loss: float | None = None
    """The training loss. Where `recover` reads it, a NaN spoils the weights: they score NaN from then on."""
    jump: int = 0
    call: str | None = None
    """In mid-step: `force` or `offer` a checkpoint, `ask` whether to stop, or `ask bare`, without a step."""
    call_at: str = EVALUATED
    event: str | None = None
    """`break`, an exception that is `caught` outside the loop, one that is `uncaught`, a `kill`, or a `restore`."""
    event_at: str = EVALUATED
    kill_in_end: int | None = None
    """The job is killed at this one of the events that the step's end announces."""


@dataclass(frozen=True, repr=False)
class Loop(Part):
    steps: tuple[Step, ...] = ()
    is_own: bool = False
    axis: str = "step"
    """The `step` of its log calls: that of the loop, `omitted`, or the number of the `batch`."""
    stride: int = 1
    restores: str | None = None
    """Before it begins: `best`, `last`, or the `first` that is kept."""
    scores_restored: str | None = None
    """How a score of those weights is logged: with the step `omitted`, at the `restored` step, or by `average`."""
    counts: str = "on"
    """A loop of one's own counts `on`, from the `restored` step, or `again` from the start."""
    ignores_stop: bool = False


@dataclass(frozen=True, repr=False)
class Script(Part):
    loops: tuple[Loop, ...] = ()
    ends_by: str = "end_step"
    """In a loop of one's own. Or `checkpoint, should_stop`, or `should_stop, checkpoint`."""
    baseline: float | None = None
    ends_baseline: bool = False
    rescues: bool = False
    """Whether it saves a step that a caught exception has cut short."""
    catches_refusal: bool = False
    test_score: float | None = None
    """Logged under the monitored key, when all loops are over."""
    mode: str = "min"
    reduce: str | None = None
    patience: int | None = None
    divergence: bool = False
    save: str | None = None
    keep: str | None = None
    background: bool = False
    resume: bool = False
    recover: str | None = None
    """Its trigger: `divergence` or `blowup` of the training loss, or `early_stopping` with the script's `patience`."""
    attempts: int = 3
    stops_on_trigger: bool = False
    """Whether the trigger is under `stop` too."""

    @property
    def recovers_from_nan(self):
        return self.recover in ("divergence", "blowup")

    @property
    def recovers_from_plateau(self):
        return self.recover == "early_stopping" and self.patience is not None

    @property
    def saves_best(self):
        return self.save is None or "best" in self.save or self.recovers_from_plateau

    def config(self, folder):
        stop = [{"type": "early_stopping", "patience": self.patience}] if self.patience else []
        when = []
        if self.recovers_from_plateau:
            when, stop = stop, []
        elif self.recovers_from_nan:
            when = [{"type": self.recover, "monitor": {"metric": LOSS, "mode": "min"}}]
        if self.stops_on_trigger:
            stop += when
        checkpoints = {"save": SCHEDULES.get(self.save), "keep": KEEPERS.get(self.keep), "background": self.background}
        steps = [step for loop in self.loops for step in loop.steps]
        is_killed = any(step.event == "kill" or step.kill_in_end is not None for step in steps)
        return {
            "dir": str(folder),
            "trackers": [],
            "monitor": {"metric": KEY, "mode": self.mode} | ({"reduce": self.reduce} if self.reduce else {}),
            "stop": [*stop, "divergence"] if self.divergence else stop,
            "checkpoints": {key: value for key, value in checkpoints.items() if value},
            "resume": self.resume or is_killed,
        } | ({"recover": {"when": when, "attempts": self.attempts, "lr_factor": 1}} if when else {})


SCHEDULES = {
    "best": ["best"],
    "best, each": ["best", {"type": "every", "frequency": 1}],
    "best, every 2": ["best", {"type": "every", "frequency": 2}],
    "two best": [{"type": "best", "top": 2}],
    "every 2": [{"type": "every", "frequency": 2}],
}
KEEPERS = {
    "last": ["last"],
    "last 3": [{"type": "last", "keep": 3}],
    "best 2": [{"type": "best", "keep": 2}],
    "even": [{"type": "modulo", "divisor": 2}],
}
# Few, so that there are ties. The mean of two batches that lie 2 to either side is exact.
VALUES = [5.0, 4.0, 6.0, 3.0, 7.0, 2.0, 8.0, 1.0, 9.0]


def write_script(pick, *, has_end_step=True):
    """`pick` chooses one of a list, whose first is the plainest. Without `has_end_step` it suits release 578b7ec."""

    def rarely(usual, others, one_in):
        return pick(others) if pick([False] * (one_in - 1) + [True]) else usual

    def write_step(logs):
        return Step(
            value=rarely(pick(VALUES), [None, None, math.nan], 6),
            logs=rarely(logs, ["once", "twice", "average", "batches", "late"], 10),
            loss=pick([None, 1.0, 1.0, 1.0, math.nan]) if reads_loss else rarely(None, [1.0, math.nan], 6),
            jump=rarely(0, [1, 5], 12),
            call=rarely(None, ["force", "force", "offer", "ask", "ask bare"], 4),
            call_at=pick(PLACES),
            event=rarely(None, ["break", "caught", "uncaught", "kill", "restore"], 7),
            event_at=pick([EVALUATED, EVALUATED, *PLACES]),
            kill_in_end=rarely(None, range(5), 25),
        )

    def write_loop(lengths, *, is_first=False):
        logs = pick(["once", "average", "batches"] if reduce else ["once", "average"])
        return Loop(
            steps=tuple(write_step(logs) for _ in range(pick(lengths))),
            is_own=pick([False, True, True]),
            axis=pick(["step", "step", "omitted", "batch"]),
            stride=rarely(1, [2, 10], 5),
            restores=None if is_first else pick([None, "best", "best", "last", "first"]),
            scores_restored=rarely(None, ["omitted", "restored", "average"], 3),
            counts=pick(["on", "on", "on", "restored", "restored", "again"]),
            ignores_stop=rarely(False, [True], 10),
        )

    reduce = rarely(None, ["mean", "last"], 4) if has_end_step else None
    recover = rarely(None, ["divergence", "blowup", "early_stopping"], 2) if has_end_step else None
    reads_loss = recover in ("divergence", "blowup")
    halves = ["checkpoint, should_stop", "should_stop, checkpoint"]
    return Script(
        loops=(write_loop(range(1, 7), is_first=True), *(write_loop(range(4)) for _ in range(pick([0, 1, 1, 2])))),
        ends_by=pick(["end_step"] * 3 + halves if has_end_step else halves),
        baseline=rarely(None, VALUES, 4),
        ends_baseline=pick([False, True]),
        rescues=pick([False, True]),
        catches_refusal=pick([False, True]),
        test_score=rarely(None, [0.0, 10.0], 4),
        mode=pick(["min", "max"]),
        reduce=reduce,
        patience=pick([1, 1, 2] if recover == "early_stopping" else [None, 1, 2, 3, 4]),
        divergence=rarely(False, [True], 4),
        save=rarely(None, list(SCHEDULES), 2),
        keep=rarely(None, list(KEEPERS), 2),
        background=rarely(False, [True], 5),
        resume=rarely(False, [True], 4),
        recover=recover,
        attempts=pick([3, 1, 2]) if recover else 3,
        stops_on_trigger=bool(recover) and rarely(False, [True], 3),
    )


def plainer(part) -> Iterator:
    """Each script, or part of one, that has one thing less."""
    if isinstance(part, tuple):
        yield from (part[:index] + part[index + 1 :] for index in range(len(part)))
        for index, member in enumerate(part):
            yield from ((*part[:index], other, *part[index + 1 :]) for other in plainer(member))
    elif is_dataclass(part):
        for field in fields(part):
            value = getattr(part, field.name)
            others = plainer(value) if isinstance(value, tuple) else [field.default] * (value != field.default)
            yield from (replace(part, **{field.name: other}) for other in others)
