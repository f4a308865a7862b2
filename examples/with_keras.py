"""Keras, with its trackers, its stop and its checkpoints from frameworks.yaml."""

import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
from digits_data import small_split

from resultbus.training import start

keras.utils.set_random_seed(0)
train_images, val_images, train_labels, val_labels = small_split()
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")

with start(Path(__file__).with_name("frameworks.yaml")) as run:
    validation = val_images, val_labels
    model.fit(
        train_images, train_labels, validation_data=validation, epochs=200, callbacks=[run.callback("keras")], verbose=0
    )
    run.restore("best")
