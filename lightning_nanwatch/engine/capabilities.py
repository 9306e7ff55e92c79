"""What a loop may offer besides its core. ``capture/loop.py`` has three more, and ``StepFunction`` is one too."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_nanwatch.capture.events import BatchStarted, Events, StepDropped, on_event
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.damage import Damage
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.delivery import Destination


class Epochs(ABC):
    """The loop runs epochs over loaders that should be split between the ranks."""

    @property
    @abstractmethod
    def batches_per_epoch(self) -> float:
        """This is infinite if it is not known."""

    @property
    @abstractmethod
    def batches_per_step(self) -> int: ...

    @abstractmethod
    def worker_seed(self, loader: object) -> int | None:
        """The seed from which this loader's workers began, if it has workers and that is known."""

    @abstractmethod
    def reordered_sampler(self, loader: object) -> str | None:
        """The name of the user's own sampler, if the loop has shuffled or replaced it to shard this loader."""

    @abstractmethod
    def inner_indices(self, sampler: object) -> list[Any] | None:
        """What the user's own sampler yielded, if the loop has wrapped it in this one to shard it."""


class EpochEnds(ABC):
    """The loop itself ends its epochs and its run, and shows when it is about to."""

    @abstractmethod
    def reason_to_end(self) -> str:
        """What would end this rank's epoch or run now: ``"should_stop"``, ``"max_steps"`` or else ``"data"``."""


@dataclass(frozen=True)
class ModelCalls:
    """The loop cannot rerun a whole step, but can rerun the calls of the model that a ``Trace`` holds."""

    function: StepFunction


@dataclass(frozen=True)
class EpochResult:
    """A value that was logged for a whole evaluation or training epoch, as this rank has it."""

    value: float
    is_from_epoch_end: bool  # It was computed after the last batch, and so probably from kept outputs.
    readers: list[str]  # These act on it, as a checkpoint or an early stop does.


class Evaluation(ABC):
    """The loop validates or tests. None of these methods makes a collective."""

    @abstractmethod
    def step_function(self, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> StepFunction:
        """The user's evaluation step. ``failing`` picks the tensors to trace from what it logs and what it returns."""

    @abstractmethod
    def loaders(self) -> list[tuple[Any, float]]:
        """Each loader, with the number of its batches that are used."""

    @abstractmethod
    def drawn(self, dataloader_idx: int) -> tuple[Any, list[int]]:
        """This loader, and the indices of its latest batch if they are certain."""

    @abstractmethod
    def results(self) -> dict[str, Tensor]:
        """The logged values as the loop last computed them."""

    @abstractmethod
    def epoch_results(self) -> dict[str, EpochResult]:
        """The results of the evaluation that has just ended. This waits for the device."""

    @abstractmethod
    def training_results(self) -> dict[str, EpochResult]:
        """The same for the training epoch that has just ended."""

    @abstractmethod
    def is_in_users_code(self) -> bool:
        """Whether the user's code, and not the loop itself, has asked for what this thread is doing."""


class Predictions(ABC):
    @abstractmethod
    def unkept(self) -> int | None:
        """The number of samples to predict, if each rank returns its results and no hook is there to take them."""


class Dashboards(ABC):
    """The loop wants curves."""

    @abstractmethod
    def other_loggers(self) -> list[Destination]:
        """Where curves and incidents should go besides TensorBoard. Call this only on rank 0."""

    @abstractmethod
    def step(self) -> int:
        """The step at which a value that is logged now would be drawn."""

    @abstractmethod
    def is_due(self) -> bool:
        """Whether the loop writes its logs at this step."""


class Metrics(ABC):
    """The loop can take back what a dropped step has logged, so that it cannot turn an epoch's mean into NaN.

    It gets events only in a run that may skip or roll back, because it copies the metrics' states at every step.
    """

    @abstractmethod
    def mark(self) -> None:
        """Remember what has been logged so far, and the state of the model's metrics."""

    @abstractmethod
    def take_back(self) -> None:
        """Go back to the mark, and also drop whatever else the current batch logs."""

    @on_event
    def _mark_or_take_back(self, event: BatchStarted | StepDropped) -> None:
        if isinstance(event, StepDropped):
            self.take_back()
        elif len(event.step.micro_batches) == 1:
            self.mark()


class Schedules(ABC):
    @abstractmethod
    def schedules(self) -> list[tuple[Any, float]]:
        """Each scheduler that may be stepped during an epoch, and how often that will happen in the whole run."""


class Checkpoints(ABC):
    @abstractmethod
    def protect(self, group: RankGroup, folder: Path, damage: Damage, events: Events) -> None:
        """Keep good checkpoints from being replaced by bad ones, and emit ``CheckpointComing`` before each."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write a checkpoint without making the ranks wait for each other."""
