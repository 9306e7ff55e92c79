"""Sends this rank's row after a backward pass, and reads the table when an update is to be decided."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.capture.events import RowLeaving
from lightning_nanwatch.capture.packed import unpacked
from lightning_nanwatch.capture.recorder import Recorder
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Update
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.capture.weights import gradients_of, parameters_of
from lightning_nanwatch.comm.exchange import Exchange, Received, Row
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.damaged_table import damaged_table
from lightning_nanwatch.records.table import EXACT, Table
from lightning_nanwatch.utils.tensors import as_float32, nonfinite_kind

_MOST_SERIES = 1 << 12
COLUMNS = (
    "loss",
    "grad_norm",  # This is the norm of this rank's own gradients, unscaled and before they are averaged.
    "weights",  # This and the next are not finite if what they name may be damaged.
    "buffers",
    "other_norms",  # This sums the gradient norms of the other optimizers, and the averaged norm if it is known.
    "scale",
    "batch_size",
    "step_time",
    "data_wait",
    "optimizer",  # This holds the series of the optimizer that is expected to step, and a number of its own.
)
SWITCHES = (
    "last",  # This is the last batch of this rank's epoch.
    "step_begins",  # This is the first table of the step.
    "unmeasured",  # A measurement failed on this rank, so its row cannot be trusted.
    "dropped",  # This rank had dropped its step before the exchange.
    "by_hand",  # This rank has seen its weights change with no optimizer step.
)


def row_of(recorder: Recorder, step: Step, reduced_norm: Tensor | None) -> Row:
    series, optimizer_id = recorder.view.loop.series_of(step.optimizer_index)
    row: Row = {
        "batch_size": sum([micro.size for micro in step.micro_batches]) / len(step.micro_batches),
        "optimizer": (optimizer_id * _MOST_SERIES + series) % EXACT,
        "last": step.micro_batches[-1].last,
        "step_begins": not (step.tables or step.updates or step.moved_midway),
        "dropped": step.dropped,
        "by_hand": recorder.view.updates.are_by_hand,
    }
    with recorder.measuring:
        row |= _measurements(recorder.view, step, reduced_norm)
    row["unmeasured"] = step.unmeasured
    return row


def _measurements(view: View, step: Step, reduced_norm: Tensor | None) -> Row:
    row: Row = {"weights": view.weights.measure()}
    if losses := list(map(unpacked, step.losses[-max(step.new_losses, 1) :])):
        # An observed loop shows only the losses that it has already divided by the length of their window.
        combine = torch.sum if view.loop.style.is_observed else torch.mean
        row["loss"] = losses[0] if len(losses) == 1 else combine(torch.stack(losses))
    if step.buffer_norms:
        row["buffers"] = reduce(torch.add, step.buffer_norms)
    others = [] if reduced_norm is None else [reduced_norm]
    others += [norms.total for index, norms in enumerate(step.local_norms) if index != step.optimizer_index]
    if others:
        row["other_norms"] = reduce(torch.add, others)
    if step.optimizer_index < len(step.local_norms):
        row["grad_norm"] = step.local_norms[step.optimizer_index].total
        if (scale := view.loop.style.loss_scale()) is not None:
            scale = scale.reshape(()).to(view.loop.device, non_blocking=True) if isinstance(scale, Tensor) else scale
            row["scale"] = scale
            row["grad_norm"] = row["grad_norm"] / scale
    return row


class Rows:
    def __init__(self, context: Context, recorder: Recorder, checks: Sequence[Check]) -> None:
        self._context = context
        self._recorder = recorder
        self._group = group = context.group
        self._measuring = [check for check in checks if type(check).measure is not Check.measure]
        columns = [*COLUMNS, *(column for check in checks for column in check.columns)]
        switches = [*SWITCHES, "stop", "rolled_back", *(switch for check in checks for switch in check.switches)]
        self._shared = Exchange(columns, switches, group.rank, group.world_size, group.device, recorder.measuring)
        self._own = Exchange(COLUMNS, SWITCHES, 0, 1, group.device, recorder.measuring)
        self._times: dict[str, float] = defaultdict(float)  # These are the seconds since a table was last read.
        self._local: dict[str, Tensor] = {}

    def send(self, step: Step, reduced_norm: Tensor | None) -> None:
        """This is collective, and returns before the table is there."""
        recorder = self._recorder
        with recorder.measuring:
            recorder.stopwatch.stop()
            self._times["step_time"] += recorder.stopwatch.read()
            self._times["data_wait"] += recorder.data_wait.read()
        row = row_of(recorder, step, reduced_norm)
        row.update(self._times)
        row["stop"] = self._context.responder.pending_stop is not None
        row["rolled_back"] = self._context.damage.awaits_rollback
        for check in self._measuring:
            try:
                check.measure(step, row)
            except Exception:
                with self._group.errors.tolerated(f"finish {type(check).__name__}.measure"):
                    raise
        self._shared.send(row)
        self._local = {}
        self._context.events.emit(RowLeaving(step, self._local))

    def read(self, update: Update) -> Update:
        """Give the update the unread table, or else one of this rank's row. This is the one host sync of a step."""
        step = update.step
        if update.is_side:
            return update
        norm = None
        if update.optimizer is not None and self._context.loop.support.sees_gradients:
            with self._recorder.measuring:
                norm = self._recorder.gradient_norm(step, update.optimizer)
        applied = {} if norm is None else {"applied": as_float32(norm)[None]}
        received = self._receive_shared(step, applied) if self._shared.is_unread else None
        is_shared = received is not None
        if received is None:
            self._recorder.note_buffers(step)
            self._own.send(row_of(self._recorder, step, norm))
            received = self._own.receive(applied)
        step.new_losses = 0
        own_norm = received.local["applied"].item() if "applied" in received.local else math.nan
        if update.optimizer is not None:
            step.sound = math.isfinite(own_norm) or self._is_finite_exactly(update.optimizer, received.table)
        return update._replace(table=received.table, is_shared=is_shared, gradient_norm=own_norm, local=received.local)

    def _receive_shared(self, step: Step, applied: dict[str, Tensor]) -> Received | None:
        """A damaged table stops the run. If ``link_fault`` is silenced, this returns None for it."""
        group = self._group
        received = self._shared.receive(self._local | applied)
        self._local = {}
        self._times.clear()
        group.progress.exchanges += 1
        step.tables += 1
        group.raise_if_stopped()
        if received.invalid:
            seen = group.gather_available("invalid rows", received.invalid)
            self._context.responder.abort(damaged_table(seen, group.world_size))
            return None
        step.series = int(received.table["optimizer"][0]) % _MOST_SERIES
        return received

    def _is_finite_exactly(self, optimizer: Optimizer, table: Table) -> bool:
        """A norm can overflow, or fail to be measured, while every value is finite."""
        if not self._context.loop.support.sees_gradients:
            return table.finite("grad_norm")  # The mean is out of reach, and is finite only if each rank's own is.
        with self._recorder.measuring:
            return not any(map(nonfinite_kind, gradients_of(parameters_of(optimizer))))
        return False
