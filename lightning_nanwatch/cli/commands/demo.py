"""``nanwatch demo``: ``nanwatch fit`` on the packaged digits config, with quiet output and a closing summary."""

import argparse
import logging
import os
import shlex
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

from lightning_nanwatch.cli.errors import UsageError
from lightning_nanwatch.demo import CONFIGS

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ADVICE = (  # Lightning's tuning hints, and notices between libraries: nothing that a demo's viewer can act on
    ".*does not have many workers",
    ".*GPU available but not used",
    ".*LeafSpec",
)


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="nanwatch demo",
        description="Train a BatchNorm CNN on scikit-learn's digits on 2 ranks, with one corrupt sample.",
        epilog="Takes any option of `nanwatch fit`, such as --nanwatch.on_nonfinite raise.",
        allow_abbrev=False,
    )
    _, overrides = parser.parse_known_args(arguments)
    if find_spec("sklearn") is None:
        raise UsageError('the demo needs scikit-learn. In the project\'s folder, run: pip install ".[demo]"')
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # read as torch is imported, here and in the other rank

    import torch

    from lightning_nanwatch.cli.launch import launch

    _quieten()
    devices = ["--trainer.accelerator", "cuda"] if torch.cuda.device_count() >= 2 else []
    configs = [f"--config={CONFIGS / name}" for name in ("digits.yaml", "cpu_2_ranks.yaml")]
    return launch("fit", [*configs, *devices, *overrides], then=_summarise)


def _quieten() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _ADVICE:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", category=DeprecationWarning)


def _summarise(trainer: "Trainer") -> None:
    folder = trainer.log_dir  # a broadcast, so every rank asks
    if not trainer.is_global_zero:
        return
    if "val_accuracy" in trainer.callback_metrics:
        print(f"\nFinal validation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")
    if folder is not None and trainer.logger is not None:
        print(f"See each rank's curves:    tensorboard --logdir {shlex.quote(folder)}")
