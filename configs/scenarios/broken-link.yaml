# A U-Net trains on one device; on two, its loss rises at once and turns NaN.
# Stand-in: what the all-reduce delivers is garbled beneath DDP.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.unet.UNet
data:
  class_path: lightning_nanwatch.demo.shapes.Masks
trainer:
  max_epochs: 1
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.faults.BrokenLink
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 1}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
