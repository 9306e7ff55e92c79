"""Fills the columns of this rank's row that every check may read. Nothing here waits for the device."""

from functools import reduce

import torch
from torch import Tensor

from lightning_nanwatch.capture.packed import unpacked
from lightning_nanwatch.capture.recorder import Recorder
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.comm.exchange import Row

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
    "optimizer",
)
SWITCHES = (
    "last",  # This is the last batch of this rank's epoch.
    "step_begins",  # This is the first table of the step.
    "unmeasured",  # A measurement failed on this rank, so its row cannot be trusted.
    "dropped",  # This rank had dropped its step before the exchange.
    "by_hand",  # This rank has seen its weights change with no optimizer step.
)


def row_of(recorder: Recorder, step: Step, reduced_norm: Tensor | None) -> Row:
    row: Row = {
        "batch_size": sum([micro.size for micro in step.micro_batches]) / len(step.micro_batches),
        "optimizer": step.optimizer_index,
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
        row["loss"] = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
    if step.buffer_norms:
        row["buffers"] = reduce(torch.add, step.buffer_norms)
    others = [] if reduced_norm is None else [reduced_norm]
    others += [norm for index, norm in enumerate(step.local_norms) if index != step.optimizer_index]
    if others:
        row["other_norms"] = reduce(torch.add, others)
    if step.optimizer_index < len(step.local_norms):
        row["grad_norm"] = step.local_norms[step.optimizer_index]
        if (scale := view.loop.style.loss_scale()) is not None:
            scale = scale.reshape(()).to(view.loop.device, non_blocking=True) if isinstance(scale, Tensor) else scale
            row["scale"] = scale
            row["grad_norm"] = row["grad_norm"] / scale
    return row
