"""Fifty Optuna trials in one process, each a run of its own. A pruned trial ends as stopped, not as failed."""

import os

import optuna
from digits_data import small_split
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

from resultbus.training import start

CONFIG = {
    "dir": "runs/trial_<autoindex>",
    "trackers": ["tensorboard", {"type": "mlflow", "experiment": "search"}],
    "monitor": {"metric": "val/loss", "mode": "min"},
    "stop": {"type": "early_stopping", "patience": 3},
    "checkpoints": False,
}
train_images, val_images, train_labels, val_labels = small_split()


def objective(trial: optuna.Trial) -> float:
    """The best validation loss of one run."""
    learning_rate = trial.suggest_float("learning_rate", 1e-4, 1, log=True)
    model = MLPClassifier([32], learning_rate_init=learning_rate, random_state=0)
    with start(CONFIG, {"params": trial.params, "name": f"trial {trial.number}"}) as run:
        for epoch in run.steps(20):
            model.partial_fit(train_images, train_labels, classes=range(10))
            loss = log_loss(val_labels, model.predict_proba(val_images))
            run.log_metrics({"val/loss": loss})
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
    return run.best.value


def search(**options: object) -> optuna.Study:
    """Run the study. `options` go to its `optimize`."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=50, **options)
    return study


if __name__ == "__main__":
    print("best:", search().best_params)
