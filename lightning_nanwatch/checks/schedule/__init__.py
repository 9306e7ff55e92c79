"""Finds a learning-rate schedule that was sized for another number of devices."""

from lightning_nanwatch.checks.schedule.check import ScheduleCheck
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"schedule_mismatch": "warning"}


def build(context: Context) -> list[Check]:
    wanted = context.loop.stage == "fit" and context.responder.wants("schedule_mismatch")
    return [ScheduleCheck(context)] if wanted and len(context.group.shard_ranks()) > 1 else []
