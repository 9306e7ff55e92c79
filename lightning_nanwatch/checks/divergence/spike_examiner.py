"""Finds out what it can about a spike while its batch is still there, and keeps its bundle until it is reported."""

from dataclasses import dataclass, replace
from functools import partial
from typing import IO

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.divergence.outliers import COLUMNS
from lightning_nanwatch.checks.divergence.spikes import Spike
from lightning_nanwatch.engine.bundles import Recording
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident, listed
from lightning_nanwatch.replay.peer_replay import case_of, obstacle
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.replay.samples.names import MOST_SAMPLES_PER_RANK, Sample, with_samples
from lightning_nanwatch.replay.samples.sightings import Sighting, wild_samples
from lightning_nanwatch.replay.samples.spike_search import SpikeSearch, search_spike
from lightning_nanwatch.replay.verdict import origin_at

_MOST_SEARCHES = 20  # After this many spikes, only the records that have failed before are tried.
REMEDY = "repair or remove this data"
UNTESTED_REMEDY = "open this record, and if the value is wrong, repair or remove it"


@dataclass(frozen=True)
class Seen:
    """What one rank's batch shows without a rerun."""

    epoch: int | None
    batch_idx: int
    samples: list[Sample]
    sighting: Sighting | None = None
    drawn: str | None = None  # This lists the batch's indices, if those of the samples are not certain.


class _Allowance:
    """Allows something ``most`` times at once, and after that once in ``one_every`` steps."""

    def __init__(self, most: int, one_every: int) -> None:
        self._most = most
        self._one_every = one_every
        self._left = float(most)
        self._step = 0

    def take(self, step: int) -> bool:
        self._left = min(self._left + (step - self._step) / self._one_every, self._most)
        self._step = step
        is_allowed = self._left >= 1
        self._left -= is_allowed
        return is_allowed


def _worst(step: Step) -> int:
    """The index of the micro-batch with the largest loss."""
    losses = [0.0 if each.loss is None else abs(float(each.loss)) for each in step.micro_batches]
    return losses.index(max(losses))


def _source(spike: Spike, incident: Incident) -> int:
    return incident.samples[0]["rank"] if incident.samples else spike.ranks[0]


def with_seen(incident: Incident, seen: dict[int, Seen]) -> Incident:
    if not (found := {rank: each for rank, each in seen.items() if each.samples}):
        return incident
    rank, first = next(iter(found.items()))
    samples = [sample for each in found.values() for sample in each.samples]
    incident = with_samples(replace(incident, batch_idx=first.batch_idx), samples, rank)
    if first.sighting is None:
        return incident.with_evidence(batch=first.drawn)
    return incident.with_evidence(batch=first.drawn, value=first.sighting.words, remedy=UNTESTED_REMEDY)


class SpikeExaminer:
    """The methods that take a step are collective."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._group = context.group
        self._view = context.view
        self._searches = 0
        self._drafts: dict[int | None, IO[bytes]] = {}  # Rank 0 keeps these by the step of their spike.
        self._draft_allowance = _Allowance(most=4, one_every=200)
        self._layer_searches = _Allowance(most=16, one_every=25)

    def look(self, step: Step, ranks: list[int]) -> dict[int, Seen]:
        """Look at the batches of these ranks, without running any of the user's code."""
        seen = self._group.gather("a batch", lambda: self._look(step) if self._group.rank in ranks else None)
        return {rank: each for rank, each in seen.items() if each is not None}

    def _look(self, step: Step) -> Seen | None:
        index = _worst(step)
        micro = step.micro_batches[index]
        case = case_of(self._view, step, index)
        if micro.batch is None:
            return None
        sighting = wild_samples(case, micro.output)
        positions = [0] if case.size == 1 else []
        if sighting:
            positions = [*sighting.positions, *sighting.rivals]
        paths = [sighting.path.removeprefix("batch")] if sighting else []
        samples = self._context.names(may_load=False).at(micro, case, positions, paths)
        if sighting and sighting.rivals:
            samples = [replace(each, is_candidate=True) for each in samples]
        drawn = micro.drawn.get("") if samples and samples[0].index is None else None
        words = f"it holds dataset indices {listed(drawn, MOST_SAMPLES_PER_RANK)}" if drawn else None
        return Seen(self._group.progress.epoch, micro.batch_idx, samples, sighting, words)

    def with_layer(self, step: Step, incident: Incident, ranks: list[int]) -> Incident:
        """Add the layer at which these ranks' spike began, unless spikes have come too often lately."""
        if not self._layer_searches.take(self._group.progress.exchanges):
            return incident
        return self._context.layers.with_layer(step, incident, ranks, looks_back=True)

    def search(self, step: Step, spike: Spike, incident: Incident) -> Incident:
        """Rerun the batch, and return the incident with its samples or with the reason why it has none."""
        self._searches += 1
        replayer = self._context.replayer()
        with self._view.rerunning():
            rerun = partial(self._search, replayer, step, spike)
            searches = replayer.gather(self._group, "the spike's samples", spike.ranks, rerun)
        if not searches:
            return incident.with_evidence(reason="the step could not be rerun")
        rank, (batch_idx, first) = min(searches.items(), key=lambda each: not each[1][1].samples)
        if first.growth is not None:
            place, figures = first.growth
            origin, words = origin_at(place.op, place.site, place.backward, figures)
            incident = replace(incident, origin=origin, module=place.site.module, source=place.site.source)
            incident = incident.with_evidence(origin=words)
        if not first.samples:
            return incident.with_evidence(reason=first.outcome)
        samples = [sample for _, each in searches.values() for sample in each.samples]
        incident = with_samples(replace(incident, cause="data", batch_idx=batch_idx), samples, rank)
        reason = "the spike comes again in a rerun, and goes away without this data"
        return incident.with_evidence(value=first.value, reason=reason, remedy=REMEDY)

    def _search(self, replayer: Replayer, step: Step, spike: Spike) -> tuple[int, SpikeSearch]:
        index = _worst(step)
        micro = step.micro_batches[index]
        case = case_of(self._view, step, index)
        if reason := obstacle(self._view, micro):
            return micro.batch_idx, SpikeSearch(reason)
        names = self._context.names(may_load=True)
        thorough = self._searches <= _MOST_SEARCHES
        size = spike.size * len(step.micro_batches)
        found = search_spike(replayer, names, micro, case, COLUMNS[spike.quantity], size, spike.level, thorough)
        return micro.batch_idx, found

    def _record(self, step: Step, spike: Spike) -> Recording | None:
        index = _worst(step)
        micro = step.micro_batches[index]
        if obstacle(self._view, micro):
            return None
        size = spike.size * len(step.micro_batches)
        case = case_of(self._view, step, index)
        return self._context.bundles.record(micro, case, quantity=COLUMNS[spike.quantity], size=size, level=spike.level)

    def with_bundle(self, step: Step, spike: Spike, incident: Incident, stops: bool) -> Incident:
        """Write the bundle at once. Only a spike that ``stops`` the run may take the last one."""
        record = partial(self._record, step, spike)
        return self._context.bundles.write_from(_source(spike, incident), record, incident, stops)

    def draft_bundle(self, step: Step, spike: Spike, incident: Incident) -> None:
        """Keep the weights and the batch of a spike that may turn out to need no warning."""
        if not self._draft_allowance.take(self._group.progress.exchanges):
            return
        bundles = self._context.bundles
        recording = bundles.fetch(_source(spike, incident), partial(self._record, step, spike), has_failed=False)
        if recording and (draft := bundles.draft(recording, incident)):
            self._drafts[incident.step] = draft

    def with_draft(self, incident: Incident) -> Incident:
        """On rank 0, publish the bundle that was drafted for this warning."""
        if (draft := self._drafts.pop(incident.step, None)) is None:
            return incident
        with draft:
            return self._context.bundles.publish(draft, incident)

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def keep_drafts(self, steps: set[int | None]) -> None:
        """Discard the drafts of all other steps."""
        for step in self._drafts.keys() - steps:
            self._drafts.pop(step).close()
