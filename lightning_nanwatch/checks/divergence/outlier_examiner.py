"""Reports each outlier once, with its layer, its device's test and its bundle."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lightning_nanwatch.capture.packed import unpacked
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.divergence.explain import (
    examine_outlier,
    perhaps_by_design,
    unexplained,
    with_device_test,
)
from lightning_nanwatch.checks.divergence.outliers import Outlier
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.results import ProbeResult
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.bundles import Recording
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay.peer_replay import case_of, obstacle

_MOST_DIAGNOSES = 5  # At most this many outliers are rerun in a run.
_LOOKS = 2  # An outlier whose layers have not been measured waits for this many steps.


@dataclass(frozen=True)
class OutlierFinding(Finding):
    outlier: Outlier | None = None


class OutlierExaminer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._group = context.group
        self._layers = context.layers
        self._diagnoses_left = _MOST_DIAGNOSES
        self._reported: dict[int, Hashable] = {}  # For each rank, this is the key of the warning that names it.
        self._held: dict[int, tuple[Outlier, int]] = {}  # Each series may have one, with the steps left to wait.

    def findings(self, step: Step, outlier: Outlier | None) -> Iterator[Finding]:
        """Take what the judge has made of this step."""
        if step.series in self._held:
            held, left = self._held.pop(step.series)
            held = outlier if outlier is not None and outlier.ranks == held.ranks else held
            if left > 1:
                self._held[step.series] = held, left - 1
            else:
                yield self._finding(held)
        elif outlier is None:
            return
        elif all(rank in self._reported for rank in outlier.ranks):
            for key in {self._reported[rank] for rank in outlier.ranks}:
                self._context.responder.has_seen(key)
        elif self._group.first("the layers' outputs", partial(self._layers.awaits_outputs, step)):
            self._layers.insist(_LOOKS)
            self._held[step.series] = outlier, _LOOKS
        else:
            yield self._finding(outlier)

    def release(self) -> list[Finding]:
        """Give up waiting. The ranks may not be together now, so nothing is examined."""
        held = [outlier for outlier, _ in self._held.values()]
        self._held = {}
        return [replace(self._finding(each), needs_diagnosis=False) for each in held]

    def _finding(self, outlier: Outlier) -> OutlierFinding:
        key = ("rank_outlier", len(self._reported))
        self._reported = dict.fromkeys(outlier.ranks, key) | self._reported
        return OutlierFinding(outlier.incident(), key, needs_diagnosis=True, outlier=outlier)

    def explain(self, finding: OutlierFinding, step: Step, has_failed: bool) -> Incident:
        """This is collective."""
        context = self._context
        outlier = finding.outlier
        assert outlier is not None
        if self._group.world_size == 2 and self._layers.has_other_rank_moved(step, rank := outlier.ranks[0]):
            outlier = replace(outlier, ranks=[1 - rank], own=outlier.peers, peers=outlier.own, settled=True)
        if not context.reruns(has_failed):
            advice = '; diagnose="always" runs it on other ranks, to tell its data from its device'
            incident = unexplained(outlier, context.why_no_rerun + advice * (context.function is not None))
        elif self._diagnoses_left == 0:
            incident = unexplained(outlier, f"only a run's first {_MOST_DIAGNOSES} outliers are rerun")
        else:
            self._diagnoses_left -= 1
            incident = examine_outlier(context, step, outlier)
        self._reported = dict.fromkeys(incident.ranks, finding.key) | self._reported
        failure = self._device_failure(incident.ranks)
        if outlier.from_start and failure is None:
            incident = perhaps_by_design(incident)
        incident = self._layers.with_layer(step, with_device_test(incident, failure), incident.ranks, looks_back=False)
        return context.bundles.write_from(incident.ranks[0], partial(self._record, step), incident, has_failed)

    def _device_failure(self, ranks: list[int]) -> str | None:
        """Return what a device of these ranks gets wrong in the start-up test, or None. This is collective."""

        def test() -> list[ProbeResult]:
            return device_probes.short_test(self._context.loop.device) if self._group.rank in ranks else []

        found = self._group.agree("the outlier's device", test, device_incident)
        return found.evidence.found if found is not None and found.cause == "device" else None

    def _record(self, step: Step) -> Recording | None:
        micro = step.micro_batches[-1]
        if obstacle(self._context.view, micro) or not step.losses:
            return None
        case = case_of(self._context.view, step, -1)
        return replace(self._context.bundles.record(micro, case), loss=float(unpacked(step.losses[-1])))
