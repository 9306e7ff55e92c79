"""Imported once by the process that ranks fork from."""

import gc
import importlib
import pkgutil
from contextlib import suppress

import lightning.pytorch  # noqa: F401
import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook
import torch.distributed.optim
import torch.utils.tensorboard

import lightning_nanwatch.checks
import lightning_nanwatch.reporting.drawing.heat_maps
import tests.support.models  # noqa: F401

for check in pkgutil.iter_modules(lightning_nanwatch.checks.__path__, "lightning_nanwatch.checks."):
    importlib.import_module(check.name)
with suppress(ImportError):
    importlib.import_module("omegaconf")  # Lightning imports it in each run, if it is installed.

torch.set_num_threads(1)
gc.freeze()  # Otherwise each rank's first full collection goes through all of this, and copies its pages.
