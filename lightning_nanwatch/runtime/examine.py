"""The close look at one rank that follows a raised flag. Unlike the flags it is exact, and it waits for the device."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.runtime.batches import tensors_of
from lightning_nanwatch.runtime.run import Run
from lightning_nanwatch.runtime.step import Step
from lightning_nanwatch.runtime.step_watcher import StepWatcher
from lightning_nanwatch.runtime.tensors import flaw, flaws
from lightning_nanwatch.runtime.weights import parameters_of, state_holder


def examine_state(run: Run, watcher: StepWatcher, in_step: bool = False) -> Evidence:
    """The weights and buffers as they are now."""
    parameters = watcher.weights.damage()
    between_steps = not in_step and (watcher.step is None or watcher.step.decided)
    return Evidence(
        run.rank,
        buffers=watcher.buffers.damage(between_steps=between_steps),
        parameters=parameters,
        broken_by_update=watcher.weights.broken_by_update() if parameters else None,
    )


def examine_step(run: Run, watcher: StepWatcher, step: Step) -> Evidence:
    buffers_before = watcher.buffers.damage(before=True)  # first, since it may excuse some
    state = examine_state(run, watcher, in_step=True)
    buffers = state.buffers | step.repaired_buffers
    marks = [(flag, value) for flag, value, optimizer in step.marks if optimizer in (None, step.optimizer_index)]
    finite = torch.stack([value for _, value in marks]).isfinite().tolist() if marks else []
    raised = [(flag, value) for (flag, value), ok in zip(marks, finite, strict=True) if not ok]
    names = {id(parameter): name for name, parameter in run.module.named_parameters()}
    optimized = enumerate(parameters_of(step.optimizer) if run.support.sees_gradients else [])
    return replace(
        state,
        flags=[flag for flag, _ in raised if flag.place != "buffer" or buffers],
        batch_indices=[micro.batch_idx for micro in step.micros],
        inputs=[flaws((f"batch{path}", t) for path, t in tensors_of(micro.batch)) for micro in step.micros],
        loss=next((flaw(value) for flag, value in raised if flag.place == "loss"), None),
        gradients=flaws((names.get(id(p), f"parameter {index}"), p.grad) for index, p in optimized),
        reduced_finite=(reduced := watcher.tap.reduced_norm) is not None and bool(reduced.isfinite()),
        buffers=buffers,
        buffers_before=buffers_before,
    )


def overflowed_moments(run: Run) -> list[str]:
    """The entries of the optimizers' state, of their parameter's shape, that hold an infinity."""
    names = {id(parameter): name for name, parameter in run.module.named_parameters()}
    moments = [
        (f"{key} of {names[id(parameter)]}", value)
        for optimizer in run.trainer.optimizers
        for parameter, state in getattr(state_holder(optimizer), "state", {}).items()
        for key, value in (state.items() if id(parameter) in names else ())
        if isinstance(value, Tensor) and value.shape == parameter.shape
    ]
    return [name for name, kind in flaws(moments).items() if kind == "Inf"]
