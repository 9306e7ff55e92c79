"""Forms a process group from children of the launcher."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks in ``members`` meet. Each group needs a ``name`` of its own."""

    name: str
    members: Sequence[int]
    limit: float  # The launcher's time limit. The group's is longer, so that a hang is not reported as an error.
    folder: Path | None  # This is None if they may be on several nodes, and meet in the store of ``torchrun``.

    def join(self, rank: int, device: torch.device) -> dist.Store:
        """Join the default group for the rest of this child's life, and return the group's store."""
        timeout = timedelta(seconds=2 * self.limit + 60)
        store: dist.Store
        if self.folder is None:
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        else:
            store = dist.FileStore(str(self.folder / f"{self.name}.store"))
            if os.path.exists("/sys/class/net/lo"):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.PrefixStore(self.name, store)
        store.set_timeout(timeout)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=self.members.index(rank),
            world_size=len(self.members),
            timeout=timeout,
        )
        return store


def become_rank(rank: int, local_rank: int, world_size: int, device: torch.device) -> None:
    """Give this child the variables that ``torchrun`` would set, and make ``device`` its current one."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world_size))
    if device.type == "cuda":
        torch.cuda.set_device(device)
