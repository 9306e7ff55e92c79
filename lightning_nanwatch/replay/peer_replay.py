"""Reruns a failed step to learn its cause.

All ranks take part, in three rounds. First, each failed rank reruns its own batch. Then a few peers rerun the batch of
the first rank at fault. Last, the ranks at fault try float32 and search for the samples. A rank works alone within a
round, and the ranks talk through the store between rounds, so an exception on one rank cannot hang the others.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_nanwatch.capture.loop import Loop
from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.incident import Incident, listed
from lightning_nanwatch.replay import layer_range, sample_search, verdict
from lightning_nanwatch.replay.replayer import Case, Replayer, Result, host_tensors
from lightning_nanwatch.replay.samples.finder import SampleFinder, Symptom
from lightning_nanwatch.replay.samples.names import Sample, SampleNames
from lightning_nanwatch.replay.tracer import FirstNonFinite
from lightning_nanwatch.replay.verdict import Experiments
from lightning_nanwatch.utils.fingerprint import weights_hash
from lightning_nanwatch.utils.random_state import RandomState

MOST_PEERS = 3
SHARDED = "a model that is sharded in this way cannot be rerun"
_MOST_SAMPLES = 256  # One incident names at most this many.


@dataclass(frozen=True)
class _RankRerun:
    result: Result
    size: int
    doubt: str | None
    layers: layer_range.LayerRange | None
    released: list[Sample] | None = None  # The non-finite samples, if only the batch's outline was kept.


def obstacle(view: View, micro: MicroBatch) -> str | None:
    """The reason why this micro-batch cannot be rerun, or None if it can."""
    if not view.loop.support.can_replay:
        return SHARDED
    if micro.batch is None:
        return "the batch was not kept"
    return "its random state was not saved" if micro.random is None else None


def case_of(view: View, step: Step, index: int) -> Case:
    return case_for(view.loop, step.micro_batches[index], view.buffers.saved)


def case_for(loop: Loop, micro: MicroBatch, buffers: Mapping[str, Tensor]) -> Case:
    random = micro.random or RandomState.take(torch.device("cpu"))  # A case with no state is never rerun.
    on_host = host_tensors(loop.model, micro.batch, loop.device)
    return Case(micro.batch, micro.arguments, micro.size, random, buffers, stay_on_host=on_host)


def samples_at_rows(
    view: View, names: SampleNames, micro: MicroBatch, rows: list[int], paths: Sequence[str] = ()
) -> list[Sample]:
    """Name the samples of an observed loop's batch that went into these rows of the model's inputs."""
    assert micro.trace is not None
    positions, is_certain = micro.trace.positions(micro, rows)
    samples = names.at(micro, case_for(view.loop, micro, {}), positions, paths)
    return samples if is_certain else [replace(each, is_candidate=True) for each in samples]


def rerun_on_peers(
    group: RankGroup, replayer: Replayer, source_rank: int, case: Case | None, peers: list[int]
) -> dict[int, Result]:
    """Rerun the case of ``source_rank`` on each of ``peers`` that holds the same weights. This is collective."""

    def weights() -> int:
        return 0 if replayer.shards else weights_hash(replayer.function.model, group.device)  # Shards always differ.

    def case_and_weights() -> tuple[Case, int]:
        assert case is not None
        return case.on_host(), weights()

    received = group.share("the batch", source_rank, case_and_weights, peers)

    def rerun() -> Result:
        if received is None:
            return Result("threw", error="the batch could not be sent")
        return replayer.run(received[0]) if received[1] == weights() else Result("threw", error="their weights differ")

    results = replayer.gather(group, "the batch on other ranks", peers, rerun)
    return {rank: results.get(rank) or Result("threw", error="no answer") for rank in peers}


class PeerReplay:
    """The reruns of one failed step.

    Args:
        failed_at: For each rank that failed, the index of the micro-batch at which it did.
        thorough: Also try float32 and search for the samples. Without it, a rank reruns once or twice.
        weights: These take the place of the model's own.
    """

    def __init__(
        self,
        group: RankGroup,
        view: View,
        replayer: Replayer,
        names: SampleNames,
        step: Step,
        incident: Incident,
        failed_at: dict[int, int],
        thorough: bool,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._group = group
        self._view = view
        self._replayer = replayer
        self._step = step
        self._incident = incident
        self._failed = sorted(failed_at)
        self._thorough = thorough
        self._names = names
        self._index = failed_at.get(group.rank, len(step.micro_batches) - 1)
        self.micro = step.micro_batches[self._index]
        #: ``case`` is this rank's step as it began. ``_case`` is the same, but may have had harmless NaNs removed.
        case = case_of(view, step, self._index)
        self.case = self._case = replace(case, state={**case.state, **(weights or {})})
        self._own = Result("threw")
        self._caught_up = True
        self.source_rank = incident.ranks[0]  # The verdict is about this rank's batch.

    def diagnose(self) -> Incident:
        group = self._group
        incident = self._incident
        failed = self._failed
        if self._step.buffers_broadcast:
            state = group.share("rank 0's buffers", 0, lambda: replace(self.case, batch=None).on_host().state, failed)
            self.case = self._case = replace(self.case, state=state or self.case.state)
        reruns = self._replayer.gather(group, "a rerun", failed, self._rerun_own)
        ranks = self._ranks_at_fault(incident.ranks, reruns)
        source_rank = next(
            (rank for rank in ranks if rank in reruns and reruns[rank].result.status == "failed"),
            group.rank if group.is_alone else ranks[0],
        )
        if source_rank not in reruns:
            return verdict.undiagnosed(incident, "the step could not be rerun")
        self.source_rank = source_rank
        first = reruns[source_rank]
        if first.released is not None:
            return verdict.released_batch(incident, source_rank, first.released)
        doubt = first.doubt
        if first.result.collectives and len(ranks) == group.world_size > 1:
            doubt = doubt or "all ranks failed alike, and their collectives cannot be repeated"
        if first.result.writes and len(ranks) > 1:  # Hardware is unlikely to fail on several ranks at once.
            doubt = doubt or f"the step had already changed {listed(first.result.writes, 3)}"
        tried = Experiments(source_rank, first.result, first.size, doubt)

        if first.result.status == "failed" and not tried.from_input:
            others = sorted(set(group.present) - {source_rank}, key=lambda rank: (rank in ranks, rank))
            peers = [rank for rank in others if (rank in ranks) == (others[0] in ranks)][:MOST_PEERS]
            tried = replace(tried, peers=rerun_on_peers(group, self._replayer, source_rank, self._case, peers))
        if first.result.status == "failed" and tried.fails_on_peers and not tried.from_buffer:
            found = self._replayer.gather(group, "the samples", ranks, self._isolate_cause)
            if (own := found.get(source_rank)) is not None:
                named = [sample for each in found.values() for sample in each.samples]
                tried = replace(tried, float32=own.float32, confirmed=own.confirmed, lone=own.lone)
                tried = replace(tried, samples=named[:_MOST_SAMPLES])

        incident = verdict.conclude(replace(incident, ranks=ranks), tried)
        if first.layers is not None:
            incident = replace(incident, origin="forward", module=first.layers.module, path=None)
            incident = incident.with_evidence(origin=first.layers.words)
        return incident

    @staticmethod
    def _ranks_at_fault(candidates: list[int], reruns: dict[int, _RankRerun]) -> list[int]:
        """Drop the ranks that pass when collectives are answered locally, as they only received the bad value."""
        again = [rank for rank, each in reruns.items() if each.result.status == "failed"]
        if not again or not any(each.result.collectives for each in reruns.values()):
            return candidates
        return [rank for rank in again if rank in candidates] or again

    def _rerun_own(self) -> _RankRerun:
        step = self._step
        buffers = self._view.buffers
        micro = step.micro_batches[self._index]
        path = self._incident.path
        if micro.outline is not None:
            paths = [path.removeprefix("batch")] if path and self._incident.origin == "input" else []
            case = replace(self._case, batch=micro.remains) if paths else None
            positions = sample_search.nonfinite_positions(case, paths) if case else []
            named = self._names.at(micro, self._case, positions, paths)
            return _RankRerun(Result("threw"), 0, None, None, named)
        if reason := obstacle(self._view, micro):
            return _RankRerun(Result("threw", error=reason), 0, None, None)
        self._catch_up()
        self._own = result = self._separate_inputs(self._follow_outside(self._replayer.run(self._case)))
        layers = layer_range.locate(step, buffers, result.modules) if result.status == "passed" else None
        return _RankRerun(replace(result, modules=[]), self._case.size, self._doubt(result), layers)

    def _catch_up(self) -> None:
        """Rerun the earlier micro-batches if they changed a buffer, since buffers are saved before the first."""
        buffers = self._view.buffers
        moving = (n for n, t in buffers.named() if n not in buffers.statistics and n in buffers.saved)
        current = dict(buffers.named())
        if self._index and any(not torch.equal(current[name], buffers.saved[name]) for name in moving):
            state = self._case.state
            before = self._step.micro_batches[: self._index]
            kept = [index for index, micro in enumerate(before) if not obstacle(self._view, micro)]
            self._caught_up = len(kept) == self._index
            for index in kept:
                earlier = replace(case_of(self._view, self._step, index), state=state)
                if self._replayer.run(earlier, keep_buffers=True).status == "passed":
                    state = self._replayer.buffers_after
            self.case = self._case = replace(self._case, state=state)

    def _follow_outside(self, result: Result) -> Result:
        """Trace a bad value that came from outside torch, by cleaning each possible source until the step passes."""
        if not any(each.foreign for each in result.nonfinite):
            return result
        parts = sample_search.nonfinite_parts(self._case.batch)
        for path, value in [each for each in parts.items() if each[1] != "-Inf"][:3]:
            if self._replayer.run(sample_search.cleaned(self._case, [path])).status == "passed":
                return replace(result, nonfinite=[FirstNonFinite(0, "input", path, value)])
        numbers = {path: 1.0 for path, value in result.writes.items() if not math.isfinite(value)}
        if numbers and self._replayer.run(replace(self._case, numbers=numbers)).status == "passed":
            return replace(result, nonfinite=[FirstNonFinite(0, "attribute", next(iter(numbers)))])
        return result

    def _separate_inputs(self, result: Result) -> Result:
        """Find which non-finite inputs matter by cleaning them. A NaN that is masked later may be harmless."""
        inputs = [each for each in result.nonfinite if each.kind == "input"]
        paths = [each.name for each in inputs]
        if inputs and len(inputs) < len(result.nonfinite):
            without = self._replayer.run(clean := sample_search.cleaned(self._case, paths))
            # What an attribute holds now may have come from these very inputs.
            if without.status == "failed" and any(each.kind != "attribute" for each in without.nonfinite):
                self._case = clean
                return without
        if 1 < len(inputs) <= 3 and self._thorough:
            alone = [sample_search.cleaned(self._case, [path for path in paths if path != each]) for each in paths]
            inputs = [b for b, case in zip(inputs, alone, strict=True) if self._replayer.run(case).nonfinite] or inputs
        return replace(result, nonfinite=inputs or result.nonfinite)

    def _doubt(self, result: Result) -> str | None:
        step = self._step
        if step.micro_batches[self._index].overwritten:
            return "the step had changed its batch in place"
        if doubt := step.micro_batches[self._index].doubt:
            return doubt
        if not self._caught_up:
            return "earlier micro-batches had changed the buffers, and they were not kept"
        if step.updates or step.moved_midway:
            return "an optimizer had already moved the weights within this batch"
        if result.own_generator:
            return "the model has a random generator of its own, whose state was not saved"
        if result.other_data or (result.status == "passed" and not self._repeats(result)):
            return verdict.OTHER_DATA
        if result.rnn_dropout:
            return verdict.RNN_DROPOUT
        if self._replayer.function.is_compiled():
            return "the rerun is not compiled, and the step was"
        loss = step.micro_batches[self._index].loss
        if loss is not None and self._view.loop.style.automatic and not result.collectives:
            was = float(loss)
            if abs(was - result.loss) > 0.02 * abs(was) + 1e-6 and abs(was) != float("inf"):
                return f"its loss was {was:.4g} and is now {result.loss:.4g}"
        return None

    def _repeats(self, result: Result) -> bool:
        """Whether one more rerun gives the same loss, as it does if the step depends only on what was restored."""
        again = self._replayer.run(self._case)
        tolerance = 1e-2 if result.narrow else 1e-4  # Some kernels add up in no fixed order.
        is_same = math.isclose(result.loss, again.loss, rel_tol=tolerance) or math.isnan(result.loss)
        return again.status == "passed" and is_same

    def _isolate_cause(self) -> Experiments:
        micro = self._step.micro_batches[self._index]
        is_source = self._group.rank == self.source_rank
        tried = Experiments(self._group.rank, self._own)
        return isolate_cause(tried, self._replayer, self._names, micro, self._case, self._thorough, is_source)


def isolate_cause(
    tried: Experiments,
    replayer: Replayer,
    names: SampleNames,
    micro: MicroBatch,
    case: Case,
    thorough: bool = True,
    tries_float32: bool = True,
) -> Experiments:
    """Add the rerun in float32 and the search for samples to a rerun that gave a non-finite value."""
    if tried.own.first_nonfinite is None:
        return tried
    if thorough and tries_float32 and tried.own.narrow and not tried.from_input:
        tried = replace(tried, float32=replayer.run(case, float32=True))
    finder = SampleFinder(replayer, names, micro, case, Symptom.nonfinite(tried.own))
    named, confirmed = finder.find(thorough)
    return replace(tried, samples=named, confirmed=confirmed, lone=finder.lone_sample())
