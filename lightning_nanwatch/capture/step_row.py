"""Fills the columns of this rank's row that every check may read."""

from functools import reduce

import torch
from torch import Tensor

from lightning_nanwatch.capture.packed import unpacked
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.comm.exchange import Row

COLUMNS = (
    *("loss", "grad_norm", "reduced_norm", "weights", "buffers", "scale"),
    *("batch_size", "step_time", "data_wait", "optimizer"),
)
#: A row that is sent at a backward pass also sums the norms of this rank's own gradients for the other optimizers.
AT_BACKWARD = ("other_norms",)
SWITCHES = (
    "early",  # The row left beside DDP's last bucket, so its `reduced_norm` is that of the update before.
    "overlaps",  # This rank's next row may leave early.
    "last",  # This is the last batch of this rank's epoch.
    "unmeasured",  # A measurement failed on this rank, so its row cannot be trusted.
    "dropped",  # This rank had dropped its step before the exchange.
    "by_hand",  # This rank has seen its weights change with no optimizer step.
)


def row_of(watcher: StepWatcher, step: Step, at_backward: bool = False, early: bool = False) -> Row:
    """The row for an update of ``step.optimizer``. Nothing here waits for the device.

    Args:
        at_backward: The backward pass has just ended, so a ``GradScaler`` has not yet unscaled the gradients.
        early: DDP is still averaging the gradients, so the row gets no ``reduced_norm``.
    """
    row: Row = {
        "batch_size": sum([micro.size for micro in step.micro_batches]) / len(step.micro_batches),
        "last": step.micro_batches[-1].last,
        "optimizer": step.optimizer_index,
        "dropped": step.dropped,
        "by_hand": watcher.updates_by_hand,
        "early": early,
        "overlaps": watcher.overlaps and watcher.tap.reads_during_reduction,
    }
    with watcher.measuring:
        row |= _measurements(watcher, step, at_backward, early)
    step.unmeasured |= watcher.take_failure()
    row["unmeasured"] = step.unmeasured
    return row


def _measurements(watcher: StepWatcher, step: Step, at_backward: bool, early: bool) -> Row:
    device = watcher.training.device
    if not (at_backward or (watcher.automatic and step.local_norms)):
        watcher.note_buffers(step)
    row: Row = {"weights": watcher.weights.measure()}
    if not watcher.training.support.sees_gradients:
        # The mean is out of reach, but it is not finite if any rank's own gradient is not.
        row["reduced_norm"] = step.local_norms[0] if step.local_norms else 0.0
    elif not early:
        row["reduced_norm"] = watcher.reduced_norm(step)
    if at_backward or not watcher.exchanges_at_backward:
        watcher.stopwatch.stop()
        row["step_time"], row["data_wait"] = watcher.stopwatch.read(), watcher.data_wait.read()
    if losses := list(map(unpacked, step.losses[step.losses_reported :] or step.losses[-1:])):
        row["loss"] = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        step.losses_reported = len(step.losses)
    if step.buffer_norms:
        row["buffers"] = reduce(torch.add, step.buffer_norms)
    if step.optimizer_index < len(step.local_norms):
        row["grad_norm"] = step.local_norms[step.optimizer_index]
        if at_backward and len(step.local_norms) > 1:
            others = [norm for index, norm in enumerate(step.local_norms) if index != step.optimizer_index]
            row["other_norms"] = reduce(torch.add, others)
        if (scale := watcher.training.style.loss_scale()) is not None:
            scale = scale.reshape(()).to(device, non_blocking=True) if isinstance(scale, Tensor) else scale
            row["scale"] = scale
            row["grad_norm"] = row["grad_norm"] / scale
            row["reduced_norm"] = row["reduced_norm"] / scale if at_backward else row["reduced_norm"]
    if watcher.skips_overflow(step.optimizer):
        row.setdefault("scale", 1.0)
    elif not (at_backward or step.scaler_follows):
        row.pop("scale", None)  # No scaler will check these gradients before the update.
    return row
