"""Runs the default group's collectives on NumPy arrays, by way of a device. Each call waits for its result."""

from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist

from lightning_nanwatch.compat.distributed import nccl_group_call, process_groups


def all_reduce(values: np.ndarray, device: torch.device) -> np.ndarray:
    tensor = torch.from_numpy(values).to(device, copy=True)
    dist.all_reduce(tensor)
    return tensor.cpu().numpy()


def broadcast(values: np.ndarray, root: int, device: torch.device) -> np.ndarray:
    tensor = torch.from_numpy(values).to(device, copy=True)
    dist.broadcast(tensor, root)
    return tensor.cpu().numpy()


def all_gather(values: np.ndarray, device: torch.device) -> list[np.ndarray]:
    tensor = torch.from_numpy(values).to(device, copy=True)
    parts = [torch.zeros_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return list(torch.stack(parts).cpu().numpy())


def swap(values: np.ndarray) -> np.ndarray:
    """Send these values to the other rank of a CPU group of two, and return that rank's values."""
    own = torch.from_numpy(values.copy())
    rank = dist.get_rank()
    received = torch.zeros_like(own)
    for sender in (0, 1):
        if rank == sender:
            dist.send(own, 1 - rank)
        else:
            dist.recv(received, sender)
    return received.numpy()


def abort_collectives() -> None:
    """Make this rank's unfinished collectives end, in every process group. NCCL allows this from any thread."""
    with suppress(RuntimeError), nccl_group_call():
        for group in process_groups():
            with suppress(RuntimeError):
                group.abort()
