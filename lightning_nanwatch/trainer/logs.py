"""What a ``Trainer`` logs, and where and when it writes it."""

import os
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanwatch.engine.loop import LogListener
from lightning_nanwatch.trainer.data import evaluation_loop
from lightning_nanwatch.utils.patches import Patches


class TrainerLogging:
    """Implements ``Logging``. Creating it is collective, because Lightning broadcasts the log folder."""

    def __init__(self, trainer: Trainer, patches: Patches, own_folder: bool) -> None:
        self._trainer, self._patches = trainer, patches
        self.folder = str(trainer.log_dir or trainer.default_root_dir)
        if own_folder:
            self.folder = os.path.join(self.folder, f"process_{trainer.global_rank}")
        self.is_on = not (trainer.fast_dev_run or trainer.predicting)  # type: ignore[attr-defined]

    def step(self) -> int:
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped

    def is_due(self) -> bool:
        every = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        return every > 0 and (self.step() + 1) % every == 0

    def listen(self, listener: LogListener, in_training: bool) -> None:
        @torch.compiler.disable
        def log(original: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
            listener(name, value, options.get("batch_size"))
            original(hook, name, value, **options)

        if (loop := self._trainer.fit_loop.epoch_loop if in_training else evaluation_loop(self._trainer)) is not None:
            self._patches.wrap(loop._results, "log", log)

    def results(self) -> dict[str, Tensor]:
        results = self._trainer._logger_connector._callback_metrics  # The public property may sync the ranks.
        return {name: value for name, value in results.items() if isinstance(value, Tensor)}
