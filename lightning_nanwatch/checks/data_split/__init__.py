"""Checks that the ranks get different data, in batches of the same form and size, and equally many of them."""

from lightning_nanwatch.checks.data_split.batches import BatchCheck
from lightning_nanwatch.checks.data_split.epoch_lengths import EpochLengths
from lightning_nanwatch.checks.data_split.labels import LabelCheck
from lightning_nanwatch.checks.data_split.loaders import LoaderCheck
from lightning_nanwatch.checks.data_split.samplers import EvaluationPadding, SamplerCheck
from lightning_nanwatch.checks.data_split.streams import StreamCheck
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
        checks += [BatchCheck(context, min_batch_size), SamplerCheck(context)]
        if several:
            checks += [LoaderCheck(context), LabelCheck(context), StreamCheck(context), EpochLengths(context)]
    return checks
