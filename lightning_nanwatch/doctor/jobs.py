"""What the doctor's child processes run. Each yields the name of a step before it takes that step."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lightning_nanwatch.comm import transfers
from lightning_nanwatch.comm.rendezvous import Rendezvous, become_rank
from lightning_nanwatch.doctor import device_probes, facts
from lightning_nanwatch.doctor.link_probes import collectives, inspect, pattern

_SIZES = (8, 4099, 1 << 20)  # These count float32 values. NCCL picks its protocol by size.
_MOST_ROOTS = 8


@dataclass(frozen=True)
class RankDevice:
    """A rank and its device. Ranks with the same ``node`` share a machine."""

    rank: int
    world_size: int
    local_rank: int
    node: str
    host: str
    device: str
    visible: str | None = None  # The rank's CUDA_VISIBLE_DEVICES.

    def activate(self) -> torch.device:
        torch.set_num_threads(1)  # The ranks share the host's cores.
        device = torch.device(self.device)
        become_rank(self.rank, self.local_rank, self.world_size, device)
        return device


def count_gpus() -> Iterator[object]:
    yield "counting the GPUs"
    yield torch.cuda.device_count()


def read_facts(own: RankDevice) -> Iterator[object]:
    yield "opening the device"
    device = own.activate()
    yield facts.node_facts(device.type == "cuda")
    yield facts.device_facts(device)


def try_device(own: RankDevice, seconds: float) -> Iterator[object]:
    yield "opening the device"
    device = own.activate()
    deadline = time.monotonic() + seconds
    scale = 32 if device.type == "cuda" else 4
    memory = int(0.8 * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 32 << 20
    for seed in itertools.count():
        for size, repeats, memory_bytes in ((1, 16, 1 << 18), (scale, 3, memory)):
            for name, run in device_probes.probes(device, size, repeats, memory_bytes, seed):
                yield name
                yield run()
                if name == "memory" and device.type == "cuda":
                    torch.cuda.empty_cache()  # cuBLAS and cuDNN allocate outside torch's cache.
        if time.monotonic() >= deadline:
            return


def try_gpu_copies(own: RankDevice, other: RankDevice) -> Iterator[object]:
    """Copy from one GPU to another directly, and through the host."""
    yield "copy"
    device = own.activate()
    for size in _SIZES:
        sent = pattern(own.rank, size)
        tensor = torch.from_numpy(sent).to(device)
        # The direct copy comes first, so that it cannot land on memory which already holds the right values.
        direct = tensor.to(other.device).cpu().numpy()
        staged = tensor.cpu().to(other.device).cpu().numpy()
        wrong = inspect("copy through the host", own.rank, other.rank, staged, sent)
        yield from wrong or inspect("direct copy (right through the host)", own.rank, other.rank, direct, sent)


def try_cpu_copies(own: RankDevice, pair: Rendezvous) -> Iterator[object]:
    """Swap values with the other rank of a group of two."""
    yield "connecting"
    pair.join(own.rank, own.activate())
    (other,) = set(pair.members) - {own.rank}
    for size in _SIZES:
        yield "copy"
        yield from inspect("copy", other, own.rank, transfers.swap(pattern(own.rank, size)), pattern(other, size))


def try_collectives(
    own: RankDevice, group: Rendezvous, seconds: float = 0, peer_to_peer: bool = True
) -> Iterator[object]:
    yield "connecting"
    if not peer_to_peer:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    device = own.activate()
    deadline = time.monotonic() + seconds
    store = group.join(own.rank, device)
    roots = group.members[:: math.ceil(len(group.members) / _MOST_ROOTS)]
    is_clean = True  # Only the first round that fails is reported.
    for seed in itertools.count():
        found = []
        for name, run in collectives(device, own.rank, group.members, _SIZES, roots, seed):
            yield name
            wrong = run()
            found += wrong
            if is_clean:
                yield from wrong
        is_clean = is_clean and not found
        if own.rank == group.members[0]:  # One rank decides, so that all run the same number of rounds.
            store.set(f"again/{seed}", "yes" if time.monotonic() < deadline else "no")
        if store.get(f"again/{seed}") == b"no":
            break
