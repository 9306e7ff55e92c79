"""Diagnoses a failure in an observed loop, where only the calls of the model can be rerun.

A value that arose after those calls is traced by what autograd has kept. One that arose within them is traced by a
rerun, which knows only the model's inputs, so its samples are then looked up in the loader's batch.
"""

from dataclasses import replace
from typing import NamedTuple

from lightning_nanwatch.capture.step import MicroBatch, OutsideModel, Step
from lightning_nanwatch.checks.nonfinite.judge import Failure
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.user_code import code_at, short
from lightning_nanwatch.replay import patterns
from lightning_nanwatch.replay.peer_replay import case_for, samples_at_rows
from lightning_nanwatch.replay.replay_mode import Op
from lightning_nanwatch.replay.samples.names import Sample, with_samples
from lightning_nanwatch.replay.samples.sightings import nonfinite_samples
from lightning_nanwatch.utils.tensors import nonfinite_kind


class _Found(NamedTuple):
    """What one rank has found, with no tensor in it."""

    words: str
    is_backward: bool
    is_made_here: bool  # The op got finite values.
    pattern: tuple[str, str] | None
    samples: list[Sample]
    is_from_batch: bool  # Those very samples hold a non-finite value.


def as_rerun(context: Context, step: Step) -> Step:
    """The step with the model's inputs in place of each batch, if that is what a rerun takes."""
    micro_batches = list(step.micro_batches)
    for index, micro in enumerate(micro_batches):
        if micro.trace is not None:
            micro_batches[index] = replace(micro, batch=None)
            with context.group.errors.tolerated("prepare a rerun of the model"):
                micro_batches[index] = micro.trace.as_rerun(micro)
    return replace(step, micro_batches=micro_batches)


def _failed_batch(context: Context, step: Step, failure: Failure) -> MicroBatch | None:
    index = failure.failed_at.get(context.group.rank)
    return None if index is None or step.micro_batches[index].trace is None else step.micro_batches[index]


def outside_model(context: Context, step: Step, failure: Failure, may_load: bool) -> Incident | None:
    """Return the incident with its cause, if the failure began after the model had returned. This is collective."""
    incident = failure.incident

    def look() -> _Found | None:
        micro = _failed_batch(context, step, failure) if context.group.rank in incident.ranks else None
        outside = micro.trace.outside_model(micro) if micro is not None and micro.trace is not None else None
        return None if micro is None or outside is None else _found(context, micro, outside, incident, may_load)

    seen = context.group.gather("the script's own loss", look)
    rank = context.group.rank if context.group.is_alone else incident.ranks[0]
    if (first := seen.get(rank)) is None:
        return None
    incident = with_samples(incident, [sample for each in seen.values() if each for sample in each.samples], rank)
    if first.is_from_batch:
        origin = f"{incident.evidence.origin}\nit reaches the loss in {first.words}"
        reason = "non-finite values in the batch reach the failure"
        return incident.because("data", reason, origin=origin, remedy="repair or remove this data")
    incident = replace(incident, origin="backward" if first.is_backward else "loss", path=None)
    incident = incident.with_evidence(origin=first.words)
    if first.pattern is None or not first.is_made_here:
        remedy = "move this code into a module's forward, or into a function for `watch.step`, which can be rerun"
        return incident.with_evidence(
            reason="this code is outside a call of the model, so it was not rerun", remedy=remedy
        )
    what, remedy = first.pattern
    subject = "this sample" if len(incident.samples) == 1 else "this batch"
    return incident.because(
        "precision" if "float16" in what else "computation", f"{subject} meets {what}", remedy=remedy
    )


def _found(context: Context, micro: MicroBatch, outside: OutsideModel, incident: Incident, may_load: bool) -> _Found:
    names = context.names(may_load)
    case = case_for(context.loop, micro, {})
    samples = samples_at_rows(context.view, names, micro, outside.rows) if outside.rows else []
    is_made_here = not any(nonfinite_kind(each) in ("NaN", "Inf") for each in outside.operands)
    sighting = nonfinite_samples(case) if incident.origin == "input" and not micro.is_of_model else None
    is_from_batch = False
    if sighting is not None:
        shown = {each.position for each in samples}
        is_from_batch = (
            bool(shown & set(sighting.positions)) if shown else not (is_made_here and outside.result is not None)
        )
        if is_from_batch:
            samples = names.at(micro, case, sighting.positions, [sighting.path])
    return _Found(
        _words(outside, is_made_here), outside.is_backward, is_made_here, _pattern(outside), samples, is_from_batch
    )


def _words(outside: OutsideModel, is_made_here: bool) -> str:
    op = "an op that kept no values" if outside.op is None else "backward of " * outside.is_backward + outside.op
    if not (is_made_here or outside.is_backward):
        op = f"what went into {op}"
    lines = list(dict.fromkeys(outside.lines))
    places = [short(*each) for each in lines]
    where = f"between {places[0]} and {places[1]}" if places[1:] else f"before the backward pass at {''.join(places)}"
    rows = [f"{op}, {where}" if places else op, *(f"    {code_at(*each)}" for each in lines)]
    if outside.operands:
        rows.append("from " + "; ".join(map(patterns.describe, outside.operands[:3])))
    return "\n".join(rows)


def _pattern(outside: OutsideModel) -> tuple[str, str] | None:
    if outside.op is None or not outside.operands:
        return None
    result = outside.operands[0] if outside.result is None else outside.result
    backward_of = outside.op if outside.is_backward else None
    op = Op(outside.op, outside.operands, outside.operands, [], [result], False, 0, backward_of)
    return patterns.explain(op, outside.op)


def in_terms_of_batch(context: Context, step: Step, failure: Failure, rerun: Incident, source_rank: int) -> Incident:
    """Name the samples and the tensor that a rerun has found as the loader gave them. This is collective."""
    flagged = failure.incident
    is_from_batch = flagged.origin == "input" and rerun.origin == "input"

    def look() -> tuple[list[Sample], bool]:
        rank = context.group.rank
        own = [each for each in rerun.samples if each["rank"] == rank]
        if (micro := _failed_batch(context, step, failure)) is None:
            return [Sample(rank, each["position"], each["index"], id=each["id"]) for each in own], False
        rows = [each["position"] for each in own] or [0] * (micro.size == 1 and rank == source_rank)
        paths = [(flagged.path or "").removeprefix("batch")] if is_from_batch else []
        names = context.names(may_load=True)
        samples = samples_at_rows(context.view, names, micro, rows, paths)
        case = case_for(context.loop, micro, {})
        if not samples and is_from_batch and (sighting := nonfinite_samples(case)) is not None:
            samples = names.at(micro, case, sighting.positions, [sighting.path])
        return samples or [Sample(rank, row, None) for row in rows], not micro.is_of_model

    seen = context.group.gather("the samples in the loader's batch", look)
    incident = with_samples(rerun, [sample for samples, _ in seen.values() for sample in samples], source_rank)
    if rerun.origin != "input":
        return incident
    if is_from_batch:
        return replace(incident, path=flagged.path).with_evidence(origin=flagged.evidence.origin)
    origin = (rerun.evidence.origin or "").replace(" in batch", " in the model's inputs")
    if not seen.get(source_rank, ([], False))[1]:
        return incident.with_evidence(origin=origin)
    reason = "the loader's batch was finite, so the code between the loader and the model has made these values"
    remedy = "look at what the script does to a batch before it calls the model, such as dividing by a spread of 0"
    return replace(incident, path=None).because("computation", reason, origin=origin, remedy=remedy)
