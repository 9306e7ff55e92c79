"""What is kept about the optimizer step under way. None of it outlives the start of the next one."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_nanwatch.records.evidence import Flag
from lightning_nanwatch.runtime.batches import batch_size, map_tensors
from lightning_nanwatch.runtime.random_state import RandomState


@dataclass
class Micro:
    """One call of ``training_step``. ``batch`` is None when the step fetches its own or it cannot be read."""

    batch: Any
    batch_idx: int
    arguments: tuple[Any, ...]  # those after the batch
    size: int
    last: bool
    random: RandomState
    drawn: dict[str, list[int]]  # dataset indices, by the path of each loader's part of the batch
    versions: list[tuple[Tensor, int]] = field(default_factory=list)
    loss: Tensor | None = None

    def release(self) -> None:
        self.batch, self.versions = None, []

    @property
    def overwritten(self) -> bool:
        """Whether the step has changed the kept batch in place."""
        return _changed(self.versions)


def _changed(versions: list[tuple[Tensor, int]]) -> bool:
    return any(tensor._version != version for tensor, version in versions)


class BatchKeeper:
    """Keeps each batch in containers of our own. Tensors are copied only if the model writes to its batches."""

    def __init__(self) -> None:
        self._previous: list[tuple[Tensor, int]] | None = None
        self._model_writes = False

    def keep(self, micro: Micro, batch: Any, usual_size: int) -> None:
        self._model_writes |= _changed(self._previous or [])
        clone = self._model_writes or self._previous is None
        self._previous = versions = []

        def keep_tensor(_: str, tensor: Tensor) -> Tensor:
            if not tensor.is_inference():
                versions.append((tensor, tensor._version))
            return tensor.detach().clone().requires_grad_(tensor.requires_grad) if clone else tensor

        micro.batch = map_tensors(batch, keep_tensor)
        micro.size = batch_size(batch, len(next(iter(micro.drawn.values()), ())) or usual_size)
        micro.versions = [] if clone else versions


@dataclass
class Step:
    """The micro-batches since the last update, and the on-device measurements taken on the way."""

    number: int
    epoch: int
    buffers_broadcast: bool  # DDP overwrote this rank's buffers with rank 0's as the step began
    micros: list[Micro] = field(default_factory=list)
    marks: list[tuple[Flag, Tensor, int | None]] = field(default_factory=list)  # with the optimizer concerned
    era: int = 0
    losses: list[Tensor] = field(default_factory=list)
    losses_reported: int = 0  # how many of them a decision has covered
    buffer_norms: list[Tensor] = field(default_factory=list)
    local_norms: list[Tensor] = field(default_factory=list)  # for each optimizer, after the last backward pass
    layer_flags: list[tuple[str, Tensor]] = field(default_factory=list)  # only under watch_layers
    repaired_buffers: dict[str, str] = field(default_factory=dict)
    optimizer: Any = None
    optimizer_index: int = 0
    updates: int = 0  # that have moved the weights since the step began
    moved_midway: bool = False  # the optimizer evaluates the batch again at other weights, as LBFGS does
    decided: bool = False
    dropped: bool = False
    sound: bool = True  # the gradients that the optimizer gets are finite

    def mark(
        self,
        place: str,
        value: Tensor,
        optimizer: int | None = None,
        spreads: bool = False,
        in_collective: bool = False,
    ) -> None:
        self.marks.append((Flag(place, len(self.micros) - 1, self.era, spreads, in_collective), value, optimizer))
