"""Reruns an outlier's batch on several ranks, to tell its device from its data.

All ranks take part. The outlier reruns its last micro-batch, and a few peers run it with the same weights, buffers and
random state. If they get the same numbers, the cause is the data. If only the outlier differs, it is the device.
"""

import math
from dataclasses import dataclass, replace

from lightning_nanwatch.capture.packed import unpacked
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.divergence.outliers import NORM, Outlier
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident, by_rank, name_ranks
from lightning_nanwatch.replay.peer_replay import MOST_PEERS, case_of, obstacle, rerun_on_peers
from lightning_nanwatch.replay.replayer import Result
from lightning_nanwatch.replay.verdict import OTHER_DATA, RNN_DROPOUT

_ROUNDING = 0.05  # Two healthy devices may differ by this share, with 16-bit floats and unordered sums.


@dataclass(frozen=True)
class Rerun:
    """The outlier's own rerun. ``doubt`` says why it may not stand for the step."""

    result: Result
    doubt: str | None = None


def examine_outlier(context: Context, step: Step, outlier: Outlier) -> Incident:
    """Return the outlier's incident with its cause. This is collective."""
    group = context.group
    view = context.view
    suspect = outlier.ranks[0]
    replayer = context.replayer()

    case = case_of(view, step, -1)

    def rerun() -> Rerun:
        if reason := obstacle(view, step.micro_batches[-1]):
            return Rerun(Result("threw", error=reason))
        result = replayer.run(case)
        return Rerun(result, _doubt(view, step, outlier, result))

    with view.rerunning():
        reruns = replayer.gather(group, "the outlier's rerun", [suspect], rerun)
        own = reruns.get(suspect) or Rerun(Result("threw", error="no answer"))
        others = [rank for rank in range(group.world_size) if rank not in outlier.ranks][:MOST_PEERS]
        peers = {} if own.result.status == "threw" else rerun_on_peers(group, replayer, suspect, case, others)
    return conclude(outlier, own, peers, group.world_size)


def _doubt(view: View, step: Step, outlier: Outlier, result: Result) -> str | None:
    if step.updates or step.moved_midway:
        return "an optimizer had already moved the weights within this batch"
    if step.micro_batches[-1].overwritten:
        return "the step had changed its batch in place"
    if not step.losses:
        return "the step gave no loss"
    if not _close(was := float(unpacked(step.losses[-1])), result.loss):
        return f"the step's loss was {was:.4g}"
    comparable = len(step.micro_batches) == 1 and len(view.loop.optimizers) == 1
    if outlier.quantity == NORM and comparable and not math.isclose(outlier.own, result.grad_norm, rel_tol=0.3):
        return f"the step's gradient norm was {outlier.own:.4g}"
    return None


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING, abs_tol=1e-9) or (math.isnan(first) and math.isnan(second))


def _alike(first: Result, second: Result) -> bool:
    return _close(first.loss, second.loss) and _close(first.grad_norm, second.grad_norm)


def unexplained(outlier: Outlier, reason: str) -> Incident:
    return outlier.incident().because("unknown", reason)


def with_device_test(incident: Incident, failure: str | None) -> Incident:
    """Add the result of the short test with known answers. ``failure`` is what the device got wrong, if anything."""
    if failure is not None:
        advice = f"run `nanwatch doctor`, and train without the device of {name_ranks(incident.ranks)}"
        return incident.because("device", f"it also fails a test with known answers ({failure})", remedy=advice)
    passed = "its device passes a short test with known answers, which finds only some faults"
    return incident.with_evidence(tested="; ".join(filter(None, [incident.evidence.tested, passed])))


def perhaps_by_design(incident: Incident) -> Incident:
    """Reword the incident for a rank that has been apart from the first step, as ranks with different tasks are."""
    by_design = "the ranks may train different tasks or data by design, since they have been apart from the first step"
    advice = 'if that is intended, pass silence=["rank_outlier"]; if not, '
    if incident.cause == "device":
        why = "The same batch gives other numbers on this rank"
        advice += "look for code that depends on the rank, and run `nanwatch doctor`"
        return incident.because("unknown", f"{by_design}. {why}", remedy=advice)
    why = incident.evidence.reason or ""
    reasons = f"{by_design}. {why[:1].upper()}{why[1:]}" if why else by_design
    return incident.because(incident.cause, reasons, remedy=f"{advice}{incident.evidence.remedy}")


def conclude(outlier: Outlier, own: Rerun, peers: dict[int, Result], world_size: int) -> Incident:
    """Return the outlier's incident with the cause that the reruns show."""
    suspect = outlier.ranks[0]
    completed = {rank: result for rank, result in peers.items() if result.status != "threw"}
    if not completed:
        error = next(iter(peers.values()), own.result).error
        return unexplained(outlier, f"the batch could not be rerun on other ranks ({error})")
    results = {suspect: own.result} | completed
    numbers = by_rank({rank: f"loss {r.loss:.4g} and gradient norm {r.grad_norm:.4g}" for rank, r in results.items()})
    incident = outlier.incident()
    tested = f"rank {suspect}'s batch gives {numbers}"
    peer, other = next(iter(completed.items()))

    if all(_alike(own.result, each) for each in completed.values()):
        if own.doubt:
            return incident.because("unknown", f"the reruns agree, but {own.doubt}", tested=tested)
        advice = f"look at the shard, preprocessing and labels of rank {suspect}"
        why = "other ranks get the same numbers from this batch"
        return incident.because("data", why, tested=tested, remedy=advice)
    if own.result.own_generator:
        return incident.because("unknown", "the model has a random generator of its own", tested=tested)
    if own.result.rnn_dropout or own.result.other_data:
        doubt = OTHER_DATA if own.result.other_data else RNN_DROPOUT
        return incident.because("unknown", f"the numbers differ, but {doubt}", tested=tested)
    if not all(_alike(other, each) for each in completed.values()):
        return incident.because("unknown", "the other ranks differ among themselves too", tested=tested)

    faulty = suspect
    why = "the same batch and weights give other numbers on this rank"
    if world_size == 2 and not outlier.settled:
        if _is_worse(other, own.result):
            faulty = peer
            incident = replace(outlier, ranks=[faulty], own=outlier.peers, peers=outlier.own).incident()
        why += "; with two ranks and no healthy past, the one with the worse numbers is named"
    advice = f"run without rank {faulty}'s device, or swap devices; also look for code that depends on the rank"
    return incident.because("device", why, tested=tested, remedy=advice)


def _is_worse(result: Result, than: Result) -> bool:
    """Return whether ``result`` looks like the faulty one: it alone fails, has no gradient, or has more loss."""
    if (result.status == "failed") != (than.status == "failed"):
        return result.status == "failed"
    if (result.grad_norm == 0) != (than.grad_norm == 0):
        return result.grad_norm == 0
    return result.loss > than.loss and not _close(result.loss, than.loss)
