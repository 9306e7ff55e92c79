"""Collects each rank's loss, gradient norm, step time and tracked values for TensorBoard and the other loggers."""

from lightning_nanwatch.checks.curves.collector import CurveCollector
from lightning_nanwatch.engine.check import Check, Context

KINDS: dict[str, str] = {}


def build(context: Context, track: tuple[str, ...], max_rank_runs: int) -> list[Check]:
    return [CurveCollector(context, track, max_rank_runs)] if context.loop.logging.is_on else []
