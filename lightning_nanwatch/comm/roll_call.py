"""Brings together ranks that have not met yet, and makes none of them wait.

torch's store exists as soon as rank 0 is at the rendezvous, or all along under torchrun. So a rank can sign in there
while its training thread is still inside ``init_process_group``.
"""

import os
import socket
import threading
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.comm.side_files import without_prefixes
from lightning_nanwatch.compat.distributed import default_store
from lightning_nanwatch.utils.processes import spare_descriptors


class RollCall:
    """It runs on the heartbeat. Call ``update`` too as soon as the process group exists.

    Args:
        patience: It connects to a rendezvous only once that has taken this many seconds.
    """

    def __init__(self, group: RankGroup, patience: float) -> None:
        self._group = group
        self._patience = patience
        self._lock = threading.Lock()
        self._has_signed_in = False
        self._is_complete = False
        group.heartbeat.tasks.append(self.update)

    def update(self) -> None:
        group = self._group
        with self._lock, suppress(RuntimeError, OSError):  # Nothing may listen yet, or the store may have gone.
            if group.heartbeat.over:
                return
            if group.progress.phase != "rendezvous" and can_reach_ranks():
                group.use_process_group()
            if not self._has_signed_in and (store := self._connect()) is not None:
                self._sign_in(store)
            if not self._is_complete and (members := group.channel.peek("members")) is not None:
                self._is_complete = True
                group.use_members(members)

    def _connect(self) -> dist.Store | None:
        group = self._group
        # Rank 0 has a socket to every rank for the store, one for gloo, and now one for us.
        has_room = spare_descriptors() > 3 * group.world_size + 32
        address = group.placement.address
        if can_reach_ranks():
            store = _store_of_group(address)
            return dist.PrefixStore("nanwatch", store.clone() if has_room else store)  # type: ignore[attr-defined]
        if address is None or not has_room or not group.progress.is_waiting or group.progress.idle < self._patience:
            return None
        socket.create_connection(address, timeout=1).close()  # torch would try for long, and print each failure.
        client = dist.TCPStore(*address, timeout=timedelta(seconds=5), wait_for_workers=False)
        return dist.PrefixStore("nanwatch", client)

    def _sign_in(self, store: dist.Store) -> None:
        group = self._group
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        name = f"start-{attempt}-{store.add(f'starts/{attempt}/{group.rank}', 1)}"
        self._has_signed_in = True
        group.use_store(dist.PrefixStore(name, store), name)
        group.heartbeat.skip_earlier_posts()
        group.heartbeat.beat()
        group.channel.put(f"member/{group.rank}", group.own)
        if group.channel.store.add("arrived", 1) == group.world_size:
            group.channel.put("members", group.channel.peek_ranks("member"))


def _store_of_group(address: tuple[str, int] | None) -> dist.Store:
    """If the ranks have met at this address, leave out torch's prefixes, as a rank does that has connected earlier."""
    store = default_store("")
    inner = without_prefixes(store)
    return inner if address is not None and getattr(inner, "port", None) == address[1] else store


def count_arrivals(group: RankGroup) -> None:
    """Learn which ranks have signed in so far, if some have not."""
    if not all(each.pid for each in group.members):
        arrived = group.heartbeat.channel.peek_ranks("member")
        group.use_members([new or old for new, old in zip(arrived, group.members, strict=True)])
