"""Keep each run's resolved config beside its logs."""

import os

import fsspec
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_nanwatch.adapters.lightning.step_function import SAVED_CONFIG


class SaveConfig(SaveConfigCallback):
    """Writes ``config.yaml`` over an earlier run's, but never over a file that this run was started from.

    Only the TensorBoard and CSV loggers give a run a folder of its own. Otherwise the log folder is often the
    user's project, where ``config.yaml`` is theirs, or another logger's store. So the copy then goes to
    ``nanwatch/config.yaml`` under ``default_root_dir``.
    """

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir  # This is a broadcast, so every rank must read it.
        if not trainer.is_global_zero:
            return
        if folder is None or not isinstance(trainer.logger, TensorBoardLogger | CSVLogger):
            folder = os.path.join(trainer.default_root_dir, "nanwatch")
        path = os.path.join(folder, self.config_filename)
        sources = {os.path.realpath(source.absolute) for source in self.config.get("config") or () if source}
        if os.path.realpath(path) in sources:
            path = os.path.join(folder, "config.rerun.yaml")
        text = self.parser.dump(self.config, skip_none=False)
        try:
            with fsspec.open(path, "w", encoding="utf-8") as file:
                file.write(text)
            setattr(self, SAVED_CONFIG, None if "://" in path else os.path.abspath(path))
        except OSError as error:
            rank_zero_warn(f"The config was not saved to {path}: {error}")
