"""Judges whether the ranks' samplers add up to one pass over one dataset. Each data shard is given by one rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_nanwatch.checks.data_split.judge_batches import data_incident
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks, odd_ones_out

DISAGREE = "The ranks disagree about the dataset"
USUAL_CAUSES = (
    "sort every directory listing, since os.listdir and glob give another order on each machine, and every set of "
    "strings, since Python hashes strings differently in each process"
)


@dataclass(frozen=True)
class Contents:
    """A dataset's identity, as far as it shows without loading a sample."""

    length: int
    rows: tuple[int, ...] = ()  # These are the hashes of a few stored rows.
    settings: int = 0  # This is a hash of its plain attributes.


@dataclass(frozen=True)
class Split:
    """How one loader on one rank chooses its samples."""

    dataset: Contents
    base: Contents  # This is the dataset under any Subset.
    selection: int | None  # This is a hash of the indices that a Subset or an inner sampler picks.
    replicas: int  # This is num_replicas of its DistributedSampler, or 0 without one.
    seed: int | None  # This is the seed of that sampler, if it shuffles.
    with_replacement: bool
    reads_all: bool  # The loader reads the whole base dataset in every epoch.
    sampler: str | None = None  # This is the name of the user's sampler, if Lightning has wrapped one.
    batch_size: int = 0  # This is that of the largest batch so far.


def _differ(first: Contents, second: Contents) -> bool:
    """Return whether the lengths or most rows differ. A few rows may, through a damaged sample or a cache."""
    different = sum(a != b for a, b in zip(first.rows, second.rows, strict=False))
    return first.length != second.length or different > len(first.rows) / 2


def _one_base(splits: dict[int, Split]) -> bool:
    first = next(iter(splits.values())).base
    if any(len(each.base.rows) != len(first.rows) for each in splits.values()):
        return False  # Some rank's rows could not be read.
    return not any(_differ(first, each.base) or first.settings != each.base.settings for each in splits.values())


def _mismatch(ranks: list[int], found: str, remedy: str) -> Incident:
    return data_incident("split_mismatch", "The ranks do not split one dataset between them", ranks, found, remedy)


def judge_splits(splits: dict[int, Split]) -> Incident | None:
    """Judge from the samplers' settings alone."""
    if len(splits) < 2:
        return None
    first = next(iter(splits.values()))
    if all(each.reads_all and not each.with_replacement for each in splits.values()):
        # Rows that could not be read, or that are all one placeholder, prove nothing.
        if not (len(set(first.base.rows)) > 1 and _one_base(splits)):
            return None
        return _duplicates(sorted(splits), f"every rank reads all {first.base.length} samples of the same dataset")
    if not all(each.replicas > 1 for each in splits.values()):
        return None
    if ranks := odd_ones_out(seeds := {rank: each.seed for rank, each in splits.items()}):
        found = f"the DistributedSampler's seed is {by_rank(seeds)}, so some samples come twice and others never"
        return _mismatch(ranks, found, "give it the same seed on every rank")
    if first.replicas > len(splits):
        found = f"the DistributedSampler makes {first.replicas} shards, and only {len(splits)} are read"
        return _mismatch(sorted(splits), found, "leave num_replicas to its default")
    if ranks := odd_ones_out(lengths := {rank: each.dataset.length for rank, each in splits.items()}):
        remedy = "give every rank the same files and filters; if each has its own shard, the data is sharded twice, "
        remedy += "so leave out the DistributedSampler, or pass Trainer(use_distributed_sampler=False)"
        return data_incident("split_mismatch", DISAGREE, ranks, f"its length is {by_rank(lengths)}", remedy)
    if any(each.selection != first.selection or _differ(first.dataset, each.dataset) for each in splits.values()):
        found = (
            f"each rank holds other samples, and a DistributedSampler then gives it 1/{first.replicas} of those: "
            "the data is sharded twice, or was split or made with another seed on each rank"
        )
        found += f". Lightning has sharded what {first.sampler} gave to each rank" if first.sampler else ""
        remedy = "if you shard it yourself, leave out the DistributedSampler or pass "
        remedy += "Trainer(use_distributed_sampler=False). Otherwise seed the split"
        if any(_differ(first.base, each.base) for each in splits.values()):
            remedy += f", and {USUAL_CAUSES}"
        return _mismatch(sorted(splits), found, remedy)
    return None


def _duplicates(ranks: list[int], found: str) -> Incident:
    remedy = "give the loader a DistributedSampler. Lightning adds one, unless use_distributed_sampler=False"
    return data_incident("duplicate_data", "Ranks are training on the same samples", ranks, found, remedy)


def judge_overlap(splits: dict[int, Split], drawn: dict[int, list[int]]) -> Incident | None:
    """Judge the indices of one epoch, allowing for the repeats from padding and from sampling with replacement."""
    if len(splits) < 2 or not _one_base(splits) or any(s.with_replacement or s.reads_all for s in splits.values()):
        return None
    if any(len(indices) - len(set(indices)) >= len(splits) for indices in drawn.values()):
        return None
    holders = Counter(index for indices in drawn.values() for index in set(indices))
    repeats = holders.total() - len(holders)
    is_whole = all(len(holders) == each.dataset.length for each in splits.values())
    if is_whole and repeats < min(len(holders), sum(each.batch_size for each in splits.values())):  # This is padding.
        return None
    if repeats < len(splits) or repeats < 0.02 * holders.total():
        return None
    ranks = sorted(rank for rank, indices in drawn.items() if any(holders[index] > 1 for index in indices))
    shared = [index for index, count in holders.items() if count > 1]
    found = f"{len(shared) / len(holders):.0%} of the samples, such as index {shared[0]}, went to more than one rank"
    if len(shared) == len(holders):
        return _duplicates(ranks, found) if next(iter(splits.values())).base.rows else None
    return _mismatch(ranks, found, "shuffle and split with the same seed on every rank, and give each its own part")


def workers_repeat(hashes: Sequence[float], workers: int) -> bool:
    """Return whether the first two workers gave the same batches in both of their first two turns.

    >>> workers_repeat([7, 7, 3, 3], 2), workers_repeat([7, 1, 3, 2], 2), workers_repeat([7, 7, 7, 7], 2)
    (True, False, False)
    """
    return hashes[0] == hashes[1] != hashes[workers] == hashes[workers + 1]


def duplicate_workers(ranks: list[int]) -> Incident:
    found = "each worker of the loader yields the same batches of its IterableDataset"
    remedy = "give each worker its own part in __iter__, with torch.utils.data.get_worker_info()"
    return data_incident("duplicate_data", "Loader workers repeat each other", ranks, found, remedy)


def repeated_order(repeats: dict[int, bool]) -> Incident | None:
    if not (ranks := [rank for rank, each in repeats.items() if each]):
        return None
    found = "the sampler shuffles, but set_epoch does not reach it, so each rank gets the same batches again"
    remedy = "call sampler.set_epoch(epoch) before each epoch. Lightning does that only for loader.sampler"
    return data_incident("repeated_order", "Every epoch has the same order", ranks, found, remedy)


def padded_eval(repeats: int, total: int, world_size: int) -> Incident:
    found = f"The sampler repeats {repeats} of {total} samples to even out the ranks, so they count twice"
    remedy = "Evaluate on one device for a figure that you publish"
    return data_incident("padded_eval", "Padded evaluation", list(range(world_size)), found, remedy)


def shared_rng(states: dict[int, float]) -> Incident | None:
    """Compare the hashes of the random state that each rank's step drew from. A step that drew nothing has 0."""
    counts = Counter(states.values())
    if not (ranks := sorted(rank for rank, state in states.items() if state and counts[state] > 1)):
        return None
    evidence = Evidence(
        found=f"Noise and dropout masks are the same on {name_ranks(ranks)}",
        remedy="If that is not intended, seed each rank with seed + rank once the model is built",
    )
    return Incident("shared_rng", "Ranks draw the same random numbers", ranks, evidence=evidence)
