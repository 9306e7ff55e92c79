"""Whether the ranks' batches differ in content and agree in form, judged from the per-step table."""

import numpy as np

from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks, odd_ones_out
from lightning_nanwatch.records.table import Table


class DuplicateRanks:
    """Fires when ranks hold the same batch at several steps running, and that batch is not a constant placeholder."""

    STEPS = 3

    def __init__(self, shard_ranks: list[int]) -> None:
        self._ranks = np.array(shard_ranks)  # one for all those that share its data by design
        self._recent: list[np.ndarray] = []

    def judge(self, table: Table) -> Incident | None:
        if len(self._ranks) < 2 or not table.low("hashed"):
            return None
        self._recent = [*self._recent[1 - self.STEPS :], table["data"][self._ranks]]
        if len(self._recent) < self.STEPS or len(np.unique(self._recent[-1])) == len(self._ranks):
            return None
        histories, group, counts = np.unique(np.array(self._recent).T, axis=0, return_inverse=True, return_counts=True)
        twins = (counts > 1) & (histories != histories[:, :1]).any(axis=1)
        ranks = sorted(self._ranks[twins[group.ravel()]].tolist())
        if not ranks:
            return None
        return Incident(
            "duplicate_data",
            "Ranks are training on the same batches",
            ranks,
            cause="data",
            details={
                "Found": f"{name_ranks(ranks)} held identical batches at {self.STEPS} steps running",
                "Next": "shard an IterableDataset by rank yourself; for other datasets keep "
                "use_distributed_sampler=True or pass a DistributedSampler",
            },
        )


class UnequalSizes:
    """Fires when one rank's batches stay under half the size of another's. An epoch's last batch does not count."""

    RATIO = 2.0
    FIXED_STEPS = 3  # for sizes that do not change
    VARYING_STEPS = 20

    def __init__(self, world_size: int) -> None:
        self._streak = np.zeros(world_size, dtype=int)
        self._previous = np.zeros(world_size)
        self._unchanged = 0

    def judge(self, table: Table) -> Incident | None:
        sizes = table["batch_size"]
        if table.high("last") or not table.low("batch_size"):
            return None
        if table.low("batch_size") * self.RATIO >= table.high("batch_size"):
            self._streak.fill(0)
            self._unchanged = 0
            return None
        self._streak = (self._streak + 1) * (sizes * self.RATIO < sizes.max())
        self._unchanged = self._unchanged + 1 if np.array_equal(sizes, self._previous) else 1
        self._previous = sizes
        needed = self.FIXED_STEPS if self._unchanged >= self.FIXED_STEPS else self.VARYING_STEPS
        if self._streak.max() < needed:
            return None
        return Incident(
            "batch_mismatch",
            "Batch sizes are far apart",
            np.flatnonzero(self._streak >= needed).tolist(),
            cause="data",
            details={
                "Found": f"batch size {by_rank({rank: f'{size:g}' for rank, size in enumerate(sizes)})}",
                "Next": "DDP gives every rank the same weight, so samples in the smaller batches count for more; "
                "give all ranks one batch size",
            },
        )


def structure_mismatch(structures: dict[int, set[str]]) -> Incident | None:
    common = set.intersection(*structures.values())
    differences = {rank: ", ".join(sorted(each - common)[:3]) or "no such tensor" for rank, each in structures.items()}
    if not (ranks := odd_ones_out({rank: frozenset(each) for rank, each in structures.items()})):
        return None
    return Incident(
        "batch_mismatch",
        "Batches differ in structure or dtype",
        ranks,
        cause="data",
        details={"Found": by_rank(differences), "Next": "build the dataset and collate_fn the same way on every rank"},
    )


def tiny_batches(table: Table, minimum: int) -> dict[int, int]:
    """The ranks whose batch is too small for BatchNorm. At the end of an epoch only a single sample is."""
    if table.low("smallest") >= minimum:
        return {}
    sizes = table["smallest"]
    small = (sizes > 0) & (sizes < (min(2, minimum) if table.high("last") else minimum))
    return {rank: int(sizes[rank]) for rank in np.flatnonzero(small).tolist()}


def small_batch(sizes: dict[int, int], layer: str) -> Incident:
    return Incident(
        "small_batch",
        "Too few samples for unsynced BatchNorm",
        sorted(sizes),
        cause="data",
        module=layer,
        details={
            "Found": f"batch size {by_rank(sizes)}, and {layer} takes its statistics from one rank's batch alone",
            "Next": "pass NanWatch(sync_batchnorm=True), use larger batches, or set drop_last=True",
        },
    )
