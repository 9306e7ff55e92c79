"""Finds a rank whose training ends before the others'."""

import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import replace

from typing_extensions import override

from lightning_nanwatch.capture.events import (
    BackwardStarted,
    CollectiveComing,
    EpochEnded,
    EpochStarted,
    EvaluationBatchStarted,
    EvaluationStarted,
    FetchStarted,
    LoopEnded,
    TableArrived,
    TrainingEnded,
    on_event,
)
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.view import Phase, View
from lightning_nanwatch.checks.data_split import judge_lengths
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.capabilities import EpochEnds, Epochs
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.liveness import peers
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.progress import Progress

_MAX_WAIT = 10.0  # After this many seconds, a rank makes its collective without knowing where the others are.


class EpochLengths(Check):
    """Reports ``uneven_batches``.

    Ranks may be in different epochs, as long as they make the same collectives. So unequal lengths are only a note.
    From a rank's last batch until its next one, it checks before each collective that no other rank has gone on to a
    new batch instead. Where the table has shown that all ranks end together, it does not need to.
    """

    requires = (View, Epochs, EpochEnds)
    needs_peers = True
    columns = ("batches",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._epochs = self.loop.get(Epochs)
        self._thread = threading.get_ident()
        self._table_seen = False  # A table has arrived since this rank fetched its latest batch.
        self._ended: dict[int, int] = {}  # These are the batch counts of the ranks whose epoch ended first.
        self._may_be_alone = False  # This rank's epoch or run is over, and the others' may not be.
        self._collectives = 0
        self._post_lengths = self.responder.topic("the loaders' lengths", judge_lengths.unequal_lengths)

    @on_event
    def _compare_lengths(self, event: EpochStarted) -> None:
        if self.group.progress.passes == 1:
            self._post_lengths(lambda: self._epochs.batches_per_epoch)

    @on_event
    def _look_for_finished_ranks(self, event: FetchStarted) -> Iterator[Finding]:
        progress = self.group.progress
        self._table_seen = False
        self._ended = {}
        self._may_be_alone = False
        self._collectives = 0
        if self.group.heartbeat.finished and progress.needs_peers and (finished := peers.finished_before(self.group)):
            yield from self._stop(sorted(finished), next(iter(finished.values())))

    @on_event
    def _before_gradients(self, event: BackwardStarted) -> Iterator[Finding]:
        """Check before a last batch's gradients are reduced, since the other ranks may still be accumulating."""
        if event.step.micro_batches[-1].cuts_window_short and self.view.tap.ddp is not None:
            yield from self._check("gradients", _MAX_WAIT)

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["batches"] = self.group.progress.batches

    @on_event
    def _note_table(self, event: TableArrived) -> None:
        table = event.table
        self._table_seen = True
        if not table.agrees("last"):
            self._ended = {rank: int(table["batches"][rank]) for rank in table["last"].nonzero()[0].tolist()}

    @on_event
    def _note_end(self, event: EvaluationStarted | EpochEnded | TrainingEnded) -> None:
        step = self.view.step
        is_last = step is not None and step.micro_batches[-1].last
        if isinstance(event, EvaluationStarted):
            self._may_be_alone |= (is_last and not self._table_seen) or self.loop.get(
                EpochEnds
            ).reason_to_end() == "should_stop"
        else:
            self._may_be_alone |= isinstance(event, TrainingEnded) or not (is_last and self._table_seen)

    @on_event
    def _before_collective(self, event: CollectiveComing | EvaluationBatchStarted) -> Iterator[Finding]:
        if not (self._ended or self._may_be_alone) or not self._is_among_all(event):
            return
        if threading.get_ident() != self._thread or self.view.phase is Phase.RERUN or not self.loop.is_active():
            return
        self._collectives += 1
        ended = self._ended
        self._ended = {}
        self._may_be_alone = False
        # Ranks that end apart may make many collectives together, as in a validation that is timed by steps.
        if (yield from self._check(f"collective {self._collectives}", _MAX_WAIT, ended)):
            self._ended = ended

    def _is_among_all(self, event: CollectiveComing | EvaluationBatchStarted) -> bool:
        if isinstance(event, CollectiveComing):
            return event.group.size() == self.group.world_size
        ddp = self.view.tap.ddp  # Its broadcast of the buffers does not go through Python, and so has no event.
        return ddp is not None and ddp.will_sync_module_buffers()

    @on_event
    def _finish(self, event: LoopEnded) -> Iterator[Finding]:
        if not (yield from self._check("end", event.deadline - time.monotonic())):
            peers.announce_finish(self.group, self._own_end())

    def _own_end(self) -> Progress:
        return replace(self.group.progress, ends_on=self.loop.get(EpochEnds).reason_to_end())

    def _check(
        self, occasion: str, seconds: float, ended: dict[int, int] | None = None
    ) -> Generator[Finding, None, bool]:
        """Stop the run if this rank is left behind. Otherwise return whether all ranks have come to this point."""
        progress = self.group.progress
        key = "early end/end" if occasion == "end" else f"early end/{progress.position}/{occasion}"
        left_behind = peers.ranks_left_behind(self.group, key, seconds)
        if left_behind and ended:
            yield from self._stop(sorted(ended), replace(progress, batches=min(ended.values())))
        elif left_behind:
            yield from self._stop(left_behind, self._own_end())
        return left_behind == []

    def _stop(self, ranks: list[int], progress: Progress) -> Iterator[Finding]:
        with self.group.alone():
            yield Finding(replace(judge_lengths.ended_alone(ranks, progress), action="raise"))
