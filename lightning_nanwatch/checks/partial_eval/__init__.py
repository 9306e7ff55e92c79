"""Finds results of validation, test or prediction that cover only one rank's share of the data."""

from lightning_nanwatch.checks.partial_eval.check import PartialPredictions, PartialResults
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"partial_eval": "note"}  # It is a warning if a checkpoint, an early stop or a scheduler acts on the result.


def build(context: Context) -> list[Check]:
    if len(context.group.shard_ranks()) < 2 or not context.responder.wants("partial_eval"):
        return []
    return [PartialPredictions(context) if context.loop.stage == "predict" else PartialResults(context)]
