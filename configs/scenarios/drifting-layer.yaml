# One device's loss slowly parts from the other's, and every number stays finite.
# Stand-in: from step 60 on, one layer's output grows at each step on rank 1.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.resnet.ResNet
data:
  class_path: lightning_nanwatch.demo.data.Digits
trainer:
  max_epochs: 3
  log_every_n_steps: 2
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.faults.DriftingLayer
      init_args: {layer: layer2.norm, rank: 1, step: 60}
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 20}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
