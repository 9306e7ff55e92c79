"""Names the rank that the others are waiting for, and a rank that has died."""

from lightning_nanwatch.checks.hang.watchdog import Watchdog
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"hang": "error"}


def build(context: Context, timeout: float | None) -> list[Check]:
    return [Watchdog(context, timeout)] if context.responder.wants("hang") else []
