"""Names the parameters for whose gradients DDP waits in vain, and says why they got none."""

from lightning_nanwatch.checks.unused_parameters.check import UnusedParameters
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"unused_parameters": "error"}


def build(context: Context) -> list[Check]:
    ddp = context.watcher.tap.ddp if context.loop.stage == "fit" else None
    return [UnusedParameters(context, ddp)] if ddp is not None and context.responder.wants("unused_parameters") else []
