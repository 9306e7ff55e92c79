# A detector under nn.DataParallel dies on a 0-dim image_id.
# No fault is injected: scatter cannot split lists of images and of targets. DDP takes the same batches as they are.
seed_everything: 0
model:
  class_path: lightning_nanwatch.demo.detector.Detector
data:
  class_path: lightning_nanwatch.demo.shapes.Boxes
trainer:
  max_epochs: 2
  log_every_n_steps: 1
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_nanwatch.demo.verdict.ScatterPreview
    - class_path: lightning_nanwatch.demo.progress.LossLines
      init_args: {every: 15}
    - class_path: lightning_nanwatch.demo.verdict.Verdict
