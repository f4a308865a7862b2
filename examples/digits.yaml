dir: runs/digits_<autoindex>
trackers: [console, tensorboard, {type: mlflow, experiment: digits}]
monitor: {metric: val/loss, mode: min}
stop: [{type: early_stopping, patience: 8}]
checkpoints:
  save: [best, {type: every, frequency: 10}]
  keep: [{type: best, keep: 3}, last]
params:
  epochs: 200
  batch_size: 32
  learning_rate: 1e-3
  hidden_layers: [256, 128]
  seed: 0
