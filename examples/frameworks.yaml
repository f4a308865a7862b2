# One config for with_lightning.py, with_keras.py, with_transformers.py and with_xgboost.py.
dir: runs/digits_<autoindex>
trackers: [console, tensorboard]
monitor: {metric: val_loss, mode: min}
stop: [{type: early_stopping, patience: 3, min_delta: 0.01}]
checkpoints: {keep: [{type: best, keep: 2}]}
