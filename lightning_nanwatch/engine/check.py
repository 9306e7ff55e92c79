"""The base class of every check."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action, Update
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.engine.policy import Response
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table


class Check:
    """A check measures on each rank, and judges the table of all ranks' measurements.

    It does not report, skip or raise. It yields findings, from ``judge`` or from a method that has ``on_event``, and
    the engine acts on them. An exception in a check becomes a warning, and training goes on.

    Only where a method or an event is marked as collective may it call ``group.agree``. Elsewhere the ranks may even be
    in different epochs, so they compare through ``responder.topic``.
    """

    #: The check is left out unless the loop has these capabilities. It has ``View`` in a fit.
    requires: tuple[type, ...] = (View,)
    #: With this, it is left out of a run on one rank.
    needs_peers = False
    #: If it reports only one kind of incident, it is left out when that kind is silenced.
    kind: str | None = None
    if_left_out = "Training goes on without it."
    #: The columns that ``measure`` may set to a number, and those that it may set to True.
    columns: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    #: A check whose findings can have ``harm`` sets this.
    response: Response | None = None

    def __init__(self, context: Context) -> None:
        self.context = context
        self.loop = context.loop
        self.group = context.group
        self.responder = context.responder

    @classmethod
    def applies(cls, context: Context) -> bool:
        if cls.needs_peers and context.group.world_size == 1:
            return False
        return cls.kind not in context.options.silence and all(context.loop.find(each) for each in cls.requires)

    @cached_property
    def view(self) -> View:
        return self.context.view

    def measure(self, step: Step, row: Row) -> None:
        """Put this rank's numbers, or 0-dim tensors on its device, into the row.

        Do not wait for the device, and do not read the gradients, which DDP may still be averaging.
        """

    def judge(self, step: Step, table: Table) -> Iterable[Finding]:
        """Yield the same findings on every rank, before the optimizer steps. This is collective.

        It is called only while the step stands, and only if every rank's row is complete.
        """
        return ()

    def explain(self, finding: Finding, step: Step, action: Action) -> Incident:
        """Return the incident with its cause. ``action`` is what will be done about it. This is collective.

        The user's code may run again only if ``context.reruns`` allows it.
        """
        return finding.incident

    def close(self, error: BaseException | None) -> None:
        """The run is over on this rank."""


class Guard(Check, ABC):
    """The one check that judges every update, ahead of the others, and whether or not a table comes with it."""

    @abstractmethod
    def judge_update(self, update: Update) -> Iterable[Finding]: ...

    @abstractmethod
    def last_resort(self, update: Update) -> Incident | None:
        """Judging has raised an exception. Return an incident if the update is not known to be sound."""

    @property
    def has_open_failure(self) -> bool:
        """Whether the last table has shown a failure that is left for the update, if one comes."""
        return False
