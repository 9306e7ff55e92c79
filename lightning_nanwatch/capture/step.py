"""What is kept about the optimizer step under way. None of it outlives the start of the next one."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lightning_nanwatch.capture.packed import Packed, Packer, unpacked
from lightning_nanwatch.utils.batches import map_leaves
from lightning_nanwatch.utils.random_state import RandomState


class Flag(NamedTuple):
    """A measurement within a step that was not finite.

    ``era`` counts the collectives that came before it. What a flag that ``spreads`` saw has reached the other
    ranks by the next era.
    """

    place: str  # forward, loss, backward or buffer
    micro: int
    era: int
    spreads: bool = False
    in_collective: bool = False


@dataclass
class MicroBatch:
    """One call of ``training_step``.

    ``batch`` is None when the step fetches its own, when it cannot be read, and once it has been released.
    """

    batch: Any
    batch_idx: int
    arguments: tuple[Any, ...]  # those after the batch
    size: int
    last: bool
    random: RandomState | None
    drawn: dict[str, list[int]]  # dataset indices, by the path of each loader's part of the batch
    versions: list[tuple[Tensor, int]] = field(default_factory=list)
    loss: Tensor | None = None
    outline: Any = None  # what is left of a batch that was released to save memory

    def release(self) -> None:
        self.batch, self.versions, self.random, self.loss = None, [], None, None

    @property
    def remains(self) -> Any:
        """The batch, or its outline if that is all that was kept."""
        return map_leaves(self.outline, lambda _, leaf: unpacked(leaf)) if self.batch is None else self.batch

    @property
    def overwritten(self) -> bool:
        """Whether the step has changed the kept batch in place."""
        return changed_in_place(self.versions)


def changed_in_place(versions: list[tuple[Tensor, int]]) -> bool:
    return any(tensor._version != version for tensor, version in versions)


@dataclass
class Step:
    """The micro-batches since the last update, and the on-device measurements taken on the way."""

    number: int
    epoch: int
    buffers_broadcast: bool  # DDP overwrote this rank's buffers with rank 0's as the step began
    micro_batches: list[MicroBatch] = field(default_factory=list)
    marks: list[tuple[Flag, Tensor | Packed, int | None]] = field(default_factory=list)  # with the optimizer concerned
    era: int = 0
    losses: list[Tensor | Packed] = field(default_factory=list)
    losses_reported: int = 0  # how many of them a row has covered
    buffer_norms: list[Tensor] = field(default_factory=list)
    local_norms: list[Tensor] = field(default_factory=list)  # for each optimizer, after the last backward pass
    layer_flags: list[tuple[str, Tensor]] = field(default_factory=list)  # only under watch_layers
    repaired_buffers: dict[str, str] = field(default_factory=dict)
    optimizer: Any = None
    optimizer_index: int = 0
    is_due: bool = False  # that optimizer is about to step, and is not merely expected to
    series: int = 0  # rank 0's optimizer_index, by which all ranks file the step's numbers
    exchanges: int = 0
    scaler_follows: bool = False  # a GradScaler has yet to look at the gradients, and leaves out an overflow
    suspect: bool = False  # the last exchange showed a non-finite value, on which the guard acts at the update
    averaged: bool = False  # the last backward pass averaged the gradients over the ranks
    updates: int = 0  # that have moved the weights since the step began
    moved_midway: bool = False  # the optimizer evaluates the batch again at other weights, as LBFGS does
    unmeasured: bool = False  # a measurement failed on this rank
    decided: bool = False
    dropped: bool = False
    sound: bool = True  # the gradients that the optimizer gets are finite

    def pack(self, packer: Packer) -> None:
        self.marks = [(flag, packer.pack(value), optimizer) for flag, value, optimizer in self.marks]
        self.losses = list(map(packer.pack, self.losses))
        self.buffer_norms = [sum(self.buffer_norms[1:], self.buffer_norms[0])] if self.buffer_norms else []

    def forget_measurements(self) -> None:
        """Let go of what has been shown to be finite, since a step may go on for a whole epoch."""
        self.marks, self.buffer_norms, self.layer_flags, self.unmeasured = [], [], [], False
        self.losses, self.losses_reported = self.losses[-1:], len(self.losses[-1:])

    def mark(
        self,
        place: str,
        value: Tensor,
        optimizer: int | None = None,
        spreads: bool = False,
        in_collective: bool = False,
    ) -> None:
        self.marks.append(
            (Flag(place, len(self.micro_batches) - 1, self.era, spreads, in_collective), value, optimizer)
        )
