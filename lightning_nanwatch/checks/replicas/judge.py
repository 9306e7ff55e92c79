"""Judges whether the ranks still hold the same model."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, listed, module_of, name_ranks, odd_ones_out
from lightning_nanwatch.records.user_code import code_at, short


@dataclass(frozen=True)
class Replica:
    hashes: dict[str, int]  # There is one hash for each parameter that should be the same on every rank.
    learning_rates: list[float]
    unreduced: list[str] = field(default_factory=list)  # These parameters are trained, but DDP does not average them.
    update_times: int = 0  # This is a hash of the batches at which the rank has stepped an optimizer.
    local_updates: bool = False  # Some updates used gradients that were deliberately not averaged.
    state: dict[tuple[str, str], int] = field(default_factory=dict)  # The optimizers' state is by key and parameter.
    state_follows_weights: bool = False  # Weight decay goes into the state, so weights that differ make it differ.
    options: dict[str, str] = field(default_factory=dict)  # These are the optimizers' other settings, by name.
    frozen: list[str] = field(default_factory=list)
    gradient_hooks: list[str] = field(default_factory=list)  # These hooks of the user's run after the averaging.
    unseen_backward: tuple[str, int] | None = None  # This is the line of a backward pass that DDP did not see.
    bypass: tuple[str, int] | None = None  # This line has called the model for an update, and not DDP's wrapper.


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


_STATE_REMEDY = "load or reset the optimizer's state on every rank, as trainer.fit(ckpt_path=...) does"


class _OddState(NamedTuple):
    words: str
    ranks: list[int]
    may_follow_weights: bool  # Weights that differ cannot explain a missing entry, or another count of steps.


def _odd_state(replicas: dict[int, Replica]) -> _OddState | None:
    """Describe the first entry of the optimizers' state that differs."""
    held = [set(each.state) for each in replicas.values()]
    if all(held) and not set.intersection(*held):  # Each rank holds its own share, by design.
        return None
    for entry in dict.fromkeys(entry for each in replicas.values() for entry in each.state):
        key, parameter = entry
        name = f"the state {key!r} of {parameter}"
        ranks = odd_ones_out({rank: each.state.get(entry) for rank, each in replicas.items()})
        if lacking := [rank for rank, each in replicas.items() if entry not in each.state]:
            return _OddState(f"{name} is missing on {name_ranks(lacking)}", ranks, False)
        if ranks:
            return _OddState(f"{name} differs", ranks, key != "step")
    return None


def state_apart(replicas: dict[int, Replica]) -> Incident | None:
    """Judge the optimizers' state before the first update, and the weights with it."""
    if (odd := _odd_state(replicas)) is None:
        return None
    if names := drifted(replicas):
        incident = _weights_apart(replicas, names)
        return incident.with_evidence(
            found=f"before the first update, {incident.evidence.found}. Besides, {odd.words}",
            mechanism="DDP copies rank 0's weights only as it wraps the model, and these have changed since",
            remedy="load the weights and the optimizer's state on every rank, as trainer.fit(ckpt_path=...) does",
        )
    evidence = Evidence(
        found=f"before the first update, {odd.words}",
        reason="the same gradients will give each rank another update, so the weights drift apart",
        remedy=_STATE_REMEDY,
    )
    summary = "Ranks hold different optimizer state"
    return Incident("replica_drift", summary, odd.ranks, origin="optimizer", cause="optimizer", evidence=evidence)


def _explained(incident: Incident, replicas: dict[int, Replica], names: list[str]) -> Incident:
    """Add why these weights differ, and what to do."""
    first = next(iter(replicas.values()))
    if line := _bypass(replicas):
        return replace(incident, source=short(*line)).with_evidence(
            mechanism=f"{short(*line)} bypasses DDP's wrapper, so the gradients are never averaged\n"
            f"    {code_at(*line)}",
            remedy="train by calling what DistributedDataParallel(...) returned, and not the model inside it, its "
            "parts or its methods",
        )
    if unreduced := [name for name in names if any(name in each.unreduced for each in replicas.values())]:
        return incident.with_evidence(
            mechanism=f"{listed(unreduced, 3)} was unfrozen or added after DDP wrapped the model, so it is never "
            "averaged",
            remedy="leave requires_grad on until DDP has wrapped the model, and hold layers still with a learning rate "
            "of 0",
        )
    if _odd_rates(replicas):
        rates = {rank: listed([f"{r:.6g}" for r in each.learning_rates], 4) for rank, each in replicas.items()}
        remedy = "feed a plateau scheduler a metric that is logged with sync_dist=True"
        return incident.with_evidence(mechanism=f"the learning rates differ: {by_rank(rates)}", remedy=remedy)
    for option in first.options:
        if odd_ones_out(values := {rank: each.options.get(option) for rank, each in replicas.items()}):
            remedy = "give the optimizer the same settings on every rank"
            return incident.because("optimizer", f"{option} is {by_rank(values)}", remedy=remedy)
    if set(names) <= set(first.frozen):
        return incident.with_evidence(
            mechanism="these parameters take no gradient, so your own code has written other values to them on each "
            "rank",
            remedy="all-reduce what goes into that update, or make it from the same values on every rank",
        )
    if line := _unseen_backward(replicas):
        return replace(incident, source=short(*line)).with_evidence(
            mechanism=f"DDP never saw the backward pass at {short(*line)}, so its gradients were not averaged\n"
            f"    {code_at(*line)}",
            remedy="add that loss to the step's own or, under manual optimization, call self.manual_backward(loss)",
        )
    if first.gradient_hooks:
        reason = f"{listed(first.gradient_hooks, 3)} runs after the gradients are averaged"
        remedy = "see that it does the same on every rank, with no random numbers or local data"
        return incident.because("unknown", reason, remedy=remedy)
    odd = _odd_state(replicas)
    if odd is not None and not (first.state_follows_weights and odd.may_follow_weights):
        reason = f"{odd.words}, although DDP gives every rank the same gradients"
        return incident.because("optimizer", reason, remedy=_STATE_REMEDY)
    reason = "every rank has the same learning rates, and DDP averages these gradients"
    remedy = "look for code that changes weights or gradients on some ranks only; if none, run `nanwatch doctor`"
    return incident.because("unknown", reason, remedy=remedy)


def _odd_rates(replicas: dict[int, Replica]) -> list[int]:
    return odd_ones_out({rank: tuple(each.learning_rates) for rank, each in replicas.items()})


def _unseen_backward(replicas: dict[int, Replica]) -> tuple[str, int] | None:
    return next(filter(None, (each.unseen_backward for each in replicas.values())), None)


def _bypass(replicas: dict[int, Replica]) -> tuple[str, int] | None:
    return next(filter(None, (each.bypass for each in replicas.values())), None)


def replica_drift(replicas: dict[int, Replica]) -> Incident | None:
    names = drifted(replicas)
    odd_rates = _odd_rates(replicas)

    if not (names or odd_rates):
        return None
    if not (_unseen_backward(replicas) or _bypass(replicas)) and (reason := _apart_by_design(replicas)):
        found = f"{reason}, so their {'weights' if names else 'learning rates'} differ"
        evidence = Evidence(found=found, remedy="A checkpoint holds only rank 0's")
        return Incident(
            "replica_drift", "The ranks train different models", sorted(replicas), "note", evidence=evidence
        )
    if not names:
        return _explained(Incident("replica_drift", "Ranks have different learning rates", odd_rates), replicas, [])
    return _explained(_weights_apart(replicas, names), replicas, names)


def _weights_apart(replicas: dict[int, Replica], names: list[str]) -> Incident:
    total = max(len(each.hashes) for each in replicas.values())
    return Incident(
        "replica_drift",
        "Ranks no longer hold the same weights",
        odd_ones_out({rank: each.hashes.get(names[0]) for rank, each in replicas.items()}),
        path=names[0],
        module=module_of(names[0]),
        evidence=Evidence(
            found=f"{len(names)} of {total} parameters differ between ranks, and the first is {names[0]}"
        ),
    )
