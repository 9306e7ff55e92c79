"""Finds the step at which a NaN or an Inf would reach the model's state, and the rank on which it began."""

from lightning_nanwatch.checks.nonfinite.evaluation import EvaluationCheck
from lightning_nanwatch.checks.nonfinite.guard import NonfiniteGuard
from lightning_nanwatch.checks.nonfinite.settings import GuardSettings
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"nonfinite": "error"}  # It is only a warning where no state would be damaged.


def build(context: Context, settings: GuardSettings, watch_layers: bool) -> list[Check]:
    if context.loop.stage != "fit":
        return [EvaluationCheck(context)]
    if watch_layers:
        context.watcher.watch_layers()
    return [NonfiniteGuard(context, settings), EvaluationCheck(context)]
