"""Sends a step's row to all ranks, either just before the update or early, beside DDP's last bucket.

An early row cannot hold the norm of the averaged gradients, so each rank checks that for itself as it reads the table.
The early table stands only if nothing is wrong. Otherwise the ranks exchange their rows again, now complete.
"""

import math
from typing import NamedTuple

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_row import AT_BACKWARD, COLUMNS, SWITCHES
from lightning_nanwatch.comm.exchange import Exchange, Row
from lightning_nanwatch.engine.check import Checks, Context
from lightning_nanwatch.records.table import Table


class Arrival(NamedTuple):
    table: Table
    invalid: list[int]  # The rows of these ranks arrived damaged.
    #: The table is sound, but this rank's averaged gradients may not be, and the other ranks have gone on.
    is_alone_in_doubt: bool = False


class Rows:
    def __init__(self, context: Context, checks: Checks) -> None:
        self._watcher, self._group = watcher, group = context.watcher, context.group
        columns = [*COLUMNS, *(AT_BACKWARD if watcher.exchanges_at_backward else ())]
        columns += [column for check in checks.all for column in check.columns]
        switches = [*SWITCHES, "stop", *(switch for check in checks.all for switch in check.switches)]
        self._exchange = Exchange(columns, switches, group.rank, group.world_size, group.device, watcher.measuring)
        self._last_reduced_norm = 0.0

    def send_early(self, step: Step, row: Row) -> None:
        step.sent_row = row
        self._exchange.send(row | {"reduced_norm": self._last_reduced_norm})

    def exchange(self, step: Step, row: Row) -> Arrival:
        """Return the table for this row, which is sent now unless it has left early. This is collective."""
        if step.sent_row is None:
            table, invalid, _ = self._exchange(row)
            norm = table["reduced_norm"].item(self._group.rank)
        else:
            table, invalid, norm = self._receive_early(step)
        self._last_reduced_norm = norm if math.isfinite(norm) else 0.0
        self._watcher.all_overlap = bool(table.low("overlaps"))
        if invalid or not table.high("early"):
            return Arrival(table, invalid)
        if table.low("early") and table.finite(*COLUMNS) and not table.high("unmeasured"):
            if math.isfinite(norm):
                return Arrival(table, invalid)
            if not self._group.try_barrier(f"averaged gradients/{self._group.progress.point}"):
                return Arrival(table, invalid, is_alone_in_doubt=True)
        table, invalid, _ = self._exchange(row | {"early": False, "reduced_norm": norm, "unmeasured": step.unmeasured})
        return Arrival(table, invalid)

    def _receive_early(self, step: Step) -> tuple[Table, list[int], float]:
        step.sent_row, on_device = None, None
        with self._watcher.measuring:
            on_device = self._watcher.reduced_norm(step)
        table, invalid, norm = self._exchange.receive(on_device)
        step.unmeasured |= self._watcher.take_failure()
        return table, invalid, math.nan if on_device is None else norm
