"""Follows each training step on this rank through its forward and backward passes, and measures on the way.

The strategy's methods are wrapped because no callback hook gives the unscaled loss, or the moment before the gradients
are averaged. Nothing here waits for the device or for another rank.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_nanwatch.runtime import collective_tap
from lightning_nanwatch.runtime.buffers import Buffers
from lightning_nanwatch.runtime.gradient_tap import GradientTap
from lightning_nanwatch.runtime.loaders import Loaders
from lightning_nanwatch.runtime.random_state import RandomState
from lightning_nanwatch.runtime.run import Run
from lightning_nanwatch.runtime.step import BatchKeeper, Micro, Step
from lightning_nanwatch.runtime.stopwatch import Stopwatch
from lightning_nanwatch.runtime.tensors import dense, is_float, total_norm
from lightning_nanwatch.runtime.user_hooks import gradient_hooks, overrides
from lightning_nanwatch.runtime.weights import Weights, parameters_of

_MOST_MICROS = 256  # whose batches are kept; manual optimization and SWA can go a whole epoch without an update


class Listener(Protocol):
    def is_watching(self) -> bool: ...
    def on_batch_start(self, step: Step) -> None: ...
    def on_batch_end(self, step: Step, loss: Tensor | None) -> None: ...


def loss_of(output: Any) -> Tensor | None:
    """The loss in what a step returned, as a detached scalar of its own."""
    loss = output.get("loss") if not isinstance(output, Tensor) and isinstance(output, Mapping) else output
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        return None
    loss = dense(loss)
    return loss.mean(dtype=torch.float32) if loss.ndim else loss.to(torch.float32, copy=True)


class StepWatcher:
    def __init__(self, run: Run, loaders: Loaders, listener: Listener) -> None:
        self._run, self.loaders, self._listener = run, loaders, listener
        trainer, patches = run.trainer, run.patches
        self.buffers = Buffers(run.module, run.device)
        self.weights = Weights(run.module, run.device)
        self.tap = GradientTap(trainer.strategy.model, run.device, run.sharded)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.step: Step | None = None
        self._paused = False  # during a replay
        self.stopwatch = Stopwatch(run.device)
        self.automatic = run.module.automatic_optimization
        self.in_forward = self._in_backward = self._uncounted = False
        #: Set while an optimizer that has had its decision may evaluate the batch again, as LBFGS does.
        self.repeats_batch = False
        self._keeper = BatchKeeper()
        self.tap.reads_reduced = not self.automatic or bool(gradient_hooks(trainer))
        # Buffers are read while DDP's all-reduce is in flight, unless the user's code runs after that.
        users = self.tap.reads_reduced or overrides(run.module, "backward")
        self._reads_buffers_early = self.tap.ddp is not None and not users
        patches.callback(self.tap.close)
        patches.wrap(trainer.strategy, "training_step", self._training_step)
        patches.wrap(trainer.strategy, "backward", self._backward)
        if run.world_size > 1:
            patches.enter_context(collective_tap.listening(self._on_collective))
            if run.sharded:
                collective_tap.hear_functional(patches, self._on_collective)

    @contextmanager
    def paused_for(self, phase: str) -> Iterator[None]:
        """Nothing that runs inside is taken for part of the step."""
        self._paused = True
        self._run.progress.enter(phase)
        try:
            yield
        finally:
            self._paused = False
            self._run.progress.enter("optimizer")

    def drop(self, step: Step) -> None:
        """Call off the update, and undo what the step has done to the buffers."""
        step.dropped = True
        with self._run.failures.tolerated("restore the buffers"):
            self.buffers.restore()

    def watch_layers(self) -> None:
        """Flag the output of every module, hooks included, at the cost of an op each."""
        for name, layer in self._run.module.named_modules():
            if name:
                self._run.patches.wrap(layer, "_call_impl", partial(self._call_layer, name))

    def _call_layer(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        first = output[0] if isinstance(output, tuple) and output else output
        watched = self.in_forward and not self._paused and self.step is not None
        if watched and isinstance(first, Tensor) and first.is_floating_point() and first.numel():
            self.step.layer_flags.append((name, dense(first).max()))  # type: ignore[union-attr]
        return output

    def active(self) -> bool:
        return not self._paused and self._listener.is_watching()

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._listener.is_watching():
            return original(*args, **kwargs)
        run = self._run
        run.check()
        step = self.step if self.repeats_batch else None
        if step is None:
            step = self._begin_batch(args)
            self._listener.on_batch_start(step)
        run.progress.enter("forward")
        self.stopwatch.start()
        self.in_forward = True
        try:
            output = original(*args, **kwargs)
        finally:
            self.in_forward = False
        self._count_batch()
        loss = loss_of(output)
        if self.automatic and loss is not None:
            self._note_loss(step, loss)
        if step.dropped:
            self.drop(step)  # manual optimization went on after the decision
        self._listener.on_batch_end(step, loss)
        return output

    def _begin_batch(self, args: tuple[Any, ...]) -> Step:
        run, step, progress = self._run, self.step, self._run.progress
        epoch_loop = run.trainer.fit_loop.epoch_loop
        random = RandomState.take(run.device)
        progress.step, progress.batch_idx = epoch_loop.global_step, epoch_loop.batch_idx
        if step is None or step.decided or (not self.automatic and len(step.micros) >= _MOST_MICROS):
            self.step = step = self._begin_step()
        last = epoch_loop._num_ready_batches_reached()
        micro = Micro(None, epoch_loop.batch_idx, args[1:], 0, last, random, self.loaders.drawn())
        step.micros.append(micro)
        if len(step.micros) > _MOST_MICROS:
            step.micros[-1 - _MOST_MICROS].release()
        progress.stage, progress.ending = "train", last
        self._uncounted = True
        if not isinstance(args[0], Iterator):  # a step that fetches its own batch may yet find that there is none
            self._keep_batch(micro, args[0])
            self._count_batch()
        return step

    def _count_batch(self) -> None:
        self._run.progress.batches += self._uncounted
        self._uncounted = False

    def _begin_step(self) -> Step:
        progress, ddp = self._run.progress, self.tap.ddp
        if progress.batches < 2:
            self.buffers.rescan()  # buffers may be registered in the first forward pass, or between epochs
        step = Step(progress.step, progress.epoch, buffers_broadcast=False)
        if self.buffers.exist:
            step.buffers_broadcast = ddp is not None and ddp.will_sync_module_buffers()
            with torch.no_grad(), self._run.failures.tolerated("copy the buffers"):
                self.buffers.save()
        return step

    def _keep_batch(self, micro: Micro, batch: Any) -> None:
        try:
            self._keeper.keep(micro, batch, 0 if micro.last else self.loaders.stream_batch_size)
        except Exception as error:
            micro.batch = None
            if self._run.rank == 0:
                text = f"the batch cannot be read ({error}). Checks that need it are off; the rest go on."
                self._run.failures.warn_once("batch", text)

    def _note_loss(self, step: Step, loss: Tensor) -> None:
        step.micros[-1].loss = loss = loss.to(self._run.device, non_blocking=True)
        step.losses.append(loss)
        step.mark("loss", loss)

    def _measure_buffers(self) -> Tensor | None:
        if self.buffers.exist:
            with self._run.failures.tolerated("measure the buffers"):
                return self.buffers.measure()
        return None

    def note_buffers(self, step: Step, norm: Tensor | None = None) -> None:
        """Flag the buffers by this norm, or as they are now."""
        if (norm := self._measure_buffers() if norm is None else norm) is not None:
            step.buffer_norms.append(norm)
            step.mark("buffer", norm)

    def _on_collective(self, tensors: list[Tensor]) -> None:
        step = self.step
        if step is None or self._paused or not (self.in_forward or self._in_backward):
            return
        if floats := [tensor for tensor in tensors if is_float(tensor)]:
            norm = total_norm(floats, self._run.device)
            step.mark("backward" if self._in_backward else "forward", norm, spreads=True, in_collective=True)
            step.era += 1

    def parameters(self, optimizer: Any) -> list[Tensor]:
        return parameters_of(optimizer) if self._run.support.sees_gradients else []

    def _backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (step := self.step) is None or not self.active():
            return original(loss, *args, **kwargs)
        if not self.automatic and (scalar := loss_of(loss)) is not None:
            self._note_loss(step, scalar)
        self._count_batch()
        self._run.progress.enter("backward")
        groups = [self.parameters(optimizer) for optimizer in self._run.trainer.optimizers]
        spreads = self.tap.synchronises
        buffer_norm = None

        def computed() -> None:
            nonlocal buffer_norm
            self.stopwatch.stop()
            buffer_norm = self._measure_buffers() if self._reads_buffers_early else None

        self._in_backward = True
        try:
            result, step.local_norms = self.tap.backward(
                partial(original, loss, *args, **kwargs), loss, groups, computed
            )
        finally:
            self._in_backward = False
        for index, norm in enumerate(step.local_norms):
            step.mark("backward", norm, index, spreads=spreads)
        self.note_buffers(step, buffer_norm)
        step.era += spreads
        if not self.automatic:
            self.stopwatch.start()
        return result
