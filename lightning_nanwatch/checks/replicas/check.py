"""Compares learning rates at every step, and checksums of the weights and other state from time to time."""

from collections.abc import Callable, Iterator
from functools import partial

from typing_extensions import override

from lightning_nanwatch.capture.events import EpochEnded, FetchStarted, TableArrived, on_event
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.replicas import buffers
from lightning_nanwatch.checks.replicas.judge import Replica, replica_drift, state_apart
from lightning_nanwatch.checks.replicas.measure import (
    checksum,
    describe,
    learning_rates,
    optimizer_state,
    sampled_parameters,
)
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import EXACT, Table

_INTERVAL = 200
_FIRST_COMPARISON = 2  # The weights are first compared after this many updates.
_BUFFER_STEPS = (0, 2, 21)  # The buffers are compared at these steps too. Some are first written after a few steps.
_MOST_VALUES = 1 << 18
_BUFFERS = ("replica_drift", "buffers")


class ReplicaComparison(Check):
    needs_peers = True
    kind = "replica_drift"
    columns = ("weights_high", "weights_low", "buffers_hash", "rates")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._interval = context.options.every_n_steps or _INTERVAL
        self._steps = 0
        self._rates_differed = False
        self._reported = False
        self._post = self.responder.topic("the replicas", replica_drift)

    @property
    def _is_broadcast(self) -> bool:
        return (ddp := self.view.tap.ddp) is not None and ddp.broadcast_buffers

    def _describe(self) -> Replica:
        return describe(self.view)

    @on_event
    def _fetch(self, event: FetchStarted) -> None:
        """Compare after 2, 4, 8 and so on batches while no table comes, as when DDP sees no backward pass."""
        batches = self.group.progress.position // 2 - 1
        if batches >= _FIRST_COMPARISON and batches.bit_count() == 1 and not self.group.progress.exchanges:
            self._post_replica()

    @override
    def measure(self, step: Step, row: Row) -> None:
        view = self.view
        steps = self._steps
        device = self.loop.device
        row["rates"] = hash(tuple(learning_rates(view))) % EXACT
        if steps == _FIRST_COMPARISON or steps % self._interval == 0:
            total = checksum(sampled_parameters(view) if steps else optimizer_state(view).values(), device)
            row["weights_high"] = (total >> 16).float()
            row["weights_low"] = (total & 0xFFFF).float()
        if (steps in _BUFFER_STEPS or steps % self._interval == 0) and view.buffers.exist:
            compared = buffers.compared_buffers(view)
            # After the first step, a sample stands for a large buffer.
            some = [
                each.reshape(-1)[:: each.numel() // _MOST_VALUES | 1] if steps else each for each in compared.values()
            ]
            row["buffers_hash"] = (checksum(some, device) & EXACT - 1).float()

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        # Unequal learning rates are examined one step later, when it shows which weights they have changed.
        if self._rates_differed or not table.agrees("weights_high") or not table.agrees("weights_low"):
            yield from self._compare_exactly(state_apart if self._steps == 1 else replica_drift)
        self._rates_differed = not self._reported and not table.agrees("rates")
        if not table.agrees("buffers_hash") and not self.responder.has_seen(_BUFFERS):
            yield from self._compare_buffers(step)

    @on_event
    def _compare_first_buffers(self, event: TableArrived) -> Iterator[Finding]:
        """Look at the first step's buffers before it is judged, since they may be what makes it fail."""
        if self.group.progress.exchanges == 1 and not self._is_broadcast and not event.table.agrees("buffers_hash"):
            look = partial(buffers.describe_buffers, self.view, False)
            if incident := self.group.agree("the buffers", look, buffers.apart_from_start):
                self.context.damage.bad_from_start = incident.evidence.buffer
                yield Finding(incident, _BUFFERS)

    @on_event
    def _epoch_end(self, event: EpochEnded) -> None:
        self._post_replica()

    def _post_replica(self) -> None:
        if not self.context.damage.awaits_rollback:
            self._post(self._describe, round=self.group.progress.point)

    def _compare_exactly(self, judge: Callable[[dict[int, Replica]], Incident | None]) -> Iterator[Finding]:
        if not self.responder.has_seen("replica_drift") and (
            incident := self.group.agree("the replicas", self._describe, judge)
        ):
            self._reported = True
            yield Finding(incident)

    def _compare_buffers(self, step: Step) -> Iterator[Finding]:
        look = partial(buffers.describe_buffers, self.view, step.micro_batches[0].batch_idx > 0)
        judge = partial(buffers.updated_locally, is_broadcast=self._is_broadcast)
        if self._steps > 1 and (incident := self.group.agree("the buffers", look, judge)):
            yield Finding(incident, _BUFFERS)
