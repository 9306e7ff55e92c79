"""The usual ways in which finite numbers give a NaN, each with its remedy."""

import torch
from torch import Tensor

from lightning_nanwatch.replay.replay_mode import Op
from lightning_nanwatch.utils.tensors import dense

_ROOTS = {"sqrt", "rsqrt", "pow", "norm", "linalg_vector_norm", "hypot", "cdist", "euclidean_dist"}
_SPREADS = {"std", "var", "std_mean", "var_mean"}


def is_softmax(name: str) -> bool:
    return "softmax" in name or "attention" in name or name == "logsumexp"


def _first_values(tensor: Tensor) -> Tensor:
    """A very large input, such as a frozen weight, is judged by its first 4 million values, which bounds the memory."""
    values = dense(tensor)
    return (values[: 1 + (1 << 22) * len(values) // values.numel()] if values.numel() > 1 << 22 else values).flatten()


def describe(tensor: Tensor) -> str:
    """Summarise a tensor's dtype, shape and range.

    >>> describe(torch.tensor([0.0, 2.0, float("-inf")]))
    'float32[3] from 0 to 2, 1 zero, 1 not finite'
    """
    values = _first_values(tensor)
    values = values.abs() if values.is_complex() else values
    finite = values[values.isfinite()]
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if len(finite):
        low = float(finite.min())
        high = float(finite.max())
        text += f" equal to {low:.3g}" if low == high else f" from {low:.3g} to {high:.3g}"
        text += f", {zeros} zero" if low != high and (zeros := int(finite.eq(0).sum())) else ""
    return text + (f", {len(values) - len(finite)} not finite" if len(finite) < len(values) else "")


def explain(op: Op, name: str) -> tuple[str, str] | None:
    """Say what went wrong in the op called ``name``, or in its derivative, and what to do about it."""
    inputs = [_first_values(tensor) for tensor in op.inputs if not tensor.is_complex()]
    has_zero = [bool(tensor.eq(0).any()) for tensor in inputs]
    negative = bool(inputs) and bool(inputs[0].lt(0).any())
    backward = op.backward_of is not None
    if (is_softmax(name) or name == "sub") and any(tensor.isneginf().any() for tensor in inputs):
        return "a row in which every position is masked", "leave one key unmasked in each row, or drop empty sequences"
    if name in _SPREADS and not backward and inputs and inputs[0].numel() <= op.outputs[0].numel():
        return f"the {name} of one value", "pass correction=0, or set drop_last=True"
    if name == "pow" and not backward and op.scalars and float(op.scalars[-1]).is_integer():
        name = "reciprocal" if op.scalars[-1] < 0 and any(has_zero) else "power"
    if name in _ROOTS | _SPREADS and any(has_zero) and (backward or name == "rsqrt"):
        return "a root at 0, where its derivative is infinite", "keep the argument of the root above 0 with an epsilon"
    if name in ("sqrt", "rsqrt", "pow") and negative and not backward:
        return "a root of a negative number", "clamp the argument of the root to a small positive minimum"
    if name.startswith("log") and "sum" not in name and not is_softmax(name) and (negative or any(has_zero)):
        return "the log of 0 or less", "clamp the argument of the log, or use log_softmax or a with-logits loss"
    if name in ("acos", "asin", "atanh", "acosh"):
        return f"{name} at or beyond the edge of its domain", "clamp the argument to just inside the domain"
    has_denominator = len(inputs) > 1 or name == "reciprocal"
    by_zero = 0 in op.scalars or (has_denominator and any(has_zero[-1:]))
    if name in ("div", "reciprocal") and by_zero:
        remedy = "keep the denominator above 0, as in mask.sum().clamp(min=1)"
        return "a division by zero, such as 0/0 over an empty mask", remedy
    if (name == "mean" and inputs and not inputs[0].numel()) or "nll_loss" in name:
        return "a mean over no items", "sum, and divide by a count that is clamped to at least 1"
    if op.outputs[0].dtype == torch.float16 and all(tensor.isfinite().all() for tensor in inputs):
        return "a result beyond float16's 65504", "use bf16-mixed, or run this layer in float32"
    if "batch_norm" in name:
        return "values so large that their variance overflows", "normalise or clip the inputs"
    if name == "power":
        return "values so large that their power overflows", "normalise or clip the inputs"
    if name == "exp":
        return "an exponential that overflows", "subtract the maximum first, or use logsumexp"
    if name == "mul" and any(has_zero) and any(tensor.isinf().any() for tensor in inputs):
        return "0 times infinity", "mask with masked_fill before the product, and not by multiplying"
    return None
