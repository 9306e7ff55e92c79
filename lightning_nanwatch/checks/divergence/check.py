"""Feeds each optimizer's tables to its own judges of spikes and of outliers. It needs no columns of its own."""

from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.divergence.explain import examine_outlier, perhaps_by_design, unexplained
from lightning_nanwatch.checks.divergence.outliers import RankOutliers
from lightning_nanwatch.checks.divergence.rank_spikes import RankSpikes, rank_spike
from lightning_nanwatch.checks.divergence.spike_samples import with_spike_samples
from lightning_nanwatch.checks.divergence.spikes import Spike, Spikes, SpikeWarnings
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.results import ProbeResult
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.engine.decision import Action, Response
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_MOST_DIAGNOSES = 5  # At most this many outliers are rerun in a run.
_MOST_SEARCHES = 20  # After this many spikes, only the records that have failed before are tried.


@dataclass(frozen=True)
class _SpikeFinding(Finding):
    spike: Spike | None = None


class DivergenceCheck(Check):
    def __init__(
        self,
        context: Context,
        on_spike: str,
        diagnose: bool,
        diagnosis_timeout: float,
        max_consecutive_skips: int,
        max_skip_share: float,
    ) -> None:
        super().__init__(context)
        self._action = action = context.action_for("loss_spike", on_spike)
        self.response = Response("on_spike", action, max_consecutive_skips, max_skip_share)
        self._diagnoses_left, self._seconds = _MOST_DIAGNOSES if diagnose else None, diagnosis_timeout
        resumed, compare_norms = self.loop.global_step > 0, not self.loop.support.sharded
        limit = min(2, context.settings.rollback.retries) if action is Action.ROLL_BACK else max_consecutive_skips
        self._outliers: dict[int, RankOutliers] = defaultdict(
            lambda: RankOutliers(self.group.world_size, compare_norms)
        )
        self._spikes: dict[int, Spikes] = defaultdict(lambda: Spikes(resumed, limit))
        self._warnings: dict[int, SpikeWarnings] = defaultdict(lambda: SpikeWarnings(resumed))
        self._rank_spikes: dict[int, RankSpikes] = defaultdict(lambda: RankSpikes(resumed, max_consecutive_skips))
        self._searches, self._repeats_a_record = 0, False
        self._explained = Incident("loss_spike")  # This is the latest spike, with whatever its diagnosis has added.
        self._reported: dict[int, Hashable] = {}  # For each rank, this is the key of the warning that names it.

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        if self.responder.wants("loss_spike"):
            if (yield from self._judge_all_ranks(step, table)):
                return
            if self.group.world_size > 1:
                yield from self._judge_each_rank(step, table)
        if (
            not step.dropped
            and self.responder.wants("rank_outlier")
            and (outlier := self._outliers[step.series].judge(table))
        ):
            if all(rank in self._reported for rank in outlier.ranks):
                for key in {self._reported[rank] for rank in outlier.ranks}:
                    self.responder.has_seen(key)
                return
            self._outlier, key = outlier, ("rank_outlier", len(self._reported))
            self._reported = dict.fromkeys(outlier.ranks, key) | self._reported
            yield Finding(outlier.incident(), key, needs_diagnosis=True)

    def _judge_all_ranks(self, step: Step, table: Table) -> Generator[Finding, None, bool]:
        """Return whether the step is a spike on all ranks. With only one rank, a first spike may be one sample's."""
        warnings, progress = self._warnings[step.series], self.group.progress
        if self._action is Action.APPLY:
            spikes, was_holding = warnings.spikes, warnings.held is not None
            incident = warnings.judge(table, progress.step, progress.epoch, progress.batch_idx)
        else:
            spikes, was_holding = self._spikes[step.series], False
            incident = spikes.judge(table)
        spike = spikes.first_spike() if self.group.world_size == 1 and spikes.run_length == 1 else None
        if spikes.run_length:  # A spike on one rank may have led to this one, and so belongs ahead of it.
            yield from map(_warning, self._rank_spikes[step.series].release(everything=True))
        if self._action is not Action.APPLY:
            if incident is not None and self._action is Action.ROLL_BACK:
                # The steps that led up to a spike have moved the weights. The rollback also undoes the ranks' gaps.
                self._outliers.clear()
                yield self._finding(incident, spike, harm=Harm.STATE)
            elif incident is not None:
                yield self._finding(incident, spike, harm=Harm.UPDATE, state=_state_before(step))
        elif spike is not None and warnings.held is not None and not was_holding:
            yield self._finding(warnings.held, spike, is_held=True)
            warnings.held = self._explained
        elif incident is not None:
            if spike is not None and incident.step in (None, progress.step):
                yield self._finding(replace(incident, step=progress.step), spike, is_held=True)
                incident = self._explained
            yield _warning(incident)
        return spikes.run_length > 0

    def _judge_each_rank(self, step: Step, table: Table) -> Iterator[Finding]:
        judge, progress = self._rank_spikes[step.series], self.group.progress
        if (spike := judge.judge(table)) is not None:
            incident = replace(
                rank_spike(spike), step=progress.step, epoch=progress.epoch, batch_idx=progress.batch_idx
            )
            if self._action is not Action.APPLY:
                yield self._finding(incident, spike, harm=Harm.UPDATE, state=_state_before(step))
            else:
                yield self._finding(incident, spike, is_held=True)
                if self._explained.samples and spike.is_extreme:
                    yield _warning(self._explained)
                else:
                    judge.hold(spike, self._explained)
            if self._repeats_a_record:
                judge.forget_peak()
        yield from map(_warning, judge.release())

    def _finding(self, incident: Incident, spike: Spike | None, **options: Any) -> Finding:
        self._explained, self._repeats_a_record = incident, False
        is_rerun = spike is not None and self._diagnoses_left is not None
        return _SpikeFinding(incident, spike=spike, needs_diagnosis=is_rerun, **options)

    @override
    def release_findings(self) -> None:
        held = [each for judge in self._rank_spikes.values() for each in judge.release(everything=True)]
        held += [each for judge in self._warnings.values() if (each := judge.release())]
        self.submit(*map(_warning, held))

    def _explain_spike(self, incident: Incident, spike: Spike, step: Step) -> Incident:
        self._searches += 1
        thorough, known = self._searches <= _MOST_SEARCHES, self.context.names.known
        incident = with_spike_samples(self.context, step, spike, incident, self._seconds, thorough)
        indices = {each["index"] for each in incident.samples} - {None}
        self._repeats_a_record = bool(indices) and indices <= known
        known |= indices
        if incident.samples and self._action is Action.APPLY:
            incident = incident.with_details(Next='repair or remove this data, or pass on_spike="skip"')
        self._explained = incident
        return incident

    @override
    def explain(self, finding: Finding, step: Step, is_final: bool) -> Incident:
        if isinstance(finding, _SpikeFinding) and finding.spike is not None:
            return self._explain_spike(finding.incident, finding.spike, step)
        outlier = self._outlier
        if self._diagnoses_left is None:
            incident = unexplained(outlier, "diagnose=False, so the batch was not rerun")
        elif self._diagnoses_left == 0:
            incident = unexplained(outlier, f"only a run's first {_MOST_DIAGNOSES} outliers are rerun")
        else:
            self._diagnoses_left -= 1
            incident = examine_outlier(self.context, step, outlier, self._seconds)
        self._reported = dict.fromkeys(incident.ranks, finding.key) | self._reported
        return perhaps_by_design(incident, self._device_failure(incident.ranks)) if outlier.from_start else incident

    def _device_failure(self, ranks: list[int]) -> str | None:
        """Return what a device of these ranks gets wrong in the start-up test, or None. This is collective."""

        def test() -> list[ProbeResult]:
            return device_probes.short_test(self.loop.device) if self.group.rank in ranks else []

        found = self.group.agree("the outlier's device", test, device_incident)
        return found.details["Found"] if found is not None and found.cause == "device" else None


def _warning(spike: Incident) -> Finding:
    """A spike with samples gets a line of its own in the log, and others of one kind are counted."""
    is_on_all = spike.summary.startswith("Exploding")
    return Finding(spike, key=("loss_spike", spike.severity, is_on_all, spike.step if spike.samples else None))


def _state_before(step: Step) -> str:
    if step.updates or step.moved_midway:
        return "this update was not made, but the weights had already moved within this batch"
    return "weights and buffers are as before this step"
