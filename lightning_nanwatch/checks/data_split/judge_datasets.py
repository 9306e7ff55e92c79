"""Judges whether the ranks see the same dataset, draw their own augmentations, and keep their sampler's order."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from lightning_nanwatch.checks.data_split.judge_batches import data_incident
from lightning_nanwatch.checks.data_split.judge_samplers import DISAGREE, USUAL_CAUSES
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, listed, name_ranks

_CHANCE = 1e-4
_FEWEST_PAIRS = 8

#: For one field, a rank lists the dataset indices that it drew, each with a number or a text for what it got.
Labels = list[tuple[int, float | str]]


class _Pair(NamedTuple):
    """What one index gave in two epochs."""

    sample: int
    by_rank: dict[int, float | str]
    differs: bool


def _same(first: float | str, second: float | str) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return math.isclose(first, second, rel_tol=1e-5) or (math.isnan(first) and math.isnan(second))


def _pairs(labels: dict[int, Labels]) -> Iterator[_Pair]:
    by_index: dict[int, list[tuple[int, float | str]]] = {}
    for rank, own in labels.items():
        for index, value in own:
            by_index.setdefault(index, []).append((rank, value))
    for index, seen in by_index.items():
        for first, second in pairwise(seen):
            yield _Pair(index, dict([first, second]), not _same(first[1], second[1]))


def different_labels(path: str, labels: dict[int, Labels]) -> Incident | None:
    """Judge one field of ranks that share a dataset by index, and so must agree about what an index stands for.

    A field that is drawn at random also differs between the ranks. So an index that one rank got twice must have given
    the same both times, in too many cases for chance.
    """
    if all(len({value for _, value in own}) <= 1 for own in labels.values()):  # The field may hold the rank.
        return None
    pairs = list(_pairs(labels))
    within = [each for each in pairs if len(each.by_rank) == 1]
    across = [each for each in pairs if len(each.by_rank) == 2]
    odd = [each for each in across if each.differs]
    if len(odd) < max(_FEWEST_PAIRS, len(across) / 4) or any(each.differs for each in within):
        return None
    if len(within) < _FEWEST_PAIRS or (1 - len(odd) / len(across)) ** len(within) > _CHANCE:
        return None
    values = by_rank({rank: repr(v) if isinstance(v, str) else f"{v:.8g}" for rank, v in odd[0].by_rank.items()})
    found = (
        f"batch{path} of dataset index {odd[0].sample} has the value or checksum {values}. It differs for "
        f"{len(odd)} of the {len(across)} indices that two ranks have drawn, and for none that one rank has drawn twice"
    )
    incident = data_incident("split_mismatch", DISAGREE, _odd_ranks(across), found, USUAL_CAUSES)
    return replace(incident, path=f"batch{path}")


def _odd_ranks(across: list[_Pair]) -> list[int]:
    """The ranks whose share of differing pairs is near the highest."""
    pairs = Counter(rank for each in across for rank in each.by_rank)
    differing = Counter(rank for each in across if each.differs for rank in each.by_rank)
    shares = {rank: differing[rank] / count for rank, count in pairs.items()}
    return sorted(rank for rank, share in shares.items() if share > 0.75 * max(shares.values()))


def same_stream(hashes: dict[int, list[float]]) -> Incident | None:
    """Judge the hashes of the samples that each rank's stream gave, in their order.

    Data with natural repeats, or drawn with replacement, repeats as often within a rank as across the ranks. A stream
    that goes round again does so too in the end, so its beginning is judged by itself as well.
    """
    longest = max(map(len, hashes.values()), default=0)
    for length in (max(longest >> halvings, 1) for halvings in range(longest.bit_length())):
        distinct = {rank: set(each[:length]) for rank, each in hashes.items()}
        within = sum(len(hashes[rank][:length]) - len(each) for rank, each in distinct.items())
        holders = Counter(value for each in distinct.values() for value in each)
        shared = sum(count > 1 for count in holders.values())
        if shared >= max(2 * _FEWEST_PAIRS, 5 * len(hashes) * within, len(holders) / 5):
            ranks = sorted(rank for rank, each in distinct.items() if any(holders[value] > 1 for value in each))
            found = f"{shared / len(holders):.0%} of the samples that were compared came to more than one rank"
            remedy = "shard the IterableDataset by rank yourself. Shuffling it with each rank's own seed is not enough"
            return data_incident("duplicate_data", "Ranks are training on the same samples", ranks, found, remedy)
    return None


def shared_worker_seed(seeds: dict[int, set[int]]) -> Incident | None:
    counts = Counter(seed for each in seeds.values() for seed in each)
    if not (ranks := [rank for rank, each in seeds.items() if any(counts[seed] > 1 for seed in each)]):
        return None
    evidence = Evidence(
        found=f"the loader workers of {name_ranks(ranks)} share a seed, so any random augmentations are the same",
        remedy="call seed_everything(seed, workers=True), and add the rank to the seed of any generator of your own",
    )
    return Incident("shared_rng", "Loader workers have the same seed", ranks, evidence=evidence)


def sampler_replaced(name: str, asked: list[Any], drawn: list[int], world_size: int) -> Incident:
    order = (
        f"Your sampler {name} gave {listed(asked[:4])} first, and rank 0 began with {listed(drawn[:4])}. "
        if asked and drawn
        else ""
    )
    evidence = Evidence(
        found=f"{order}Lightning has {'shuffled its indices' if asked else f'replaced {name}'} to shard it",
        remedy="To keep its order, shard it yourself and pass Trainer(use_distributed_sampler=False)",
    )
    summary = "The order of your sampler is lost"
    return Incident("sampler_replaced", summary, list(range(world_size)), cause="data", evidence=evidence)
