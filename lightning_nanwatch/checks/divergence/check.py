"""Feeds each optimizer's tables to its own judges of spikes and of outliers. It needs no columns of its own."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from typing_extensions import override

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.divergence.explain import examine_outlier, perhaps_by_design, unexplained
from lightning_nanwatch.checks.divergence.outliers import RankOutliers
from lightning_nanwatch.checks.divergence.spikes import Spikes, SpikeWarnings
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.results import ProbeResult
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.engine.decision import Action, Response
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_MOST_DIAGNOSES = 5  # At most this many outliers are rerun in a run.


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
        self._reported: dict[int, Hashable] = {}  # For each rank, this is the key of the warning that names it.

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        if self.responder.wants("loss_spike") and (spike := self._spike(step, table)):
            yield spike
        elif self.responder.wants("rank_outlier") and (outlier := self._outliers[step.series].judge(table)):
            if all(rank in self._reported for rank in outlier.ranks):
                for key in {self._reported[rank] for rank in outlier.ranks}:
                    self.responder.has_seen(key)
                return
            self._outlier, key = outlier, ("rank_outlier", len(self._reported))
            self._reported = dict.fromkeys(outlier.ranks, key) | self._reported
            yield Finding(outlier.incident(), key, needs_diagnosis=True)

    def _spike(self, step: Step, table: Table) -> Finding | None:
        if self._action is Action.APPLY:
            progress = self.group.progress
            held = self._warnings[step.series].judge(table, progress.step, progress.epoch, progress.batch_idx)
            return None if held is None else _warning(held)
        if (incident := self._spikes[step.series].judge(table)) is None:
            return None
        if self._action is Action.ROLL_BACK:  # The steps that led up to a spike have already moved the weights.
            # The rollback undoes the ranks' gaps. The spike judges stay, since a spike moves no level.
            self._outliers.clear()
            return Finding(incident, harm=Harm.STATE)
        state = "weights and buffers are as before this step"
        if step.updates or step.moved_midway:
            state = "this update was not made, but the weights had already moved within this batch"
        return Finding(incident, harm=Harm.UPDATE, state=state)

    @override
    def release_findings(self) -> None:
        self.submit(*(_warning(held) for judge in self._warnings.values() if (held := judge.release())))

    @override
    def explain(self, finding: Finding, step: Step, is_final: bool) -> Incident:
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
    return Finding(spike, key=("loss_spike", spike.severity))
