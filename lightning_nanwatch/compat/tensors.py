"""A tensor's bookkeeping, fused ops on lists of tensors, and pytrees."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)

#: This counts the writes to a tensor and its views.
version_of: Callable[[Tensor], int] = attrgetter("_version")
#: This is the tensor of which one is a view.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
#: These are the indices of a sparse tensor, even one that is not coalesced.
indices_of: Callable[[Tensor], Tensor] = methodcaller("_indices")
#: This is a rank's part of a ``DTensor``. Its public way takes as long as a small op does a hundred times.
local_part: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")


def storage_key(tensor: Tensor) -> int | None:
    """A key that a tensor shares with its views, or None for a layout without plain storage."""
    if tensor.is_sparse:
        tensor = tensor._values()
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided and not tensor.is_nested else None


def sharded_like(dtensor: Any) -> Callable[[Tensor], Tensor]:
    """Return a function that makes a ``DTensor`` with this one's layout from a rank's shard."""
    kind = type(dtensor)
    spec = dtensor._spec
    return lambda shard: kind(shard, spec, requires_grad=False)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def wide_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """The dtype in which to take a norm, or None for a tensor's own. A norm overflows in float16."""
    return None if dtype in _WIDE else torch.float32


def fused_norms(tensors: Any, device: torch.device) -> tuple[Tensor, list[int]]:
    """The L2 norms of plain tensors as one vector, and the place in ``tensors`` that each belongs to."""
    parts = []
    places: list[int] = []
    for (place, dtype), ((group,), indices) in torch._C._group_tensors_by_device_and_dtype([tensors], True).items():
        norms = torch.stack(torch._foreach_norm(group, 2, dtype=wide_dtype(dtype)))  # type: ignore[arg-type]
        parts.append(norms if place == device else norms.to(device, non_blocking=True))
        places += indices
    return parts[0] if len(parts) == 1 else torch.cat(parts), places


#: ``torch.save`` gives its file to this function of ``torch.serialization``, before it opens that.
CHECK_SAVED_FILE = "_check_save_filelike"
