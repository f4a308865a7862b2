"""The data that the examples share: scikit-learn's copy of the UCI digits, by E. Alpaydin and C. Kaynak."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def small_split() -> list[np.ndarray]:
    """Training images, validation images, and the labels of each. There are few, so a model soon overfits."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split((images / 16).astype("float32"), labels, train_size=200, test_size=200, random_state=0)
