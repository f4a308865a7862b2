"""XGBoost, with its trackers, its stop and its checkpoints from frameworks.yaml."""

from pathlib import Path

import xgboost
from digits_data import small_split

from resultbus.training import start

train_images, val_images, train_labels, val_labels = small_split()
train, val = xgboost.DMatrix(train_images, train_labels), xgboost.DMatrix(val_images, val_labels)
params = {"objective": "multi:softprob", "num_class": 10}

with start(Path(__file__).with_name("frameworks.yaml"), {"monitor": {"metric": "val/mlogloss", "mode": "min"}}) as run:
    callbacks = [run.callback("xgboost")]
    booster = xgboost.train(params, train, 500, evals=[(val, "val")], callbacks=callbacks, verbose_eval=False)
    run.restore("best")
