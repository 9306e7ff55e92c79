# Training hangs at the end of the first epoch, on several GPUs only.
# The cause: rank 0 alone logs a value with sync_dist=True, and waits for ranks that have gone on.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.model.DigitsCNN
data:
  class_path: lightning_nanwatch.demo.data.Digits
nanwatch:
  hang_timeout: 8  # without it, the report comes after 10 minutes and the run is left alone
trainer:
  max_epochs: 2
  limit_val_batches: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.faults.EpochTimer
