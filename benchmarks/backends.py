"""What a call that logs ten floats costs with TensorBoard and with MLflow, beside their own clients."""

from functools import partial

import writers
from rounds import in_rounds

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
