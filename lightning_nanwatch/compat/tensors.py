"""A tensor's bookkeeping, fused ops on lists of tensors, and pytrees."""

from collections.abc import Callable
from operator import attrgetter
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


def fused_norm(tensors: Any, device: torch.device) -> Tensor:
    """The L2 norm of plain tensors, in at least float32. ``get_total_norm`` is slower, and overflows in float16."""
    norms = []
    for (place, dtype), ((group,), _) in torch._C._group_tensors_by_device_and_dtype([tensors], False).items():
        each = torch._foreach_norm(group, 2, dtype=None if dtype in _WIDE else torch.float32)  # type: ignore[arg-type]
        norm = each[0] if len(each) == 1 else torch.linalg.vector_norm(torch.stack(each))
        norms.append(norm if place == device else norm.to(device, non_blocking=True))
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


#: ``torch.save`` gives its file to this function of ``torch.serialization``, before it opens that.
CHECK_SAVED_FILE = "_check_save_filelike"
