"""Finds faults that stay finite: one rank that departs from the others, or a spike in the loss."""

from typing import Any

from lightning_nanwatch.checks.divergence.check import DivergenceCheck
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"rank_outlier": "warning", "loss_spike": "warning"}


def build(context: Context, **options: Any) -> list[Check]:
    return [DivergenceCheck(context, **options)] if context.loop.stage == "fit" else []
