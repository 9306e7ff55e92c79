"""Imported once by the process that ranks fork from."""

import lightning.pytorch  # noqa: F401
import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook
import torch.distributed.optim
import torch.utils.tensorboard

import tests.support.models  # noqa: F401

torch.set_num_threads(1)
