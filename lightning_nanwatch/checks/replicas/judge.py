"""Judges whether the ranks still hold the same model."""

import re
from dataclasses import dataclass, field

from lightning_nanwatch.records.incident import Incident, by_rank, listed, name_ranks, odd_ones_out
from lightning_nanwatch.records.user_code import code_at, short


@dataclass(frozen=True)
class Replica:
    hashes: dict[str, int]  # There is one hash for each parameter that should be the same on every rank.
    learning_rates: list[float]
    unreduced: list[str] = field(default_factory=list)  # These parameters are trained, but DDP does not average them.
    update_times: int = 0  # This is a hash of the batches at which the rank has stepped an optimizer.
    local_updates: bool = False  # Some updates used gradients that were deliberately not averaged.
    state: dict[str, int] = field(default_factory=dict)  # This has a hash for each entry of the optimizers' state.
    state_follows_weights: bool = False  # Weight decay goes into the state, so weights that differ make it differ.
    options: dict[str, str] = field(default_factory=dict)  # These are the optimizers' other settings, by name.
    frozen: list[str] = field(default_factory=list)
    gradient_hooks: list[str] = field(default_factory=list)  # These hooks of the user's run after the averaging.
    unseen_backward: tuple[str, int] | None = None  # This is the line of a backward pass that DDP did not see.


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


_STATE_REMEDY = "load or reset the optimizer's state on every rank, or resume with trainer.fit(ckpt_path=...)"


def _odd_state(replicas: dict[int, Replica]) -> tuple[str, list[int]] | None:
    """Describe the first entry of the optimizers' state that differs, and name the ranks where it does."""
    held = [set(each.state) for each in replicas.values()]
    if all(held) and not set.intersection(*held):  # Each rank holds its own share, by design.
        return None
    for name in dict.fromkeys(name for each in replicas.values() for name in each.state):
        if ranks := odd_ones_out({rank: each.state.get(name) for rank, each in replicas.items()}):
            lacking = [rank for rank, each in replicas.items() if name not in each.state]
            return f"{name} is missing on {name_ranks(lacking)}" if lacking else f"{name} differs", ranks
    return None


def state_apart(replicas: dict[int, Replica]) -> Incident | None:
    """Judge the optimizers' state before the first update."""
    if (odd := _odd_state(replicas)) is None:
        return None
    details = {
        "Found": f"before the first update, {odd[0]}",
        "Cause": "optimizer: the same gradients will give each rank another update, so the weights drift apart",
        "Next": _STATE_REMEDY,
    }
    summary = "Ranks hold different optimizer state"
    return Incident("replica_drift", summary, odd[1], origin="optimizer", cause="optimizer", details=details)


def _reason(replicas: dict[int, Replica], names: list[str], rates: dict[int, str] | None) -> tuple[str, str]:
    """Say why these weights differ, and what to do."""
    first = next(iter(replicas.values()))
    if unreduced := [name for name in names if any(name in each.unreduced for each in replicas.values())]:
        cause = f"{listed(unreduced, 3)} was unfrozen or added after DDP wrapped the model, so it is never averaged"
        return (
            cause,
            "leave requires_grad on until DDP has wrapped the model, and hold layers still with a learning rate of 0",
        )
    if rates:
        return (
            f"the learning rates differ: {by_rank(rates)}",
            "feed a plateau scheduler a metric that is logged with sync_dist=True",
        )
    for option in first.options:
        if odd_ones_out(values := {rank: each.options.get(option) for rank, each in replicas.items()}):
            return f"optimizer: {option} is {by_rank(values)}", "give the optimizer the same settings on every rank"
    if set(names) <= set(first.frozen):
        cause = "these parameters take no gradient, so your own code has written other values to them on each rank"
        return cause, "all-reduce what goes into that update, or make it from the same values on every rank"
    if line := _unseen_backward(replicas):
        cause = f"DDP never saw the backward pass at {short(*line)}, so its gradients were not averaged"
        return (
            f"{cause}\n    {code_at(*line)}",
            "add that loss to the step's own or, under manual optimization, call self.manual_backward(loss)",
        )
    if first.gradient_hooks:
        cause = f"unknown: {listed(first.gradient_hooks, 3)} runs after the gradients are averaged"
        return cause, "see that it does the same on every rank, with no random numbers or local data"
    if (odd := _odd_state(replicas)) and (
        not first.state_follows_weights or re.match(r"the state 'step' |.* is missing", odd[0])
    ):
        return f"optimizer: {odd[0]}, although DDP gives every rank the same gradients", _STATE_REMEDY
    cause = "unknown: every rank has the same learning rates, and DDP averages these gradients"
    return cause, "look for code that changes weights or gradients on some ranks only; if none, run `nanwatch doctor`"


def _unseen_backward(replicas: dict[int, Replica]) -> tuple[str, int] | None:
    return next(filter(None, (each.unseen_backward for each in replicas.values())), None)


def replica_drift(replicas: dict[int, Replica]) -> Incident | None:
    names = drifted(replicas)
    rates = {rank: listed([f"{r:.6g}" for r in each.learning_rates], 4) for rank, each in replicas.items()}
    odd_rates = odd_ones_out({rank: tuple(each.learning_rates) for rank, each in replicas.items()})
    if not (names or odd_rates):
        return None
    if not _unseen_backward(replicas) and (reason := _apart_by_design(replicas)):
        found = f"{reason}, so their {'weights' if names else 'learning rates'} differ"
        details = {"Found": found, "Next": "A checkpoint holds only rank 0's"}
        return Incident("replica_drift", "The ranks train different models", sorted(replicas), "note", details=details)
    details = {}
    if names:
        total = max(len(each.hashes) for each in replicas.values())
        details["Found"] = f"{len(names)} of {total} parameters differ between ranks, and the first is {names[0]}"
    cause, remedy = _reason(replicas, names, rates if odd_rates else None)
    line = _unseen_backward(replicas) if cause.startswith("DDP never saw") else None
    return Incident(
        "replica_drift",
        "Ranks no longer hold the same weights" if names else "Ranks have different learning rates",
        odd_ones_out({rank: each.hashes.get(names[0]) for rank, each in replicas.items()}) if names else odd_rates,
        cause="optimizer" if cause.startswith("optimizer:") else "unknown",
        source=short(*line) if line else None,
        path=names[0] if names else None,
        module=names[0].rpartition(".")[0] or None if names else None,
        details=details | {"Cause": cause, "Next": remedy},
    )
