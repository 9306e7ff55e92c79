"""Send known values between ranks, and say what arrived in their place."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from lightning_nanwatch.comm import transfers
from lightning_nanwatch.doctor.results import BadTransfer, cannot_run, first_line

Probe = tuple[str, Callable[[], list[BadTransfer]]]


def pattern(rank: int, size: int, seed: int = 0) -> np.ndarray:
    """Draw whole numbers from 1 to 1000, which are small enough that float32 sums over 16,000 ranks are exact."""
    return np.random.default_rng([seed, rank, size]).integers(1, 1001, size).astype(np.float32)


def inspect(probe: str, source: int | None, receiver: int, got: np.ndarray, sent: np.ndarray) -> list[BadTransfer]:
    wrong = got != sent
    if not wrong.any():
        return []
    symptom = "wrong"
    if not got[wrong].any():
        symptom = "zeros"
    elif np.array_equal(np.sort(got), np.sort(sent)):
        symptom = "scrambled"
    at = int(wrong.argmax())
    note = f"{wrong.sum()} of {sent.size} values wrong, such as {got[at]:.9g} for {sent[at]:.9g}"
    return [BadTransfer(probe, source, receiver, symptom, note)]


def collectives(
    device: torch.device, rank: int, members: Sequence[int], sizes: Sequence[int], roots: Sequence[int], seed: int = 0
) -> Iterator[Probe]:
    """Yield probes of the default group, whose ranks are ``members``. Every rank must run them all, in order."""

    def all_reduce(size: int) -> list[BadTransfer]:
        got = transfers.all_reduce(pattern(rank, size, seed), device)
        total = sum((pattern(each, size, seed) for each in members), np.zeros(size, np.float32))
        if np.array_equal(got, total):
            return []
        lost = (each for each in members if np.array_equal(got, total - pattern(each, size, seed)))
        if (source := next(lost, None)) is not None:
            return [BadTransfer("all-reduce", source, rank, "zeros", f"the sum lacks the values of rank {source}")]
        return inspect("all-reduce", None, rank, got, total)

    def broadcast(size: int, root: int) -> list[BadTransfer]:
        sent = pattern(root, size, seed)
        got = transfers.broadcast(sent if rank == root else np.zeros_like(sent), members.index(root), device)
        return inspect("broadcast", root, rank, got, sent)

    def all_gather(size: int) -> list[BadTransfer]:
        parts = zip(members, transfers.all_gather(pattern(rank, size, seed), device), strict=True)
        return [bad for each, got in parts for bad in inspect("all-gather", each, rank, got, pattern(each, size, seed))]

    for size in sizes:
        yield "all-reduce", partial(all_reduce, size)
        for root in roots:
            yield "broadcast", partial(broadcast, size, root)
        yield "all-gather", partial(all_gather, max(size // len(members), 8))


def short_test(device: torch.device, rank: int, world_size: int) -> list[BadTransfer]:
    """Run a few small probes. This is collective, and every rank makes the same calls whatever it finds."""
    found = []
    for name, run in collectives(device, rank, range(world_size), (64, 1 << 14), sorted({0, world_size - 1})):
        try:
            found += run()
        except Exception as error:
            if not cannot_run(error):
                found.append(BadTransfer(name, None, rank, "error", first_line(error)))
    return found
