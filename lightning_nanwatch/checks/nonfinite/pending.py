"""A failure that a table has shown before any update was due, because the user's code chooses when to step.

That code may yet clean the gradients or leave out the step, so the failure is only noted. But it may also get the
gradients into the weights by a way that the pack cannot hold back, as SAM's first step does. So the state is copied,
and is put back if the weights turn non-finite.
"""

from dataclasses import dataclass, replace

import psutil

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.nonfinite.judge import Failure
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.engine.snapshot import Snapshot
from lightning_nanwatch.replay.verdict import undiagnosed


@dataclass(frozen=True)
class Pending:
    failure: Failure
    step: Step
    exchange: int

    def seen_from(self, step: Step | None) -> Failure:
        if step is self.step:
            return self.failure
        reason = "the ranks step at different times, so the batch was gone before it could be rerun"
        return replace(self.failure, incident=undiagnosed(self.failure.incident, reason))


@dataclass(frozen=True)
class Backup:
    snapshot: Snapshot
    pending: Pending
    update_times: int  # This changes with the rank's next update.

    @classmethod
    def take(cls, context: Context, pending: Pending) -> "Backup | None":
        """Return None if the host has no room for it."""
        trained = (each for each in context.loop.model.parameters() if each.requires_grad)
        weights = sum(each.numel() * each.element_size() for each in trained)
        # Adam's state is twice the size of the weights, and every rank of this host makes its own copy.
        needed = 4 * weights * (len(context.group.local_peers) + 1)
        with context.group.errors.tolerated("copy the weights"):
            if needed < psutil.virtual_memory().available:
                return cls(Snapshot(context.view, only_trained=True), pending, context.view.updates.times)
        return None
