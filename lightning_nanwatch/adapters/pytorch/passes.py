"""Turns a script's calls of its model, its backward passes and its optimizers' steps into the steps of a session.

A micro-batch opens at the first call of the model with gradients on, so that the buffers are saved in time. What it is
becomes known only at its backward pass, whose graph shows which calls it has used, and so which batch and optimizers.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.calls import Call
from lightning_nanwatch.adapters.pytorch.data import PlainData, plain_tensors
from lightning_nanwatch.adapters.pytorch.epochs import EpochCounter
from lightning_nanwatch.adapters.pytorch.evaluation import ScriptEvaluation
from lightning_nanwatch.adapters.pytorch.graph import Graph
from lightning_nanwatch.adapters.pytorch.loop import PlainLoop
from lightning_nanwatch.adapters.pytorch.models import Member
from lightning_nanwatch.adapters.pytorch.targets import Target
from lightning_nanwatch.adapters.pytorch.trace import PassTrace, inputs_of
from lightning_nanwatch.capture.events import BatchEnded
from lightning_nanwatch.capture.recorder import loss_of
from lightning_nanwatch.capture.step import MicroBatch, Status, Step
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.user_code import calling_line, short
from lightning_nanwatch.utils.random_state import RandomState

_MOST_CALLS = 16  # Further calls for one backward pass are not noted, and count as the script's own code.


class Reach(NamedTuple):
    """What a backward pass will give gradients to."""

    graph: Graph
    members: list[Member]
    optimizers: list[Optimizer]


class Passes:
    """Only the training thread may call it."""

    def __init__(self, session: Session, loop: PlainLoop, data: PlainData) -> None:
        self.session = session
        self.loop = loop
        self.epochs = EpochCounter(session, data)
        self.evaluation = ScriptEvaluation(session.events, data)
        self._data = data
        self._recorder = session.recorder
        self._timeline = session.recorder.timeline
        self._progress = session.group.progress
        self._noting = session.group.errors.tolerated("follow a call of the model", "A failure in it gets no line.")
        self._open: MicroBatch | None = None
        self._own_calls: list[Call] = []  # These were made for the open micro-batch.
        self._earlier_calls: list[Call] = []  # A backward pass may yet use these.
        self._has_moved_on = False  # The script has fetched a batch since its last call.
        self._passes = 0  # The current step has had this many.
        self._gradients: list[weakref.ref[Tensor]] = []  # Each of the step's optimizers has one of its parameters here.
        self._bypass: tuple[str, int] | None = None
        self._has_unseen_model = False
        self._timeline.phase = Phase.BATCH  # All of the user's loop belongs to its latest batch.

    @property
    def calls(self) -> list[Call]:
        return [*self._earlier_calls, *self._own_calls]

    def models_changed(self, has_joined: bool, is_ready: bool = True) -> None:
        """A model that is not ready may yet load a checkpoint or be frozen, and is looked at again when it trains."""
        self._has_unseen_model |= not is_ready
        if not has_joined:
            self._earlier_calls = [each for each in self._earlier_calls if each.module() is not None]
            self._own_calls = [each for each in self._own_calls if each.module() is not None]
            self._data.release_ended()
            if not self.loop.has_parameters:
                self.session.gate.withdraw()
        self.loop.in_pass = []
        self._recorder.follow_models(has_joined)

    def count_step(self) -> None:
        """Call this before a batch. A skipped step counts too."""
        step = self._timeline.step
        if step is not None and step.decided and step.status is not Status.UPDATING:
            self.loop.global_step = max(self.loop.global_step, step.number + 1)

    def open_batch(self, member: Member | None) -> Step:
        """The model is about to be called with gradients on, or a backward pass is about to begin."""
        step = self._timeline.step
        if member is not None:
            self.loop.in_pass = [member]
        if step is not None and step.status is Status.UPDATING:  # LBFGS evaluates the same batch again.
            return step
        if step is not None and self._open is not None and not step.decided:
            if not self._has_moved_on:
                return step
            self._abandon(step)
        self._timeline.phase = Phase.BATCH
        self.evaluation.end_if_over()
        if step is not None and self._open is None:
            self.session.events.emit(BatchEnded(step, None))
            self.session.after_batch()
        if self._has_unseen_model:
            self._has_unseen_model = False
            self._recorder.follow_models(has_joined=True)
        self.count_step()
        if self._progress.position % 2 or not self._progress.position:
            self._progress.advance(False, self.session.group.collectives_made())
            self.session.before_batch()
        opened = self._recorder.begin_batch(self.epochs.next_batch)
        if opened is not step:
            self._passes = 0
            self._gradients = []
            self._bypass = None
            self.loop.forget_reached()
        with self._recorder.measuring:
            self._recorder.stopwatch.start()
        self._keep_live_calls()
        self._open = opened.micro_batches[-1]
        self._has_moved_on = False
        return opened

    def _keep_live_calls(self) -> None:
        self._earlier_calls = [each for each in self.calls if each.upstream() is not None][-_MOST_CALLS:]
        self._own_calls = []

    def _abandon(self, step: Step) -> None:
        """The open micro-batch has had no backward pass. It stays in the step only if it has moved some statistics."""
        is_training = any(layer.training for each in self._own_calls if (layer := each.module()) is not None)
        if is_training and self._recorder.view.buffers.statistics:
            self._describe(step, Graph([], []), counts=False)
            self._recorder.note_buffers(step)
        else:
            step.micro_batches.pop()
            step.marks = [each for each in step.marks if each[0].micro < len(step.micro_batches)]

    def note_fetch(self) -> None:
        """The script is fetching a batch, or has come to the end of its loader."""
        self._has_moved_on = True
        self.note_left_out()

    def note_left_out(self) -> None:
        for call in self._own_calls:
            if call.is_through_ddp and not call.is_left_out and call.expects_backward:
                call.is_left_out = True
                self._progress.left_out = self._progress.left_out[0] + 1, short(*call.line) if call.line else ""

    def call(
        self, run: Callable[..., Any], target: Target, is_through_ddp: bool, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """Make a call of a model, or of a part of one."""
        step = self.open_batch(target.member)
        if len(self._own_calls) >= _MOST_CALLS:
            self._own_calls = [each for each in self._own_calls if each.upstream() is not None]
        layer = target.layer()
        call = None
        with self._noting:
            if len(self._own_calls) < _MOST_CALLS and layer is not None:
                random = (not self._own_calls and step.micro_batches[-1].random) or RandomState.take(self.loop.device)
                begun = Call.begin(layer, target, self.loop.device, random, is_through_ddp)
                upstream = begun.note_inputs(args, kwargs)
                self._own_calls.append(call := begun)
        try:
            output = self._recorder.call_model(run, *args, **kwargs)
        except Exception:
            if call is not None and self._open is not None:
                self._own_calls = [call]
                self._describe(step, Graph([], []), counts=False)
                self._has_moved_on = True
            raise
        if call is not None:
            with self._noting:
                call.note_outputs(output, upstream)
                call.expects_backward = self._recorder.view.tap.synchronises and layer is not None and layer.training
        return output

    def _is_bypass(self, graph: Graph) -> bool:
        is_replicated = self.loop.placement.world_size > 1 and not self.loop.support.sharded
        return is_replicated and bool(graph.calls) and not any(each.is_through_ddp for each in graph.calls)

    def is_training(self, reach: Reach) -> bool:
        """Whether a backward pass belongs to a step. One rank may by itself train a probe, or take a saliency map."""
        if not reach.members:
            return bool(reach.optimizers) and self.loop.guards_every_optimizer and self.loop.placement.world_size == 1
        layers = (layer for each in reach.graph.calls if (layer := each.module()) is not None)
        return not self._is_bypass(reach.graph) or any(each.training for each in layers)

    def backward(self, run: Callable[[], None], root: Tensor, keeps_graph: bool, reach: Reach) -> None:
        """Make a backward pass from ``root``."""
        graph, members, optimizers = reach
        self._has_moved_on = False
        step = self.open_batch(None)
        loop = self.loop
        loop.in_pass = members
        self._timeline.phase = Phase.BATCH
        is_bypass = self._is_bypass(graph)
        self._bypass = graph.calls[0].line if is_bypass else None
        self._forget_cleared_gradients(step)
        loop.note_reached(optimizers)
        self._passes += 1
        for call in (each for each in graph.calls if each.is_left_out):
            call.is_left_out = False
            self._progress.left_out = self._progress.left_out[0] - 1, self._progress.left_out[1]
        scale = loop.style.loss_scale()
        if self._open is not None:
            self._describe(step, graph, counts=not is_bypass)
        self._data.batches_per_step = len({each.batch_idx for each in step.micro_batches}) or 1
        if isinstance(trace := step.micro_batches[-1].trace, PassTrace):
            trace.graph = graph
            trace.line = calling_line()
            trace.scale = 1.0 if scale is None else scale
        self._open = None
        self._keep_live_calls()
        if not keeps_graph:
            self._earlier_calls = [each for each in self._earlier_calls if each not in graph.calls]
        with self._recorder.measuring:
            if root.numel() == 1 and (loss := loss_of(root)) is not None:
                self._recorder.note_loss(step, loss if scale is None else loss / _scalar(scale, loss))
        with ExitStack() as hooks:
            with self._noting:
                graph.tap(hooks, self._noting)
            self._recorder.backward(lambda _: run(), root)
        self._progress.enter("between steps")
        self._gradients = [
            weakref.ref(found) for each in loop.optimizers if (found := _with_gradient(each)) is not None
        ]

    def _forget_cleared_gradients(self, step: Step) -> None:
        """The script may have seen a bad loss or gradient itself, and have called ``zero_grad`` in place of a step."""
        parameters = [each for ref in self._gradients if (each := ref()) is not None]
        if parameters and all(each.grad is None for each in parameters):
            step.forget_gradients()
            self._passes = 0

    def _describe(self, step: Step, graph: Graph, counts: bool) -> None:
        """Give the open micro-batch its batch, its place in the epoch and its trace."""
        micro = step.micro_batches[-1]
        unused = [each for each in self._own_calls if each not in graph.calls]
        calls = graph.calls or unused
        data = self._data
        place = self.epochs.begin_batch(plain_tensors([each.inputs for each in calls]))
        if len(step.micro_batches) == 1:
            step.epoch = self._progress.epoch
        data.may_reorder = False  # The batch that is kept is the loader's own.
        micro.is_of_model = data.current is None
        micro.trace = PassTrace(self.loop.model, graph, unused, data.candidates if micro.is_of_model else [])
        batch = inputs_of(calls) if data.current is None else data.current.batch
        self._recorder.note_batch(step, place, batch, counts=counts)
        data.forget_batches()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._timeline.phase is Phase.FORWARD and self._passes:
            self._timeline.phase = Phase.BATCH
        step = self._timeline.step
        if self._bypass is not None and step is not None and not step.averaged and self.loop.expects_update(optimizer):
            self._timeline.updates.bypass = self._bypass
            self._bypass = None
            self._progress.batches += 1
            self._progress.advance(True, self.session.group.collectives_made())

    def after_update(self, optimizer: Optimizer) -> None:
        self.loop.note_stepped(optimizer)
        step = self._timeline.step
        has_no_pass = step is not None and not (step.decided or self._passes)
        if step is not None and has_no_pass and self._recorder.view.ownership.updates_shared(optimizer):
            step.status = Status.UPDATED  # Its gradients came in another way, such as from `torch.autograd.grad`.
            self._timeline.phase = Phase.BATCH
            self._open = None
        self._recorder.release_batches()

    def finish(self) -> None:
        """The training is over."""
        self._progress.has_left_loop = True
        if self.session.is_watching():
            self._timeline.phase = Phase.BATCH
            self.evaluation.end()
            self.count_step()
            self.epochs.end_epoch()


def _scalar(scale: Tensor | float, like: Tensor) -> Tensor | float:
    return scale.reshape(()).to(like.device, non_blocking=True) if isinstance(scale, Tensor) else scale


def _with_gradient(optimizer: Optimizer) -> Tensor | None:
    return next((each for group in optimizer.param_groups for each in group["params"] if each.grad is not None), None)
