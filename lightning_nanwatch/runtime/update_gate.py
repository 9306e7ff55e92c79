"""Holds each optimizer until the ranks have decided, and calls off the update of a step that they drop.

No callback hook can call off an update, so the strategy's methods are wrapped. The decision comes after every
``on_before_optimizer_step`` hook, so it sees the gradients that the optimizer would get, and before clipping smears a
NaN over all of them.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from lightning_nanwatch.runtime.exchange import Row
from lightning_nanwatch.runtime.run import Run
from lightning_nanwatch.runtime.step import Step
from lightning_nanwatch.runtime.step_watcher import StepWatcher
from lightning_nanwatch.runtime.tensors import total_norm
from lightning_nanwatch.runtime.weights import gradients_of

COLUMNS = ("loss", "grad_norm", "reduced_norm", "weights", "buffers", "scale", "batch_size", "last", "step_time")


class _Dropped(BaseException):
    """Unwinds from the decision to just outside ``optimizer.step``, past any ``except Exception``."""


class UpdateGate:
    """Args:
    decide: Gets the step and this rank's ``COLUMNS``, with gradients off. It may drop the step, or raise.
    """

    def __init__(self, run: Run, watcher: StepWatcher, decide: Callable[[Step, Row], None]) -> None:
        self._run, self._watcher, self._on_row = run, watcher, decide
        self._in_optimizer = False
        trainer, patches = run.trainer, run.patches
        patches.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)
        patches.wrap(trainer.precision_plugin, "_clip_gradients", self._before_clipping)
        if not watcher.automatic:
            for optimizer in filter(lambda each: hasattr(each, "register_step_pre_hook"), trainer.optimizers):
                patches.enter_context(optimizer.register_step_pre_hook(self._before_bare_step))
                patches.enter_context(optimizer.register_step_post_hook(self._after_bare_step))

    def _optimizer_step(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        watcher = self._watcher
        if not watcher.active():
            return original(optimizer, *args, **kwargs)
        self._in_optimizer = True
        try:
            result = original(optimizer, *args, **kwargs)
        except _Dropped:
            optimizer._opt_called = True  # or the scheduler warns that it was stepped before the optimizer
            if watcher.scaler is not None:
                watcher.scaler._per_optimizer_states.pop(id(optimizer), None)
            return None
        finally:
            self._in_optimizer = watcher.repeats_batch = False
        self._note_update(optimizer)
        return result

    def _note_update(self, optimizer: Any) -> None:
        if (step := self._watcher.step) is not None and not step.dropped:
            step.updates += 1
            when = (step.number, step.epoch, step.micros[-1].batch_idx)
            with self._run.failures.tolerated("measure the weights"):
                self._watcher.weights.updated(optimizer, when if step.sound else None)
        self._run.progress.enter("between steps")

    def _before_clipping(self, original: Callable[..., Any], model: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
        watcher = self._watcher
        if self._in_optimizer and (step := watcher.step) is not None and watcher.active():
            step.moved_midway, watcher.repeats_batch = watcher.repeats_batch, True
            self._decide(step, optimizer)
            if step.dropped:
                raise _Dropped
        return original(model, optimizer, *a, **k)

    def _before_bare_step(self, optimizer: Any, *_: Any) -> None:
        """For ``optimizers(use_pl_optimizer=False)``: the step runs, on no gradients if it is dropped."""
        if not self._in_optimizer and (step := self._watcher.step) is not None and self._watcher.active():
            self._decide(step, optimizer)

    def _after_bare_step(self, optimizer: Any, *_: Any) -> None:
        if not self._in_optimizer and self._watcher.step is not None and self._watcher.active():
            self._note_update(optimizer)

    def _decide(self, step: Step, optimizer: Any) -> None:
        run, watcher = self._run, self._watcher
        in_forward, watcher.in_forward = watcher.in_forward, False  # our own collective is not the model's
        step.decided = True
        try:
            if not step.dropped:
                run.progress.enter("optimizer")
                optimizers = run.trainer.optimizers
                step.optimizer, step.sound = optimizer, True
                step.number = run.progress.step if watcher.automatic else run.trainer.global_step
                step.optimizer_index = optimizers.index(optimizer) if optimizer in optimizers else 0
                run.progress.step = step.number
                with torch.set_grad_enabled(False):
                    row: Row = {}
                    with run.failures.tolerated("measure a step"):
                        row = self._measure(step)
                    self._on_row(step, row)
        finally:
            watcher.in_forward = in_forward
            if step.dropped:
                for parameter in run.module.parameters():
                    parameter.grad = None

    def _measure(self, step: Step) -> Row:
        watcher, device = self._watcher, self._run.device
        watcher.stopwatch.stop()
        if not (watcher.automatic and step.local_norms):
            watcher.note_buffers(step)
        row: Row = {
            "reduced_norm": total_norm(gradients_of(watcher.parameters(step.optimizer)), device),
            "weights": watcher.weights.measure(),
            "batch_size": sum([micro.size for micro in step.micros]) / len(step.micros),
            "last": step.micros[-1].last,
            "step_time": watcher.stopwatch.read(),
        }
        if losses := step.losses[step.losses_reported :] or step.losses[-1:]:
            row["loss"] = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
            step.losses_reported = len(step.losses)
        if step.buffer_norms:
            row["buffers"] = reduce(torch.add, step.buffer_norms)
        if step.local_norms:
            row["grad_norm"] = step.local_norms[step.optimizer_index]
            if watcher.scaler is not None and (scale := watcher.scaler._get_scale_async()) is not None:
                row["scale"] = scale = scale.reshape(()).to(device, non_blocking=True)
                row["grad_norm"] = row["grad_norm"] / scale
        return row
