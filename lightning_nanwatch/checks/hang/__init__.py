"""Names the rank that the others are waiting for or that has died, and the first collective at which they differ."""

from lightning_nanwatch.checks.hang.crossed import CrossedCalls
from lightning_nanwatch.checks.hang.history import History
from lightning_nanwatch.checks.hang.watchdog import Watchdog
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"hang": "error", "collective_mismatch": "error"}  # A mismatch is only a warning if the run goes on.


def build(context: Context, timeout: float | None) -> list[Check]:
    """The watchdog also works without the history of collectives."""
    history = None
    checks: list[Check] = []
    if context.group.world_size > 1:
        with context.group.errors.tolerated("keep a history of collectives", "Hangs are reported without it."):
            history = History(context)
            checks.append(history)
        checks.append(CrossedCalls(context, history))
    if context.responder.wants("hang"):
        checks.append(Watchdog(context, timeout, history))
    return checks
