"""Train a small network on handwritten digits until it stops improving.

    python examples/digits.py [CONFIG]

Where the results go, when to stop and which checkpoints to keep are all in digits.yaml.
The data is the UCI set of E. Alpaydin and C. Kaynak, which ships with scikit-learn.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix, log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from resultbus.training import start


class Network:
    """scikit-learn's perceptron, with the two methods that `run.register` asks for. A torch module has them already."""

    def __init__(self, hidden_layers: list[int], learning_rate: float, seed: int) -> None:
        self.mlp = MLPClassifier(hidden_layers, learning_rate_init=learning_rate, random_state=seed)

    def train_on(self, images: np.ndarray, labels: np.ndarray) -> float:
        return self.mlp.partial_fit(images, labels, classes=range(10)).loss_

    def evaluate(self, images: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"loss": log_loss(labels, self.mlp.predict_proba(images)), "accuracy": self.mlp.score(images, labels)}

    def mistakes(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return images[self.mlp.predict(images) != labels].reshape(-1, 8, 8)

    def confusion(self, images: np.ndarray, labels: np.ndarray) -> list[dict[str, int]]:
        counts = confusion_matrix(labels, self.mlp.predict(images))
        return [
            {"digit": digit} | {f"read as {read}": n for read, n in enumerate(row)} for digit, row in enumerate(counts)
        ]

    def state_dict(self) -> dict[str, Any]:
        return vars(self.mlp)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.mlp).update(state)


def main(config: Path) -> None:
    """Train, then evaluate the best checkpoint on images that decided nothing."""
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    train, held_out = train_test_split(np.arange(len(labels)), test_size=0.4, stratify=labels, random_state=0)
    val, test = np.array_split(held_out, 2)

    with start(config) as run:
        params = run.params
        rng = np.random.default_rng(params["seed"])
        model = Network(params["hidden_layers"], params["learning_rate"], params["seed"])
        run.register(model=model, rng=rng)

        for _epoch in run.steps(params["epochs"]):
            for batch in np.array_split(rng.permutation(train), len(train) // params["batch_size"]):
                run.log_metrics({"loss": model.train_on(images[batch], labels[batch])}, prefix="train")
            run.log_metrics(model.evaluate(images[val], labels[val]), prefix="val")

        best = run.restore("best")
        run.log_metrics(model.evaluate(images[test], labels[test]), step=best.step, prefix="test")
        run.log_table("confusion", model.confusion(images[test], labels[test]), step=best.step, prefix="test")
        if len(mistakes := model.mistakes(images[test], labels[test])):
            enlarged = mistakes.repeat(8, axis=1).repeat(8, axis=2)[..., None]
            run.log_image("mistakes", enlarged, step=best.step, prefix="test")  # A batch becomes a grid.


if __name__ == "__main__":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_suffix(".yaml"))
