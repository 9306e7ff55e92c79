"""What the doctor's child processes run. Each yields the name of a step before it takes that step."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lightning_nanwatch.comm.process_set import Rendezvous
from lightning_nanwatch.doctor import device_probes, facts, link_probes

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
        os.environ.update(RANK=str(self.rank), LOCAL_RANK=str(self.local_rank), WORLD_SIZE=str(self.world_size))
        device = torch.device(self.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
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
    device, deadline = own.activate(), time.monotonic() + seconds
    scale, memory = (32, int(0.8 * torch.cuda.mem_get_info(device)[0])) if device.type == "cuda" else (4, 32 << 20)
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
    yield "copy"
    devices = [own.activate(), torch.device(other.device)]
    for size in _SIZES:
        yield from link_probes.gpu_copy(own.rank, other.rank, devices, size)


def try_cpu_copies(own: RankDevice, members: Sequence[int], rendezvous: Rendezvous, limit: float) -> Iterator[object]:
    yield "connecting"
    with rendezvous.group(own.rank, members, own.activate(), limit):
        for size in _SIZES:
            yield "copy"
            yield from link_probes.cpu_copy(own.rank, members, size)


def try_collectives(
    own: RankDevice,
    members: Sequence[int],
    rendezvous: Rendezvous,
    limit: float,
    seconds: float = 0,
    peer_to_peer: bool = True,
) -> Iterator[object]:
    yield "connecting"
    if not peer_to_peer:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    device, deadline, clean = own.activate(), time.monotonic() + seconds, True
    roots = members[:: -(-len(members) // _MOST_ROOTS)]
    with rendezvous.group(own.rank, members, device, limit) as store:
        for seed in itertools.count():
            found = []
            for name, run in link_probes.collectives(device, own.rank, members, _SIZES, roots, seed):
                yield name
                found += (wrong := run())
                yield from wrong if clean else []
            clean = clean and not found
            if own.rank == members[0]:  # One rank decides, so that all run the same number of rounds.
                store.set(f"again/{seed}", "yes" if time.monotonic() < deadline else "no")
            if store.get(f"again/{seed}") == b"no":
                break
