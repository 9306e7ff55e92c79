"""Names a rank that holds up the others for many steps, and says whether its loader or its computing does."""

from lightning_nanwatch.checks.straggler.check import StragglerCheck
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"straggler": "warning"}


def build(context: Context) -> list[Check]:
    wanted = context.loop.stage == "fit" and context.group.world_size > 1 and context.responder.wants("straggler")
    return [StragglerCheck(context)] if wanted else []
