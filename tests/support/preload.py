"""Imported once by the process that ranks fork from."""

import gc
import importlib
import pkgutil
from contextlib import suppress

import lightning.pytorch  # noqa: F401
import numpy as np
import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook
import torch.distributed.optim
import torch.utils.tensorboard

import lightning_nanwatch.checks
import tests.support.models  # noqa: F401
from lightning_nanwatch.reporting.loss_history import LossHistory

for check in pkgutil.iter_modules(lightning_nanwatch.checks.__path__, "lightning_nanwatch.checks."):
    importlib.import_module(check.name)
with suppress(ImportError):
    importlib.import_module("omegaconf")  # Lightning imports it in each run, if it is installed.

torch.set_num_threads(1)

# The first picture loads fonts and codecs, which every run would otherwise do again.
losses = LossHistory()
losses.add(0, np.ones(2))
losses.painter()()

gc.freeze()  # Otherwise each rank's first full collection goes through all of this, and copies its pages.
