"""Tests each rank's device and links on known values, and checks now and then that the all-reduce gives the mean."""

from lightning_nanwatch.checks.device.reduction_audit import ReductionAudit
from lightning_nanwatch.checks.device.start_up import StartUpTest
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"device_fault": "error", "link_fault": "error"}


def build(context: Context, every_n_steps: int) -> list[Check]:
    if context.loop.stage != "fit":
        return []
    audit = [ReductionAudit(context, every_n_steps)] if context.group.world_size > 1 else []
    return [StartUpTest(context), *audit]
