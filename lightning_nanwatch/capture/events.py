"""What happens in a run. Checks and services subscribe to these events with ``on_event``.

Only while an event that is marked as collective is handled are all ranks known to be at the same point. At any other,
they may even be in different epochs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
from torch import Tensor

from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.capture.update import Update
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.table import Table


class RunStarted(NamedTuple):
    """This is collective."""


class ModelsChanged(NamedTuple):
    """A model has joined an observed loop or has left it. All ranks see one join at the same point."""

    has_joined: bool


class EpochStarted(NamedTuple):
    """An epoch begins or is resumed."""


class FetchStarted(NamedTuple):
    """The loop is about to fetch a training batch."""


class BatchStarted(NamedTuple):
    """The user's step is about to run on ``step.micro_batches[-1]``."""

    step: Step


class BatchEnded(NamedTuple):
    step: Step
    loss: Tensor | None  # The user's step has returned this.


class BackwardStarted(NamedTuple):
    step: Step


class BackwardEnded(NamedTuple):
    """If DDP has not launched all of its buckets, this rank's row has not been sent yet."""

    loss: Tensor


class CollectiveComing(NamedTuple):
    """Some thread is about to call this method of a process group."""

    group: Any
    method: str
    arguments: tuple[Any, ...]


class RowLeaving(NamedTuple):
    """This rank's row has just been sent.

    A subscriber may add float32 vectors on the device to ``local``. They stay on this rank, and reach the host with the
    table, at no further host sync.
    """

    step: Step
    local: dict[str, Tensor]


class TableArrived(NamedTuple):
    """No check has judged this table yet, and it may be that of a step which fails. This is collective."""

    step: Step
    table: Table
    local: Mapping[str, np.ndarray] = {}


class UpdateAllowed(NamedTuple):
    """The optimizer is about to make the step's own update."""

    update: Update


class UpdateQueued(NamedTuple):
    """The device has the update to work on, or none is coming. Work on the last table that can wait is done now.

    It comes at least once between two tables, and before any finding is acted on.
    """


class WeightsNeeded(NamedTuple):
    """The user's code is about to save tensors to a file."""


class StepDropped(NamedTuple):
    """The step is skipped, rolled back or stopped. This comes again if the user's step goes on after that."""


class UpdatedByHand(NamedTuple):
    """The weights have been seen to change with no optimizer step."""


class CheckpointComing(NamedTuple):
    """This is collective only for a sharded model."""


class EpochEnded(NamedTuple):
    """This rank's epoch is over."""


class EpochResultsLogged(NamedTuple):
    """The user's hooks for the end of a training epoch have run."""


class EvaluationStarted(NamedTuple):
    """A validation or a test begins."""


class EvaluationBatchStarted(NamedTuple):
    batch: Any
    batch_idx: int
    dataloader_idx: int


class EvaluationBatchEnded(NamedTuple):
    output: Any
    batch: Any
    kept: MicroBatch | None  # This is the batch as a rerun needs it.


class EvaluationBatchesEnded(NamedTuple):
    """The user's own hook for the end of the evaluation has not run yet."""


class EvaluationEnded(NamedTuple):
    """The validation or the test is over."""


class OutputSeen(NamedTuple):
    """An observed loop has called a module on a batch of a loader that it does not train on, with gradients off."""

    key: str
    output: Tensor
    line: tuple[str, int] | None
    batch_idx: int | None
    indices: list[int]  # These are the batch's places in its dataset, if they are certain.


class OutputsEnded(NamedTuple):
    """The pass over that loader is over. Other ranks may not have made it at all."""


class TrainingEnded(NamedTuple):
    """The user's own hooks for the end of training are running."""


class LoopEnded(NamedTuple):
    deadline: float  # This rank may wait for the others until ``time.monotonic()`` reaches this.


class FindingsDue(NamedTuple):
    """A non-finite value, an exception or the end of the run comes next, so no finding may be held back any longer."""


class IncidentWritten(NamedTuple):
    """This comes only on rank 0, and on any thread."""

    incident: Incident


class HeartbeatCame(NamedTuple):
    """This comes several times a second on the heartbeat's thread, even if the run is stuck."""


class Failed(NamedTuple):
    """This rank is leaving on an exception that is not ``NanWatchError``. A finding is told to the others."""

    error: BaseException
    evaluation_batch: MicroBatch | None  # The evaluation's step has raised on this batch.


Handler = Callable[..., Iterable[Finding] | None]
H = TypeVar("H", bound=Handler)


def on_event(method: H) -> H:
    """Call this method with each event of the type, or the union of types, that its parameter ``event`` has.

    It may yield findings. An exception in it becomes a warning, and training goes on.
    """
    kind = method.__annotations__["event"]
    vars(method)["events"] = get_args(kind) or (kind,)
    return method


class Events:
    """Hands each event to its subscribers, in the order in which they were added."""

    def __init__(self, errors: InternalErrors) -> None:
        self._errors = errors
        self._handlers: dict[type, list[Any]] = defaultdict(list)
        #: This gets a subscriber, an event, and the findings that the one has yielded for the other.
        self.respond: Callable[[Any, Any, Iterable[Finding]], object] = lambda *_: None

    def add(self, subscriber: object) -> None:
        methods = {name: each for owner in reversed(type(subscriber).__mro__) for name, each in vars(owner).items()}
        for name, method in methods.items():
            for kind in getattr(method, "events", ()):
                self._handlers[kind].append(getattr(subscriber, name))

    def emit(self, event: object) -> None:
        for handler in self._handlers[type(event)]:
            try:
                if findings := handler(event):
                    self.respond(handler.__self__, event, findings)
            except Exception:
                with self._errors.tolerated(f"finish {handler.__qualname__}"):
                    raise
