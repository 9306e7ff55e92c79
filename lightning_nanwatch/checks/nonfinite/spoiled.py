"""Buffers that have turned non-finite and are no running statistics. Such a one is a note until a step fails on it."""

from dataclasses import dataclass, replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.checks.nonfinite.judge import judge_spoiled
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident, listed, name_ranks
from lightning_nanwatch.replay.peer_replay import case_of
from lightning_nanwatch.replay.samples.names import Sample, with_samples
from lightning_nanwatch.replay.samples.sightings import nonfinite_samples

_ByRank = dict[int, dict[str, str]]


@dataclass(frozen=True)
class Spoiled:
    """Each rank's buffers that were spoiled before a step, and those that are after it."""

    before: _ByRank
    after: _ByRank

    @classmethod
    def of(cls, examined: dict[int, Examination]) -> "Spoiled":
        before = {rank: each.spoiled_before for rank, each in examined.items()}
        earlier = _together(before)  # DDP's broadcast carries such a buffer from rank 0 into every other rank's step.
        after = {
            rank: {name: kind for name, kind in each.spoiled.items() if name not in earlier}
            for rank, each in examined.items()
        }
        return cls(before, after)


def _together(by_rank: _ByRank) -> dict[str, str]:
    return {name: kind for each in by_rank.values() for name, kind in each.items()}


def note_key(note: Incident) -> tuple[str, str | None]:
    return "spoiled buffer", note.path


def nonfinite_inputs(context: Context, step: Step) -> list[Sample]:
    """This rank's samples that hold a NaN or an Inf, in the first micro-batch that has any. Nothing is rerun."""
    for index, micro in enumerate(step.micro_batches):
        case = case_of(context.view, step, index)
        if (sighting := nonfinite_samples(replace(case, batch=micro.remains))) is not None:
            return context.names(may_load=False).at(micro, case, sighting.positions, [sighting.path])
    return []


class SpoiledBuffers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._notes: dict[str, Incident] = {}  # These say which step has spoiled a buffer.

    def excuse(self, step: Step, spoiled: Spoiled, has_failed: bool) -> list[Finding]:
        """Note what a step's examination has found. A failed step's buffers are put back. This is collective."""
        context = self._context
        context.view.buffers.excuse(_together(spoiled.before))
        if has_failed:
            return []
        if note := judge_spoiled(spoiled.after, "in this step"):
            found = context.group.gather("the batches", lambda: nonfinite_inputs(context, step))
            samples = [sample for each in found.values() for sample in each]
            ranks = sorted({each.rank for each in samples}) or note.ranks
            note = with_samples(replace(note, ranks=ranks, step=step.number), samples, ranks[0])
            context.view.buffers.excuse(names := _together(spoiled.after))
            self._notes |= dict.fromkeys(names, note)
        if "nonfinite" in context.options.fatal:  # Even a note would stop such a run.
            return []
        return [Finding(each, note_key(each)) for each in (judge_spoiled(spoiled.before), note) if each is not None]

    def with_history(self, incident: Incident, has_failed: bool) -> Incident:
        """If a rerun has traced a failure to a buffer, add the step that spoiled it. A failed step also undoes that."""
        if incident.cause != "state" or (note := self._notes.get(incident.path or "")) is None:
            return incident
        found = f"{incident.path} turned non-finite in step {note.step}, on {name_ranks(note.ranks)}"
        samples = [sample | {"step": note.step} for sample in note.samples]
        words = f"at step {note.step}, this held a non-finite value:\n{note.evidence.sample}" if samples else None
        incident = replace(incident, ranks=note.ranks, samples=samples).with_evidence(found=found, sample=words)
        names = self._context.view.buffers.go_back_to_sound() if has_failed else []
        return incident.with_evidence(
            buffers=f"{listed(names, 3)} put back as before step {note.step}" if names else None
        )
