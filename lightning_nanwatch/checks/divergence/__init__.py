"""Finds finite numbers that go wrong: one rank that leaves its peers, or a loss that explodes on all of them."""

from typing import Any

from lightning_nanwatch.checks.divergence.check import DivergenceCheck
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"rank_outlier": "warning", "loss_spike": "warning"}


def build(context: Context, **options: Any) -> list[Check]:
    return [DivergenceCheck(context, **options)] if context.loop.stage == "fit" else []
