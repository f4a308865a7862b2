"""A script that logs with MLflow's own functions. The marked lines give it early stopping."""

import os

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import mlflow
from digits_data import small_split
from sklearn.neural_network import MLPClassifier

from resultbus.policies import EarlyStopping  # <--

train_images, val_images, train_labels, val_labels = small_split()
model = MLPClassifier(learning_rate_init=0.02, random_state=0)

with mlflow.start_run():
    should_stop = EarlyStopping(mlflow, "accuracy", mode="max", patience=5)  # <--
    for epoch in range(500):
        model.partial_fit(train_images, train_labels, classes=range(10))
        mlflow.log_metric("accuracy", model.score(val_images, val_labels), step=epoch)
        if stop := should_stop(epoch):  # <--
            print(stop.message)
            break
