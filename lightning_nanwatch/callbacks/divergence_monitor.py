"""Watches for finite numbers that go wrong: one rank leaving its peers, or all of them exploding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from typing_extensions import override

from lightning_nanwatch.callbacks.base import Part, PathLike, require, require_limits
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.divergence.explain import examine_outlier, perhaps_by_design, unexplained
from lightning_nanwatch.checks.divergence.outliers import Outlier, RankOutliers
from lightning_nanwatch.checks.divergence.spikes import Spikes, SpikeWarnings
from lightning_nanwatch.doctor import device_probes
from lightning_nanwatch.doctor.results import ProbeResult
from lightning_nanwatch.doctor.verdicts import device_incident
from lightning_nanwatch.engine.check import Monitor
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.engine.skips import SkipBudget
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

ACTIONS = ("warn", "skip", "raise", "rollback")
_MOST_DIAGNOSES = 5  # in one run


class DivergenceMonitor(Part):
    """Reports ``rank_outlier`` and ``loss_spike``, from the numbers that the ranks already exchange.

    Args:
        on_spike: What to do when the loss or the gradient norm explodes on all ranks. ``"warn"`` only reports.
            ``"skip"`` drops the step on every rank. ``"raise"`` stops with the state as before the step.
            ``"rollback"`` goes back to an earlier state. Under ``"skip"`` and ``"rollback"``, a size that lasts without
            climbing is accepted as the new level after a few steps.
        diagnose: Rerun an outlier's batch on several ranks, to tell its device from its data. Turn it off if
            ``training_step`` has side effects outside the module.
        diagnosis_timeout: Seconds that the reruns for one incident may take.
        max_consecutive_skips: One more spike in a row than this stops the run, if the loss is still climbing.
        max_skip_share: The run stops when more than this share of 100 consecutive steps would be skipped.
        dirpath: Where incidents go. By default ``nanwatch/`` in the trainer's log folder.
        silence: Kinds of incident that are neither reported nor stop the run.
        fatal: Kinds of incident that stop the run, even as warnings.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Example:
        >>> DivergenceMonitor(on_spike="skip", fatal=["rank_outlier"]).on_spike
        'skip'
    """

    def __init__(
        self,
        on_spike: str = "warn",
        *,
        diagnose: bool = True,
        diagnosis_timeout: float = 120.0,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        dirpath: PathLike | None = None,
        silence: Sequence[str] = (),
        fatal: Sequence[str] = (),
    ) -> None:
        super().__init__(dirpath, silence, fatal)
        require(on_spike in ACTIONS, "on_spike", on_spike, f"one of {', '.join(map(repr, ACTIONS))}")
        require(isinstance(diagnose, bool), "diagnose", diagnose, "True or False")
        require_limits(max_consecutive_skips, max_skip_share, diagnosis_timeout)
        self.on_spike, self.diagnose, self.diagnosis_timeout = on_spike, diagnose, diagnosis_timeout
        self.max_consecutive_skips, self.max_skip_share = max_consecutive_skips, max_skip_share

    @override
    def _monitor(self, session: Session) -> Monitor | None:
        return _Divergence(session, self) if session.fitting else None


class _Divergence(Monitor):
    def __init__(self, session: Session, options: DivergenceMonitor) -> None:
        super().__init__(session)
        run, self._options = self.run, options
        self._action = "raise" if "loss_spike" in self.responder.rules.fatal else run.support.action(options.on_spike)
        self._rollback = session.rollback() if self._action == "rollback" else None
        # Each of these has one entry for each optimizer.
        self._outliers: dict[int, RankOutliers] = defaultdict(lambda: RankOutliers(run.world_size, not run.sharded))
        resumed = run.trainer.global_step > 0
        limit = options.max_consecutive_skips if self._rollback is None else min(2, self._rollback.retries)
        self._spikes: dict[int, Spikes] = defaultdict(lambda: Spikes(resumed, limit))
        self._warnings: dict[int, SpikeWarnings] = defaultdict(lambda: SpikeWarnings(resumed))
        self.responder.before_nonfinite.append(self._release_warnings)
        self._skips: dict[int, SkipBudget] = defaultdict(
            lambda: SkipBudget(options.max_consecutive_skips, options.max_skip_share)
        )
        self._reported: dict[int, tuple[str, int]] = {}  # for each rank, the key of the warning that names it
        self._diagnoses = 0

    @override
    def judge(self, step: Step, table: Table) -> None:
        index = step.series
        spiking = self.responder.wants("loss_spike") and self._judge_spike(step, table)
        if not spiking and self.responder.wants("rank_outlier") and (outlier := self._outliers[index].judge(table)):
            self._outlier(step, outlier)
        self._skips[index].note(step.dropped)

    def _judge_spike(self, step: Step, table: Table) -> bool:
        index, progress = step.series, self.run.progress
        if self._action == "warn":
            spike = self._warnings[index].judge(table, progress.step, progress.epoch, progress.batch_idx)
            self._warn(spike)
        elif spike := self._spikes[index].judge(table):
            self._spike(step, spike)
        return spike is not None

    def _warn(self, incident: Incident | None) -> None:
        if incident is not None:
            self.responder.report(incident, key=("loss_spike", incident.severity))

    def _release_warnings(self) -> None:
        for judge in self._warnings.values():
            self._warn(judge.release())

    @override
    def close(self, error: BaseException | None) -> None:
        self._release_warnings()

    def _spike(self, step: Step, incident: Incident) -> None:
        if self._rollback is not None:
            # The gaps belong to the steps being undone. The levels have not learnt the spike, so they still hold.
            self._outliers.clear()
            return self._rollback.perform(step, incident)
        refusal = self._skips[step.series].refusal()
        if step.moved_midway:
            refusal = "this optimizer moves weights between evaluations"
        details = {"State": "weights and buffers are as before this step"}
        if step.updates or step.moved_midway:
            details["State"] = "this update was not made, but the weights had already moved within this batch"
        if self._action == "skip" and refusal:
            details["Limit"] = f"not skipped: {refusal}"
        self.session.watcher.drop(step)
        action = "raise" if refusal else self._action
        self.responder.report(replace(incident, action=action, details=incident.details | details))

    def _outlier(self, step: Step, outlier: Outlier) -> None:
        if all(rank in self._reported for rank in outlier.ranks):
            for key in {self._reported[rank] for rank in outlier.ranks}:
                self.responder.has_seen(key)
            return
        incident = self._explain(step, outlier)
        if outlier.from_start:
            incident = perhaps_by_design(incident, self._device_failure(incident.ranks))
        key = ("rank_outlier", len(self._reported))
        self._reported = dict.fromkeys([*outlier.ranks, *incident.ranks], key) | self._reported
        if "rank_outlier" in self.responder.rules.fatal:
            self.session.watcher.drop(step)
        self.responder.report(incident, key)

    def _explain(self, step: Step, outlier: Outlier) -> Incident:
        if not self._options.diagnose:
            return unexplained(outlier, "diagnose=False, so the batch was not rerun")
        if self._diagnoses >= _MOST_DIAGNOSES:
            return unexplained(outlier, f"only a run's first {_MOST_DIAGNOSES} outliers are rerun")
        self._diagnoses += 1
        self.responder.first_finding(outlier.incident())
        with self.run.errors.tolerated("diagnose an outlier"):
            return examine_outlier(self.run, self.session.watcher, step, outlier, self._options.diagnosis_timeout)
        return outlier.incident()

    def _device_failure(self, ranks: list[int]) -> str | None:
        """Collective. What the device of one of these ranks gets wrong in the start-up test, if anything."""

        def test() -> list[ProbeResult]:
            return device_probes.short_test(self.run.device) if self.run.rank in ranks else []

        found = self.run.agree("the outlier's device", test, device_incident)
        return found.details["Found"] if found is not None and found.cause == "device" else None
