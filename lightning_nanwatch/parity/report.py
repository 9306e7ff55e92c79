"""Compares a step on one device with the same step on N ranks, and explains the difference."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.parity.measured_step import Measured
from lightning_nanwatch.records.incident import module_of
from lightning_nanwatch.utils.batches import tensors_of

_EXPLANATIONS = {
    "batchnorm": (
        "{module} is a BatchNorm layer, and each rank normalises by the statistics of its own share",
        "pass sync_batchnorm=True, and train with the SyncBatchNorm callback",
    ),
    "mixed_samples": (
        "the output of {module} for a sample depends on the rest of its batch, or on the rank",
        "look for a statistic over the batch axis in that module or just ahead of it",
    ),
    "summed_loss": (
        "the gradient is 1/{n} of one device's: the loss is a sum over the batch, or is divided by the world size, "
        "and DDP then averages over the ranks",
        "use a plain mean, or multiply a summed loss by the world size",
    ),
    "scaled_loss": (
        "the gradient is {n} times one device's, as when a mean loss is scaled by the world size",
        "remove that factor: DDP's average of mean losses is already the mean over the global batch",
    ),
    "gather": (
        "the loss agrees and the step gathers across ranks, but the gather loses gradient on the way back",
        "use self.all_gather(..., sync_grads=True) or torch.distributed.nn.all_gather",
    ),
    "unequal_split": (
        "the split is unequal, and DDP gives each rank's mean the same weight",
        "use a batch that divides by {n}, or weight each rank's loss by its share of the samples",
    ),
    "token_counts": (
        "each rank takes a mean over unequal token counts ({counts}), and DDP gives these means the same weight",
        "sum the loss, and divide it by the mean count over all ranks",
    ),
    "unknown": (
        "unknown: no known signature fits",
        "look for a loss that couples samples (in-batch negatives, Dice) or is a mean over unequal token counts",
    ),
}


class ParityError(RuntimeError):
    """The comparison could not be made: the step threw, hung, or gave no finite gradient."""


@dataclass(frozen=True)
class ParityReport:
    """The result of ``check_parity``. The page ``docs/commands.md`` describes each field.

    ``ok`` says whether the gradients agree to within rounding, and ``message`` explains any difference.
    """

    ok: bool
    gradient_ratio: float
    gradient_error: float
    module: str | None
    cause: str | None
    single_loss: float
    rank_losses: tuple[float, ...]
    split: tuple[int, ...]
    message: str = ""

    @property
    def parallel_loss(self) -> float:
        return fmean(self.rank_losses)

    def __str__(self) -> str:
        return self.message


def compare(whole: Measured, ranks: list[Measured], shares: list[Any], sizes: list[int]) -> ParityReport:
    single_loss = _checked_loss(whole, "on one device")
    losses = tuple(_checked_loss(each, f"on rank {rank}") for rank, each in enumerate(ranks))
    one = whole.gradients
    many = ranks[0].gradients
    zero = torch.zeros(())
    pairs = {name: (one.get(name, zero), many.get(name, zero)) for name in one | many}
    norm, parallel_norm = (math.hypot(*map(_norm, each.values())) for each in (one, many))
    if not math.isfinite(parallel_norm):
        raise ParityError("The averaged gradient is NaN or Inf, though one device's is finite. NanWatch can trace it.")
    if norm == parallel_norm == 0:
        raise ParityError("Every gradient is zero or missing on this batch, so there is nothing to compare.")
    tolerance = max(1e-3, 4 * whole.epsilon)

    def differing(scale: float) -> tuple[float, list[str]]:
        errors = {name: _norm(b - scale * a) for name, (a, b) in pairs.items()}
        total = math.hypot(*errors.values()) / (scale * norm or parallel_norm or 1)
        # Test each parameter too, since a small one barely moves the total. The floor allows for rounding errors.
        own, floor = (10, norm / 10) if total <= tolerance else (1, norm / len(pairs))
        return total, [n for n, e in errors.items() if e > tolerance * scale * max(own * _norm(pairs[n][0]), floor)]

    ratio = parallel_norm / norm if norm else math.inf
    error, names = differing(1.0)
    ok = error <= tolerance and not names
    report = ParityReport(ok, ratio, error, None, None, single_loss, losses, tuple(sizes))
    rows = {}
    counts = ""
    if not ok:
        uniform = 0 < ratio < math.inf and differing(ratio)[0] <= tolerance and abs(ratio - 1) > tolerance
        if (module := _first_activation(whole, ranks, tolerance)) is not None:
            cause = "batchnorm" if module in ranks[0].unsynced else "mixed_samples"
            rows["Module"] = f"{module} is the first whose output differs"
        else:
            cause, counts = _signature(report, uniform, ranks[0].gathered, shares, tolerance)
            if names and not uniform and (module := module_of(names[-1])):
                rows["Module"] = f"no output differs; from the last module back, {module}'s gradient is the first"
        report = replace(report, module=module, cause=cause)
        for label, text in zip(("Cause", "Next"), _EXPLANATIONS[cause], strict=True):
            rows[label] = text.format(module=module, n=len(ranks), counts=counts)
        if whole.uncontrolled:
            rows["Caution"] = f"randomness from {', '.join(sorted(whole.uncontrolled))} is still in the comparison"
    return replace(report, message=_message(report, rows))


def _norm(tensor: Tensor) -> float:
    return float(tensor.abs().double().norm())


def _checked_loss(step: Measured, where: str) -> float:
    if step.loss is None:
        raise ParityError(f"training_step gave no loss {where}: it must return one, or call manual_backward.")
    broken = where == "on one device" and not all(each.isfinite().all() for each in step.gradients.values())
    if broken or not math.isfinite(step.loss):
        raise ParityError(
            f"The {'gradient' if math.isfinite(step.loss) else 'loss'} is NaN or Inf {where}. NanWatch can trace it."
        )
    return step.loss


def _first_activation(whole: Measured, ranks: list[Measured], tolerance: float) -> str | None:
    """Name the first module whose output differs. Values are sorted, so the batch axis may be anywhere."""
    for key, expected in whole.activations.items():
        parts = [rank.activations[key].flatten() for rank in ranks if key in rank.activations]
        if len(parts) < len(ranks):
            continue
        if sum(map(len, parts)) == expected.numel():
            parts = [torch.cat(parts)]
        elif any(len(part) != expected.numel() for part in parts):
            continue
        wanted, *found = (each.flatten().nan_to_num(0, 0, 0).sort().values for each in (expected, *parts))
        if any(_norm(each - wanted) > tolerance / 5 * _norm(wanted) + 1e-6 for each in found):
            return key[0]
    return None


def _signature(
    report: ParityReport, uniform: bool, gathered: bool, shares: list[Any], tolerance: float
) -> tuple[str, str]:
    n = len(report.split)
    losses = report.rank_losses

    def gives_loss(value: float) -> bool:
        return math.isclose(value, report.single_loss, rel_tol=tolerance / 200)

    def weighted_by(weights: Sequence[float]) -> bool:
        mean = sum(w * loss for w, loss in zip(weights, losses, strict=True)) / (sum(weights) or math.nan)
        return len(set(weights)) > 1 and gives_loss(mean)

    if uniform and math.isclose(report.gradient_ratio, n, rel_tol=10 * tolerance):
        return "scaled_loss", ""
    if gathered and gives_loss(report.parallel_loss):
        return "gather", ""
    if uniform and math.isclose(report.gradient_ratio, 1 / n, rel_tol=10 * tolerance) and gives_loss(sum(losses)):
        return "summed_loss", ""
    if weighted_by(report.split):
        return "unequal_split", ""
    padding = _padding_values(shares)
    for counts in zip(*(_counts(share, padding) for share in shares), strict=False):
        if weighted_by([count for _, count in counts]):
            return "token_counts", f"{', '.join(f'{count:g}' for _, count in counts)} in batch{counts[0][0]}"
    return "unknown", ""


def _padding_values(shares: list[Any]) -> dict[str, int]:
    """Guess each integer tensor's padding value, as the value that most of its sequences end with."""
    ends: dict[str, Counter[int]] = defaultdict(Counter)
    for path, tensor in (each for share in shares for each in tensors_of(share)):
        if tensor.dtype in (torch.int32, torch.int64) and tensor.layout == torch.strided and not tensor.is_nested:
            ends[path].update(tensor[..., -1:].flatten().tolist() if tensor.ndim > 1 else tensor.flatten().tolist())
    return {path: counts.most_common(1)[0][0] for path, counts in ends.items() if counts}


def _counts(share: Any, padding: dict[str, int]) -> Iterator[tuple[str, float]]:
    """Yield the counts that a mean might divide by: labels that are not ignored or padding, mask sums and lengths."""
    for path, tensor in tensors_of(share):
        if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex()):
            for part in (tensor, tensor[:, 1:]) if tensor.ndim > 1 else (tensor,):
                values = part.detach().cpu().double()
                unpadded = [values != pad for pad in (0, 255, padding.get(path, 0))]
                for kept in (values >= 0, *unpadded, values == 0, values.isfinite(), values):
                    yield path, float(kept.sum())


def _message(report: ParityReport, explanation: dict[str, str]) -> str:
    n = len(report.split)
    rows = {
        "Batch": f"{sum(report.split)} samples, split {' + '.join(map(str, report.split))}",
        "Loss": f"{report.single_loss:.6g} on one device, {report.parallel_loss:.6g} averaged over the ranks",
        "Gradient": f"ratio {report.gradient_ratio:.4f} ({n} devices over one), error {report.gradient_error:.2g}",
    } | explanation
    lines = [f"NanWatch parity: {n} devices {'match' if report.ok else 'differ from'} one device on this batch.", ""]
    for label, text in rows.items():
        lines += textwrap.wrap(text, 108, initial_indent=f"  {label:<10}", subsequent_indent=" " * 12)
    return "\n".join(lines)
