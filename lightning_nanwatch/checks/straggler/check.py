"""Adds to the table what the times of the step and of the loader leave out."""

import time
from collections.abc import Iterable

from typing_extensions import override

from lightning_nanwatch.capture.events import (
    BatchStarted,
    CollectiveComing,
    EpochEnded,
    EvaluationStarted,
    FetchStarted,
    on_event,
)
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.checks.straggler.judge import Stragglers
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.stopwatch import Stopwatch


class StragglerCheck(Check):
    needs_peers = True
    kind = "straggler"
    columns = (
        "between",  # These are the seconds from the last exchange to the next fetch, as for the update and for logging.
        "until_collective",  # These are the seconds from the start of the step to its first collective, if it has one.
        "values",  # This counts the values in the batch, since longer sequences take longer.
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stragglers = Stragglers(on_accelerator=self.loop.device.type != "cpu")
        self._exchanged_at: float | None = None
        self._between = 0.0
        self._stopwatch = Stopwatch(self.loop.device)
        self._has_collectives = False

    @on_event
    def _stop_at_collective(self, event: CollectiveComing) -> None:
        if self.view.phase is Phase.FORWARD:
            self._has_collectives = True
            self._stopwatch.stop()

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        if self._has_collectives:
            self._stopwatch.start()

    @on_event
    def _fetch(self, event: FetchStarted) -> None:
        if self._exchanged_at is not None:
            self._between = time.perf_counter() - self._exchanged_at
            self._exchanged_at = None

    @on_event
    def _leave_out(self, event: EpochEnded | EvaluationStarted) -> None:
        self._exchanged_at = None

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["between"] = self._between
        self._between = 0.0
        row["until_collective"] = self._stopwatch.read() if self._has_collectives else 0.0
        if self._stragglers.needs_sizes:
            row["values"] = sum(
                [each.numel() for micro in step.micro_batches for _, each in tensors_of(micro.batch, skims=True)]
            )

    @override
    def judge(self, step: Step, table: Table) -> Iterable[Finding]:
        incident = self._stragglers.judge(table)
        self._exchanged_at = time.perf_counter()
        return () if incident is None else [Finding(incident, key=("straggler", incident.cause, *incident.ranks[:8]))]
