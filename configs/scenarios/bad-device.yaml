# A ResNet is NaN on the first device and fine on the second.
# Stand-in: one layer's output is always NaN on rank 0, whatever the data.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.resnet.ResNet
data:
  class_path: lightning_nanwatch.demo.data.Digits
trainer:
  max_epochs: 1
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.faults.NanLayer
      init_args: {layer: layer2.conv, rank: 0}
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 1}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
