"""Measures tensors. The norms run at every step and never wait for the device. The exact checks run after failures."""

import cmath
import math
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import not_

import torch
from torch import Tensor

from lightning_nanwatch.compat.autograd import without_gradients
from lightning_nanwatch.compat.tensors import fused_norms, local_part, wide_dtype

_PLAIN = {Tensor, torch.nn.Parameter}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_ORDINARY = {*_FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}
_readable_kinds: dict[tuple[object, ...], bool] = {}


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in _PLAIN and hasattr(tensor, "to_local")


def is_plain(tensor: Tensor) -> bool:
    """Whether this is a dense tensor of torch's own class and of a usual dtype."""
    if type(tensor) not in _PLAIN:  # Asking a subclass for anything would run the user's code.
        return False
    return tensor.dtype in _ORDINARY and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor holds values that the pack can read. The checks leave out every other tensor."""
    if type(tensor) in _PLAIN and tensor.dtype in _ORDINARY:
        try:
            is_offloaded = not tensor.untyped_storage().nbytes() and tensor.numel() > 0  # A read would crash.
        except RuntimeError:  # A sparse tensor has no storage.
            is_offloaded = False
        return not (is_offloaded or tensor.is_meta)
    return not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)) and is_readable(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether the ops that the checks need work on this kind of tensor. Each unusual kind is tried once.

    They do not work on quantised weights, on float4, or on a subclass that implements only a few ops.
    """
    if type(tensor) in _PLAIN and tensor.dtype in _ORDINARY:
        return True
    kind = (type(tensor), tensor.dtype, tensor.layout, tensor.device.type)
    if kind not in _readable_kinds:
        _readable_kinds[kind] = not tensor.is_quantized and _supports_the_checks(tensor)
    return _readable_kinds[kind]


def _supports_the_checks(tensor: Tensor) -> bool:
    try:
        values = dense(tensor).reshape(-1)[:8].clone()
        values.copy_(values.clone()).view(torch.int8).add(1)
        if is_float(values):
            float(fused_norms([values], values.device)[0])
            bool(values.sum().isfinite() | values.isnan().any() | values.abs().eq(0).all())
    except Exception:
        return False
    return True


def dense(tensor: Tensor) -> Tensor:
    """Return this rank's values as an ordinary tensor, such as a shard's local part or a sparse tensor's entries."""
    tensor = tensor.detach()
    if is_plain(tensor):
        return tensor
    if is_sharded(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()  # Few kernels support float8.
    return tensor


def each_norm(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, list[int]]:
    """Return the L2 norms as a vector, and the place in ``tensors`` that each belongs to.

    The number of ops does not depend on how many tensors there are. One that cannot be read is left out.
    """
    try:
        kinds = set(map(type, tensors))
        if not kinds <= _PLAIN:
            tensors = [local_part(each) if type(each).__name__ == "DTensor" else each for each in tensors]
            kinds = set(map(type, tensors))
        if tensors and kinds <= _PLAIN:
            return without_gradients(fused_norms, tensors, device)
    except RuntimeError:  # Sparse and float8 tensors end up here. They are too rare to test each tensor for.
        pass
    readable = [place for place, tensor in enumerate(tensors) if has_values(tensor)]
    if not readable:
        return torch.zeros(0, dtype=torch.float32, device=device), []
    norms, places = fused_norms([dense(tensors[place]) for place in readable], device)
    return norms, [readable[place] for place in places]


def total_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The L2 norm of all the tensors together.

    It is NaN or Inf if any element is. It also overflows for elements above 1e19, so a non-finite norm must be
    confirmed by an exact check.
    """
    return torch.linalg.vector_norm(each_norm(tensors, device)[0])


def norm_of(tensor: Tensor, device: torch.device) -> Tensor:
    """The same for one tensor, which takes one op if it is plain."""
    if not is_plain(tensor):
        return total_norm([tensor], device)
    values = tensor.detach() if tensor.requires_grad else tensor
    norm = torch.linalg.vector_norm(values, dtype=wide_dtype(tensor.dtype))
    return norm if norm.device == device else norm.to(device, non_blocking=True)


def as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def with_lenient(norm: Tensor, lenient: Sequence[Tensor]) -> Tensor:
    """Add to a norm so that it is NaN if one of these tensors holds a NaN. They may hold infinities."""
    return norm + total_norm(lenient, norm.device).nan_to_num(math.nan, 0.0) if lenient else norm


def nonfinite_kind(tensor: Tensor) -> str | None:
    """Return the first of ``"NaN"``, ``"Inf"`` and ``"-Inf"`` that occurs, or None. This waits for the device."""
    if not (is_float(tensor) and has_values(tensor)):
        return None
    values = dense(tensor)
    if cmath.isfinite(values.sum().item()):
        return None
    if values.isnan().any():
        return "NaN"
    if values.isfinite().all():
        return None
    return "Inf" if values.is_complex() or values.isposinf().any() else "-Inf"


def is_mask(tensor: Tensor) -> bool:
    """Whether this is an additive mask, which holds only zeros and -Inf. This waits for the device."""
    values = dense(tensor)
    return bool((values.eq(0) | values.eq(-math.inf)).all())


def suspects(named: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor]:
    """The tensors whose norm is not finite, which takes only one host sync to find out."""
    floats = [(name, each) for name, each in named if each is not None and is_float(each) and has_values(each)]
    tensors = [each for _, each in floats]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    try:
        norms, places = each_norm(tensors, device)
        are_finite = norms.isfinite().tolist() if places else []
    except Exception:  # The caller's exact check works without the norms.
        return dict(floats)
    return dict(floats[place] for place in sorted(compress(places, map(not_, are_finite))))


def nonfinite_kinds(named: Iterable[tuple[str, Tensor | None]], lenient: Iterable[str] = ()) -> dict[str, str]:
    """The kind of non-finite value in each tensor that has one. Those named in ``lenient`` may hold infinities."""
    found = {name: nonfinite_kind(tensor) for name, tensor in suspects(named).items()}
    allowed = set(lenient)
    return {name: kind for name, kind in found.items() if kind and (kind == "NaN" or name not in allowed)}


def write_back(tensor: Tensor, values: Tensor) -> None:
    """Set a tensor's values without autograd noticing, in place unless it was resized or is an expanded view."""
    if tensor.layout == torch.strided and tensor.shape == values.shape and 0 not in tensor.stride():
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)
