"""Judges whether the ranks still hold the same model."""

from dataclasses import dataclass, field

from lightning_nanwatch.records.incident import Incident, by_rank, listed, odd_ones_out


@dataclass(frozen=True)
class Replica:
    hashes: dict[str, int]  # There is one hash for each parameter that should be the same on every rank.
    learning_rates: list[float]
    unreduced: list[str] = field(default_factory=list)  # These parameters are trained, but DDP does not average them.
    update_times: int = 0  # This is a hash of the batches at which the rank has stepped an optimizer.
    local_updates: bool = False  # Some updates used gradients that were deliberately not averaged.


def drifted(replicas: dict[int, Replica]) -> list[str]:
    """Return the parameters that differ, in the model's order. Those that only some ranks have are left out."""
    first, *others = replicas.values()
    names = [name for name in first.hashes if all(name in each.hashes for each in others)]
    return [name for name in names if len({each.hashes[name] for each in replicas.values()}) > 1]


def _apart_by_design(replicas: dict[int, Replica]) -> str | None:
    if len({each.update_times for each in replicas.values()}) > 1:
        return "The ranks step their optimizers at different times"
    if any(each.local_updates for each in replicas.values()):
        return "The ranks step on gradients that are not averaged"
    return None


def replica_drift(replicas: dict[int, Replica]) -> Incident | None:
    names = drifted(replicas)
    rates = {rank: listed([f"{r:.6g}" for r in each.learning_rates], 4) for rank, each in replicas.items()}
    odd_rates = odd_ones_out({rank: tuple(each.learning_rates) for rank, each in replicas.items()})
    if not (names or odd_rates):
        return None
    if reason := _apart_by_design(replicas):
        found = f"{reason}, so their {'weights' if names else 'learning rates'} differ"
        details = {"Found": found, "Next": "A checkpoint holds only rank 0's"}
        return Incident("replica_drift", "The ranks train different models", sorted(replicas), "note", details=details)
    details = {}
    if names:
        total = max(len(each.hashes) for each in replicas.values())
        details["Found"] = f"{names[0]} is the first of {len(names)} parameters in {total} that differ between ranks"
    if unreduced := [name for name in names if any(name in each.unreduced for each in replicas.values())]:
        cause = f"{listed(unreduced, 3)} was unfrozen or added after DDP wrapped the model, so it is never averaged"
        remedy = (
            "leave requires_grad on until DDP has wrapped the model, and hold layers still with a learning rate of 0"
        )
    elif odd_rates:
        cause = f"the learning rates differ: {by_rank(rates)}"
        remedy = "feed a plateau scheduler a metric that is logged with sync_dist=True"
    else:
        cause = "unknown: every rank has the same learning rates, and DDP averages these gradients"
        remedy = "look for code that changes weights or gradients on some ranks only; if none, run `nanwatch doctor`"
    return Incident(
        "replica_drift",
        "Ranks no longer hold the same weights" if names else "Ranks have different learning rates",
        odd_ones_out({rank: each.hashes.get(names[0]) for rank, each in replicas.items()}) if names else odd_rates,
        path=names[0] if names else None,
        module=names[0].rpartition(".")[0] or None if names else None,
        details=details | {"Cause": cause, "Next": remedy},
    )
