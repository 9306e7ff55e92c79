"""Compares the buffers that the ranks begin a step with. Running statistics and observers differ by design."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.capture.view import View
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, listed, module_of, name_ranks, odd_ones_out
from lightning_nanwatch.utils.fingerprint import tensor_hashes
from lightning_nanwatch.utils.tensors import dense, nonfinite_kind

_STATISTICS = re.compile(r"running_(mean|var|std)$|num_batches_tracked$")


@dataclass(frozen=True)
class Buffer:
    hash: int
    total: float
    shape: tuple[int, ...]
    is_updated: bool  # Training writes to it.
    nonfinite: str | None
    is_statistic: bool  # It grows at each step or begins at infinity, as a history or a best score does.


def compared_buffers(view: View) -> dict[str, Tensor]:
    """The copies from the start of the step, which is before DDP's broadcast and after any reduction of the user's."""
    model = view.loop.model
    ignored = view.loop.unreplicated() or ()
    observers = tuple(f"{name}." for name, layer in model.named_modules() if hasattr(layer, "calculate_qparams"))
    return {
        name: copy
        for name, copy in view.buffers.saved.items()
        if not (_STATISTICS.search(name) or name.startswith(observers) or name in ignored)
    }


def describe_buffers(view: View, is_within_epoch: bool) -> dict[str, Buffer]:
    """``is_within_epoch`` says that only training steps have run since DDP last made the buffers alike."""
    saved = compared_buffers(view)
    device = view.loop.device
    current = dict(view.loop.model.named_buffers())
    before, now = (tensor_hashes([each.get(name, saved[name]) for name in saved], device) for each in (saved, current))
    return {
        name: Buffer(
            old,
            float(dense(copy).real.sum(dtype=torch.float32)),
            tuple(copy.shape),
            is_within_epoch or old != new,
            nonfinite_kind(copy),
            current.get(name, copy).shape != copy.shape or view.buffers.may_be_infinite(name),
        )
        for (name, copy), old, new in zip(saved.items(), before, now, strict=True)
        if old == new or not view.buffers.has_old_copy(name)
    }


def differing(ranks: dict[int, dict[str, Buffer]]) -> list[str]:
    """Buffers whose shapes differ are left out, since they are caches that grow with each rank's inputs."""
    first = next(iter(ranks.values()))
    alike = [n for n in first if all(n in each and each[n].shape == first[n].shape for each in ranks.values())]
    return [name for name in alike if len({each[name].hash for each in ranks.values()}) > 1]


def _incident(summary: str, name: str, ranks: list[int], severity: str, evidence: Evidence) -> Incident:
    return Incident(
        "replica_drift", summary, ranks, severity, origin="buffer", path=name, module=module_of(name), evidence=evidence
    )


def apart_from_start(ranks: dict[int, dict[str, Buffer]]) -> Incident | None:
    """Judge the buffers of the first step, in a run where nothing broadcasts them."""
    if not (names := differing(ranks)):
        return None
    bad = {name: [rank for rank, each in ranks.items() if each[name].nonfinite] for name in names}
    names.sort(key=lambda name: not bad[name])
    first_bad = bad[names[0]]
    evidence = Evidence(
        found=f"{listed(names, 4)} differed between the ranks before the first step, and nothing broadcasts buffers",
        buffer=f"{names[0]} has not been finite on {name_ranks(first_bad)} since the start" if first_bad else None,
        remedy="fill them from one seed or broadcast them. After to_empty, or after loading on one rank, fill "
        "non-persistent buffers again on every rank, since no checkpoint holds them",
    )

    guilty = first_bad or odd_ones_out({rank: each[names[0]].hash for rank, each in ranks.items()})
    return _incident("Ranks begin with different buffers", names[0], guilty, "warning", evidence)


def updated_locally(ranks: dict[int, dict[str, Buffer]], is_broadcast: bool) -> Incident | None:
    """Judge the buffers of a later step."""
    if not (names := [name for name in differing(ranks) if next(iter(ranks.values()))[name].is_updated]):
        return None
    first = next(iter(ranks.values()))
    names.sort(key=lambda name: first[name].is_statistic)
    severity = "warning" if is_broadcast and not first[names[0]].is_statistic else "note"
    sums = by_rank({rank: f"{each[names[0]].total:.6g}" for rank, each in ranks.items()})
    found = f"Each rank updates the buffer {listed(names, 4)} from its own data. "
    found += f"After a step, the sum of {names[0]} is {sums}"
    if is_broadcast:
        found += ". DDP then overwrites them with rank 0's, so only rank 0's data reaches them"
    else:
        found += ". Nothing broadcasts them, and a checkpoint holds only rank 0's"
    remedy = "all-reduce or all-gather what goes into each update, so that every rank makes the same one"
    summary = "Buffers discard the other ranks' data" if is_broadcast else "Each rank keeps buffers of its own"
    return _incident(summary, names[0], sorted(ranks), severity, Evidence(found=found, remedy=remedy))
