"""Compares each update on one rank with the same update on N: its step, and what it did to weights and buffers."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lightning_nanwatch.parity.command.run import Run
from lightning_nanwatch.parity.differences import Cause, Difference, ratio_of
from lightning_nanwatch.parity.judge_step import Pairs, Verdict, judge_step, norm
from lightning_nanwatch.parity.probe.trace import Update
from lightning_nanwatch.records.incident import module_of

_UPDATE_TOLERANCE = 0.05  # Some optimizers work in 16 bits.
_SLIGHT = 0.01  # A ReLU or a maximum that tips over on a rounding error can move one step's gradient by up to this.


def judge_updates(one: Run, many: Run, first: Run) -> list[Difference]:
    """Return the first difference of each kind and cause. ``first`` is the run that has saved the batches."""
    found: list[list[Difference]] = []
    noisy: dict[str, Tensor] = {}
    is_regrouped = one.order.shares_per_batch is not None
    earlier: tuple[Cause, ...] = ()
    for number in range(min(one.updates, many.updates)):
        (whole,), ranks = one.update(number), many.update(number)
        if whole.step.loss is None and not whole.step.gradients:  # The script has left this step out.
            continue
        if is_regrouped:
            whole.step.activations = {}
        shares = first.shares(ranks[0].first_pass)
        steps = [each.step for each in ranks]
        verdict = judge_step(whole.step, steps, [each.batch for each in shares], [each.size for each in shares])
        if [each.name for each in verdict.causes] == ["unknown"] and earlier:  # Only the first step has its outputs.
            verdict = replace(verdict, causes=earlier)
        earlier = verdict.causes or earlier
        _note_noise(whole, ranks[0], verdict, noisy)
        found.append([*verdict.differences(), *_update(whole, ranks[0], verdict, earlier, noisy, len(ranks))])
        if not is_regrouped:  # Otherwise one rank has called the model more often.
            found[-1] += (buffers := list(_buffers(whole, ranks[0], verdict, len(ranks))))
            earlier = earlier or tuple(each.why for each in buffers[:1])  # The other ranks keep their own values.
    every = [each for differences in found for each in differences]
    repeated = sum(any(each.what == "gradient" for each in differences) for differences in found) > 1 or len(found) == 1
    if not repeated and all(
        each.cause == "unknown" and each.error < _SLIGHT for each in every if each.what == "gradient"
    ):
        every = [each for each in every if each.cause != "unknown" or each.error >= _SLIGHT]
    is_explained = {each.what for each in every if each.cause != "unknown"}
    kept = [each for each in every if each.cause != "unknown" or each.what not in is_explained]
    whys: dict[str, Cause] = {}
    firsts: dict[tuple[str, str], Difference] = {}
    for each in kept:
        firsts.setdefault((each.what, each.cause), replace(each, why=whys.setdefault(each.cause, each.why)))
    return list(firsts.values())


def _note_noise(whole: Update, many: Update, verdict: Verdict, noisy: dict[str, Tensor]) -> None:
    """Mark the gradients that are mostly rounding errors. Adam makes full steps of them, in any direction."""
    if verdict.causes and verdict.module is not None:
        return
    scale = verdict.ratio if verdict.causes else 1.0
    for name in whole.step.gradients.keys() & many.step.gradients.keys():
        own = whole.step.gradients[name] * scale
        is_noise = (many.step.gradients[name] - own).abs() > 0.01 * own.abs()
        noisy[name] = is_noise | noisy.get(name, False)


def _update(
    whole: Update, many: Update, verdict: Verdict, causes: tuple[Cause, ...], noisy: dict[str, Tensor], ranks: int
) -> Iterator[Difference]:
    def steady(update: Update) -> dict[str, Tensor]:
        return {name: each.by * ~noisy[name] if name in noisy else each.by for name, each in update.weights.items()}

    pairs = Pairs(steady(whole), steady(many))
    if not (pairs.size or pairs.parallel_size):
        return
    setting = _other_setting(whole, many, ranks)
    rounding = math.hypot(*(each.rounding for each in whole.weights.values())) / (pairs.size or math.inf)
    tolerance = max(verdict.tolerance if setting else _UPDATE_TOLERANCE, 2 * verdict.tolerance) + rounding
    error, names = pairs.differing(tolerance)
    if error > tolerance or (names and setting):
        is_factor = 0 < pairs.ratio < math.inf and pairs.differing(tolerance, pairs.ratio)[0] <= tolerance
        module = None if is_factor or not names else module_of(names[0]) or None
        own = Cause.of("optimizer_setting" if setting else "unknown", ranks, detail=setting or "", what="update")
        yield Difference("update", module, pairs.ratio, error, own if setting or not causes else causes[0])


def _other_setting(whole: Update, many: Update, ranks: int) -> str | None:
    for ours, theirs in zip(whole.settings, many.settings, strict=False):
        for name in sorted(ours.keys() & theirs.keys()):
            if ours[name] != theirs[name] and "lr" not in name.split("_"):
                return f"{name} is {ours[name]} on one device and {theirs[name]} on {ranks}"
    return None


def _buffers(whole: Update, many: Update, verdict: Verdict, ranks: int) -> Iterator[Difference]:
    for name in {**whole.buffers, **many.buffers}:
        ours, theirs = whole.buffers.get(name), many.buffers.get(name)
        own, other = (each.by if each is not None else torch.zeros(()) for each in (ours, theirs))
        if own.ndim and other.ndim and own.shape != other.shape:  # It has a row for each sample.
            continue
        rounding = max(each.rounding for each in (ours, theirs) if each is not None)
        if (error := norm(other - own)) > 10 * verdict.tolerance * norm(own) + 4 * rounding + 1e-6:
            module = module_of(name) or None
            cause = Cause.of("batchnorm" if module in many.step.unsynced else "local_buffer", ranks, module, name)
            yield Difference(
                "buffer", module or name, ratio_of(norm(other), norm(own)), ratio_of(error, norm(own)), cause
            )
