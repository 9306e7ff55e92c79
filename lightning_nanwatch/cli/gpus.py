"""Compare the GPUs that a config asks for with those that the machine has."""

import os

import torch
from lightning.pytorch.accelerators import MPSAccelerator

from lightning_nanwatch.cli.errors import UsageError


def check_gpus(accelerator: object, devices: object) -> None:
    """Raise ``UsageError`` if these trainer settings need a CUDA device that is not there."""
    present = torch.cuda.device_count()
    wants_cuda = (
        accelerator == "cuda"
        or (accelerator == "gpu" and not MPSAccelerator.is_available())
        or (accelerator == "auto" and present > 0)
    )
    if not wants_cuda or _needed(devices) <= present:
        return
    reason = ""
    if not present and torch.version.cuda is None and torch.version.hip is None:
        reason = f" (torch {torch.__version__} was built without CUDA)"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        reason = f" (CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r})"
    needed = _needed(devices)
    remedy = f"--trainer.devices {present}" if present else "--trainer.accelerator cpu"
    raise UsageError(
        f"trainer.accelerator={accelerator} with trainer.devices={devices} needs {needed} GPU{'s' * (needed > 1)}, "
        f"but this machine has {present or 'none'}{reason}. To run here, pass {remedy}."
    )


def _needed(devices: object) -> int:
    """The fewest GPUs that satisfy ``Trainer(devices=...)``, which is a count or a list of indices.

    >>> [_needed(devices) for devices in (4, "4", [0, 2], "0, 2", -1, "auto")]
    [4, 4, 3, 3, 1, 1]
    """
    if isinstance(devices, str) and "," in devices:
        devices = [int(index) for index in devices.split(",") if index.strip()]
    if isinstance(devices, list):
        return max(devices, default=0) + 1
    return max(int(str(devices)), 1) if str(devices).isdigit() else 1
