"""The records of the current optimizer step. None of them is kept once the next step starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lightning_nanwatch.capture.packed import Packed, Packer, unpacked
from lightning_nanwatch.compat.tensors import version_of
from lightning_nanwatch.utils.batches import map_leaves
from lightning_nanwatch.utils.random_state import RandomState


class Flag(NamedTuple):
    """A measurement within a step that was not finite.

    If ``spreads`` is true, the measured values went into a collective. They may then have caused any flag, on any rank,
    that has a greater ``collectives_before``.
    """

    place: str  # This is "forward", "loss", "backward" or "buffer".
    micro: int
    collectives_before: int
    spreads: bool = False
    in_collective: bool = False


class Norms(NamedTuple):
    """The norm of some parameters or of their gradients, together and one by one."""

    total: Tensor
    each: Tensor
    owners: list[int]  # This is the ``id`` of each one's parameter.


class OutsideModel(NamedTuple):
    """A non-finite value that arose after the model had returned finite outputs."""

    op: str | None
    is_backward: bool
    operands: list[Tensor]
    result: Tensor | None
    lines: list[tuple[str, int]]  # These are the lines of the model's call and of the backward pass.
    rows: list[int]  # The gradient is not finite for these rows of the model's inputs.


class Trace(Protocol):
    """What was noted of an observed loop's backward pass, and of the calls of the model that led to it.

    Every method but ``tensors`` waits for the device.
    """

    def tensors(self) -> list[Tensor]:
        """All that it keeps alive."""

    def find_batch(self, micro: "MicroBatch") -> None:
        """Give the micro-batch its loader's batch and indices, if only their contents can show which that was."""

    def outside_model(self, micro: "MicroBatch") -> OutsideModel | None: ...

    def as_rerun(self, micro: "MicroBatch") -> "MicroBatch":
        """The same micro-batch with the model's inputs as its batch, for the capability ``ModelCalls``."""

    def positions(self, micro: "MicroBatch", rows: list[int]) -> tuple[list[int], bool]:
        """Where these rows of the model's inputs lie in the loader's batch, and whether that is certain."""


@dataclass
class MicroBatch:
    """One call of ``training_step``, or one backward pass of an observed loop.

    ``batch`` is None when the step fetches its own, when it cannot be read, and once it has been released.
    """

    batch: Any
    batch_idx: int
    arguments: tuple[object, ...]  # These are the arguments that follow the batch.
    size: int
    last: bool
    random: RandomState | None
    drawn: dict[str, list[int]]  # This maps the path of each loader's part of the batch to its dataset indices.
    loaders: Mapping[str, Any] = field(default_factory=dict)  # These are the loaders at those paths.
    loader_name: str | None = None  # In an evaluation with several loaders, this is the number of this batch's.
    versions: list[tuple[Tensor, int]] = field(default_factory=list)
    is_accumulated: bool = False  # This and the next are as in ``BatchPlace``.
    cuts_window_short: bool = False
    is_counted: bool = False
    loss: Tensor | None = None
    output: Any = None  # This is what the step returned besides its loss. Only the latest micro-batch has it.
    outline: Any = None  # This summarises a batch that was released to save memory.
    trace: Trace | None = None
    is_of_model: bool = False  # The loader's batch is not known, so ``batch`` holds the model's inputs.
    doubt: str | None = None  # This says why a rerun may differ from the step.

    def release(self) -> None:
        self.batch = None
        self.trace = None
        self.random = None
        self.loss = None
        self.output = None
        self.versions = []

    def forget_loaders(self) -> None:
        """Let go of the loaders, so that one which the loop replaces is freed at once."""
        self.loaders = {}
        self.drawn = {}

    @property
    def remains(self) -> Any:
        """The batch, or its outline if that is all that was kept."""
        return map_leaves(self.outline, lambda _, leaf: unpacked(leaf)) if self.batch is None else self.batch

    @property
    def overwritten(self) -> bool:
        """Whether the step has changed the kept batch in place."""
        return changed_in_place(self.versions)


def changed_in_place(versions: list[tuple[Tensor, int]]) -> bool:
    return any(version_of(tensor) != version for tensor, version in versions)


class Status(Enum):
    OPEN = "no update has been asked for"
    DOOMED = "it is dropped, and its update has yet to be asked for"
    UPDATING = "its update is allowed, and the optimizer may evaluate the batch again, as LBFGS does"
    UPDATED = "its update is allowed"
    DROPPED = "its update was refused"


_UNDECIDED = (Status.OPEN, Status.DOOMED)
_DROPPED = (Status.DOOMED, Status.DROPPED)


@dataclass
class Step:
    """The micro-batches since the last update, and the measurements taken on the way. Checks only read it."""

    number: int
    epoch: int
    status: Status = Status.OPEN
    buffers_broadcast: bool = False  # DDP overwrote this rank's buffers with rank 0's as the step began.
    micro_batches: list[MicroBatch] = field(default_factory=list)
    # The int is an optimizer's index.
    marks: list[tuple[Flag, Tensor | Packed, int | None]] = field(default_factory=list)
    collectives: int = 0  # This counts the collectives so far that mixed the ranks' values.
    losses: list[Tensor | Packed] = field(default_factory=list)
    new_losses: int = 0  # This many of the last losses have been in no table that was read.
    buffer_norms: list[Tensor] = field(default_factory=list)
    local_norms: list[Norms] = field(default_factory=list)  # The last backward pass left one for each optimizer.
    layer_flags: list[tuple[str, Tensor]] = field(default_factory=list)  # Only ``watch_layers`` fills this.
    repaired_buffers: dict[str, str] = field(default_factory=dict)
    optimizer_index: int = 0
    series: int = 0  # This is rank 0's optimizer_index, under which all ranks record the step's numbers.
    tables: int = 0  # This counts the tables that have been read.
    averaged: bool = False  # The last backward pass averaged the gradients over the ranks.
    updates: int = 0  # This many updates have changed the weights since the step began.
    moved_midway: bool = False  # The optimizer has evaluated the batch again at other weights.
    unmeasured: bool = False  # A measurement failed on this rank.
    sound: bool = True  # The gradients of the latest update are finite on this rank.

    @property
    def decided(self) -> bool:
        return self.status not in _UNDECIDED

    @property
    def dropped(self) -> bool:
        return self.status in _DROPPED

    def pack(self, packer: Packer) -> None:
        self.marks = [(flag, packer.pack(value), optimizer) for flag, value, optimizer in self.marks]
        self.losses = list(map(packer.pack, self.losses))
        self.buffer_norms = [sum(self.buffer_norms[1:], self.buffer_norms[0])] if self.buffer_norms else []

    def forget_measurements(self) -> None:
        """Free the measurements that are known to be finite, because a step may last a whole epoch."""
        self.marks = []
        self.buffer_norms = []
        self.layer_flags = []
        self.unmeasured = False
        self.losses = self.losses[-1:]

    def forget_gradients(self) -> None:
        """The user's code has thrown away the gradients so far. What their batches did to the buffers remains."""
        self.marks = [
            each for each in self.marks if each[0].place == "buffer" or each[0].micro + 1 == len(self.micro_batches)
        ]
        self.losses = []
        self.new_losses = 0

    def mark(
        self,
        place: str,
        value: Tensor,
        optimizer: int | None = None,
        spreads: bool = False,
        in_collective: bool = False,
    ) -> None:
        flag = Flag(place, len(self.micro_batches) - 1, self.collectives, spreads, in_collective)
        self.marks.append((flag, value, optimizer))
