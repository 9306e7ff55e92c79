"""Looks at the schedulers once, on rank 0, after the first steps."""

import math
from dataclasses import replace
from typing import Any

from lightning_nanwatch.capture.events import BatchStarted, on_event
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.schedule.judge import schedule_mismatch
from lightning_nanwatch.checks.schedule.lengths import lengths_of
from lightning_nanwatch.compat.optimizers import parts_of_schedule
from lightning_nanwatch.engine.capabilities import Epochs, Schedules
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident

_BATCH = 3  # By this batch it shows whether the user's own code steps a scheduler at every batch.


class ScheduleCheck(Check):
    requires = (View, Schedules, Epochs)
    needs_peers = True
    kind = "schedule_mismatch"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batches = 0
        self._counts: dict[int, int] = {}
        self._post = self.responder.topic("the schedules", lambda seen: seen.get(0))

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        self._batches += 1
        if self._batches == 1:
            self._counts = {id(each): _count(each) for each, _ in self.loop.get(Schedules).schedules()}
        elif self._batches == _BATCH:
            self._post(self._look if self.group.rank == 0 else lambda: None)

    def _look(self) -> Incident | None:
        shards = len(self.group.shard_ranks())
        accumulation = self.loop.get(Epochs).batches_per_step
        for scheduler, steps in self.loop.get(Schedules).schedules():
            is_step_based = self.loop.style.automatic or _count(scheduler) - self._counts.get(id(scheduler), 0) == 2
            if is_step_based and shards > 1 and 0 < steps < math.inf:
                lengths = lengths_of(scheduler)
                if found := schedule_mismatch(type(scheduler).__name__, lengths, round(steps), shards, accumulation):
                    return replace(found, ranks=list(range(self.group.world_size)))
        return None


def _count(scheduler: Any) -> int:
    """How often a scheduler has been stepped."""
    inner, _ = parts_of_schedule(scheduler)
    return getattr(scheduler, "last_epoch", None) or max(map(_count, inner), default=0)
