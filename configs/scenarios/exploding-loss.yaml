# A detector's loss reaches the millions, then NaN, and the job claims success.
# Stand-in: the learning rate warms up to far too high a value.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.detector.Detector
  init_args:
    learning_rate: 3.0
data:
  class_path: lightning_nanwatch.demo.shapes.Boxes
trainer:
  max_epochs: 3
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 1}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
