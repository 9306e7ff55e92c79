"""The ops that a device is tested on, their inputs, and how far a sound device may be from float64.

Inputs are multiples of 1/16 in [-2, 2]. Every tested dtype holds them exactly, and so does TF32. Sums of their
products fit in float32 without rounding, in any order.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nanwatch.doctor import reference

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_NARROW = {"tf32": 2.0**-10, "bf16": 2.0**-7}


@dataclass(frozen=True)
class Op:
    name: str
    run: Callable[..., Tensor]
    reference: Callable[..., list[np.ndarray]]
    shapes: list[tuple[int, ...]]  # The shapes of the inputs, followed by that of the output.
    terms: int  # The number of terms in its longest sum.
    exact: bool = False  # Whether float32 rounds nothing, so that every device gives the same bits.
    narrows: bool = False  # Whether a backend may round its float32 intermediates to TF32 or bfloat16.
    roundings: int = 4  # The number of roundings allowed between input and result.

    def draw(self, generator: np.random.Generator) -> list[np.ndarray]:
        return [generator.integers(-32, 33, shape) / 16 for shape in self.shapes]

    def tolerance(self, dtype: torch.dtype, device: torch.device) -> float:
        """The error allowed in one element, as a share of its own size plus the typical size."""
        rounding = torch.finfo(dtype).eps
        summing = torch.finfo(torch.float32).eps
        if dtype == torch.float32 and self.narrows:
            rounding = max(rounding, _narrowed(device))
        if dtype == torch.float16 and device.type == "cuda" and torch.backends.cuda.matmul.allow_fp16_accumulation:
            summing = rounding / 4
        return self.roundings * (rounding + summing * self.terms**0.5)


def _narrowed(device: torch.device) -> float:
    """The coarsest rounding that the present settings allow inside a float32 op."""
    # torch 2.8 has one setting for all backends.
    if device.type in ("cpu", "cuda") and not hasattr(torch.backends.mkldnn, "matmul"):
        narrowed = {"highest": "tf32" if device.type == "cuda" else "", "high": "tf32", "medium": "bf16"}
        return _NARROW.get(narrowed[torch.get_float32_matmul_precision()], 0.0)
    if device.type == "cuda":  # cuDNN uses TF32 by default.
        return _NARROW["bf16" if torch.backends.cuda.matmul.fp32_precision == "bf16" else "tf32"]
    if device.type != "cpu" or any(f"{name}_DEFAULT_FPMATH_MODE" in os.environ for name in ("ONEDNN", "DNNL")):
        return _NARROW["bf16"]
    return max(_NARROW.get(getattr(torch.backends.mkldnn, op).fp32_precision, 0.0) for op in ("matmul", "conv"))


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True, eps=reference.NORM_EPSILON)


def ops(scale: int) -> list[Op]:
    """List the ops at a ``scale`` from 1 (the short test) to 64. torch's functions are looked up at each call."""
    n = 32 * scale
    channels = 8 * min(scale, 8)
    side = 4 + scale // 2
    image = (4, channels, 2 * side + 1, 2 * side + 1)
    heads = (2, 2, 16 * scale, 16 * min(scale, 4))
    norm_shapes = [image, (channels,), (channels,), image]
    return [
        Op("matmul", lambda a, b: torch.matmul(a, b), reference.matmul, [(n, n)] * 3, n, exact=True),
        Op("linear", lambda *x: F.linear(*x), reference.linear, [(n, n), (n, n), (n,), (n, n)], n, exact=True),
        # The stride rules out Winograd and FFT kernels, whose errors follow no simple bound.
        Op(
            "convolution",
            lambda x, weight: F.conv2d(x, weight, stride=2),
            reference.convolution,
            [image, (channels, channels, 3, 3), (4, channels, side, side)],
            max(9 * channels, 4 * side**2),
            narrows=True,
            roundings=8,
        ),
        Op("batch norm", _batch_norm, reference.batch_norm, norm_shapes, 20 * side**2, roundings=8),
        Op(
            "attention",
            lambda *x: F.scaled_dot_product_attention(*x),
            reference.attention,
            [heads] * 4,
            heads[2],
            narrows=True,
            roundings=16,
        ),
        Op("sum", lambda x: x.sum(1), reference.row_sums, [(n, 4 * n), (n,)], 4 * n, exact=True),
    ]
