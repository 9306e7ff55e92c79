"""Compares the loss and the gradients of a step on one device with those of the same step on N ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.parity.differences import Cause, Difference, ParityError, ratio_of
from lightning_nanwatch.parity.measured import Measured
from lightning_nanwatch.records.incident import module_of
from lightning_nanwatch.utils.batches import tensors_of


@dataclass(frozen=True)
class Verdict:
    """It has no ``causes`` if the gradients agree."""

    ratio: float
    error: float
    single_loss: float
    rank_losses: tuple[float, ...]
    tolerance: float
    causes: tuple[Cause, ...] = ()
    module: str | None = None
    is_in_output: bool = False  # The module's output differs, and not just its gradient.

    @property
    def loss_ratio(self) -> float:
        return ratio_of(fmean(self.rank_losses), self.single_loss)

    def differences(self) -> list[Difference]:
        """A loss that differs while its gradients agree changes nothing that is learned, and is left out."""
        found = [Difference("gradient", self.module, self.ratio, self.error, each) for each in self.causes]
        if found and abs(self.loss_ratio - 1) > self.tolerance / 10:
            found.insert(0, Difference("loss", self.module, self.loss_ratio, abs(self.loss_ratio - 1), self.causes[0]))
        return found


def tolerance_of(step: Measured) -> float:
    return max(1e-3, 4 * step.epsilon)


def norm(tensor: Tensor) -> float:
    return float(tensor.abs().double().norm())


class Pairs:
    """The same named tensors on one device and on N. A missing one counts as zero."""

    def __init__(self, one: Mapping[str, Tensor], many: Mapping[str, Tensor]) -> None:
        zero = torch.zeros(())
        self._pairs = {name: (one.get(name, zero), many.get(name, zero)) for name in {**one, **many}}
        self.size, self.parallel_size = (math.hypot(*map(norm, each.values())) for each in (one, many))
        self.ratio = ratio_of(self.parallel_size, self.size)

    def differing(self, tolerance: float, scale: float = 1.0) -> tuple[float, list[str]]:
        """The error over all tensors, once one device's are scaled, and the names of those that differ."""
        errors = {name: norm(b - scale * a) for name, (a, b) in self._pairs.items()}
        total = math.hypot(*errors.values()) / (scale * self.size or self.parallel_size or 1)
        # Test each tensor too, since a small one barely moves the total. The floor allows for rounding errors.
        own, floor = (10, self.size / 10) if total <= tolerance else (1, self.size / len(errors))
        limits = {name: tolerance * scale * max(own * norm(a), floor) for name, (a, _) in self._pairs.items()}
        return total, [name for name, error in errors.items() if error > limits[name]]


def judge_step(whole: Measured, ranks: list[Measured], shares: list[Any], sizes: list[int]) -> Verdict:
    """``shares`` are the ranks' batches for the step's first backward pass, if they are known."""
    single_loss = _checked_loss(whole, "on one device")
    losses = tuple(_checked_loss(each, f"on rank {rank}") for rank, each in enumerate(ranks))
    pairs = Pairs(whole.gradients, ranks[0].gradients)
    if not math.isfinite(pairs.parallel_size):
        raise ParityError("The averaged gradient is NaN or Inf, though one device's is finite. NanWatch can trace it.")
    tolerance = tolerance_of(whole)
    error, names = pairs.differing(tolerance)
    verdict = Verdict(pairs.ratio, error, single_loss, losses, tolerance)
    n = len(ranks)
    if apart := _not_averaged(ranks):
        return replace(verdict, module=module_of(apart), causes=(Cause.of("not_averaged", n, module_of(apart)),))
    if error <= tolerance and not names:
        return verdict
    if (module := _first_activation(whole, ranks, tolerance)) is not None:
        cause = "batchnorm" if module in ranks[0].unsynced else "mixed_samples"
        return replace(verdict, module=module, is_in_output=True, causes=(Cause.of(cause, n, module),))
    is_factor = 0 < pairs.ratio < math.inf and pairs.differing(tolerance, pairs.ratio)[0] <= tolerance
    is_factor = is_factor and abs(pairs.ratio - 1) > tolerance
    causes = _signatures(verdict, is_factor, ranks) or _weighting(tolerance, whole, ranks, shares, sizes)
    module = module_of(names[-1]) if names and not is_factor else None
    return replace(verdict, module=module or None, causes=tuple(causes or [Cause.of("unknown", n)]))


def _not_averaged(ranks: list[Measured]) -> str | None:
    first = ranks[0].norms
    apart = (
        name for name in first for each in ranks if not math.isclose(each.norms.get(name, 0), first[name], rel_tol=1e-4)
    )
    return next(apart, None)


def _checked_loss(step: Measured, where: str) -> float:
    if step.loss is None:
        raise ParityError(f"The step gave no loss {where}. A training_step must return one, or call manual_backward.")
    broken = where == "on one device" and not all(each.isfinite().all() for each in step.gradients.values())
    if broken or not math.isfinite(step.loss):
        raise ParityError(
            f"The {'gradient' if math.isfinite(step.loss) else 'loss'} is NaN or Inf {where}. NanWatch can trace it."
        )
    return step.loss


def _is_loss(value: float, loss: float, tolerance: float) -> bool:
    return math.isclose(value, loss, rel_tol=tolerance / 200)


def _signatures(verdict: Verdict, is_factor: bool, ranks: list[Measured]) -> list[Cause]:
    n = len(ranks)

    def has_loss(factor: float) -> bool:
        return _is_loss(fmean(verdict.rank_losses), factor * verdict.single_loss, verdict.tolerance)

    def has_factor(factor: float) -> bool:
        return is_factor and math.isclose(verdict.ratio, factor, rel_tol=10 * verdict.tolerance)

    if has_factor(n):
        return [Cause.of("scaled_loss", n)]
    if has_factor(1 / n) and has_loss(1 / n):
        return [Cause.of("summed_loss", n)]
    if ranks[0].reduced and (has_loss(1) or has_loss(n)):
        return [Cause.of("reduced_loss", n)]
    return [Cause.of("gather", n)] if ranks[0].gathered and has_loss(1) else []


def _weighting(
    tolerance: float, whole: Measured, ranks: list[Measured], shares: list[Any], sizes: list[int]
) -> list[Cause]:
    """Look for weights, and a factor on top of them, with which the ranks' losses give one device's."""
    n = len(ranks)
    candidates: list[tuple[Sequence[float], Cause]] = [(sizes, Cause.of("unequal_split", n))] if sizes else []
    padding = _padding_values(shares)
    for counts in zip(*(_counts(share, padding) for share in shares), strict=False):
        detail = f"{', '.join(f'{count:g}' for _, count in counts)} in batch{counts[0][0]}"
        candidates.append(([count for _, count in counts], Cause.of("token_counts", n, detail=detail)))
    for factor, scaling in ((1, []), (n, ["scaled_loss"]), (1 / n, ["summed_loss"])):
        for weights, cause in candidates:
            total = sum(weight * (each.first_loss or 0) for weight, each in zip(weights, ranks, strict=True))
            mean = total / (sum(weights) or math.nan)
            if len(set(weights)) > 1 and _is_loss(mean, factor * (whole.first_loss or 0), tolerance):
                return [*(Cause.of(each, n) for each in scaling), cause]
    return []


def batchnorm_effect(unsynced: Measured, synced: Measured, ranks: int) -> Difference:
    """What BatchNorm alone does to the gradient, apart from any other fault."""
    pairs = Pairs(synced.gradients, unsynced.gradients)
    module = unsynced.unsynced[0]
    return Difference("gradient", module, pairs.ratio, pairs.differing(1e-3)[0], Cause.of("batchnorm", ranks, module))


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
        if any(norm(each - wanted) > tolerance / 5 * norm(wanted) + 1e-6 for each in found):
            return key[0]
    return None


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
