# What `nanwatch demo` trains. Stack a file of devices on it:
#   nanwatch fit --config configs/digits.yaml --config configs/cpu_2_ranks.yaml
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.model.DigitsCNN
  init_args:
    learning_rate: 5e-3
data:
  class_path: lightning_nanwatch.demo.data.Digits
  init_args:
    batch_size: 16
    corrupt_samples: [1000]  # this image has a NaN pixel, and comes round once an epoch
nanwatch:
  on_nonfinite: skip
  sync_batchnorm: true
trainer:
  max_epochs: 3
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.progress.EpochLines
