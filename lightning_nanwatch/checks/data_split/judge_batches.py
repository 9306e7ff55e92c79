"""Judges from the table whether the ranks' batches differ in content and agree in form."""

from dataclasses import replace

import numpy as np

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks, odd_ones_out
from lightning_nanwatch.records.table import Table


def data_incident(kind: str, summary: str, ranks: list[int], found: str, remedy: str) -> Incident:
    return Incident(kind, summary, ranks, cause="data", evidence=Evidence(found=found, remedy=remedy))


class DuplicateRanks:
    """Fires when ranks hold the same batch at several steps in a row, unless that batch is a constant placeholder."""

    STEPS = 3

    def __init__(self, shard_ranks: list[int]) -> None:
        self._ranks = np.array(shard_ranks)  # One rank stands for each group that shares its data by design.
        self._recent: list[np.ndarray] = []

    def judge(self, table: Table) -> Incident | None:
        if len(self._ranks) < 2 or not table.low("hashed"):
            return None
        self._recent = [*self._recent[1 - self.STEPS :], table["data"][self._ranks]]
        if len(self._recent) < self.STEPS or len(np.unique(self._recent[-1])) == len(self._ranks):
            return None
        histories, group, counts = np.unique(np.array(self._recent).T, axis=0, return_inverse=True, return_counts=True)
        duplicated = (counts > 1) & (histories != histories[:, :1]).any(axis=1)
        ranks = sorted(self._ranks[duplicated[group.ravel()]].tolist())
        if not ranks:
            return None
        found = f"{name_ranks(ranks)} held identical batches at {self.STEPS} steps running"
        remedy = "shard an IterableDataset or your own sampling by rank, and give any other loader a DistributedSampler"
        return data_incident("duplicate_data", "Ranks are training on the same batches", ranks, found, remedy)


class UnequalSizes:
    """Fires when one rank's batches stay under half the size of another's. An epoch's last batch does not count."""

    RATIO = 2.0
    FIXED_STEPS = 3  # Fewer steps are needed if the sizes do not change.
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
        ranks = np.flatnonzero(self._streak >= needed).tolist()
        found = f"batch size {by_rank({rank: f'{size:g}' for rank, size in enumerate(sizes)})}"
        remedy = (
            "DDP gives every rank the same weight, so samples in the smaller batches count for more; "
            "give all ranks one batch size"
        )
        return data_incident("batch_mismatch", "Batch sizes are far apart", ranks, found, remedy)


class UnlikeStructures:
    """Fires once, if the ranks' first batches differ in structure while each rank's own are all alike.

    A structure that changes from batch to batch comes from the samples, as with an optional field or several tasks.
    """

    STEPS = 6

    def __init__(self) -> None:
        self.is_settled = False
        self._seen: list[list[float]] = []

    def judge(self, table: Table) -> bool:
        if self.is_settled:
            return False
        self._seen.append(table["structure"].tolist())
        is_suspect = not table.agrees("structure") and self._seen[-1] == self._seen[0]
        self.is_settled = not is_suspect or len(self._seen) == self.STEPS
        return is_suspect and self.is_settled


def structure_mismatch(structures: dict[int, set[str]]) -> Incident | None:
    common = set.intersection(*structures.values())
    differences = {rank: ", ".join(sorted(each - common)[:3]) or "no such tensor" for rank, each in structures.items()}
    if not (ranks := odd_ones_out({rank: frozenset(each) for rank, each in structures.items()})):
        return None
    remedy = "build the dataset and collate_fn the same way on every rank"
    return data_incident("batch_mismatch", "Batches differ in structure or dtype", ranks, by_rank(differences), remedy)


def tiny_batches(table: Table, minimum: int) -> dict[int, int]:
    """Return the batch sizes that are too small for BatchNorm. At an epoch's end, only a size of 1 counts."""
    if table.low("smallest") >= minimum:
        return {}
    sizes = table["smallest"]
    small = (sizes > 0) & (sizes < (min(2, minimum) if table.high("last") else minimum))
    return {rank: int(sizes[rank]) for rank in np.flatnonzero(small).tolist()}


def small_batch(sizes: dict[int, int], layer: str) -> Incident:
    found = f"batch size {by_rank(sizes)}, and {layer} takes its statistics from one rank's batch alone"
    remedy = "use larger batches, set drop_last=True, or sync the layer: nn.SyncBatchNorm, or sync_batchnorm=True"
    incident = data_incident("small_batch", "Too few samples for unsynced BatchNorm", sorted(sizes), found, remedy)
    return replace(incident, module=layer)
