"""Finds a rank whose training ends before the others'."""

import threading
import time
from dataclasses import replace

from typing_extensions import override

from lightning_nanwatch.capture import collective_tap
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.data_split import judge_lengths
from lightning_nanwatch.checks.data_split.early_end import EarlyEnd
from lightning_nanwatch.comm import shutdown
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.table import Table

_MAX_WAIT = 10.0  # After this many seconds, a rank makes its collective without knowing where the others are.


class EpochLengths(Check):
    """Reports ``uneven_batches``.

    Ranks may be in different epochs, as long as they make the same collectives. So unequal lengths are only a note.
    From a rank's last batch until its next one, it checks before each collective that no other rank has gone on to a
    new batch instead. Where the table has shown that all ranks end together, it does not need to.
    """

    columns = ("batches",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._early_end, self._thread = EarlyEnd(self.group), threading.get_ident()
        self._tap = context.watcher.tap
        self._table_seen = False  # A table has arrived since this rank fetched its latest batch.
        self._ended: dict[int, int] = {}  # These are the batch counts of the ranks whose epoch ended first.
        self._may_be_alone = False  # This rank's epoch or run is over, and the others' may not be.
        self._collectives = 0
        self._post_lengths = self.responder.topic("the loaders' lengths", judge_lengths.unequal_lengths)
        self.context.patches.enter_context(
            collective_tap.before_each(lambda group, *_: self._before_collective(group.size()))
        )

    @override
    def epoch_start(self) -> None:
        if self.group.progress.passes == 1:
            self._post_lengths(lambda: self.loop.data.batches_per_epoch)

    @override
    def fetch(self) -> None:
        progress = self.group.progress
        self._table_seen, self._ended, self._may_be_alone, self._collectives = False, {}, False, 0
        peers = self.group.heartbeat.finished
        finished = {rank: each for rank, each in peers.items() if each.position < progress.position}
        if finished and progress.needs_peers:
            self._stop(sorted(finished), next(iter(finished.values())))

    @override
    def backward_start(self, step: Step) -> None:
        """Check before a last batch's gradients are reduced, since the other ranks may still be accumulating."""
        if step.micro_batches[-1].last and self._tap.ddp is not None and self.loop.window_is_cut_short():
            self._check("gradients", _MAX_WAIT)

    @override
    def measure(self, step: Step, row: Row) -> None:
        row["batches"] = self.group.progress.batches

    @override
    def exchanged(self, step: Step, table: Table) -> None:
        self._table_seen = True
        if not table.agrees("last"):
            self._ended = {rank: int(table["batches"][rank]) for rank in table["last"].nonzero()[0].tolist()}

    @override
    def evaluation_start(self) -> None:
        step = self.context.watcher.step
        last = step is not None and step.micro_batches[-1].last and not self._table_seen
        self._may_be_alone |= last or self.loop.reason_to_end() == "should_stop"

    @override
    def evaluation_batch_start(self, batch: object, batch_idx: int, dataloader_idx: int) -> None:
        # DDP's broadcast of the buffers does not go through Python, so the tap on collectives would miss it.
        if self._tap.ddp is not None and self._tap.ddp.will_sync_module_buffers():
            self._before_collective(self.group.world_size)

    @override
    def epoch_end(self) -> None:
        step = self.context.watcher.step
        self._may_be_alone |= not (self._table_seen and step is not None and step.micro_batches[-1].last)

    @override
    def train_end(self) -> None:
        self._may_be_alone = True

    @override
    def loop_end(self, deadline: float) -> None:
        if not self._check("end", deadline - time.monotonic()):
            shutdown.announce_finish(self.group, replace(self.group.progress, ends_on=self.loop.reason_to_end()))

    def _before_collective(self, group_size: int) -> None:
        if not (self._ended or self._may_be_alone) or group_size != self.group.world_size:
            return
        if threading.get_ident() != self._thread or not self.context.watcher.active():
            return
        self._collectives += 1
        ended, self._ended, self._may_be_alone = self._ended, {}, False
        # Ranks that end apart may make many collectives together, as in a validation that is timed by steps.
        if self._check(f"collective {self._collectives}", _MAX_WAIT, ended):
            self._ended = ended

    def _check(self, occasion: str, seconds: float, ended: dict[int, int] | None = None) -> bool:
        """Stop the run if this rank is left behind. Otherwise return whether all ranks have come to this point."""
        progress = self.group.progress
        key = "early end/end" if occasion == "end" else f"early end/{progress.position}/{occasion}"
        if left_behind := self._early_end.ranks_left_behind(key, seconds):
            if ended:
                ranks, where = sorted(ended), replace(progress, batches=min(ended.values()))
            else:
                ranks, where = left_behind, replace(progress, ends_on=self.loop.reason_to_end())
            self._stop(ranks, where)
        return left_behind == []

    def _stop(self, ranks: list[int], progress: Progress) -> None:
        with self.group.alone():
            self.submit(Finding(replace(judge_lengths.ended_alone(ranks, progress), action="raise")))
