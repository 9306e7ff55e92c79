"""Makes a model's BatchNorm layers use the whole batch, without replacing them.

Call ``synchronize`` after DDP has wrapped the model, and close its ``Patches`` to undo it. Each
layer runs its own ``forward``, in which calls of ``F.batch_norm`` are redirected. Every rank must therefore call the
same layers in the same order. Not covered: TorchScript modules, and layers that compute statistics some other way.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.batchnorm.synced_statistics import synced_batch_norm
from lightning_nanwatch.utils.patches import Patches

# This is kept here and not on the layers, so that a copy of a layer does not count as synchronized.
_SYNCHRONIZED: "WeakSet[nn.Module]" = WeakSet()


def allow_torch_sync_layers() -> AbstractContextManager[None]:
    """While this is active, DDP accepts a model with ``torch.nn.SyncBatchNorm`` layers on the CPU."""
    return _swapped(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)


def synchronize_torch_layers(module: nn.Module, patches: Patches) -> None:
    """Redirect only the ``torch.nn.SyncBatchNorm`` layers, which otherwise refuse an input on the CPU."""
    for layer in module.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            _redirect(layer, patches, None)


def synchronize(module: nn.Module, patches: Patches, group: "dist.ProcessGroup | None" = None) -> int:
    """Make each BatchNorm layer share its statistics across ``group`` while training, and return how many there are.

    A ``torch.nn.SyncBatchNorm`` with a ``process_group`` of its own keeps it.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    for layer in layers:
        _redirect(layer, patches, group)
    return len(layers)


def unsynced_layers(module: nn.Module) -> list[str]:
    """Return the names of the BatchNorm layers that are training on only this rank's share of the batch."""
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm)
        and layer.training
        and not isinstance(layer, nn.SyncBatchNorm)
        and layer not in _SYNCHRONIZED
    ]


def running_statistics(module: nn.Module) -> dict[str, str]:
    """Map the name of each running mean and variance, as in ``named_buffers``, to the name of its norm layer."""
    layers = {name for name, layer in module.named_modules() if isinstance(layer, _NormBase)}
    owners = {}
    for name in dict(module.named_buffers()):
        owner, _, leaf = name.rpartition(".")
        if owner in layers and leaf in ("running_mean", "running_var"):
            owners[name] = owner
    return owners


def _redirect(layer: _BatchNorm, patches: Patches, group: "dist.ProcessGroup | None") -> None:
    if layer in _SYNCHRONIZED:
        return
    unsync = None
    if isinstance(layer, nn.SyncBatchNorm):
        unsync = _without_torch_sync(layer)
        group = group if layer.process_group is None else layer.process_group

    @torch.compiler.disable
    def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _WholeBatch(group):
            return unsync(original, *args, **kwargs) if unsync else original(*args, **kwargs)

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


class _FunctionalSyncBatchNorm(nn.SyncBatchNorm):
    """A ``SyncBatchNorm`` with plain BatchNorm's forward, which calls ``F.batch_norm`` and accepts any device."""

    def forward(self, input: Tensor) -> Tensor:
        return _BatchNorm.forward(self, input)


def _without_torch_sync(layer: nn.SyncBatchNorm) -> Callable[..., Any]:
    """Return a wrapper that runs ``layer`` with plain BatchNorm's forward instead of ``nn.SyncBatchNorm.forward``."""
    kind = type(layer)
    if kind.forward is nn.SyncBatchNorm.forward:
        return lambda _, *args, **kwargs: _BatchNorm.forward(layer, *args, **kwargs)

    # During a call the layer has this class, so that a subclass's `super().forward` reaches the plain forward.
    substitute = type(kind.__name__, (kind, _FunctionalSyncBatchNorm), {})

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _swapped(layer, "__class__", substitute):
            return original(*args, **kwargs)

    return call


@contextmanager
def _swapped(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
