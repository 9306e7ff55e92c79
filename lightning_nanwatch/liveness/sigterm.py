"""Decides whether a rank that has had SIGTERM in a loop is waiting in vain.

Lightning acts on SIGTERM between batches, which a rank that waits for a peer may never reach. But the peer may be
writing the checkpoint that the signal has asked for. So a rank exits only while no rank can be at work.
"""

import signal
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.waiting import waits_for_peers
from lightning_nanwatch.liveness.calls import conflict
from lightning_nanwatch.liveness.rank_status import RankStatus
from lightning_nanwatch.liveness.signals import ArrivedSignals
from lightning_nanwatch.liveness.status import StatusCollector
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.utils.patches import Patches

_AFTER_SIGTERM = 10.0  # The ranks must stand still for this many seconds.
_ON_DEVICE = ("forward", "optimizer", "evaluation")


def nobody_works(ranks: dict[int, RankStatus], blocked: set[int]) -> bool:
    """Whether every rank that is left waits for another, and they are not simply in one long collective.

    Args:
        blocked: These ranks are known to wait for their device, whatever their stacks show.
    """
    left = {rank: each for rank, each in ranks.items() if each.state != "dead"}
    for rank, each in left.items():
        waits = rank in blocked or waits_for_peers(each.stack, each.progress.is_computing)
        if each.state != "alive" or not waits:
            return False
    return len(left) < len(ranks) or not _in_one_collective(list(ranks.values()))


def _in_one_collective(ranks: list[RankStatus]) -> bool:
    functions = {each.stack[0][2] for each in ranks if each.stack}
    if functions in ({"send"}, {"recv"}) or len({each.collectives for each in ranks}) > 1:
        return False
    latest = [each.history[-1] for each in ranks if each.history]
    return all(each.group == latest[0].group and not conflict(each.call, latest[0].call) for each in latest)


class AfterSigterm:
    """Create it on the training thread, and call ``waits_in_vain`` at each heartbeat."""

    def __init__(
        self, group: RankGroup, collector: StatusCollector, got_sigterm: Callable[..., bool], patches: Patches
    ) -> None:
        self._group = group
        self._got_sigterm = got_sigterm
        self._collector = collector
        self._signals = patches.enter_context(ArrivedSignals())
        self._standstill: object = None  # This says where all ranks were when none was last seen at work.
        self._since = 0.0

    def waits_in_vain(self, usual_pause: float) -> bool:
        if self._group.progress.idle < 1:
            return False
        standstill = self._look()
        if standstill is None or standstill != self._standstill:
            self._standstill = standstill
            self._since = time.monotonic()
        return time.monotonic() - self._since > max(_AFTER_SIGTERM, usual_pause)

    def _look(self) -> object:
        """Return where the ranks stand if this one has had SIGTERM and none is at work, and otherwise None."""
        group = self._group
        own = self._collector.own()
        is_handled = self._got_sigterm(function for _, _, function in own.stack)
        if not (is_handled or self._signals.has_arrived(signal.SIGTERM)):
            return None
        # Python runs a handler only between its own instructions, so one that has not run shows a wait in C++.
        is_blocked = not is_handled and group.device.type != "cpu" and own.progress.phase in _ON_DEVICE
        if not (is_blocked or waits_for_peers(own.stack, own.progress.is_computing)):
            return None
        ranks = self._everyone(own)
        if not nobody_works(ranks, {group.rank} if is_blocked else set()):
            return None
        return [(each.progress.moves, each.collectives) for each in ranks.values()]

    def _everyone(self, own: RankStatus) -> dict[int, RankStatus]:
        group = self._group
        with suppress(RuntimeError):
            if not group.heartbeat.over:
                ranks = self._collector.collect()
                return ranks | dict.fromkeys(group.dead_local_peers(), RankStatus(Progress(), "dead"))
        # The heartbeats have ended. A rank that has left its loop may still be saving, until its process is gone.
        ranks = {peer.rank: RankStatus(Progress(), "silent") for peer in group.local_peers}
        is_store_gone = group.heartbeat.lost is not None and not group.heartbeat.peer_has_left
        gone = group.dead_local_peers() or ([0] if is_store_gone and 0 not in ranks else [])
        return ranks | dict.fromkeys(gone, RankStatus(Progress(), "dead")) | {group.rank: own}
