"""One job of a run: an ordinary seeded training script, in a process that may be killed or interrupted."""

import hashlib
import logging
import math
import pickle
import random
import signal
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import torch

from resultbus import training
from resultbus.trackers import DataLossError, ResultbusWarning
from resultbus.trackers.journal.state import RunState
from support.buckets import NOWHERE, aim_at

from .disk import note_syncs_in
from .moments import Trap

EPOCHS = 24
FIRST_LOOP = 5
BATCHES = 3


def one_loop(run, train):
    for epoch in run.steps(EPOCHS):
        train(epoch)


def two_loops(run, train):
    for epoch in run.steps(FIRST_LOOP):
        train(epoch)
    run.restore("best")
    one_loop(run, train)


def own_loop(run, train):
    epoch = run.resumed_step
    while not run.should_stop(epoch) and epoch < EPOCHS:
        epoch += 1
        train(epoch)
        try:
            run.checkpoint(epoch)
        except KeyboardInterrupt:
            run.checkpoint(epoch)
    run.checkpoint(epoch, force=True)


SCRIPTS = [one_loop, two_loops, own_loop]


def is_for_large_models(scenario):
    """Whether it saves in the background and slims its best checkpoints, as half of them do."""
    return scenario % 4 in (1, 2)


def recovers(scenario):
    """Whether it has NaN batches and plateaus to go back from. Each kind of script and of saving has one that does."""
    return (scenario % 12 in (1, 3, 5, 6, 8, 10)) == (scenario < 12)


def nan_epochs(scenario):
    """In every other scenario, the trouble is back right after its first rollback."""
    rng = random.Random(scenario)
    first = rng.randint(3, 7)
    return (first, first + rng.choice([1, 3]), rng.randint(11, EPOCHS)) if recovers(scenario) else ()


def recovery(rng):
    on_nan = {"type": rng.choice(["divergence", "blowup"]), "monitor": {"metric": "train/loss", "mode": "min"}}
    return {"when": [on_nan, {"type": "early_stopping", "patience": 2}], "attempts": rng.randint(3, 6)}


def config(scenario, folder, uri, experiment):
    rng, is_large = random.Random(scenario), is_for_large_models(scenario)
    return {
        "dir": folder,
        "resume": True,
        "trackers": ["tensorboard", "csv", {"type": "mlflow", "tracking_uri": uri, "experiment": experiment}],
        "monitor": {"metric": "val/loss", "mode": "min", "smooth": rng.choice([None, {"mean": 2}])},
        "stop": {"type": "early_stopping", "patience": rng.randint(2, 7)},
        "checkpoints": {
            "save": ["best", {"type": "every", "frequency": rng.choice([1, 2, 5])}],
            "keep": [
                {"type": "best", "keep": rng.randint(1, 3), "items": ["model"] if is_large else None},
                {"type": "last", "keep": rng.randint(1, 2)},
            ],
            "background": is_large,
        },
        "recover": recovery(rng) if recovers(scenario) else None,
        "params": {"seed": scenario},
    }


def job(settings, moment, helpers, acknowledged, was_signalled, outcome: Path, store_port=NOWHERE):
    """`acknowledged` counts the values whose log call has returned. A job that ends writes its `outcome`.

    With a mirror, it also writes the step and the journal's length of each `flush` that was true.

    It catches Ctrl-C. After one in a log call or in `run.checkpoint` it trains on, and after any other it just ends.
    """
    logging.getLogger("resultbus").addHandler(logging.FileHandler(outcome.with_name("reports.txt")))
    warnings.simplefilter("error", ResultbusWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for what runs in the background.
    note_syncs_in(outcome.with_name("synced.txt"))
    trap = Trap(moment, lambda: setattr(was_signalled, "value", True))
    helpers.use()
    aim_at(store_port)

    seed = settings["params"]["seed"]
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    random.seed(seed)
    sampler = np.random.default_rng(seed)
    inputs = torch.randn(96, 4)
    targets = inputs.prod(1, keepdim=True).tanh() + inputs[:, :1]
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def loss_of(rows):
        return (model(inputs[rows]) - targets[rows]).square().mean()

    def log(metrics, prefix):
        with suppress(KeyboardInterrupt):
            run.log_metrics(metrics, prefix=prefix)
        acknowledged.value += len(metrics)

    def train(epoch):
        model.train()
        for batch in range(BATCHES):
            optimizer.zero_grad()
            loss = loss_of(sampler.integers(64, size=8)) * random.uniform(0.5, 1.5)
            if batch == 1 and epoch in nan_epochs(seed):
                loss = loss * math.nan
            loss.backward()
            optimizer.step()
            log({"loss": loss, "lr": scheduler.get_last_lr()[0]}, "train")
        scheduler.step()
        model.eval()
        log({"loss": loss_of(slice(64, None))}, "val")
        with suppress(KeyboardInterrupt):
            run.log_text("weights", _digest(model))
        if "mirror" in settings and epoch % 2 == seed % 2:
            confirm(epoch)
        elif epoch % 4 == 0:
            run.flush(timeout=0.03)  # The run is short, and delivery should be at work beside it.

    def confirm(epoch):
        journal_bytes = (run.dir / "journal.jsonl").stat().st_size
        newest = max((checkpoint.step for checkpoint in run.checkpoints), default=0)
        if run.flush(timeout=0.02 if epoch % 3 else 1):  # Either way, the mirror gets to work.
            with outcome.with_name("confirmed.txt").open("a") as file:
                print(newest, journal_bytes, file=file)

    # A job that wakes up after another has taken over its mirror does not end well.
    may_be_superseded = suppress(DataLossError) if "mirror" in settings else nullcontext()
    with may_be_superseded, training.start(settings) as run:
        if seed % 3:  # The run is short, and would otherwise be over before its helper has sent anything.
            with suppress(KeyboardInterrupt):
                run.trackers[-1].flush(timeout=1)
        run.register(model=model, optimizer=optimizer, scheduler=scheduler, torch=torch, random=random, sampler=sampler)
        try:
            SCRIPTS[seed % len(SCRIPTS)](run, train)
        except KeyboardInterrupt:
            return

    results = {"weights": _digest(model), "stop": run.stop, "best": run.best, "checkpoints": {}}
    results["rollbacks"] = [(each.step, each.target, each.reason, each.lr_factor) for each in _rollbacks_of(run)]
    if "mirror" in settings:
        results["job"] = run.resumed_step, run.flush()
    # The others may have left the bucket since, if this job has been superseded.
    for checkpoint in run.checkpoints if results.get("job", [True])[-1] else ():
        run.restore(checkpoint)
        results["checkpoints"][checkpoint.step] = (
            _digest(model),
            sorted(path.name for path in checkpoint.path.iterdir()),
        )
    outcome.write_bytes(pickle.dumps((results, trap.counts)))


def _rollbacks_of(run):
    return RunState.read(run.dir / "journal.jsonl").rollbacks


def _digest(model):
    return hashlib.sha256(b"".join(weights.detach().numpy().tobytes() for weights in model.parameters())).hexdigest()
