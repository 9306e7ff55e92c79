"""Compares learning rates at every step, and checksums of the weights and other state from time to time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.replicas import buffers
from lightning_nanwatch.checks.replicas.judge import Replica, replica_drift, state_apart
from lightning_nanwatch.checks.replicas.measure import (
    checksum,
    describe,
    learning_rates,
    optimizer_state,
    replicated_parameters,
)
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import EXACT, Table
from lightning_nanwatch.records.user_code import calling_line

_FIRST_COMPARISON = 2  # The weights are first compared after this many updates.
_BUFFER_STEPS = (0, 2, 21)  # The buffers are compared at these steps too. Some are first written after a few steps.
_BUFFERS = ("replica_drift", "buffers")


class ReplicaComparison(Check):
    columns = ("weights_high", "weights_low", "buffers_hash", "rates")

    def __init__(self, context: Context, interval: int) -> None:
        super().__init__(context)
        self._watcher, self._interval, self._steps = context.watcher, interval, 0
        self._rates_differed = self._reported = False
        self._is_broadcast = self._watcher.tap.ddp is not None and self._watcher.tap.ddp.broadcast_buffers
        self._unseen_backward: tuple[str, int] | None = None
        self._batches = 0
        self._post = self.responder.topic("the replicas", replica_drift)
        if self._watcher.tap.ddp is not None:
            context.patches.wrap(torch.autograd, "backward", self._backward)

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._watcher.in_backward and self._unseen_backward is None and self._watcher.active():
            self._unseen_backward = calling_line() if self.group.progress.phase != "diagnosis" else None
        original(*args, **kwargs)

    def _describe(self) -> Replica:
        return describe(self._watcher, self._unseen_backward)

    @override
    def fetch(self) -> None:
        self._batches += 1
        if self._batches == _FIRST_COMPARISON + 1 and not self.group.progress.exchanges:
            self.epoch_end()  # No table has come, as when DDP sees none of the backward passes.

    @override
    def measure(self, step: Step, row: Row) -> None:
        watcher, steps, device = self._watcher, self._steps, self.loop.device
        row["rates"] = hash(tuple(learning_rates(watcher))) % EXACT
        if steps == _FIRST_COMPARISON or steps % self._interval == 0:
            total = checksum((replicated_parameters if steps else optimizer_state)(watcher).values(), device)
            row["weights_high"], row["weights_low"] = (total >> 16).float(), (total & 0xFFFF).float()
        if (steps in _BUFFER_STEPS or steps % self._interval == 0) and watcher.buffers.exist:
            row["buffers_hash"] = (checksum(buffers.compared_buffers(watcher).values(), device) & EXACT - 1).float()

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        # Unequal learning rates are examined one step later, when it shows which weights they have changed.
        if self._rates_differed or not table.agrees("weights_high") or not table.agrees("weights_low"):
            yield from self._compare_exactly(state_apart if self._steps == 1 else replica_drift)
        self._rates_differed = not self._reported and not table.agrees("rates")
        if not table.agrees("buffers_hash") and not self.responder.has_seen(_BUFFERS):
            yield from self._compare_buffers(step)

    @override
    def exchanged(self, step: Step, table: Table) -> None:
        """Look at the first step's buffers before it is judged, since they may be what makes it fail."""
        if self.group.progress.exchanges == 1 and not self._is_broadcast and not table.agrees("buffers_hash"):
            look = partial(buffers.describe_buffers, self._watcher, False)
            if incident := self.group.agree("the buffers", look, buffers.apart_from_start):
                self.responder.buffer_bad_from_start = incident.evidence.buffer
                self.submit(Finding(incident, _BUFFERS))

    @override
    def epoch_end(self) -> None:
        if not self.context.awaits_rollback:
            self._post(self._describe, round=self.group.progress.point)

    def _compare_exactly(self, judge: Callable[[dict[int, Replica]], Incident | None]) -> Iterator[Finding]:
        if not self.responder.has_seen("replica_drift") and (
            incident := self.group.agree("the replicas", self._describe, judge)
        ):
            self._reported = True
            yield Finding(incident)

    def _compare_buffers(self, step: Step) -> Iterator[Finding]:
        look = partial(buffers.describe_buffers, self._watcher, step.micro_batches[0].batch_idx > 0)
        judge = partial(buffers.updated_locally, is_broadcast=self._is_broadcast)
        if self._steps > 1 and (incident := self.group.agree("the buffers", look, judge)):
            yield Finding(incident, _BUFFERS)
