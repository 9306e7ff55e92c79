"""Feeds each optimizer's tables to its own judges of spikes and of outliers. It needs no columns of its own."""

from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, replace

from typing_extensions import override

from lightning_nanwatch.capture.events import FindingsDue, on_event
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action
from lightning_nanwatch.checks.divergence.explain import examine_outlier, perhaps_by_design, unexplained
from lightning_nanwatch.checks.divergence.outliers import LOSS, Outlier, RankOutliers
from lightning_nanwatch.checks.divergence.rank_spikes import RankSpikes, rank_spike
from lightning_nanwatch.checks.divergence.sentinels import Sentinels, sentinel_spike
from lightning_nanwatch.checks.divergence.spike_examiner import REMEDY, UNTESTED_REMEDY, SpikeExaminer, with_seen
from lightning_nanwatch.checks.divergence.spikes import Spike, Spikes, SpikeWarnings
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.results import ProbeResult
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_MOST_DIAGNOSES = 5  # At most this many outliers are rerun in a run.


@dataclass(frozen=True)
class _SpikeFinding(Finding):
    spike: Spike | None = None


@dataclass(frozen=True)
class _OutlierFinding(Finding):
    outlier: Outlier | None = None


class DivergenceCheck(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.response = context.response("loss_spike", "on_spike")
        self._action = self.response.action
        self._diagnoses_left = _MOST_DIAGNOSES
        self._examiner = SpikeExaminer(context)
        resumed = self.loop.global_step > 0
        compare_norms = not self.loop.support.sharded
        max_consecutive_skips = context.options.max_consecutive_skips
        limit = min(2, context.options.max_rollbacks) if self._action is Action.ROLL_BACK else max_consecutive_skips

        self._outliers: dict[int, RankOutliers] = defaultdict(
            lambda: RankOutliers(self.group.world_size, compare_norms)
        )
        self._spikes: dict[int, Spikes] = defaultdict(lambda: Spikes(resumed, limit))
        self._warnings: dict[int, SpikeWarnings] = defaultdict(lambda: SpikeWarnings(resumed))
        self._rank_spikes: dict[int, RankSpikes] = defaultdict(lambda: RankSpikes(resumed, max_consecutive_skips))
        self._sentinels: dict[int, Sentinels] = defaultdict(Sentinels)
        self._optimizers: dict[int, float] = {}  # This has the id of the optimizer that each series belongs to.
        self._has_sentinel = False
        self._repeats_a_record = False
        self._warned: set[Hashable] = set()  # These are the keys of the warnings for spikes.
        self._named_at: int | None = None  # This is the step of the latest warning that names a sample.
        self._reported: dict[int, Hashable] = {}  # For each rank, this is the key of the warning that names it.

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        optimizer = table["optimizer"][0]
        if self._optimizers.setdefault(step.series, optimizer) != optimizer:
            yield from self._begin_again(step.series, optimizer)
        if self.responder.wants("loss_spike"):
            is_on_all = yield from self._judge_all_ranks(step, table)
            if not is_on_all and self.group.world_size > 1:
                yield from self._judge_each_rank(step, table)
            yield from self._judge_sentinels(step, table)
            if self._examiner.has_drafts:
                self._discard_drafts()
            if is_on_all:
                return
        if step.dropped or not self.responder.wants("rank_outlier"):
            return
        if (outlier := self._outliers[step.series].judge(table)) is None:
            return
        if all(rank in self._reported for rank in outlier.ranks):
            for key in {self._reported[rank] for rank in outlier.ranks}:
                self.responder.has_seen(key)
            return
        key = ("rank_outlier", len(self._reported))
        self._reported = dict.fromkeys(outlier.ranks, key) | self._reported
        yield _OutlierFinding(outlier.incident(), key, needs_diagnosis=True, outlier=outlier)

    def _begin_again(self, series: int, optimizer: float) -> Iterator[Finding]:
        """Another training has begun in this process, whose loss has nothing to do with the last one's."""
        yield from self._release(FindingsDue())
        self._optimizers[series] = optimizer
        for judges in (self._outliers, self._spikes, self._warnings, self._rank_spikes, self._sentinels):
            judges.pop(series, None)

    def _judge_all_ranks(self, step: Step, table: Table) -> Generator[Finding, None, bool]:
        """Return whether the step is a spike on all ranks. The first of a series may be one sample's."""
        warnings = self._warnings[step.series]
        progress = self.group.progress
        if self._action is Action.APPLY:
            spikes = warnings.spikes
            was_holding = warnings.held is not None
            incident = warnings.judge(table, progress.step, progress.epoch, progress.batch_idx)
        else:
            spikes = self._spikes[step.series]
            was_holding = False
            incident = spikes.judge(table)
        spike = spikes.first_spike(table) if spikes.run_length == 1 else None
        if spikes.run_length:  # A spike on one rank may have led to this one, and so belongs ahead of it.
            yield from map(self._warning, self._rank_spikes[step.series].release(everything=True))
        if self._action is not Action.APPLY:
            if incident is not None and self._action is Action.ROLL_BACK:
                # The steps that led up to a spike have moved the weights. The rollback also undoes the ranks' gaps.
                self._outliers.clear()
                yield _SpikeFinding(incident, harm=Harm.STATE, needs_diagnosis=spike is not None, spike=spike)
            elif incident is not None:
                yield _harmful(incident, spike, step)
        elif spike is not None and warnings.held is not None and not was_holding:
            warnings.held = self._examine_warning(step, spike, warnings.held)
        elif incident is not None:
            if spike is not None and incident.step in (None, progress.step):
                incident = self._examine_warning(step, spike, incident)
            yield self._warning(incident)
        return spikes.run_length > 0

    def _judge_each_rank(self, step: Step, table: Table) -> Iterator[Finding]:
        judge = self._rank_spikes[step.series]
        if (spike := judge.judge(table)) is not None:
            self._repeats_a_record = False
            if self._action is not Action.APPLY:
                yield _harmful(rank_spike(spike), spike, step)
            elif (incident := self._examine_warning(step, spike, rank_spike(spike))).samples and spike.is_extreme:
                yield self._warning(incident)
            else:
                judge.hold(spike, incident)
            if self._repeats_a_record:
                judge.forget_peak()
        yield from map(self._warning, judge.release())

    def _judge_sentinels(self, step: Step, table: Table) -> Iterator[Finding]:
        """A run that only warns says so once. Any other treats each step with the value as a spike."""
        judge = self._sentinels[step.series]
        only_warns = self._action is Action.APPLY
        if self._has_sentinel and only_warns:
            return
        jumped, calm = judge.ranks_to_look_at(table, must_look=self._has_sentinel)
        if not (jumped or calm):
            return
        seen = self._examiner.look(step, [*jumped, *calm])
        in_jumps = {rank: seen[rank] for rank in jumped if rank in seen}
        in_calm = [seen[rank].sighting for rank in calm if rank in seen]
        ranks = judge.judge(in_jumps, in_calm)
        self._has_sentinel |= bool(ranks)
        if not ranks or step.dropped or self._named_at == self.group.progress.step:
            return
        spike = Spike(ranks, LOSS, table.high("loss"), judge.level)
        incident = with_seen(sentinel_spike(spike), {rank: seen[rank] for rank in ranks})
        if only_warns:
            incident = incident.with_evidence(remedy="leave these records out, or mask that value in the loss")
            yield Finding(self._examiner.with_bundle(step, spike, incident, stops=False), key="sentinel")
        else:
            yield _harmful(incident, spike, step)

    def _examine_warning(self, step: Step, spike: Spike, incident: Incident) -> Incident:
        """Examine a spike now, although its warning may come many steps later or never."""
        progress = self.group.progress
        incident = replace(incident, step=progress.step, epoch=progress.epoch, batch_idx=progress.batch_idx)
        incident = self._examine(step, spike, incident, has_failed=False)
        if (remedy := incident.evidence.remedy) in (REMEDY, UNTESTED_REMEDY):
            incident = incident.with_evidence(remedy=f'{remedy}, or pass on_spike="skip"')
        if _key(incident) not in self._warned:
            self._examiner.draft_bundle(step, spike, incident)
        return incident

    def _examine(self, step: Step, spike: Spike, incident: Incident, has_failed: bool) -> Incident:
        is_on_all = len(incident.ranks) > len(spike.ranks)  # No one rank's batch explains that.
        if self.context.reruns(has_failed) and not is_on_all:
            incident = self._examiner.search(step, spike, incident)
        else:
            incident = with_seen(incident, self._examiner.look(step, spike.ranks))
            incident = incident.with_evidence(reason=None if is_on_all else self.context.why_no_rerun)
        indices = {each["index"] for each in incident.samples} - {None}
        self._repeats_a_record = bool(indices) and indices <= self.context.damage.failed_indices
        self.context.damage.failed_indices |= indices
        return incident

    def _warning(self, incident: Incident) -> Finding:
        key = _key(incident)
        if key not in self._warned and incident.severity != "note":
            incident = self._examiner.with_draft(incident)
        self._warned.add(key)
        self._named_at = incident.step if incident.samples else self._named_at
        return Finding(incident, key)

    def _discard_drafts(self) -> None:
        held = [each for judge in self._rank_spikes.values() for each in judge.held]
        held += [judge.held for judge in self._warnings.values() if judge.held is not None]
        self._examiner.keep_drafts({each.step for each in held})

    @on_event
    def _release(self, event: FindingsDue) -> Iterator[Finding]:
        held = [each for judge in self._rank_spikes.values() for each in judge.release(everything=True)]
        held += [each for judge in self._warnings.values() if (each := judge.release())]
        yield from [self._warning(each) for each in held]
        self._discard_drafts()

    @override
    def explain(self, finding: Finding, step: Step, action: Action) -> Incident:
        has_failed = action is not Action.APPLY
        if isinstance(finding, _SpikeFinding) and finding.spike is not None:
            incident = self._examine(step, finding.spike, finding.incident, has_failed)
            return self._examiner.with_bundle(step, finding.spike, incident, stops=action is Action.STOP)
        assert isinstance(finding, _OutlierFinding) and finding.outlier is not None
        outlier = finding.outlier
        if not self.context.reruns(has_failed):
            advice = '; diagnose="always" runs it on other ranks, to tell its data from its device'
            incident = unexplained(outlier, self.context.why_no_rerun + advice)
        elif self._diagnoses_left == 0:
            incident = unexplained(outlier, f"only a run's first {_MOST_DIAGNOSES} outliers are rerun")
        else:
            self._diagnoses_left -= 1
            incident = examine_outlier(self.context, step, outlier)
        self._reported = dict.fromkeys(incident.ranks, finding.key) | self._reported
        return perhaps_by_design(incident, self._device_failure(incident.ranks)) if outlier.from_start else incident

    def _device_failure(self, ranks: list[int]) -> str | None:
        """Return what a device of these ranks gets wrong in the start-up test, or None. This is collective."""

        def test() -> list[ProbeResult]:
            return device_probes.short_test(self.loop.device) if self.group.rank in ranks else []

        found = self.group.agree("the outlier's device", test, device_incident)
        return found.evidence.found if found is not None and found.cause == "device" else None


def _key(spike: Incident) -> Hashable:
    """A spike with samples gets a line of its own in the log, and others of one kind are counted."""
    is_on_all = spike.summary.startswith("Exploding")
    return "loss_spike", spike.severity, is_on_all, spike.step if spike.samples else None


def _harmful(incident: Incident, spike: Spike | None, step: Step) -> Finding:
    state = _state_before(step)
    return _SpikeFinding(incident, harm=Harm.UPDATE, state=state, needs_diagnosis=spike is not None, spike=spike)


def _state_before(step: Step) -> str:
    if step.updates or step.moved_midway:
        return "this update was not made, but the weights had already moved within this batch"
    return "weights and buffers are as before this step"
