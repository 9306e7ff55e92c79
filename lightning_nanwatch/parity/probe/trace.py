"""What a rank records of a run, and the folder through which one run hands that to the next."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanwatch.parity.measured import Measured


class CannotCompare(Exception):
    """Its message says why, as the rest of a sentence."""


class Change(NamedTuple):
    """How a tensor has changed since the last update."""

    by: Tensor
    rounding: float  # The tensor's own precision allows an error of this size.


@dataclass
class Update:
    """One step of an optimizer. Only rank 0 keeps the tensors of the gradients and the changes."""

    step: Measured
    settings: list[dict[str, Any]]  # These are the numbers that the script has set in each parameter group.
    first_pass: int  # This many backward passes had come before its own.
    weights: dict[str, Change] = field(default_factory=dict)
    buffers: dict[str, Change] = field(default_factory=dict)


class Figure(NamedTuple):
    """A value that the script has logged."""

    value: float
    is_rate: bool = False  # It is one of the run's learning rates.
    is_result: bool = False  # The script has worked it out at an epoch's end, or something acts on it.


class Moment(NamedTuple):
    name: str
    is_of_epoch: bool
    after: int  # It counts updates for an epoch's figure, and else backward passes.


@dataclass
class Reading:
    """One pass over a loader. ``sizes`` has the number of samples in each batch."""

    length: int | None  # The loader has this many batches, when it is left alone.
    batch_size: int = 0  # Its first batch has this many samples, when it is left alone.
    sizes: list[int] = field(default_factory=list)
    is_training: bool = False
    is_same_on_all_ranks: bool = False  # Only the run on one rank can tell this.


@dataclass
class Trace:
    rank: int = 0
    world_size: int = 1
    entry: str | None = None
    updates: int = 0
    compared_updates: int = 0  # The later ones only lead to a validation.
    readings: dict[str, Reading] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)  # These are the loaders' lengths, by where each was built.
    figures: dict[Moment, Figure] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    noise_shapes: set[tuple[int, ...]] = field(default_factory=set)
    main: str | None = None  # Epochs are counted by this reading's loader.
    #: At each step of the first optimizer: the backward passes and the main loader's batches so far, and the rate.
    passes: list[int] = field(default_factory=list)
    fetches: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    base_rate: float | None = None
    batch_limit: float = 1.0  # As in Lightning, this is a share of the loader or, as an int, a number of batches.
    batch_size: int = 0  # The model has been called on this many samples, if no loader gives them.
    input_values: int = 0  # The model has been given this many numbers for the first update.
    has_padded: bool = False
    divides_by_batch_size: bool = False
    has_validated: bool = False
    states_its_size: bool = False


class Folder:
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def save(self, value: object, *name: object) -> None:
        torch.save(value, draft := self._path / f"saving.{os.getpid()}")
        draft.replace(self._file(name))

    def has(self, *name: object) -> bool:
        return self._file(name).exists()

    def load(self, *name: object) -> Any:
        return torch.load(self._file(name), weights_only=False)

    def _file(self, name: tuple[object, ...]) -> Path:
        return self._path / f"{'-'.join(map(str, name))}.pt"

    def traces(self) -> list[Trace]:
        """The trace of each rank, or none unless every rank has made an update."""
        ranks = range(self.load("trace", 0).world_size if self.has("trace", 0) else 0)
        return [self.load("trace", rank) for rank in ranks] if all(self.has("trace", each) for each in ranks) else []
