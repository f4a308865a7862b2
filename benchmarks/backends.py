"""What a call that logs ten floats costs with TensorBoard and with MLflow, beside their own clients.

"Until stored" includes the final flush and the end of the run. MLflow is an SQLite file, so all its work is done on
this machine. After a sleep even the floor takes many times as long as in a burst, so both are timed.
"""

from functools import partial

import writers
from rounds import in_rounds, print_table

# Each writer with its number of calls.
TENSORBOARD = {
    "SummaryWriter": (writers.summary_writer, 500),
    "Run with tensorboard": (lambda folder: writers.run(folder, "tensorboard"), 5000),
}
MLFLOW = {
    "mlflow.log_metrics": (writers.fluent_mlflow, 200),
    "mlflow.log_metrics, asynchronous": (partial(writers.fluent_mlflow, synchronous=False), 200),
    "full log_batch requests": (writers.full_batches, 3000),
    "Run with mlflow": (lambda folder: writers.run(folder, "mlflow"), 3000),
}

rounds = in_rounds(TENSORBOARD, lambda variant: writers.cost(*variant), count=21)
writers.print_costs("TensorBoard, until stored", rounds, "until_stored", peer="SummaryWriter")
rounds = in_rounds(MLFLOW, lambda variant: writers.cost(*variant), count=7)
writers.print_costs("MLflow on SQLite, in the caller", rounds, "in_caller", peer="mlflow.log_metrics")
writers.print_costs("MLflow on SQLite, until stored", rounds, "until_stored", peer="full log_batch requests")

# A burst is over before delivery wakes up. Spread over seconds, some calls wait for that thread to let go of the GIL,
# and all of them find the processor's caches cold.
PACED = {name: writer for name, (writer, _) in MLFLOW.items() if name != "full log_batch requests"}
PACED |= {"Run without mlflow": writers.run, "floor": writers.floor}
paced = in_rounds(PACED, lambda writer: writers.paced_cost(writer, calls=500, pause=0.01), count=5)
print_table("MLflow on SQLite, in the caller, with 10 ms between calls", paced, peer="mlflow.log_metrics")
