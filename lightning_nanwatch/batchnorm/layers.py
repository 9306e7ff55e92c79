"""Makes a model's BatchNorm layers use the whole batch, without replacing them.

Call ``synchronize`` after DDP has wrapped the model, and close its ``Patches`` to undo it. Each
layer runs its own ``forward``, in which calls of ``F.batch_norm`` are redirected. Every rank must therefore call the
same layers in the same order. Not covered: TorchScript modules, and layers that compute statistics some other way.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.batchnorm.synced_statistics import synced_batch_norm
from lightning_nanwatch.compat.distributed import REFUSE_SYNC_BATCH_NORM
from lightning_nanwatch.compat.modules import BatchNorm, NormLayer
from lightning_nanwatch.utils.patches import Patches

# This is kept here and not on the layers, so that a copy of a layer does not count as synchronized.
_SYNCHRONIZED: "WeakSet[nn.Module]" = WeakSet()


def allow_torch_sync_layers() -> AbstractContextManager[Any]:
    """While this is active, DDP accepts a model with ``torch.nn.SyncBatchNorm`` layers on the CPU."""
    return patch.object(DistributedDataParallel, REFUSE_SYNC_BATCH_NORM, lambda *_: None)


def synchronize_torch_layers(module: nn.Module, patches: Patches) -> None:
    """Redirect only the ``torch.nn.SyncBatchNorm`` layers, which otherwise refuse an input on the CPU."""
    _synchronize([layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)], patches, None)


def synchronize(module: nn.Module, patches: Patches, group: "dist.ProcessGroup | None" = None) -> int:
    """Make each BatchNorm layer share its statistics across ``group`` while training, and return how many there are.

    A ``torch.nn.SyncBatchNorm`` with a ``process_group`` of its own keeps it.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, BatchNorm)]
    _synchronize(layers, patches, group)
    return len(layers)


def unsynced_layers(module: nn.Module) -> list[str]:
    """Return the names of the BatchNorm layers that are training on only this rank's share of the batch."""
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, BatchNorm)
        and layer.training
        and not isinstance(layer, nn.SyncBatchNorm)
        and layer not in _SYNCHRONIZED
    ]


def running_statistics(module: nn.Module) -> dict[str, str]:
    """Map the name of each running mean and variance, as in ``named_buffers``, to the name of its norm layer."""
    layers = {name for name, layer in module.named_modules() if isinstance(layer, NormLayer)}
    owners = {}
    for name in dict(module.named_buffers()):
        owner, _, leaf = name.rpartition(".")
        if owner in layers and leaf in ("running_mean", "running_var"):
            owners[name] = owner
    return owners


def _synchronize(layers: Sequence[BatchNorm], patches: Patches, group: "dist.ProcessGroup | None") -> None:
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
        patches.wrap_on_class(nn.SyncBatchNorm, "forward", _plain_forward)  # A subclass's `super()` reaches it too.
    for layer in layers:
        if layer not in _SYNCHRONIZED:
            own_group = layer.process_group if isinstance(layer, nn.SyncBatchNorm) else None
            _redirect(layer, patches, group if own_group is None else own_group)


def _redirect(layer: BatchNorm, patches: Patches, group: "dist.ProcessGroup | None") -> None:
    @torch.compiler.disable
    def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _WholeBatch(group):
            return original(*args, **kwargs)

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return train(original, *args, **kwargs) if layer.training else original(*args, **kwargs)

    patches.wrap(layer, "forward", forward, is_of_model=True)
    _SYNCHRONIZED.add(layer)
    patches.callback(_SYNCHRONIZED.discard, layer)


class _WholeBatch(TorchFunctionMode):
    """Redirects those calls of ``F.batch_norm`` that compute statistics."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training and dist.is_initialized() and dist.get_world_size(self._group) > 1:
            return synced_batch_norm(input, running_mean, running_var, weight, bias, momentum, eps, self._group)
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _plain_forward(original: Callable[..., Tensor], layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Replaces ``nn.SyncBatchNorm.forward`` with plain BatchNorm's, which calls ``F.batch_norm`` on any device."""
    forward = BatchNorm.forward if layer.training and layer in _SYNCHRONIZED else original
    return forward(layer, input)
