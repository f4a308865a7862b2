dir: runs/experiment_<autoindex>
trackers: [{type: console, every: 50}, {type: tensorboard, every: 5}]
monitor: {metric: val/loss, mode: min}
stop: {type: early_stopping, patience: 4}
checkpoints:
  save: [best, {type: every, frequency: 50}]
  keep: [best, {type: modulo, divisor: 100}]
params:
  dataset: {module: noisy_digits, noise: 0.1}
  model: {classpath: network.Network, width: 128, dropout: 0.1}
  optimizers: [{classpath: torch.optim.AdamW}, {classpath: torch.optim.SGD, momentum: 0.9}]
  lr: [3e-3, 3e-2]    # one per optimizer
  weight_decay: 1e-4  # one for both
  batches: 1200
  gradient_accumulation: 4
  evaluate_every: 25
