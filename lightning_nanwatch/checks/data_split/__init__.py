"""Checks that the ranks get different data, in batches of the same form and size, and equally many of them."""

from lightning_nanwatch.checks.data_split.batches import BatchCheck
from lightning_nanwatch.checks.data_split.datasets import DatasetCheck
from lightning_nanwatch.checks.data_split.epoch_lengths import EpochLengths
from lightning_nanwatch.checks.data_split.samplers import EvaluationPadding, SamplerCheck
from lightning_nanwatch.engine.check import Check, Context

KINDS = {
    "uneven_batches": "error",
    "duplicate_data": "warning",
    "batch_mismatch": "warning",
    "small_batch": "warning",
    "split_mismatch": "warning",
    "repeated_order": "warning",
    "padded_eval": "note",
    "shared_rng": "note",
    "sampler_replaced": "note",
}


def build(context: Context, min_batch_size: int) -> list[Check]:
    several = context.group.world_size > 1
    checks: list[Check] = [EvaluationPadding(context)] if several else []
    if context.loop.stage == "fit":
        datasets = DatasetCheck(context) if several else None
        checks += [BatchCheck(context, min_batch_size), SamplerCheck(context, datasets)]
        checks += [] if datasets is None else [datasets, EpochLengths(context)]
    return checks
