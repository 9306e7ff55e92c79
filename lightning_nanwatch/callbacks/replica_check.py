"""Verifies that the ranks still hold one model."""

from collections.abc import Sequence
from functools import partial

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part, PathLike, is_count, require
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.replicas import measure as replicas
from lightning_nanwatch.checks.replicas.judge import replica_drift
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.table import EXACT, Table

_EARLY = 2  # updates after which the first comparison is made


class ReplicaCheck(Part):
    """Compares parameters and learning rates across ranks, and reports ``replica_drift`` with the first module.

    Parameters are compared after two updates, at an interval, and at each epoch's end; learning rates at every step.
    Buffers, shards, parameters that DDP ignores, and post-local SGD differ by design and are left out.

    Args:
        every_n_steps: The interval. A comparison reads the weights a few times over.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Example:
        >>> ReplicaCheck(every_n_steps=10, fatal=["replica_drift"]).every_n_steps
        10
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 200,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        require(is_count(every_n_steps, 1), "every_n_steps", every_n_steps, "1 or more")
        self.every_n_steps = every_n_steps

    @override
    def _monitor(self, session: Session) -> Monitor | None:
        wanted = session.fitting and session.run.world_size > 1 and session.responder.wants("replica_drift")
        return _Replicas(session, self.every_n_steps) if wanted else None


class _Replicas(Monitor):
    columns = ("weights_high", "weights_low", "rates")

    def __init__(self, session: Session, interval: int) -> None:
        super().__init__(session)
        self._interval, self._steps = interval, 0
        self._rates_differed = self._reported = False
        self._describe = partial(replicas.describe, self.run, session.watcher)
        self._post = self.responder.topic("the replicas", replica_drift)

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["rates"] = hash(tuple(replicas.learning_rates(self.run, self.session.watcher))) % EXACT
        if self._steps == _EARLY or (self._steps and self._steps % self._interval == 0):
            row["weights_high"], row["weights_low"] = replicas.checksum(self.run, self.session.watcher.tap)

    @override
    def judge(self, step: Step, table: Table) -> None:
        self._steps += 1
        # Rates are followed up a step later, when they have shown which weights they move.
        if self._rates_differed or not table.agrees("weights_high") or not table.agrees("weights_low"):
            self._report()
        self._rates_differed = not self._reported and not table.agrees("rates")

    @override
    def epoch_end(self) -> None:
        if not self.session.awaits_rollback:
            self._post(self._describe, round=self.run.here)

    def _report(self) -> None:
        if self.responder.has_seen("replica_drift"):
            return
        if incident := self.run.agree("the replicas", self._describe, replica_drift):
            self._reported = True
            self.responder.report(incident, key="replica_drift")
