"""What a call that logs ten floats costs with a journal, the bus and early stopping, beside the floor and trackio.

The floor copies the values, encodes them with pydantic's JSON codec, and does one `os.write` and one blinker send.
trackio logs to its SQLite file, without a server or system metrics. "A run" has early stopping and the default
checkpoint policies, and each call holds the value that they monitor. Nothing is registered, so no save is timed.
"""

from functools import partial

import writers
from rounds import in_rounds

VARIANTS: dict[str, writers.Writer] = {
    "floor": writers.floor,
    "JournalTracker with EarlyStopping": writers.journal,
    "  and asking it after each call": partial(writers.journal, ask=True),
    "Run with early stopping and best checkpoints": writers.run,
    "  with a prefix": partial(writers.run, prefix="train"),
    "  and run.end_step after each call": partial(writers.run, ask=True),
    "trackio": writers.local_trackio,
}

rounds = in_rounds(VARIANTS, lambda writer: writers.cost(writer, calls=5000), count=41)
writers.print_costs("Until stored", rounds, "until_stored", peer="floor")
writers.print_costs("In the caller", rounds, "in_caller", peer="floor")
