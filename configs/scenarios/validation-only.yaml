# A U-Net trains well, but its validation loss is NaN, and only on several devices.
# Stand-in: eight unlabelled images, which the sampler deals into one batch of rank 1. One device mixes them with others.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.unet.UNet
data:
  class_path: lightning_nanwatch.demo.shapes.Masks
  init_args:
    batch_size: 8
    unlabelled: [33, 35, 37, 39, 41, 43, 45, 47]
trainer:
  max_epochs: 1
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 5}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
