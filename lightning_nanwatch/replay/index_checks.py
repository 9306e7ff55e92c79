"""Checks an op's indices before a rerun uses them.

Cutting samples out of a batch can leave indices that point past its end, as the image numbers of detection boxes do.
The CPU raises an error for those, but CUDA trips an assert after which the process cannot use the device again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.compat.local_collectives import UnfaithfulReplayError

_ALONG_DIM = ("gather", "scatter", "index_select", "index_add", "index_copy", "index_fill", "index_reduce")


def _limits(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, float, float]]:
    """Yield each tensor whose values the op's kernel asserts on, with the least and the greatest that it allows."""
    source: Any = given.get("self", given.get("input"))
    if isinstance(indices := given.get("indices"), (list, tuple)):  # These are the forms of `x[i, j]`.
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -source.size(axis), source.size(axis) - 1
            axis += index.ndim if is_mask else 1
    elif name.startswith(_ALONG_DIM) and "index" in given:
        size = source.size(given["dim"]) if source.ndim else 1
        yield given["index"], -size if name == "index_fill" else 0, size - 1
    elif name in ("take", "put"):
        yield given["index"], -source.numel(), source.numel() - 1
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm"):
        yield given["indices"], 0, len(given.get("weight", source)) - 1
        if "offsets" in given:
            yield given["offsets"], 0, given["indices"].numel()
    elif name in ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"):
        target = given["target"]
        yield target[target != given.get("ignore_index", -100)], 0, source.size(min(1, source.ndim - 1)) - 1
    elif name in ("ctc_loss", "cudnn_ctc_loss"):
        yield given["targets"].clamp(min=0), 0, given["log_probs"].size(-1) - 1
    elif name.startswith("max_unpool"):
        yield given["indices"], 0, torch.Size(given["output_size"]).numel() - 1
    elif name == "masked_scatter":
        yield given["mask"].expand_as(source).sum(), 0, given["source"].numel()
    elif name == "repeat_interleave" and given.get("output_size") is not None:
        yield given["repeats"].sum(), given["output_size"], given["output_size"]
    elif name == "binary_cross_entropy":
        yield from ((each, 0, 1) for each in (source, given["target"]))
    elif name == "multinomial":
        yield source, 0, torch.finfo(source.dtype).max
    elif name == "assert_async":
        yield source != 0, 1, 1
    elif "roi_" in name and "backward" not in name and "rois" in given:
        yield given["rois"][:, 0], 0, len(source) - 1


def check_indices(op: Any, given: dict[str, Any], is_cut: bool) -> None:
    """Raise in place of an op that would read out of bounds. ``is_cut`` says that samples were taken from the batch."""
    name = op.overloadpacket.__name__.strip("_")
    if op.namespace != "aten" and "roi_" not in name:
        integers = [each for each in given.values() if isinstance(each, Tensor) and not each.is_floating_point()]
        if is_cut and any(not each.is_cpu for each in integers):
            raise UnfaithfulReplayError(f"{name} may take indices into the batch, which cannot be checked")
        return
    for values, low, high in _limits(name, given):
        if not bool((inside := (values >= low) & (values <= high)).all()):
            raise OutOfRangeError(name, values[~inside].flatten()[0].item(), low, high)


class OutOfRangeError(IndexError):
    def __init__(self, op: str, value: float, low: float, high: float) -> None:
        super().__init__(f"the op {op} got {value}, which is outside {low} to {high}")
