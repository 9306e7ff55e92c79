"""Checks that the ranks still hold one model."""

from lightning_nanwatch.checks.replicas.check import ReplicaComparison
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"replica_drift": "warning"}


def build(context: Context, every_n_steps: int) -> list[Check]:
    wanted = context.loop.stage == "fit" and context.group.world_size > 1 and context.responder.wants("replica_drift")
    return [ReplicaComparison(context, every_n_steps)] if wanted else []
