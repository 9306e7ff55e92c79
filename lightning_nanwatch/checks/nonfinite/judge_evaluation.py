"""Words the warning for non-finite values in validation or test."""

from dataclasses import dataclass, field, replace

from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, listed, name_ranks
from lightning_nanwatch.replay.samples.names import Sample, with_samples
from lightning_nanwatch.replay.verdict import Experiments, conclude


@dataclass(frozen=True)
class EvaluationFault:
    """A non-finite output or logged value. ``batch_idx`` is None for a value logged after the last batch."""

    key: str
    batch_idx: int | None
    dataloader_idx: int
    count: int = 1


@dataclass(frozen=True)
class Examined:
    """What a rank's first bad batch has shown, by a look or else by the reruns in ``tried``."""

    samples: list[Sample] = field(default_factory=list)
    value: str | None = None
    why_no_rerun: str = ""
    tried: Experiments | None = None
    bundle: str | None = None
    replay: str | None = None


@dataclass(frozen=True)
class EvaluationResult:
    """What one rank has found in one pass over the data."""

    faults: list[EvaluationFault]  # This has the first fault for each key, in order.
    buffers: dict[str, str]  # These are not finite. They are examined only after a fault.
    examined: Examined | None = None


def judge_evaluation(results: dict[int, EvaluationResult]) -> Incident | None:
    """Make one warning for a pass over the data, from what each rank has found.

    What is logged after the last batch has often been gathered from all ranks, so it counts only if no batch failed.
    """
    in_batches = {r: [f for f in each.faults if f.batch_idx is not None] for r, each in results.items()}
    chosen = in_batches if any(in_batches.values()) else {rank: each.faults for rank, each in results.items()}
    chosen = {rank: found for rank, found in chosen.items() if found}
    if not chosen:
        return None
    lines = []
    for rank, found in list(chosen.items())[:4]:
        first = found[0]
        place = "after the last batch" if first.batch_idx is None else f"first in batch {first.batch_idx}"
        place += f" of loader {first.dataloader_idx}" if first.dataloader_idx else ""
        place += f", {first.count} batches in all" if first.count > 1 else ""
        lines.append(f"rank {rank}: {listed(dict.fromkeys(fault.key for fault in found), 4)}, {place}")
    damaged = {rank: each.buffers for rank, each in results.items() if each.buffers}
    if damaged:
        state = f"not finite on {name_ranks(damaged)}: {listed(next(iter(damaged.values())), 3)}"
        remedy = "these buffers are used only in evaluation, which is why training looks fine"
    else:
        state = "finite on every rank"
        remedy = "look for a mean over no items, such as a batch with no valid target"
    first = next(iter(chosen.values()))[0]
    incident = Incident(
        "nonfinite",
        f"Non-finite {first.key}",
        sorted(chosen),
        severity="warning",
        batch_idx=first.batch_idx,
        origin="buffer" if damaged else "forward",
        cause="state" if damaged else "unknown",
        path=first.key,
        evidence=Evidence(origin="\n".join(lines), buffers=state, remedy=remedy),
    )
    examined = [each for rank in chosen if (each := results[rank].examined) is not None]
    if bundled := next((each for each in examined if each.replay), None):
        incident = replace(incident, bundle=bundled.bundle).with_evidence(replay=bundled.replay)
    if damaged or not examined:
        return incident
    if reruns := [each.tried for each in examined if each.tried is not None]:
        return _with_reruns(incident, reruns)
    samples = [sample for each in examined for sample in each.samples]
    value = next((each.value for each in examined if each.value), None)
    incident = with_samples(incident, samples, incident.ranks[0]).with_evidence(value=value)
    remedy = "look at this data" if samples else remedy
    remedy += "; the replay gives the line and the sample" if incident.bundle else ""
    return incident.with_evidence(reason=examined[0].why_no_rerun, remedy=remedy)


def _with_reruns(incident: Incident, reruns: list[Experiments]) -> Incident:
    tried = next((each for each in reruns if each.own.status == "failed"), reruns[0])
    tried = replace(tried, samples=[sample for each in reruns for sample in each.samples])
    if tried.own.first_nonfinite is None:
        return conclude(incident, tried)
    explained = conclude(incident.with_evidence(found=incident.evidence.origin), tried)

    return replace(explained, path=incident.path)
