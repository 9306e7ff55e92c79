"""Collects every rank's stack when the run has stopped moving. Most of it runs on the heartbeat thread."""

import time
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from traceback import walk_tb

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.roll_call import count_arrivals
from lightning_nanwatch.comm.waiting import Stack, stack_of
from lightning_nanwatch.liveness.history import History
from lightning_nanwatch.liveness.rank_status import RankStatus, is_any_in_loop
from lightning_nanwatch.liveness.stack_dumps import ask_for_stack
from lightning_nanwatch.records.memory import UNKNOWN
from lightning_nanwatch.records.progress import Progress

_ASKED = "stacks are wanted"
_ROUNDS = 4  # A rank that has not beaten in this many intervals is silent.


class StatusCollector:
    """Reads each rank's progress and stack. A rank publishes its stack only when another asks, since that is large."""

    def __init__(self, group: RankGroup, history: History | None) -> None:
        self._group = group
        self._history = history
        self._answered: object = None
        self.entry = ""  # The frames from this function up are the same for every hang.

    def _inside_run(self, stack: Stack) -> Stack:
        return tuple(takewhile(lambda frame: frame[2] != self.entry, stack))

    def own(self, error: BaseException | None = None) -> RankStatus:
        """Return where the training thread is, or where it was when ``error`` was raised."""
        group = self._group
        stack = stack_of(reversed(list(walk_tb(error.__traceback__)))) if error else group.heartbeat.training_stack()
        return RankStatus(replace(group.progress), stack=self._inside_run(stack), collectives=group.collectives_made())

    def with_history(self, rank: int, status: RankStatus) -> RankStatus:
        """Add the rank's collectives, unless it has sent them itself, and the last batch of a dead one."""
        if self._history is None:
            return status
        if status.state == "dead" and (last := self._history.last_batch(rank)) is not None:
            progress = replace(status.progress, step=last.step, batch_idx=last.batch_idx, indices=last.indices)
            status = replace(status, progress=progress)
        return status if status.history is not None else replace(status, history=self._history.of(rank))

    def publish(self, error: BaseException | None = None) -> None:
        rank = self._group.rank
        self._group.heartbeat.channel.put_latest(f"status/{rank}", self.with_history(rank, self.own(error)))

    def answer(self) -> None:
        """Publish this rank's stack, if another has asked since the last time."""
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            if (request := self._group.heartbeat.channel.peek(_ASKED)) not in (None, self._answered):
                self._answered = request
                self.publish()

    def someone_died(self) -> bool:
        """Return whether a rank on this host has gone while the others need it."""
        with suppress(RuntimeError):
            last = (self._group.heartbeat.channel.peek(f"progress/{rank}") for rank in self._group.dead_local_peers())
            return any(each is None or each.is_needed for each in last)
        return False

    def collect(self, rounds: int = _ROUNDS) -> dict[int, RankStatus]:
        """Return every rank's status. This takes a few heartbeat intervals, to tell which ranks are silent."""
        try:
            ranks = self._from_store(rounds)
        except RuntimeError:
            self._group.heartbeat.note_store_gone()
            ranks = self._without_store()
        if is_any_in_loop(ranks):
            ranks |= {rank: replace(each, state="finished") for rank, each in ranks.items() if each.progress.finished}
        return {rank: self.with_history(rank, each) for rank, each in ranks.items()}

    def _without_store(self) -> dict[int, RankStatus]:
        """What this rank knows by itself, when the store has gone with its host."""
        group = self._group
        host = group.heartbeat.host
        if host is not None and not host.is_needed:
            return {0: RankStatus(host, "finished"), group.rank: self.own()}
        ranks = {peer.rank: RankStatus(group.progress) for peer in group.local_peers}
        for rank in group.dead_local_peers() or [0]:
            last = host if rank == 0 else None
            ranks[rank] = RankStatus(last or replace(group.progress, source=None, indices=[], memory=UNKNOWN), "dead")
        return ranks | {group.rank: self.own()}

    def _from_store(self, rounds: int) -> dict[int, RankStatus]:
        group = self._group
        channel = group.heartbeat.channel
        if group.is_cut_off and group.heartbeat.lost:
            return self._without_store()
        count_arrivals(group)
        before = channel.peek_ranks("progress")
        self._answered = (group.rank, time.monotonic())
        channel.put_latest(_ASKED, self._answered)
        if group.world_size == 1 or self.someone_died():
            rounds = 0
        for _ in range(rounds):
            time.sleep(group.heartbeat.interval)
            group.heartbeat.beat()
            self.answer()
        dead = group.dead_local_peers()
        found = {}
        after = zip(before, channel.peek_ranks("progress"), channel.peek_ranks("status"), strict=True)
        for rank, (old, new, published) in enumerate(after):
            new = new or Progress(is_in_loop=group.progress.is_in_loop)
            if rank == group.rank:
                found[rank] = self.own()
            elif not group.members[rank].pid:
                found[rank] = RankStatus(new, "missing")
            elif new.has_left or rank in dead:
                found[rank] = RankStatus(new, "dead" if new.is_needed else "finished")
            elif rounds and (old or Progress()).beat == new.beat:
                found[rank] = RankStatus(new, "silent", self._inside_run(ask_for_stack(group, group.members[rank])))
            elif published and published.progress.moves >= new.moves:
                found[rank] = replace(published, progress=new) if published.progress.moves == new.moves else published
            else:
                found[rank] = RankStatus(new)
        return found
