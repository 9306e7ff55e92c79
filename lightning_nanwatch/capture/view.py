"""What a check may read of the training steps on this rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, Final, TypeVar

from torch import Tensor

from lightning_nanwatch.capture.buffers import Buffers
from lightning_nanwatch.capture.gradient_tap import GradientTap
from lightning_nanwatch.capture.loop import Loop
from lightning_nanwatch.capture.optimizers import Ownership
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.weights import Weights
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.autograd import without_gradients
from lightning_nanwatch.compat.modules import CALL
from lightning_nanwatch.records.internal_errors import InternalErrors, Tolerance
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.tensors import dense

T = TypeVar("T")


class Phase(str, Enum):
    IDLE = "between batches"
    BATCH = "in a batch, and outside the user's step"
    FORWARD = "in the user's step"
    BACKWARD = "in a backward pass"
    JUDGING = "in the pack's own exchange or decision"
    RERUN = "in a rerun, which is no part of the step"


@dataclass
class Updates:
    """What is known of this rank's updates so far."""

    last_step: int | None = None
    times: int = 0  # This is a hash of the batches at which the rank has updated the weights that the ranks share.
    are_local: bool = False  # Some were made on gradients that ``no_sync`` had kept local.
    are_by_hand: bool = False  # The weights change with no optimizer step.
    unseen_backward: tuple[str, int] | None = None  # The user's code has made a backward pass of its own at this line.
    bypass: tuple[str, int] | None = None  # This line has called the model for an update, and not DDP's wrapper.


@dataclass
class Timeline:
    """Where this rank stands. The recorder writes it."""

    phase: Phase = Phase.IDLE
    step: Step | None = None
    updates: Updates = field(default_factory=Updates)

    def call_in(self, phase: Phase, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        before = self.phase
        self.phase = phase
        try:
            return function(*args, **kwargs)
        finally:
            self.phase = before


class View:
    """A session offers this capability in a fit."""

    def __init__(self, loop: Loop, group: RankGroup, timeline: Timeline, measuring: Tolerance) -> None:
        self.loop: Final = loop
        self.buffers: Final = Buffers(loop.model, loop.device)
        self.weights: Final = Weights(loop.model, loop.device, loop.support.sees_gradients)
        self.tap: Final = GradientTap(loop, group, measuring)
        self.ownership = Ownership(loop.model, loop.unreplicated())
        #: While this is set, the user's forward passes are made through ``around_forward(forward, ...)``.
        self.around_forward: Callable[..., Any] | None = None
        self._timeline = timeline
        self._progress = group.progress

    def follow_models(self, has_joined: bool) -> None:
        """Take in a model that has joined the loop, and let go of those that have left."""
        self.tap.follow_wrappers()
        self.ownership = Ownership(self.loop.model, self.loop.unreplicated())
        without_gradients(self.buffers.follow_models)
        if has_joined:
            self.weights.survey()

    @property
    def step(self) -> Step | None:
        return self._timeline.step

    @property
    def phase(self) -> Phase:
        return self._timeline.phase

    @property
    def updates(self) -> Updates:
        return self._timeline.updates

    @contextmanager
    def rerunning(self) -> Iterator[None]:
        """Treat nothing that runs in the block as part of the step."""
        self._progress.enter("diagnosis")
        before = self._timeline.phase
        self._timeline.phase = Phase.RERUN
        try:
            yield
        finally:
            self._timeline.phase = before
            self._progress.enter("optimizer")

    def repair_buffers(self, step: Step) -> None:
        """Put back the buffers if this open step has damaged them. It still fails when its update is due."""
        if found := self.buffers.damage():
            step.repaired_buffers |= found
            self.buffers.restore()

    def watch_layers(self, errors: InternalErrors, patches: Patches) -> None:
        """Measure the output of every submodule after its hooks have run, which costs one op for each."""

        def call(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            first = output[0] if isinstance(output, tuple) and output else output
            is_measurable = isinstance(first, Tensor) and first.is_floating_point() and first.numel()
            if is_measurable and self.phase is Phase.FORWARD and self.step is not None:
                with errors.tolerated("flag a layer's output"):
                    self.step.layer_flags.append((name, dense(first).max()))
            return output

        for name, layer in self.loop.model.named_modules():
            if name:
                patches.wrap(layer, CALL, partial(call, name), is_of_model=True)
