"""Collects every rank's stack when the run has stopped moving. Most of it runs on the heartbeat thread."""

import time
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from traceback import walk_tb

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import Stack, stack_of
from lightning_nanwatch.liveness.history import History
from lightning_nanwatch.liveness.judge import RankStatus
from lightning_nanwatch.liveness.stack_dumps import ask_for_stack
from lightning_nanwatch.records.progress import Progress


class StatusCollector:
    """Reads each rank's progress and stack. The frames from the function ``entry`` up are the same for every hang."""

    def __init__(self, group: RankGroup, history: History | None, entry: str) -> None:
        self._group = group
        self._history = history
        self._entry = entry

    def _inside_run(self, stack: Stack) -> Stack:
        return tuple(takewhile(lambda frame: frame[2] != self._entry, stack))

    def own(self, error: BaseException | None = None) -> RankStatus:
        """Return where the training thread is, or where it was when ``error`` was raised."""
        group = self._group
        stack = stack_of(reversed(list(walk_tb(error.__traceback__)))) if error else group.heartbeat.training_stack()
        return RankStatus(replace(group.progress), stack=self._inside_run(stack), collectives=group.collectives_made())

    def with_history(self, rank: int, status: RankStatus) -> RankStatus:
        """Add the rank's collectives, unless it has sent them itself."""
        if self._history is None or status.history is not None:
            return status
        return replace(status, history=self._history.of(rank))

    def publish(self, error: BaseException | None = None) -> None:
        rank = self._group.rank
        self._group.heartbeat.channel.put_latest(f"status/{rank}", self.with_history(rank, self.own(error)))

    def someone_died(self) -> bool:
        """Return whether a rank on this host has gone without finishing its run."""
        with suppress(RuntimeError):
            last = (self._group.heartbeat.channel.peek(f"progress/{rank}") for rank in self._group.dead_local_peers())
            return any(not (each and each.finished) for each in last)
        return False

    def heartbeats(self) -> list[Progress]:
        return [each or Progress() for each in self._group.heartbeat.channel.peek_ranks("progress")]

    def collect(self) -> dict[int, RankStatus]:
        """Return every rank's status. This takes a few heartbeat intervals, to tell which ranks are silent."""
        return {rank: self.with_history(rank, each) for rank, each in self._collect().items()}

    def _collect(self) -> dict[int, RankStatus]:
        group = self._group
        try:
            before = self.heartbeats()
            for _ in range(0 if group.world_size == 1 or group.dead_local_peers() else 4):
                time.sleep(group.heartbeat.interval)
                group.heartbeat.beat()
            after = self.heartbeats()
            stacks = group.heartbeat.channel.peek_ranks("status")
        except RuntimeError:  # The store has gone with its host.
            gone = RankStatus(group.progress, "dead")
            if group.heartbeat.host is not None and group.heartbeat.host.finished:
                return {0: RankStatus(group.heartbeat.host, "finished"), group.rank: self.own()}
            others = {peer.rank: RankStatus(group.progress) for peer in group.local_peers}
            return others | dict.fromkeys(group.dead_local_peers() or [0], gone) | {group.rank: self.own()}
        dead = group.dead_local_peers()
        found = {}
        for rank, (old, new, stack) in enumerate(zip(before, after, stacks, strict=True)):
            if new.finished:
                found[rank] = RankStatus(new, "finished")
            elif rank in dead:
                found[rank] = RankStatus(new, "dead")
            elif rank == group.rank:
                found[rank] = self.own()
            elif old.beat == new.beat and not dead:
                found[rank] = RankStatus(new, "silent", self._inside_run(ask_for_stack(group, group.members[rank])))
            elif stack and stack.progress.moves >= new.moves:
                found[rank] = replace(stack, progress=new) if stack.progress.moves == new.moves else stack
            else:
                found[rank] = RankStatus(new)
        return found
