"""Resident memory over a long run on one device: ``python -m benchmarks.memory [--steps N] [--bare]``."""

import argparse
import logging
import tempfile
import warnings
from itertools import cycle
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.models import Classifier, batches, network
from lightning_nanwatch import NanWatch


class Resident(Callback):
    def __init__(self, steps: int) -> None:
        self.at = {steps // 20, steps // 2, steps}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in self.at:
            print(f"step {trainer.global_step}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--bare", action="store_true", help="without NanWatch")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [Resident(options.steps), *([] if options.bare else [NanWatch()])]
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = Trainer(devices=1, max_steps=options.steps, callbacks=callbacks, default_root_dir=folder, **quiet)
        trainer.fit(Classifier(network("mlp")), cycle(batches("mlp", 256)))


if __name__ == "__main__":
    main()
