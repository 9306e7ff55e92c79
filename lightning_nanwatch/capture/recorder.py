"""Follows each training step on this rank through its forward and backward passes, and measures on the way.

The loop's own calls are wrapped because no callback hook gives the unscaled loss, or the moment before the gradients
are averaged. No measurement waits for the device or for another rank.

This rank's row is sent at the end of each synchronised backward pass, where the ranks wait for each other anyway.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.capture.drawn_indices import stream_batch_size
from lightning_nanwatch.capture.events import (
    BackwardEnded,
    BackwardStarted,
    BatchEnded,
    BatchStarted,
    CollectiveComing,
    Events,
    ModelsChanged,
    RowLeaving,
    StepDropped,
    TableArrived,
    UpdatedByHand,
    on_event,
)
from lightning_nanwatch.capture.gradient_tap import BackwardPass
from lightning_nanwatch.capture.kept_batches import MOST_MICRO_BATCHES, BatchKeeper
from lightning_nanwatch.capture.loop import BatchPlace, Data, Loop
from lightning_nanwatch.capture.optimizers import Groups, NextOptimizer
from lightning_nanwatch.capture.packed import Packer
from lightning_nanwatch.capture.step import MicroBatch, Status, Step
from lightning_nanwatch.capture.unseen_updates import UnseenUpdates
from lightning_nanwatch.capture.update import Decision, Update
from lightning_nanwatch.capture.view import Phase, Timeline, View
from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.autograd import without_gradients
from lightning_nanwatch.compat.fsdp import is_called_by_fsdp
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.stopwatch import Stopwatch
from lightning_nanwatch.utils.tensors import dense, is_float, total_norm

_PLACES = {Phase.FORWARD: "forward", Phase.BACKWARD: "backward"}


class Judge(Protocol):
    """The session gives the recorder and the gate this much of the engine."""

    def is_watching(self) -> bool: ...

    def send_row(self, step: Step, reduced_norm: Tensor | None) -> None: ...

    def decide(self, update: Update) -> Decision: ...

    def catch_up(self) -> None: ...


def loss_of(output: object) -> Tensor | None:
    """Return the loss in a step's output, as a detached float32 scalar that shares no memory with it."""
    loss = output.get("loss") if not isinstance(output, Tensor) and isinstance(output, Mapping) else output
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        return None
    if type(loss) is Tensor and loss.dtype is torch.float32 and not loss.ndim:
        return loss.detach().clone()
    loss = dense(loss)
    return loss.mean(dtype=torch.float32) if loss.ndim else loss.to(torch.float32, copy=True)


class Recorder:
    """The loop routes the user's step through ``forward``, and each backward pass through ``backward``."""

    def __init__(self, loop: Loop, group: RankGroup, events: Events, judge: Judge, patches: Patches) -> None:
        self._loop = loop
        self._group = group
        self._events = events
        self._judge = judge
        self._data = loop.find(Data)
        self.timeline = Timeline()
        #: The context for a measurement that the guard relies on. A failure in it is noted in this rank's next row.
        self.measuring = group.errors.tolerated(
            "measure a step", "Such a step's tensors are checked one by one before its update.", self._note_failure
        )
        self._noting = group.errors.tolerated("note a batch's random state and indices")
        self.view = View(loop, group, self.timeline, self.measuring)
        self.stopwatch = Stopwatch(loop.device)
        self.data_wait = Stopwatch(torch.device("cpu"))  # The loop starts and stops it around each fetch.
        self.backward_passes = 0
        self._keeper = BatchKeeper(loop.device, self._pack)
        self._next_optimizer = NextOptimizer()
        self._groups = Groups(loop.model, group.progress)
        self._unseen_updates = UnseenUpdates(loop.model, loop.device)
        self._next_is_unmeasured = False  # The measurement of the last update has failed.
        self._is_unsynchronised = False  # DDP was told to keep the last backward pass local.

        for optimizer in loop.optimizers:  # During a step, FSDP1 shows views in place of the parameters.
            self.view.ownership.updates_model(optimizer)
        patches.callback(self._close)
        events.add(self)
        if group.world_size > 1 and loop.support.sharded:
            collective_tap.listen_to_functional(patches, self._on_collective)

    def _close(self) -> None:
        """Free device memory now. The pack's objects refer to each other, so they last until a garbage collection."""
        self.view.tap.close()
        self._keeper.release()
        self.timeline.step = None
        del self.view.buffers

    def _note_failure(self) -> None:
        step = self.timeline.step
        self._next_is_unmeasured = step is None or step.decided
        if step is not None:
            step.unmeasured = True

    def is_active(self) -> bool:
        return self.timeline.phase is not Phase.RERUN and self._judge.is_watching()

    @property
    def user_steps(self) -> bool:
        """Whether the ranks may come to their updates at different times, or to none."""
        return self._loop.style.user_steps or self.timeline.updates.are_by_hand

    def forward(self, place: BatchPlace, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the user's step, whose first argument is its batch."""
        if not self._judge.is_watching():
            return original(*args, **kwargs)
        self._group.raise_if_stopped()
        step = self.timeline.step
        if step is None or step.status is not Status.UPDATING:
            step = self.begin_batch(place.batch_idx)
            self.note_batch(step, place, *args)
        self._group.progress.enter("forward")
        with self.measuring:
            self.stopwatch.start()
        output = self.timeline.call_in(Phase.FORWARD, self._as_watched(original), *args, **kwargs)
        self._count_batch(step)
        loss = None
        with self.measuring:
            loss = loss_of(output)
            if self._loop.style.automatic:
                self._note_output(step, output, loss)
        if step.dropped:  # Manual optimization went on after the decision, and may have changed the buffers.
            self.drop(step)
        self._events.emit(BatchEnded(step, loss))
        if not self._loop.style.automatic:
            self.release_batches()
        return output

    def call_model(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make one of an observed loop's calls of the model. Its forward pass lasts until its backward pass begins."""
        self._group.raise_if_stopped()
        self.timeline.phase = Phase.FORWARD
        self._group.progress.enter("forward")
        return self._as_watched(call)(*args, **kwargs)

    def _as_watched(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        around = self.view.around_forward
        return forward if around is None else partial(around, forward)

    def begin_batch(self, batch_idx: int) -> Step:
        """Open a micro-batch, before the model is called for it."""
        progress = self._group.progress
        progress.stage = "train"
        progress.step = self._loop.global_step
        progress.batch_idx = batch_idx
        step = self.timeline.step
        is_full = step is not None and len(step.micro_batches) >= MOST_MICRO_BATCHES
        if step is None or step.decided or not step.micro_batches or (is_full and self.user_steps):
            step = self._begin_step()
        if step.micro_batches:
            step.micro_batches[-1].output = None
        step.micro_batches.append(micro := MicroBatch(None, batch_idx, (), 0, False, None, {}))
        with self._noting:
            micro.random = RandomState.take(self._loop.device)
        return step

    def note_batch(self, step: Step, place: BatchPlace, batch: Any, *arguments: Any, counts: bool = True) -> None:
        """Complete the open micro-batch. One that ``counts`` is known to be one of every rank's."""
        micro = step.micro_batches[-1]
        micro.batch_idx = self._group.progress.batch_idx = place.batch_idx
        micro.arguments = arguments
        micro.last = place.is_last
        micro.is_accumulated = place.is_accumulated
        micro.cuts_window_short = place.cuts_window_short
        micro.is_counted = not counts
        if self._data is not None:
            with self._noting:
                micro.drawn = self._data.drawn()
                micro.loaders = self._data.loaders
        if not isinstance(batch, Iterator):  # A step that fetches its own batch may yet find that there is none.
            self._keep_batch(micro, batch)
            self._count_batch(step)
        self._events.emit(BatchStarted(step))

    def follow_models(self, has_joined: bool) -> None:
        with self.measuring:
            self.view.follow_models(has_joined)
        self._groups = Groups(self._loop.model, self._group.progress)
        step = self.timeline.step
        if not has_joined and step is not None and (step.decided or not self._loop.has_parameters):
            self._keeper.release()
            self.forget_loaders()
        self._events.emit(ModelsChanged(has_joined))

    def _begin_step(self) -> Step:
        progress = self._group.progress
        buffers = self.view.buffers
        ddp = self.view.tap.ddp
        self._keeper.release()
        self.timeline.step = step = Step(progress.step, progress.epoch, unmeasured=self._next_is_unmeasured)
        self._next_is_unmeasured = False
        with self.measuring:
            if progress.batches < 2:
                buffers.rescan()  # Buffers may be registered in the first forward pass, or between epochs.
            if buffers.exist:
                step.buffers_broadcast = ddp is not None and ddp.will_sync_module_buffers()
                without_gradients(buffers.save)
        return step

    def _count_batch(self, step: Step) -> None:
        micro = step.micro_batches[-1]
        if not micro.is_counted:
            micro.is_counted = True
            self._group.progress.batches += 1
            self._group.progress.advance(True, self._group.collectives_made())

    def _keep_batch(self, micro: MicroBatch, batch: Any) -> None:
        try:
            self._keeper.keep(micro, batch, 0 if micro.last else stream_batch_size(micro.loaders.get("")))
        except Exception as error:
            micro.batch = None
            if self._group.rank == 0:
                text = f"the batch cannot be read ({error}). Checks that need it are off; the rest go on."
                self._group.errors.warn_once("batch", text)

    def _pack(self, packer: Packer) -> None:
        if self.timeline.step is not None:
            self.timeline.step.pack(packer)

    def _note_output(self, step: Step, output: object, loss: Tensor | None) -> None:
        self.note_loss(step, loss)
        if type(output) is dict and len(output) > 1:
            tensors = {key: each.detach() for key, each in output.items() if isinstance(each, Tensor)}
            step.micro_batches[-1].output = tensors

    def note_loss(self, step: Step, loss: Tensor | None) -> None:
        if loss is not None:
            loss = loss if loss.device == self._loop.device else loss.to(self._loop.device, non_blocking=True)
            step.micro_batches[-1].loss = loss
            step.losses.append(loss)
            step.new_losses += 1
            step.mark("loss", loss)

    def note_buffers(self, step: Step) -> None:
        if not self.view.buffers.exist:
            return
        with self.measuring:
            if (norm := self.view.buffers.measure()) is not None:
                step.buffer_norms.append(norm)
                step.mark("buffer", norm)

    @on_event
    def _compare_large_buffers(self, event: RowLeaving) -> None:
        if (flags := self.view.buffers.compare_large()) is not None:
            event.local["large buffers"] = flags

    @on_event
    def _note_large_buffers(self, event: TableArrived) -> None:
        if "large buffers" in event.local:
            self.view.buffers.note_comparison(event.local["large buffers"].tolist())

    @on_event
    def _before_collective(self, event: CollectiveComing) -> None:
        if self.timeline.phase in _PLACES and not (self._loop.support.sharded and is_called_by_fsdp()):
            self._on_collective(collective_tap.mixed(event.method, event.arguments))

    def _on_collective(self, tensors: list[Tensor]) -> None:
        step = self.timeline.step
        floats = list(filter(is_float, tensors))
        if floats and step is not None and (place := _PLACES.get(self.timeline.phase)):
            with self.measuring:
                step.mark(place, total_norm(floats, self._loop.device), spreads=True, in_collective=True)
            step.collectives += 1

    def backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        step = self.timeline.step
        if step is None or not self.is_active():
            return original(loss, *args, **kwargs)
        loop = self._loop
        progress = self._group.progress
        groups: list[list[Tensor]] = []
        with self.measuring:
            if not (loop.style.automatic or loop.style.is_observed):
                self.note_loss(step, loss_of(loss))
            groups = self._measured_groups()
        self._count_batch(step)
        self._events.emit(BackwardStarted(step))
        self._is_unsynchronised = self.view.tap.is_kept_local
        line = calling_line() if loop.optimizers[1:] else None
        finish = partial(self._finish_pass, step, line)
        progress.enter("backward")
        progress.is_computing = True
        run = partial(self.timeline.call_in, Phase.BACKWARD, original, loss, *args, **kwargs)
        try:
            result, unfinished = self.view.tap.backward(run, loss, groups, self._computed, finish)
        finally:
            progress.is_computing = False
            self.backward_passes += 1
        self._events.emit(BackwardEnded(loss))
        if unfinished is not None:
            finish(unfinished)
        if self.user_steps and self._brings_ranks_together(step):
            self.ask(Update(step, scaler_follows=loop.style.loss_scale() is not None))
        if not loop.style.automatic:
            self.stopwatch.start()
        return result

    def other_backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Wrap torch's own function, and note the line of a backward pass that does not come through ``backward``."""
        updates = self.timeline.updates
        is_unseen = self.timeline.phase is not Phase.BACKWARD and self._group.progress.phase != "diagnosis"
        if updates.unseen_backward is None and is_unseen and self.is_active():
            updates.unseen_backward = calling_line()
        original(*args, **kwargs)

    def _measured_groups(self) -> list[list[Tensor]]:
        loop = self._loop
        if not loop.support.sees_gradients:
            return [[*loop.model.parameters()]]
        may_lack_optimizers = not loop.optimizers if loop.style.is_observed else loop.style.user_steps
        return self._groups.of(loop.optimizers, with_rest=may_lack_optimizers)

    def _computed(self) -> None:
        self._group.progress.is_computing = False
        self.stopwatch.stop()

    def _finish_pass(self, step: Step, line: object, measured: BackwardPass) -> None:
        """Record a backward pass, and send this rank's row if the pass was one of all ranks."""
        step.local_norms = measured.norms
        for index, norms in enumerate(measured.norms):
            step.mark("backward", norms.total, index, spreads=measured.synchronises)
        self.note_buffers(step)
        step.collectives += measured.synchronises
        step.averaged = measured.synchronises if self._loop.style.automatic else measured.has_averaged
        if not self._brings_ranks_together(step):
            return
        reduced_norm = None
        with self.measuring:
            optimizers = self._loop.optimizers
            if optimizers:
                expected = (
                    self._next_optimizer.guess(optimizers, step.updates, line) if optimizers[1:] else optimizers[0]
                )
                self._set_optimizer(step, expected)
                if measured.has_returned and self.view.tap.ddp is not None:
                    reduced_norm = self.gradient_norm(step, expected)
        self.timeline.call_in(Phase.JUDGING, without_gradients, self._judge.send_row, step, reduced_norm)

    def _brings_ranks_together(self, step: Step) -> bool:
        """Whether all ranks have just made the same backward pass, and an update may follow."""
        if self._loop.style.automatic:
            return not (step.micro_batches[-1].is_accumulated or self._is_unsynchronised)
        ddp = self.view.tap.ddp
        is_among_all = ddp is None or ddp.process_group.size() == self._group.world_size
        return self._group.world_size == 1 or (step.averaged and is_among_all and not self._is_unsynchronised)

    def _set_optimizer(self, step: Step, optimizer: Optimizer) -> None:
        progress = self._group.progress
        step.optimizer_index = self._groups.index_of(optimizer, self._loop.optimizers)
        if not self._loop.style.automatic:
            progress.step = self._loop.global_step
        step.number = progress.step

    def gradient_norm(self, step: Step, optimizer: Optimizer) -> Tensor:
        """The norm of the gradients that this optimizer would apply now."""
        return self.view.tap.gradient_norm(parameters_of(optimizer), step.optimizer_index)

    def ask(self, update: Update) -> Decision:
        return self.timeline.call_in(Phase.JUDGING, without_gradients, self._judge.decide, update)

    def judge_left_out_update(self) -> None:
        """Read the table of a batch after which this rank has not stepped, since other ranks may have."""
        step = self.timeline.step
        if step is None or step.decided:
            return
        if self._group.world_size > 1 and self._brings_ranks_together(step):
            self.ask(Update(step, scaler_follows=self._loop.style.loss_scale() is not None))

    def update_is_due(self, step: Step, optimizer: Optimizer) -> None:
        """Note that this optimizer is about to make the step's own update."""
        step.moved_midway = step.status is Status.UPDATING
        if step.dropped:
            return
        progress = self._group.progress
        progress.enter("optimizer")
        self._set_optimizer(step, optimizer)
        self._next_optimizer.stepped(optimizer)
        updates = self.timeline.updates
        updates.times = hash((updates.times, progress.position))
        updates.are_local |= self._is_unsynchronised

    def update_was_made(self, step: Step) -> None:
        step.updates += 1
        self.timeline.updates.last_step = step.number
        self._judge.catch_up()

    def look_for_updates_by_hand(self) -> None:
        """Call this after each batch, for as long as no optimizer has stepped."""
        if self._unseen_updates.after_batch():
            self.timeline.updates.are_by_hand = True
            if (step := self.timeline.step) is not None:
                step.status = Status.DROPPED if step.dropped else Status.UPDATED
            self._events.emit(UpdatedByHand())

    def drop(self, step: Step, restores_buffers: bool = True) -> None:
        """Note that the step makes no further update, and undo what it has done to the buffers."""
        step.status = Status.DROPPED if step.decided else Status.DOOMED
        if restores_buffers:
            with self._group.errors.tolerated("restore the buffers", "They are checked again at the next step."):
                self.view.buffers.restore()
        self._events.emit(StepDropped())

    def release_batches(self) -> None:
        """Let go of the step's batches, if it has been decided and the user's step has returned."""
        step = self.timeline.step
        if step is None or not step.decided or self.timeline.phase in (Phase.FORWARD, Phase.BACKWARD):
            return
        if not step.dropped and self._loop.expects_update():
            return
        self._keeper.release()
        self.forget_loaders()
        if step.dropped:
            self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self._loop.model.parameters():
            parameter.grad = None

    def forget_loaders(self) -> None:
        for micro in self.timeline.step.micro_batches if self.timeline.step is not None else ():
            micro.forget_loaders()
