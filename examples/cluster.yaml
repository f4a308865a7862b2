dir: runs/cluster
resume: true
trackers: [console, csv]
monitor: {metric: val/loss, mode: min}
stop:
  - {type: early_stopping, patience: 5}
  - {type: divergence, monitor: {metric: train/loss, mode: min}}
  - {type: timer, duration: 2d}                   # the whole run's budget
  - {type: timer, duration: slurm, reserve: 5m}   # this job's slot
  - preemption
params: {epochs: 200}
