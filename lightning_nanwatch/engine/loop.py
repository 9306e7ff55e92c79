"""What the engine and the checks need from a training loop. ``trainer/`` implements it for Lightning."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Protocol

from torch import Tensor

from lightning_nanwatch.capture.training import Training
from lightning_nanwatch.comm.rank_group import Placement, RankGroup
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.purpose import Purpose
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.delivery import Destination

LogListener = Callable[[str, Any, int | None], None]


@dataclass(frozen=True)
class EpochResult:
    """A value that was logged for a whole evaluation, as this rank has it."""

    value: float
    is_from_epoch_end: bool  # It was computed after the last batch, and so probably from kept outputs.
    readers: list[str]  # These act on it, as a checkpoint or an early stop does.


class Logging(Protocol):
    """The values that the user's code logs, and where and when the loop writes them."""

    folders: Folders
    is_on: bool

    def other_loggers(self) -> list[Destination]:
        """Where curves and incidents should go besides TensorBoard. Call this only on rank 0."""

    def step(self) -> int:
        """The step at which a value that is logged now would be drawn."""

    def is_due(self) -> bool:
        """Whether the loop writes its logs at this step."""

    def listen(self, listener: LogListener, in_training: bool) -> None:
        """Pass on the name, value and batch size of all that is logged in training, or in evaluation, unsynced."""

    def results(self) -> dict[str, Tensor]:
        """The logged values as the loop last computed them. Reading them makes no collective."""

    def epoch_results(self) -> dict[str, EpochResult]:
        """The results of the evaluation that has just ended. This waits for the device, and makes no collective."""

    def mark(self) -> None:
        """Remember what has been logged so far, and the state of the model's metrics."""

    def take_back(self) -> None:
        """Go back to the mark, and also drop whatever else the current batch logs."""

    def before_evaluation(self) -> None: ...

    def after_evaluation(self) -> None:
        """Keep what the evaluation has done to metrics, even if it came in the middle of a step that is dropped."""


class Checkpoints(Protocol):
    """Keeps good checkpoints from being replaced by bad ones."""

    damaged: bool  # While this is set, no good file is overwritten or removed.

    def note_spoiled(self, buffers: set[str]) -> None:
        """These buffers are not finite now. A sound file is copied before one with them replaces it."""

    def step_decided(self, passed: bool) -> None:
        """If the first step after such a file was replaced has not passed, put that file back."""

    def close(self) -> None: ...


class Loop(Training, Protocol):
    stage: str  # This is "fit", "validate", "test" or "predict".
    step_function: StepFunction
    logging: Logging

    def evaluation_function(self, failing: Callable[[dict[str, Any], Any], list[Tensor]]) -> StepFunction:
        """The user's evaluation step. ``failing`` picks the tensors to trace from what it logs and what it returns."""

    def schedules(self) -> list[tuple[Any, float]]:
        """Each scheduler that may be stepped during an epoch, and how often that will happen in the whole run."""

    def unkept_predictions(self) -> int | None:
        """The number of samples to predict, if each rank returns its results and nothing is seen to save them."""

    def placement(self) -> Placement:
        """This is collective."""

    def progress(self) -> Progress:
        """The step and epoch at which the run begins."""

    def is_active(self) -> bool:
        """False while the loop takes trial steps, which are no part of the run."""

    def window_is_cut_short(self) -> bool:
        """Whether an update follows this batch only because it is the last of its epoch."""

    def reason_to_end(self) -> str:
        """What would end this rank's epoch or run now: ``"should_stop"``, ``"max_steps"`` or else ``"data"``."""

    def purpose_reader(self, code: CodeType) -> Callable[[FrameType], Purpose] | None:
        """If this is a function of the loop that makes collectives, return what reads their purpose from its frame."""

    def got_sigterm(self, functions: Iterable[str] = ()) -> bool:
        """Whether the loop has had SIGTERM, or has its handler for it among these functions of the stack."""

    def guard_checkpoints(self, group: RankGroup, folder: Path, before_each: Callable[[], None]) -> Checkpoints:
        """Protect the checkpoints, with copies in ``folder``, and call ``before_each`` before one is saved."""

    def save(self, path: Path) -> None:
        """Write a checkpoint without making the ranks wait for each other."""
