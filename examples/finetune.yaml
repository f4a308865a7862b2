# A layer over experiment.yaml. Name the source with from_checkpoint=PATH.
dir: runs/finetune_<autoindex>
resume_items: model
params:
  dataset: {noise: 0.3}
  lr: 1e-3
  batches: 400
