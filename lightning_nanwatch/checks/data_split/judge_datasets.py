"""Judges whether the ranks see the same dataset, draw their own augmentations, and keep their sampler's order."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from lightning_nanwatch.checks.data_split.judge_batches import data_incident
from lightning_nanwatch.checks.data_split.probe import Array, Probe
from lightning_nanwatch.records.incident import Incident, by_rank, listed, name_ranks, odd_ones_out

USUAL_CAUSES = (
    "sort every directory listing, since os.listdir and glob give another order on each machine, and every set of "
    "strings, since Python hashes strings differently in each process"
)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):  # Hosts may round differently.
        return all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(first, second, strict=True))
    return bool(first == second)


def _may_be_augmented(probe: Probe, differing: list[str]) -> bool:
    """Whether the input differs and the labels agree. A rank may keep its augmentations, or seed them by index."""
    values = {path: list(each.values()) for path, each in probe.fields.items()}
    sizes = {path: each[0].size for path, each in values.items() if isinstance(each[0], Array) and each[0].is_float}
    agrees = any(len(set(each)) > 1 for path, each in values.items() if path not in differing)
    return agrees and all(sizes.get(path, -1) == max(sizes.values(), default=0) for path in differing)


def different_records(probes: dict[int, Probe]) -> Incident | None:
    """Judge ranks that each take their share of the indices, and so must agree about what an index stands for."""
    summary, first = "The ranks disagree about the dataset", next(iter(probes.values()))
    if ranks := odd_ones_out(lengths := {rank: each.length for rank, each in probes.items()}):
        remedy = (
            "give every rank the same files and filters, or pass use_distributed_sampler=False if each has its shard"
        )
        return data_incident("split_mismatch", summary, ranks, f"its length is {by_rank(lengths)}", remedy)
    found = {}
    for path in first.fields:
        columns = {rank: each.fields.get(path, {}) for rank, each in probes.items()}
        common = [index for index in first.fields[path] if all(index in each for each in columns.values())]
        odd = [i for i in common if not all(_same(first.fields[path][i], each[i]) for each in columns.values())]
        is_constant = all(len(set(each.values())) == 1 for each in columns.values())  # It may hold the rank.
        if len(odd) >= max(2, len(common) / 4) and not is_constant:
            found[path] = odd[0], f"{len(odd)} of {len(common)}", {rank: each[odd[0]] for rank, each in columns.items()}
    if not found or _may_be_augmented(first, list(found)):
        return None
    path = min(found, key=lambda each: isinstance(found[each][2][min(probes)], tuple))
    index, share, values = found[path]
    shown = (
        "" if isinstance(values[min(probes)], tuple) else f": it is {by_rank({r: repr(v) for r, v in values.items()})}"
    )
    text = f"dataset[{index}]{path} differs between the ranks{shown}. That field differs at {share} sampled indices"
    text += f". Other fields that differ: {listed(each for each in found if each != path)}" if len(found) > 1 else ""
    ranks = odd_ones_out(values) or sorted(probes)
    return replace(data_incident("split_mismatch", summary, ranks, text, USUAL_CAUSES), path=f"dataset[{index}]{path}")


def shared_worker_seed(seen: dict[int, tuple[set[int], bool]]) -> Incident | None:
    """Each rank gives its probe's ``draws``, and whether its loader has a ``worker_init_fn``."""
    counts = Counter(draw for draws, _ in seen.values() for draw in draws)
    if not (ranks := [rank for rank, (draws, _) in seen.items() if any(counts[draw] > 1 for draw in draws)]):
        return None
    remedy = "call seed_everything(seed, workers=True), and add the rank to the seed of any generator in the dataset"
    if seen[ranks[0]][1]:
        remedy = f"add the rank to every seed in your worker_init_fn, or remove it and {remedy}"
    found = f"the loader workers of {name_ranks(ranks)} share a seed, so those ranks make the same augmentations"
    return Incident(
        "shared_rng", "Loader workers draw the same random numbers", ranks, details={"Found": found, "Next": remedy}
    )


def sampler_replaced(name: str, asked: list[Any], drawn: list[int], world_size: int) -> Incident:
    order = (
        f"Your sampler {name} gave {listed(asked[:4])} first, and rank 0 began with {listed(drawn[:4])}. "
        if asked and drawn
        else ""
    )
    details = {
        "Found": f"{order}Lightning has {'shuffled its indices' if asked else f'replaced {name}'} to shard it",
        "Next": "To keep its order, shard it yourself and pass Trainer(use_distributed_sampler=False)",
    }
    summary = "The order of your sampler is lost"
    return Incident("sampler_replaced", summary, list(range(world_size)), cause="data", details=details)
