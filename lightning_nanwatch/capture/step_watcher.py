"""Follows each training step on this rank through its forward and backward passes, and measures on the way.

The loop's own calls are wrapped because no callback hook gives the unscaled loss, or the moment before the gradients
are averaged. No measurement waits for the device or for another rank.

The ranks exchange their rows once for each backward pass that DDP synchronises, since that is where they wait for each
other anyway. Lightning's own loop always steps the optimizer next, so there the exchange comes just before the update
and judges it. Where the user's code chooses when to step, the exchange comes straight after the backward pass.

Where no code of the user's can change the gradients before the update, the row leaves early, beside DDP's last bucket.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.capture.backward_pass import BackwardPass
from lightning_nanwatch.capture.buffers import Buffers
from lightning_nanwatch.capture.drawn_indices import stream_batch_size
from lightning_nanwatch.capture.gradient_tap import GradientTap
from lightning_nanwatch.capture.kept_batches import MOST_MICRO_BATCHES, BatchKeeper
from lightning_nanwatch.capture.optimizers import Groups, NextOptimizer, Ownership
from lightning_nanwatch.capture.packed import Packer
from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.capture.stopwatch import Stopwatch
from lightning_nanwatch.capture.training import Training
from lightning_nanwatch.capture.weights import Weights, parameters_of
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import dense, is_float, total_norm

# A broken link mostly shows in the first steps, and only a row that leaves late lets all ranks refuse that update.
_LATE_EXCHANGES = 10


class StepListener(Protocol):
    def is_watching(self) -> bool: ...
    def emit(self, hook: str, *args: object) -> None: ...
    def judge_backward(self, step: Step) -> None: ...
    def send_early(self, step: Step) -> None: ...


def loss_of(output: object) -> Tensor | None:
    """Return the loss in a step's output, as a detached float32 scalar that shares no memory with it."""
    loss = output.get("loss") if not isinstance(output, Tensor) and isinstance(output, Mapping) else output
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        return None
    loss = dense(loss)
    return loss.mean(dtype=torch.float32) if loss.ndim else loss.to(torch.float32, copy=True)


class StepWatcher:
    """The loop routes its forward and backward passes through ``training_step`` and ``backward``."""

    def __init__(self, training: Training, group: RankGroup, listener: StepListener, patches: Patches) -> None:
        self.training, self._group, self._listener, self._patches = training, group, listener, patches
        model, device, style = training.model, training.device, training.style
        self._failed = False
        #: The context for a measurement that the guard relies on. A failure in it is noted in this rank's next row.
        self.measuring = group.errors.tolerated(
            "measure a step", "Such a step's tensors are checked one by one before its update.", self._note_failure
        )
        self.buffers = Buffers(model, device)
        self.weights = Weights(model, device, training.support.sees_gradients)
        self.tap = GradientTap(training.wrapped_model, device, training.support, self.measuring)
        self.scaler = style.scaler
        self.step: Step | None = None
        self._paused = False  # This is true during a replay.
        self.stopwatch = Stopwatch(device)
        self.data_wait = Stopwatch(torch.device("cpu"))  # The loop starts and stops it around each fetch.
        self.automatic = style.automatic
        self.exchanges_at_backward = style.user_steps or not style.has_optimizer
        self.in_batch = self.in_forward = self.in_backward = self._uncounted = False
        self.backward_passes = 0
        self.awaits_update = False  # A backward pass has been made since the last decision.
        #: This is true while an optimizer whose update was judged may evaluate the batch again, as LBFGS does.
        self.repeats_batch = False
        #: Whether the ranks have taken optimizer steps on gradients that were kept local with ``no_sync``.
        self.steps_locally = False
        self._unsynchronised = False
        #: A hash of the batches at which this rank has updated the weights that the ranks share.
        self.update_times = 0
        self.last_updated_step: int | None = None
        self.updates_by_hand = False
        self.ownership = Ownership(model, self.tap.ddp)
        for optimizer in training.optimizers:  # During a step, FSDP1 shows views in place of the parameters.
            self.ownership.updates_model(optimizer)
        self._keeper, self._next_optimizer = BatchKeeper(device, self._pack), NextOptimizer()
        self._groups = Groups(training, group.progress, with_rest=self.exchanges_at_backward)
        user_code_follows = self.exchanges_at_backward or bool(style.gradient_hooks)
        self.tap.reads_reduced = user_code_follows or style.clips_first
        # Buffers are read while DDP's all-reduce is in flight, unless the user's code runs after that.
        self._reads_buffers_early = self.tap.ddp is not None and not user_code_follows
        is_among_all = self.tap.ddp is not None and self.tap.ddp.process_group is dist.group.WORLD
        #: Whether nothing on this rank keeps a row from leaving before DDP has finished averaging.
        self.overlaps = is_among_all and group.world_size > 1 and not self.tap.reads_reduced and self.scaler is None
        #: Whether the last table said so of every rank. They must agree, or their collectives could change order.
        self.all_overlap = False
        self._usual_collectives = 0  # The last synchronised backward pass made this many.
        patches.callback(self._close)
        if group.world_size > 1:
            patches.enter_context(collective_tap.listening(self._on_collective))
            if training.support.sharded:
                collective_tap.listen_to_functional(patches, self._on_collective)

    def _close(self) -> None:
        """Free device memory now. The pack's objects refer to each other, so they last until a garbage collection."""
        self.tap.close()
        self._keeper.release()
        self.step = None
        del self.buffers

    def _note_failure(self) -> None:
        self._failed = True

    def take_failure(self) -> bool:
        """Whether a measurement has failed since the last call."""
        failed, self._failed = self._failed, False
        return failed

    @contextmanager
    def apart_from_model(self) -> Iterator[None]:
        """Run the block without gradients, and do not count its collectives as the model's. Judging happens here."""
        in_forward, self.in_forward, recording = self.in_forward, False, torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            yield
        finally:
            self.in_forward = in_forward
            torch._C._set_grad_enabled(recording)

    @contextmanager
    def paused_for(self, phase: str) -> Iterator[None]:
        """Enter this phase, and do not treat anything that runs in the block as part of the step."""
        self._paused = True
        self._group.progress.enter(phase)
        try:
            yield
        finally:
            self._paused = False
            self._group.progress.enter("optimizer")

    def drop(self, step: Step) -> None:
        """Call off the update, and undo what the step has done to the buffers."""
        step.dropped = True
        with self._group.errors.tolerated("restore the buffers", "They are checked again at the next step."):
            self.buffers.restore()

    def set_optimizer(self, step: Step, optimizer: Optimizer, is_certain: bool = True) -> None:
        """Say which optimizer's update is to be judged."""
        progress = self._group.progress
        step.optimizer, step.optimizer_index, step.sound = optimizer, self._groups.index_of(optimizer), True
        step.number = progress.step = progress.step if self.automatic else self.training.global_step
        step.is_due = is_certain
        if is_certain:
            self._next_optimizer.stepped(optimizer)
            self.steps_locally |= self._unsynchronised
            self.update_times = hash((self.update_times, progress.position))

    @property
    def exchanges_at_update(self) -> bool:
        """Whether every rank comes to the coming update together, and has not yet exchanged its row."""
        return not self.exchanges_at_backward and not self._unsynchronised

    def reduced_norm(self, step: Step) -> Tensor:
        """The norm of the gradients that the step's optimizer would apply."""
        return self.tap.gradient_norm(parameters_of(step.optimizer), step.optimizer_index)

    def skips_overflow(self, optimizer: Optimizer) -> bool:
        """Whether a ``GradScaler`` has told this fused optimizer to leave out an update that overflows."""
        return getattr(optimizer, "found_inf", None) is not None

    def clear_dropped_gradients(self) -> None:
        if self.step is not None and self.step.dropped and self.step.decided:
            for parameter in self.training.model.parameters():
                parameter.grad = None

    def release_batches(self) -> None:
        """Let go of the step's batches, if it has been decided and ``training_step`` has returned."""
        if self.step is not None and self.step.decided and not (self.in_forward or self.in_backward):
            self._keeper.release()
            self.clear_dropped_gradients()
            self.forget_loaders()

    def forget_loaders(self) -> None:
        for micro in self.step.micro_batches if self.step is not None else ():
            micro.forget_loaders()

    def watch_layers(self) -> None:
        """Measure the output of every submodule after its hooks have run, which costs one op for each."""
        for name, layer in self.training.model.named_modules():
            if name:
                self._patches.wrap(layer, "_call_impl", partial(self._call_layer, name), is_of_model=True)

    def _call_layer(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        first = output[0] if isinstance(output, tuple) and output else output
        watched = self.in_forward and not self._paused and self.step is not None
        if watched and isinstance(first, Tensor) and first.is_floating_point() and first.numel():
            with self._group.errors.tolerated("flag a layer's output"):
                self.step.layer_flags.append((name, dense(first).max()))  # type: ignore[union-attr]
        return output

    def active(self) -> bool:
        return not self._paused and self._listener.is_watching()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._listener.is_watching():
            return original(*args, **kwargs)
        group = self._group
        group.raise_if_stopped()
        step = self.step if self.repeats_batch else None
        if step is None:
            step = self._begin_batch(args)
            self._listener.emit("batch_start", step)
        group.progress.enter("forward")
        with self.measuring:
            self.stopwatch.start()
        self.in_forward = True
        try:
            output = original(*args, **kwargs)
        finally:
            self.in_forward = False
        self._count_batch()
        loss = None
        with self.measuring:
            if (loss := loss_of(output)) is not None and self.automatic:
                self._note_loss(step, loss)
            if type(output) is dict and len(output) > 1 and self.automatic:
                tensors = {key: each.detach() for key, each in output.items() if isinstance(each, Tensor)}
                step.micro_batches[-1].output = tensors
        if step.dropped:
            self.drop(step)  # Manual optimization went on after the decision, and may have changed the buffers.
            self._listener.emit("dropped", step)
        self._listener.emit("batch_end", step, loss)
        if not self.automatic:
            self.release_batches()
        return output

    def _begin_batch(self, args: tuple[Any, ...]) -> Step:
        step, progress, (batch_idx, is_last) = self.step, self._group.progress, self.training.batch_place()
        progress.step, progress.batch_idx = self.training.global_step, batch_idx
        is_full = step is not None and self.exchanges_at_backward and len(step.micro_batches) >= MOST_MICRO_BATCHES
        if step is None or step.decided or is_full:
            self._keeper.release()
            self.step = step = self._begin_step()
        micro = MicroBatch(None, batch_idx, args[1:], 0, is_last, None, {})
        with self._group.errors.tolerated("note a batch's random state and indices"):
            micro.random, micro.drawn = RandomState.take(self._group.device), self.training.data.drawn()
            micro.loaders = self.training.data.loaders
        if step.micro_batches:
            step.micro_batches[-1].output = None
        step.micro_batches.append(micro)
        progress.stage, self._uncounted = "train", True
        if not isinstance(args[0], Iterator):  # A step that fetches its own batch may yet find that there is none.
            self._keep_batch(micro, args[0])
            self._count_batch()
        return step

    def _count_batch(self) -> None:
        if self._uncounted:
            self._uncounted = False
            self._group.progress.batches += 1
            self._group.progress.advance(True, self._group.collectives_made())

    def _begin_step(self) -> Step:
        progress, ddp = self._group.progress, self.tap.ddp
        step = Step(progress.step, progress.epoch, buffers_broadcast=False)
        with self.measuring:
            if self.training.style.has_new_hooks():
                self.overlaps, self._reads_buffers_early, self.tap.reads_reduced = False, False, True
            if progress.batches < 2:
                self.buffers.rescan()  # Buffers may be registered in the first forward pass, or between epochs.
            if self.buffers.exist:
                step.buffers_broadcast = ddp is not None and ddp.will_sync_module_buffers()
                with torch.no_grad():
                    self.buffers.save()
        return step

    def _keep_batch(self, micro: MicroBatch, batch: Any) -> None:
        try:
            self._keeper.keep(micro, batch, 0 if micro.last else stream_batch_size(self.training.data.loaders.get("")))
        except Exception as error:
            micro.batch = None
            if self._group.rank == 0:
                text = f"the batch cannot be read ({error}). Checks that need it are off; the rest go on."
                self._group.errors.warn_once("batch", text)

    def _pack(self, packer: Packer) -> None:
        if self.step is not None:
            self.step.pack(packer)

    def _note_loss(self, step: Step, loss: Tensor) -> None:
        step.micro_batches[-1].loss = loss = loss.to(self._group.device, non_blocking=True)
        step.losses.append(loss)
        step.mark("loss", loss)

    def _measure_buffers(self) -> Tensor | None:
        if self.buffers.exist:
            with self.measuring:
                return self.buffers.measure()
        return None

    def note_buffers(self, step: Step, norm: Tensor | None = None) -> None:
        """Record the buffers' norm in the step. It is measured now unless it is given."""
        if (norm := self._measure_buffers() if norm is None else norm) is not None:
            step.buffer_norms.append(norm)
            step.mark("buffer", norm)

    def _on_collective(self, tensors: list[Tensor]) -> None:
        step = self.step
        if step is None or self._paused or not (self.in_forward or self.in_backward):
            return
        if floats := [tensor for tensor in tensors if is_float(tensor)]:
            with self.measuring:
                norm = total_norm(floats, self._group.device)
                step.mark("backward" if self.in_backward else "forward", norm, spreads=True, in_collective=True)
            step.collectives += 1

    def backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (step := self.step) is None or not self.active():
            return original(loss, *args, **kwargs)
        group, ddp = self._group, self.tap.ddp
        groups: list[list[Tensor]] = []
        with self.measuring:
            if not self.automatic and (scalar := loss_of(loss)) is not None:
                self._note_loss(step, scalar)
            groups = (
                self._groups.current()
                if self.training.support.sees_gradients
                else [[*self.training.model.parameters()]]
            )
        self._count_batch()
        self._listener.emit("backward_start", step)
        group.progress.enter("backward")
        this, step.sent_row = BackwardPass(step, self.tap.synchronises, self._count_collectives), None
        # Under DDP's `join`, a rank that has run out of data answers only DDP's own collectives.
        self._unsynchronised = ddp is not None and (not this.spreads or ddp._join_config.enable)
        self.in_backward = True
        group.progress.is_computing = True
        try:
            call, computed = partial(original, loss, *args, **kwargs), partial(self._computed, this)
            measured = partial(self._send_early_if_safe, step, this)
            result, norms = self.tap.backward(call, loss, groups, this.begun, computed, measured)
        finally:
            self.in_backward, self.awaits_update = False, True
            group.progress.is_computing = False
            self.backward_passes += 1
        if step.sent_row is None:
            self._note_pass(step, this, norms)
        self._usual_collectives = this.collectives if this.spreads else self._usual_collectives
        step.averaged = this.spreads if self.automatic else this.has_averaged
        self._listener.emit("backward_end", step, loss)
        if self.exchanges_at_backward and self._brings_ranks_together(step):
            self._exchange_after_backward(step)
        if not self.automatic:
            self.stopwatch.start()
        return result

    def _count_collectives(self) -> int:
        return 0 if self.tap.ddp is None else self._group.collectives_made(self.tap.ddp.process_group)

    def _computed(self, this: BackwardPass) -> None:
        this.computed()
        self._group.progress.is_computing = False
        self.stopwatch.stop()
        this.buffer_norm = self._measure_buffers() if self._reads_buffers_early else None

    def _note_pass(self, step: Step, this: BackwardPass, norms: list[Tensor]) -> None:
        this.note(norms)
        self.note_buffers(step, this.buffer_norm)
        step.collectives += this.spreads

    def _send_early_if_safe(self, step: Step, this: BackwardPass, norms: list[Tensor]) -> None:
        """Send the row if the update comes next, and DDP has launched every bucket, so that the row cannot meet one."""
        is_allowed = self.overlaps and self.all_overlap and self._group.progress.exchanges >= _LATE_EXCHANGES
        is_complete = this.collectives == self._usual_collectives > 0 and self.tap.reads_during_reduction
        is_audited = self.tap.sketch is not None and not self.tap.sketch.is_probe
        if is_allowed and is_complete and not (is_audited or step.dropped) and self._brings_ranks_together(step):
            self._note_pass(step, this, norms)
            self.set_optimizer(step, self.training.optimizers[0], is_certain=False)
            self.in_backward = False  # The exchange is not one of the model's own collectives.
            with self.apart_from_model():
                self._listener.send_early(step)
            self.in_backward = True

    def _brings_ranks_together(self, step: Step) -> bool:
        """Whether all ranks have just finished this backward pass, and an update may follow."""
        group, ddp = self._group, self.tap.ddp
        if self.automatic:
            return not (self.training.is_accumulating() or self._unsynchronised)
        return group.world_size == 1 or (
            step.averaged and (ddp is None or ddp.process_group.size() == group.world_size)
        )

    def _exchange_after_backward(self, step: Step) -> None:
        optimizers = self.training.optimizers
        with self.measuring:
            expected = self._next_optimizer.guess(optimizers, step.updates) if optimizers[1:] else optimizers[0]
            self.set_optimizer(step, expected, is_certain=False)
        with self.apart_from_model():
            self._listener.judge_backward(step)
