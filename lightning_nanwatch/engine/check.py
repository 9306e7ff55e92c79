"""The base class of every check, and what the engine gives a check to work with."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.engine.bundles import Bundles
from lightning_nanwatch.engine.decision import Action, Response
from lightning_nanwatch.engine.loop import Loop
from lightning_nanwatch.engine.responder import Responder
from lightning_nanwatch.engine.settings import Settings
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.replay.samples.ids import bounded
from lightning_nanwatch.replay.samples.names import SampleNames
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.utils.patches import Patches


@dataclass
class Context:
    """What the checks of one run share. ``watcher`` exists only when ``loop.stage`` is ``"fit"``."""

    loop: Loop
    group: RankGroup
    settings: Settings
    responder: Responder
    patches: Patches  # These are undone when the run ends.
    submit: Callable[["Check", Finding, Step | None], object] = field(init=False)
    watcher: StepWatcher = field(init=False)
    #: This is the batch whose validation or test step is running, or has just raised an exception.
    evaluation_batch: MicroBatch | None = None
    failure_is_explained: bool = False  # A check has reported why this rank is leaving on an exception.
    awaits_rollback: bool = False  # This rank has gone back alone, so its weights differ until the others follow.

    #: These dataset indices have made a training step of this run fail.
    failed_indices: set[int] = field(default_factory=set)

    def names(self, may_load: bool) -> SampleNames:
        """Names this rank's samples. Records ``may_load`` again only where the step may be rerun."""
        seconds = self.settings.diagnosis.seconds if may_load else None
        return SampleNames(self.group.rank, self.loop.data.may_reorder, self._describe, seconds, self.failed_indices)

    def _describe(self, batch: Any, position: int) -> str | None:
        describe = self.settings.describe_sample
        try:
            return None if describe is None else bounded(describe(batch, position))
        except Exception as error:
            self.group.errors.warn_once("describe", plain(f"describe_sample raised {error!r}."))
            return None

    @cached_property
    def bundles(self) -> Bundles:
        return Bundles(self.loop, self.group, self.responder, self.settings.diagnosis.max_bundles)

    def replayer(self, function: StepFunction | None = None, loss_suffices: bool = False) -> Replayer:
        """A replayer for one incident, of the training step unless another is given."""
        deadline = time.monotonic() + self.settings.diagnosis.seconds
        return Replayer(function or self.loop.step_function, self.loop.device, deadline, loss_suffices)

    def action_for(self, kind: str, wanted: str) -> Action:
        """The action that the user asked for, unless the kind is fatal or the strategy cannot undo a step."""
        is_possible = self.loop.support.can_undo or wanted == "warn"
        return Action(wanted) if is_possible and kind not in self.settings.rules.fatal else Action.STOP


class Check:
    """A check measures on each rank, and judges the table of all ranks' measurements.

    It does not report, skip or raise. ``judge`` yields findings, any other hook passes them to ``submit``, and the
    engine acts on them. An exception in a hook becomes a warning, and training goes on.

    Only the hooks that are marked as collective may call ``group.agree``, because only there are all ranks known to
    arrive together. Elsewhere the ranks may even be in different epochs, so they compare through ``responder.topic``.
    """

    #: The columns that ``measure`` may set to a number, and those that it may set to True.
    columns: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    #: Whether ``judge`` also gets a table in which some rank's row is incomplete or belongs to a dropped step.
    judges_every_table = False
    #: A check whose findings can have ``harm`` sets this.
    response: Response | None = None

    def __init__(self, context: Context) -> None:
        self.context, self.loop, self.group, self.responder = context, context.loop, context.group, context.responder

    def measure(self, step: Step, row: Row) -> None:
        """Put this rank's numbers, or 0-dim tensors on its device, into the row. Do not wait for the device."""

    def judge(self, step: Step, table: Table) -> Iterable[Finding]:
        """Yield the same findings on every rank, before the optimizer steps. This is collective.

        It is not called once an earlier check has caused the step to be dropped.
        """
        return ()

    def explain(self, finding: Finding, step: Step, action: Action) -> Incident:
        """Return the incident with its cause. ``action`` is what will be done about it. This is collective.

        The user's code may run again only if ``DiagnosisSettings.reruns`` allows it.
        """
        return finding.incident

    def submit(self, *found: Finding, step: Step | None = None) -> None:
        """Hand findings to the engine from another hook than ``judge``. Every rank that is present must do so."""
        for finding in found:
            self.context.submit(self, finding, step)

    def start(self) -> None:
        """The run begins. This is collective."""

    def epoch_start(self) -> None:
        """An epoch begins or is resumed."""

    def fetch(self) -> None:
        """The loop is about to fetch a batch."""

    def batch_start(self, step: Step) -> None:
        """The user's step is about to run on ``step.micro_batches[-1]``."""

    def batch_end(self, step: Step, loss: Tensor | None) -> None:
        """The user's step has returned this loss."""

    def backward_start(self, step: Step) -> None:
        """A backward pass begins."""

    def backward_end(self, step: Step, loss: Tensor) -> None:
        """The backward pass of this loss has ended, and the ranks have not yet exchanged their rows."""

    def dropped(self, step: Step) -> None:
        """The step has been skipped or rolled back. This is called again if the user's step goes on after that."""

    def exchanged(self, step: Step, table: Table) -> None:
        """A table has arrived, and no check has judged it yet. This is collective."""

    def epoch_end(self) -> None:
        """This rank's epoch is over."""

    def evaluation_start(self) -> None:
        """A validation or test begins."""

    def evaluation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        """The user's evaluation step is about to run."""

    def evaluation_batch_end(self, output: Any, batch: Any) -> None:
        """The user's evaluation step has returned. ``context.evaluation_batch`` is dropped after this."""

    def evaluation_batches_end(self) -> None:
        """The last batch is done, and the user's own end-of-epoch hook has not run yet."""

    def evaluation_end(self) -> None:
        """The validation or test is over."""

    def train_end(self) -> None:
        """Training is over, and the user's own hooks for that are running."""

    def loop_end(self, deadline: float) -> None:
        """This rank's loop has returned. It may wait for the others until ``time.monotonic()`` reaches the deadline."""

    def all_finished(self) -> None:
        """Every rank's loop has returned within a few seconds of the others'. This is collective."""

    def release_findings(self) -> None:
        """Submit any findings that were held back, because a non-finite value or the end of the run comes next."""

    def recorded(self, incident: Incident) -> None:
        """An incident has been written. This is called only on rank 0, and on any thread."""

    def failed(self, error: BaseException) -> None:
        """This rank is leaving on an exception that is not ``NanWatchError``."""

    def close(self, error: BaseException | None) -> None:
        """The run is over on this rank."""


class Guard(Check):
    """The one check that must see every update, including those that no exchange comes just before."""

    judges_every_table = True

    def judge_own_update(self, step: Step, table: Table) -> Iterable[Finding]:
        """Judge an update from a table of only this rank's row."""
        return ()

    def judge_averaged_gradients(self, step: Step) -> Iterable[Finding]:
        """Judge gradients whose norm is not finite on this rank, after a table that showed nothing wrong."""
        return ()

    def judge_side_update(self, optimizer: Optimizer) -> Iterable[Finding]:
        """Judge an update that is no part of the step, such as that of a probe which one rank trains for itself."""
        return ()

    def last_resort(self, step: Step, table: Table | None) -> Incident | None:
        """Judging has raised an exception. Return an incident if the update is not known to be sound."""

    def no_update_yet(self) -> None:
        """A batch has ended, and no optimizer has stepped in this run."""

    def before_stop(self, incident: Incident) -> Incident:
        """This incident is about to stop all ranks, and may be added to. This is collective."""
        return incident


class Checks:
    """The checks of a run, in the order in which they judge."""

    def __init__(self, checks: Sequence[Check], errors: InternalErrors) -> None:
        self.all, self._errors = checks, errors
        self.guard = next((check for check in checks if isinstance(check, Guard)), None)
        # Calling only the hooks that a check overrides keeps a healthy step cheap.
        self.overriding = {
            hook: [check for check in checks if getattr(type(check), hook) is not method]
            for hook, method in vars(Check).items()
            if callable(method)
        }

    def emit(self, hook: str, *args: Any) -> None:
        """Call a hook of every check."""
        for check in self.overriding[hook]:
            try:
                getattr(check, hook)(*args)
            except Exception:
                with self._errors.tolerated(f"finish {type(check).__name__}.{hook}"):
                    raise
