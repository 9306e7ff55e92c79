# MoCo goes NaN at a different step in each run.
# Stand-in: one layer's output is NaN once, on rank 1, and the gather carries it into every rank's queue.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.moco.MoCo
data:
  class_path: lightning_nanwatch.demo.data.Digits
nanwatch:
  on_nonfinite: skip
  watch_layers: true  # without it, BatchNorm's statistics bracket the layer
trainer:
  max_epochs: 1
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.faults.NanLayer
      init_args: {layer: key_encoder.down.conv, rank: 1, step: 17, once: true}
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 10}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
