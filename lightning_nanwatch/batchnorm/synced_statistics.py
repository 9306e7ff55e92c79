"""Batch normalization over the samples of every rank in a process group.

The forward pass makes one ``dist.all_gather`` of this rank's statistics, and the backward pass makes one
``dist.all_reduce`` of its gradient sums. A rank's input to either is non-finite if its share of the batch is, which
shows where a NaN began. Nothing is kept between calls or read on the host, so every rank makes the same collectives
even if its share is empty.

Passes over the activations use torch's fused kernels on CUDA and plain operations elsewhere. Both use the same
per-channel arithmetic, in float64.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def synced_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: "dist.ProcessGroup | None",
) -> Tensor:
    """``F.batch_norm`` in training mode, as if ``input`` were joined with that of the other ranks in ``group``."""
    if eps <= 0:
        raise ValueError(f"BatchNorm needs a positive eps in training, but got {eps}")
    channels = input.shape[1]
    for each in (running_mean, running_var, weight, bias):
        if each is not None and each.numel() != channels:
            raise ValueError(f"BatchNorm has {each.numel()} channels, but got an input of shape {tuple(input.shape)}")

    input = input.contiguous(memory_format=_layout(input))
    dtype = torch.promote_types(input.dtype, torch.float32)
    weight = input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype).contiguous()
    bias = input.new_zeros(channels, dtype=dtype) if bias is None else bias.to(dtype).contiguous()
    with torch.no_grad():
        mean, var, counts = _merge(_gather(_own_statistics(input.detach(), dtype), group))
        # Fewer than two values have no variance. Raising, as one device does, would need a host sync.
        total = counts.sum()
        rate = (total > 1).double() * momentum
        if running_mean is not None:
            _update_running(running_mean, mean, rate)
        if running_var is not None:
            _update_running(running_var, var * total / (total - 1).clamp(min=1), rate)
        invstd = (var + eps).rsqrt()
    return _Normalize.apply(input, weight, bias, mean.to(dtype), invstd.to(dtype), counts, eps, group)


def _own_statistics(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Return this rank's row: each channel's mean, each channel's biased variance, an overflow flag, and the count."""
    channels = input.shape[1]
    if not input.numel():
        return input.new_zeros(2 * channels + 2, dtype=torch.float64)
    if _fused(input):
        # batch_norm_stats is avoided because it returns 1 / std, in which an overflow looks like a harmless 0.
        mean, var = torch.batch_norm_update_stats(input, None, None, 0.0)
    else:
        rough = input.mean(_axes(input), dtype=dtype)
        centred = input - _per_channel(rough, input)
        rest = centred.mean(_axes(input))
        mean = rough.double() + rest
        var = (centred.square_().mean(_axes(input)) - rest.square()).clamp(min=0)
    # One huge value has a finite mean and no variance, but its square overflows the variance of the whole batch.
    overflow = mean.to(dtype).square().amax(0, keepdim=True)
    count = input.new_full((1,), input.numel() // channels, dtype=torch.float64)
    return torch.cat([mean.double(), var.double(), overflow.double(), count])


def _gather(row: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, row, group=group)
    return torch.stack(rows)


def _merge(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the whole batch's mean and biased variance, and the counts. Using deviations avoids cancellation."""
    means, variances = rows[:, :-2].chunk(2, dim=1)
    counts = rows[:, -1]
    shares = (counts / counts.sum().clamp(min=1)).unsqueeze(1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), counts


def _update_running(running: Tensor, value: Tensor, rate: Tensor) -> None:
    # Writing to .data keeps the version counter, as torch's kernel does. An earlier graph may hold this buffer.
    running.data.copy_(running.double() * (1 - rate) + value * rate)


class _Normalize(torch.autograd.Function):
    """Normalizes with the whole batch's statistics, and differentiates through them.

    The gradients of weight and bias are this rank's part only: DDP reduces them like any other.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        invstd: Tensor,
        counts: Tensor,
        eps: float,
        group: "dist.ProcessGroup | None",
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, invstd, counts)
        ctx.eps = eps
        ctx.group = group
        if _fused(input):
            return torch.batch_norm_elemt(input, weight, bias, mean, invstd, eps)
        centred = input - _per_channel(mean, input)
        return centred.mul_(_per_channel(invstd * weight, input)).add_(_per_channel(bias, input)).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, invstd, counts = ctx.saved_tensors
        grad = grad.contiguous(memory_format=_layout(input))
        axes = _axes(input)
        total = counts.sum().clamp(min=1).to(mean.dtype)
        create_graph = torch.is_grad_enabled()
        if create_graph:  # A second derivative needs the statistics as functions of every rank's input.
            mean = _Sum.apply(input.sum(axes, dtype=mean.dtype), ctx.group) / total
            var = _Sum.apply((input - _per_channel(mean, input)).square().sum(axes), ctx.group) / total
            invstd = (var + ctx.eps).rsqrt()

        fused = _fused(input) and not create_graph
        if fused:
            own_dy, own_dy_x, _, _ = torch.batch_norm_backward_reduce(
                grad, input, mean, invstd, weight, True, False, False
            )
        else:
            centred = input - _per_channel(mean, input)
            own_dy = grad.sum(axes, dtype=mean.dtype)
            own_dy_x = (grad * centred).sum(axes)
        # The all-reduce is made even if this input needs no gradient, because another rank's input may.
        dy, dy_x = _Sum.apply(torch.stack([own_dy, own_dy_x]), ctx.group)

        if not ctx.needs_input_grad[0]:
            grad_input = None
        elif fused:
            grad_input = torch.batch_norm_backward_elemt(grad, input, mean, invstd, weight, dy, dy_x, counts.int())
        else:
            slope = _per_channel(dy_x / total * invstd * invstd, input)
            residual = torch.addcmul(grad - _per_channel(dy / total, input), centred, slope, value=-1)
            grad_input = (residual * _per_channel(invstd * weight, input)).to(input.dtype)
        return grad_input, own_dy_x * invstd, own_dy, None, None, None, None, None


class _Sum(torch.autograd.Function):
    """A sum over ranks, which is its own derivative."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        ctx.group = group
        whole = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None


def _fused(input: Tensor) -> bool:
    return input.is_cuda and input.numel() > 0


def _layout(input: Tensor) -> torch.memory_format:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    if channels_last is not None and not input.is_contiguous() and input.is_contiguous(memory_format=channels_last):
        return channels_last
    return torch.contiguous_format


def _axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _per_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.dim() - 2))
