"""What an ``nn.Module`` holds, and the base classes of the norm layers."""

from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm

BatchNorm = batchnorm._BatchNorm
NormLayer = batchnorm._NormBase  # This is BatchNorm or InstanceNorm.

#: This method of a module runs its hooks and its ``forward``.
CALL = "_call_impl"
#: This is ``__call__`` as torch defines it.
TORCHS_CALL = nn.Module._wrapped_call_impl
#: ``nn.SyncBatchNorm`` makes its collectives in this file.
SYNC_BATCH_NORM_FILE = "nn/modules/_functions.py"

#: These give the very dicts in which a module keeps its own, including the entries that are None.
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
own_parameters: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")


def replace_own(layer: nn.Module, parameters: dict[str, Tensor | None], buffers: dict[str, Tensor | None]) -> None:
    """Give a module these dicts in place of its own, without running its registration hooks."""
    vars(layer).update(_parameters=parameters, _buffers=buffers)


def has_backward_hooks(layer: nn.Module) -> bool:
    return bool(layer._backward_hooks or layer._backward_pre_hooks)


#: ``Module.to`` reads its arguments with this.
PARSE_TO = torch._C._nn._parse_to
