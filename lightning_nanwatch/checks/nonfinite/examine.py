"""Checks this rank's tensors exactly after a non-finite norm. Unlike the norms, this waits for the device."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.batchnorm.layers import running_statistics
from lightning_nanwatch.capture.loop import Loop
from lightning_nanwatch.capture.packed import unpacked
from lightning_nanwatch.capture.update import Update
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.capture.weights import parameters_of, state_holder
from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.compat.fsdp import WRAPPED
from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.tensors import dense, has_values, is_float, nonfinite_kind, nonfinite_kinds


def examine_state(view: View, in_step: bool = False, step_has_failed: bool = False) -> Examination:
    """Examine the weights and buffers as they are now."""
    parameters = view.weights.damage(step_has_failed)
    between_steps = not in_step and (view.step is None or view.step.decided)
    return Examination(
        buffers=view.buffers.damage(),
        spoiled=view.buffers.spoiled(between_steps=between_steps),
        parameters=parameters,
        broken_at=view.weights.broken_at() if parameters else None,
    )


def examine_step(view: View, update: Update) -> Examination:
    """Collect this rank's evidence. Until an optimizer is due to step, every parameter's gradient counts."""
    step = update.step
    for micro in step.micro_batches:
        if micro.trace is not None:
            micro.trace.find_batch(micro)
    spoiled_before = view.buffers.spoiled(before=True)  # This comes first, as it may accept some infinities.
    marks = [
        (flag, unpacked(value))
        for flag, value, optimizer in step.marks
        if optimizer in (None, step.optimizer_index) or not update.is_due
    ]
    finite = torch.stack([value for _, value in marks]).isfinite().tolist() if marks else []
    raised = [(flag, value) for (flag, value), ok in zip(marks, finite, strict=True) if not ok]
    loss = next((nonfinite_kind(value) for flag, value in raised if flag.place == "loss"), None)
    gradients = nonfinite_kinds(named_gradients(view, update.optimizer).items())
    has_failed = bool(loss or (gradients and not update.scaler_follows))
    state = examine_state(view, in_step=True, step_has_failed=has_failed)
    buffers = state.buffers | step.repaired_buffers
    reduced = view.tap.reduced_norm
    return replace(
        state,
        flags=[flag for flag, _ in raised if flag.place != "buffer" or buffers],
        batch_indices=[micro.batch_idx for micro in step.micro_batches],
        inputs=[
            nonfinite_kinds((f"batch{path}", t) for path, t in tensors_of(micro.remains))
            for micro in step.micro_batches
        ],
        loss=loss,
        gradients=gradients,
        reduced_finite=not step.averaged
        or view.loop.placement.world_size == 1
        or (reduced is not None and bool(reduced.isfinite())),
        buffers=buffers,
        buffers_before=view.buffers.damage(before=True),
        spoiled_before=spoiled_before,
        unmeasured=step.unmeasured,
    )


def named_gradients(view: View, optimizer: Optimizer | None) -> dict[str, Tensor]:
    """The gradients that this optimizer would apply, or with None those of the whole model.

    Where the strategy keeps them out of reach, the norms of this rank's own gradients stand in for them.
    """
    model = view.loop.model
    if not view.loop.support.sees_gradients:
        return {name.removeprefix("module."): norm for name, norm in view.tap.hooks.norms_by_name().items()}
    names = {id(parameter): name.replace(WRAPPED, "") for name, parameter in model.named_parameters()}
    held = enumerate(model.parameters() if optimizer is None else parameters_of(optimizer))
    return {names.get(id(p), f"parameter {index}"): p.grad for index, p in held if p.grad is not None}


def examine_plainly(view: View, update: Update) -> Examination:
    """Read the gradients and running statistics with torch's simplest ops, after ``examine_step`` has failed."""

    def nonfinite(named: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
        values = {name: dense(tensor) for name, tensor in named if is_float(tensor) and has_values(tensor)}
        return {name: "NaN" if t.isnan().any() else "Inf" for name, t in values.items() if not t.isfinite().all()}

    statistics = running_statistics(model := view.loop.model)
    return Examination(
        gradients=nonfinite(named_gradients(view, update.optimizer).items()),
        buffers=nonfinite((name, each) for name, each in model.named_buffers() if name in statistics),
        unmeasured=True,
    )


def overflowed_moments(loop: Loop) -> list[str]:
    """Name the entries of the optimizers' state that have their parameter's shape and hold an infinity."""
    names = {id(parameter): name for name, parameter in loop.model.named_parameters()}
    moments = [
        (f"{key} of {names[id(parameter)]}", value)
        for optimizer in loop.optimizers
        for parameter, state in getattr(state_holder(optimizer), "state", {}).items()
        for key, value in (state.items() if id(parameter) in names else ())
        if isinstance(value, Tensor) and value.shape == parameter.shape
    ]
    return [name for name, kind in nonfinite_kinds(moments).items() if kind == "Inf"]
