"""Names the rank, the line and the sample behind an exception in the user's code."""

from lightning_nanwatch.checks.exception.check import ExceptionCheck
from lightning_nanwatch.engine.check import Check, Context

KINDS = {"exception": "error"}


def build(context: Context) -> list[Check]:
    return [ExceptionCheck(context)] if context.responder.wants("exception") else []
