"""Kernels that torch has only for CUDA: those of synced BatchNorm, and memory-efficient attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.standin.device import as_device, as_host, aten, library


def kernel(function):
    def run(*args):
        return tree_map_only(Tensor, as_device, function(*tree_map_only(Tensor, as_host, args)))

    library.impl(function.__name__, run, "PrivateUse1")
    return function


def by_channel(x):
    """The values with the channels last, in at least float32, so that a vector of channels broadcasts."""
    return x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))


def channel_sums(values):
    return values.flatten(0, -2).sum(0)


@kernel
def batch_norm_update_stats(x, *_):
    values = by_channel(x).flatten(0, -2)
    return values.mean(0), values.var(0, correction=0)


@kernel
def batch_norm_stats(x, eps):
    mean, variance = batch_norm_update_stats(x)
    return mean, torch.rsqrt(variance + eps)


@kernel
def batch_norm_gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (1 / inverse_stds.square() - eps + (means - mean).square()) / total
    if running_mean is not None:
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (variance * total / (total - 1) - running_var)
    return mean, torch.rsqrt(variance + eps)


@kernel
def batch_norm_elemt(x, weight, bias, mean, inverse_std, eps):
    return ((by_channel(x) - mean) * inverse_std * weight + bias).movedim(-1, 1).to(x.dtype)


@kernel
def batch_norm_backward_reduce(gradient, x, mean, inverse_std, *_):
    plain, centred = channel_sums(by_channel(gradient)), channel_sums(by_channel(gradient) * (by_channel(x) - mean))
    return plain, centred, centred * inverse_std, plain.clone()


@kernel
def batch_norm_backward_elemt(gradient, x, mean, inverse_std, weight, plain, centred, counts):
    assert (counts.dtype, gradient.dtype, mean.dtype) == (torch.int32, x.dtype, by_channel(x).dtype), "as CUDA demands"
    through_statistics = (plain + (by_channel(x) - mean) * inverse_std.square() * centred) / counts.sum()
    return ((by_channel(gradient) - through_statistics) * inverse_std * weight).movedim(-1, 1).to(x.dtype)


@kernel
def _scaled_dot_product_efficient_attention(query, key, value, *_):
    """CUDA pads the log-sum-exp with Inf to a multiple of 32."""
    output, log_sum_exp = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    return output, F.pad(log_sum_exp, (0, -query.size(2) % 32), value=torch.inf), torch.tensor(0), torch.tensor(0)


@kernel
def _scaled_dot_product_efficient_attention_backward(gradient, query, key, value, bias, output, log_sum_exp, *_):
    unpadded = log_sum_exp[..., : query.size(2)].contiguous()
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *backward(gradient, query, key, value, output, unpadded, 0.0, False), None
