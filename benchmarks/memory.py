"""Resident memory over a long run on one device: ``python -m benchmarks.memory [--steps N] [--scale S] [--bare]``."""

import argparse
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.models import build
from lightning_nanwatch import NanWatch


class Resident(Callback):
    def __init__(self, steps: int) -> None:
        self.at = {steps // 20, steps // 2, steps}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in self.at:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"step {trainer.global_step}: {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--scale", type=float, default=0.1, help="multiplies the MLP's parameters")
    parser.add_argument("--bare", action="store_true", help="without NanWatch")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    model, data, _ = build("mlp", options.scale)

    def stream() -> Iterator[list[torch.Tensor]]:
        while True:
            yield from map(list, zip(*(each.split(32) for each in data), strict=True))

    print(f"{sum(each.nbytes for each in model.parameters()) / 2**20:.2f} MiB of weights")
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [Resident(options.steps), *([] if options.bare else [NanWatch()])]
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = Trainer(devices=1, max_steps=options.steps, callbacks=callbacks, default_root_dir=folder, **quiet)
        trainer.fit(model, stream())


if __name__ == "__main__":
    main()
