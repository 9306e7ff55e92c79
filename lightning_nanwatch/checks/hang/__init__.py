"""Names the rank that the others are waiting for or that has died, and the first collective at which they differ."""

from lightning_nanwatch.checks.hang.crossed import CrossedCalls
from lightning_nanwatch.checks.hang.history import History
from lightning_nanwatch.checks.hang.watchdog import Watchdog
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"hang": "error", "collective_mismatch": "error"}  # A mismatch is only a warning if the run goes on.


def build(context: Context, timeout: float | None) -> list[Check]:
    history = History(context) if context.group.world_size > 1 else None
    checks: list[Check] = [] if history is None else [history, CrossedCalls(context, history)]
    return [*checks, Watchdog(context, timeout, history)] if context.responder.wants("hang") else checks
