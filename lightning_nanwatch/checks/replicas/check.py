"""Compares learning rates at every step, and a checksum of the weights from time to time."""

from collections.abc import Iterator
from functools import partial

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.replicas.judge import replica_drift
from lightning_nanwatch.checks.replicas.measure import checksum, describe, learning_rates
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.table import EXACT, Table

_FIRST_COMPARISON = 2  # The weights are first compared after this many updates.


class ReplicaComparison(Check):
    columns = ("weights_high", "weights_low", "rates")

    def __init__(self, context: Context, interval: int) -> None:
        super().__init__(context)
        self._interval, self._steps = interval, 0
        self._rates_differed = self._reported = False
        self._describe = partial(describe, context.watcher)
        self._post = self.responder.topic("the replicas", replica_drift)

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["rates"] = hash(tuple(learning_rates(self.context.watcher))) % EXACT
        if self._steps == _FIRST_COMPARISON or (self._steps and self._steps % self._interval == 0):
            row["weights_high"], row["weights_low"] = checksum(self.context.watcher)

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        self._steps += 1
        # Unequal learning rates are examined one step later, when it shows which weights they have changed.
        if self._rates_differed or not table.agrees("weights_high") or not table.agrees("weights_low"):
            yield from self._compare_exactly()
        self._rates_differed = not self._reported and not table.agrees("rates")

    @override
    def epoch_end(self) -> None:
        if not self.context.awaits_rollback:
            self._post(self._describe, round=self.group.progress.point)

    def _compare_exactly(self) -> Iterator[Finding]:
        if self.responder.has_seen("replica_drift"):
            return
        if incident := self.group.agree("the replicas", self._describe, replica_drift):
            self._reported = True
            yield Finding(incident)
