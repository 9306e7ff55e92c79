"""Feeds each optimizer's tables to its own judges of spikes and of outliers. It needs no columns of its own."""

from collections.abc import Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_nanwatch.capture.events import FindingsDue, RunStarted, on_event
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action
from lightning_nanwatch.checks.divergence.judges import Judges
from lightning_nanwatch.checks.divergence.outlier_examiner import OutlierExaminer, OutlierFinding
from lightning_nanwatch.checks.divergence.outliers import LOSS, RankOutliers
from lightning_nanwatch.checks.divergence.rank_spikes import RankSpikes, rank_spike
from lightning_nanwatch.checks.divergence.sentinels import sentinel_spike
from lightning_nanwatch.checks.divergence.spike_examiner import REMEDY, UNTESTED_REMEDY, SpikeExaminer, with_seen
from lightning_nanwatch.checks.divergence.spikes import EXPLOSION_REMEDY, HOLD, Spike, Spikes, SpikeWarnings
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table

_LOOKS = 3  # The layers' outputs are measured in this many steps after an alert or a spike.


@dataclass(frozen=True)
class _SpikeFinding(Finding):
    spike: Spike | None = None


class DivergenceCheck(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.response = context.response("loss_spike", "on_spike")
        self._action = self.response.action
        self._layers = context.layers
        self._examiner = SpikeExaminer(context)
        self._outliers = OutlierExaminer(context)
        self._is_resumed = self.loop.global_step > 0
        self._judges: dict[int, Judges] = {}
        self._optimizers: dict[int, float] = {}  # This has the id of the optimizer that each series belongs to.
        self._stored: dict[int, Any] = {}
        context.tally.sources["divergence"] = self._state
        self._has_sentinel = False
        self._repeats_a_record = False
        self._warned: set[Hashable] = set()  # These are the keys of the warnings for spikes.
        self._named_at: int | None = None  # This is the step of the latest warning that names a sample.

    @on_event
    def _take_up_history(self, event: RunStarted) -> None:
        """All ranks must judge alike, so they take rank 0's. A job may also resume on another number of ranks."""
        stored = self.group.on_rank_0("the earlier losses", partial(self.context.tally.histories.get, "divergence"))
        if stored is not None and stored["world_size"] == self.group.world_size:
            self._stored = dict(stored["judges"])

    def _state(self) -> dict[str, Any]:
        states = self._stored | {series: judges.state() for series, judges in self._judges.items()}
        return {"world_size": self.group.world_size, "judges": list(map(list, states.items()))}

    def _new_outliers(self) -> RankOutliers:
        return RankOutliers(self.group.world_size, compare_norms=not self.loop.support.sharded)

    def _new_judges(self, series: int, table: Table) -> Judges:
        options = self.context.options
        resumed = self._is_resumed
        skips = options.max_consecutive_skips
        warnings = SpikeWarnings(resumed) if self._action is Action.APPLY else None
        limit = min(2, options.max_rollbacks) if self._action is Action.ROLL_BACK else skips
        spikes = Spikes(resumed, limit) if warnings is None else warnings.spikes
        judges = Judges(spikes, warnings, RankSpikes(resumed, skips), self._new_outliers())
        stored = self._stored.pop(series, None)
        if stored is not None and stored["batch_size"] / 2 < table.high("batch_size") < stored["batch_size"] * 2:
            judges.restore(stored)  # With other batches, the loss may have another scale.
        return judges

    @override
    def judge(self, step: Step, table: Table) -> Iterator[Finding]:
        optimizer = table["optimizer"][0]
        if self._optimizers.setdefault(step.series, optimizer) != optimizer:
            # Another training has begun in this process, whose loss has nothing to do with the last one's.
            yield from self._release(FindingsDue())
            self._optimizers[step.series] = optimizer
            self._judges.pop(step.series, None)
        if (judges := self._judges.get(step.series)) is None:
            judges = self._judges[step.series] = self._new_judges(step.series, table)
        judges.batch_size = max(judges.batch_size, table.high("batch_size"))
        if judges.alert.judge(table):
            self._layers.look_closer(_LOOKS)
        if self.responder.wants("loss_spike"):
            is_on_all = yield from self._judge_all_ranks(judges, step, table)
            if step.number > judges.diverged_until:
                if not is_on_all and self.group.world_size > 1:
                    yield from self._judge_each_rank(judges, step, table)
                yield from self._judge_sentinels(judges, step, table)
            if self._examiner.has_drafts:
                self._discard_drafts()
            if is_on_all:
                return
        if not step.dropped and self.responder.wants("rank_outlier"):
            for finding in self._outliers.findings(step, judges.outliers.judge(table)):
                yield from self._in_order([], then=finding)

    def _judge_all_ranks(self, judges: Judges, step: Step, table: Table) -> Generator[Finding, None, bool]:
        """Return whether the step is a spike on all ranks. The first of a series may be one sample's."""
        spikes = judges.spikes
        warnings = judges.warnings
        progress = self.group.progress
        was_holding = warnings is not None and warnings.held is not None
        if warnings is None:
            incident = spikes.judge(table)
        else:
            incident = warnings.judge(table, progress.step, progress.epoch, progress.batch_idx)
        spike = spikes.first_spike(table) if spikes.run_length == 1 else None
        if spike is not None:
            self._layers.look_closer(_LOOKS, is_urgent=True)
        if spikes.run_length:  # A spike on one rank may have led to this one, and so belongs ahead of it.
            judges.rank_spikes.amend(partial(self._look_again, step))
            yield from map(self._warning, judges.rank_spikes.release(everything=True))
            if step.number <= judges.diverged_until:
                judges.diverged_until = step.number + HOLD
        if warnings is None:
            if incident is not None and self._action is Action.ROLL_BACK:
                # The steps that led up to a spike have moved the weights. The rollback also undoes the ranks' gaps.
                for each in self._judges.values():
                    each.outliers = self._new_outliers()
                yield _SpikeFinding(incident, harm=Harm.STATE, needs_diagnosis=spike is not None, spike=spike)
            elif incident is not None:
                yield _harmful(incident, spike, step)
        elif (held := warnings.held) is not None:
            if spike is not None and not was_holding:
                warnings.held = self._examine_warning(step, spike, held)
            elif warnings.age == _LOOKS and not held.samples:
                warnings.held = self._with_layer(step, held, held.ranks)
        elif incident is not None:
            is_new = spikes.run_length and incident.severity != "note" and _key(incident) not in self._warned
            if spike is not None and incident.step in (None, progress.step):
                incident = self._examine_warning(step, spike, incident)
            elif is_new and incident.module is None and not incident.samples:
                incident = self._with_layer(step, incident, incident.ranks)
            yield from self._in_order([incident])
        return spikes.run_length > 0

    def _judge_each_rank(self, judges: Judges, step: Step, table: Table) -> Iterator[Finding]:
        judge = judges.rank_spikes
        if (spike := judge.judge(table)) is not None:
            self._repeats_a_record = False
            if self._action is not Action.APPLY:
                yield _harmful(rank_spike(spike), spike, step)
            elif (incident := self._examine_warning(step, spike, rank_spike(spike))).samples and spike.is_extreme:
                yield from self._in_order([incident])
            else:
                judge.hold(spike, incident)
            if self._repeats_a_record:
                judge.forget_peak()
        if judge.held:
            judge.amend(partial(self._look_again, step), age=_LOOKS)
            yield from self._in_order(judge.release())

    def _look_again(self, step: Step, spike: Spike, incident: Incident) -> Incident:
        """The steps since a rank's spike may show that a layer is at fault, and not the batch."""
        located = self._with_layer(step, incident, spike.ranks)
        if located.onset is None or located.step is None:
            return incident
        if located.evidence.weights is not None and located.onset < located.step:
            evidence = replace(
                located.evidence, sample=None, batch=None, value=None, reason=None, remedy=EXPLOSION_REMEDY
            )
            return replace(located, samples=[], cause="unknown", evidence=evidence)
        if incident.samples or located.onset > located.step + 1:
            return incident
        return located.with_evidence(remedy="look at this layer on this rank, and then at this step's batch")

    def _judge_sentinels(self, judges: Judges, step: Step, table: Table) -> Iterator[Finding]:
        """A run that only warns says so once. Any other treats each step with the value as a spike."""
        judge = judges.sentinels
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
            incident = self._examiner.with_bundle(step, spike, incident, stops=False)
            yield from self._in_order([], then=Finding(incident, key="sentinel"))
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
        located = incident
        if has_failed or len(incident.ranks) == self.group.world_size:
            located = self._with_layer(step, incident, spike.ranks)
        if located.evidence.weights is not None:  # After an explosion, any batch can make the loss jump.
            return located
        if self.context.reruns(has_failed) and not is_on_all:
            incident = self._examiner.search(step, spike, incident)
        else:
            incident = with_seen(incident, self._examiner.look(step, spike.ranks))
            incident = incident.with_evidence(reason=None if is_on_all else self.context.why_no_rerun)
        indices = {each["index"] for each in incident.samples} - {None}
        self._repeats_a_record = bool(indices) and indices <= self.context.damage.failed_indices
        self.context.damage.failed_indices |= indices
        if incident.samples or located.evidence.layer is None:
            return incident
        return replace(incident, module=located.module, onset=located.onset).with_evidence(layer=located.evidence.layer)

    def _with_layer(self, step: Step, incident: Incident, ranks: list[int]) -> Incident:
        incident = self._examiner.with_layer(step, incident, ranks)
        if incident.evidence.weights is not None and self._action is Action.APPLY:
            self._judges[step.series].diverged_until = step.number + HOLD
        return incident

    def _in_order(self, incidents: Iterable[Incident], then: Finding | None = None) -> list[Finding]:
        """These warnings and then that finding, with every held warning that is older than they are ahead of them."""
        incidents = list(incidents)
        now = self.group.progress.step
        steps = [now if each.step is None else each.step for each in incidents if each.severity != "note"]
        latest = now if then is not None else max(steps, default=-1)
        for judges in self._judges.values():
            incidents += judges.release(before=latest)
        incidents.sort(key=lambda each: now if each.step is None else each.step)
        return [*map(self._warning, incidents), *filter(None, [then])]

    def _warning(self, incident: Incident) -> Finding:
        key = _key(incident)
        if key not in self._warned and incident.severity != "note":
            incident = self._examiner.with_draft(incident)
        self._warned.add(key)
        self._named_at = incident.step if incident.samples else self._named_at
        return Finding(incident, key)

    def _discard_drafts(self) -> None:
        self._examiner.keep_drafts({each.step for judges in self._judges.values() for each in judges.held})

    @on_event
    def _release(self, event: FindingsDue) -> Iterator[Finding]:
        yield from self._in_order(each for judges in self._judges.values() for each in judges.release())
        yield from self._outliers.release()
        self._discard_drafts()

    @override
    def explain(self, finding: Finding, step: Step, action: Action) -> Incident:
        has_failed = action is not Action.APPLY
        if isinstance(finding, OutlierFinding):
            return self._outliers.explain(finding, step, has_failed)
        assert isinstance(finding, _SpikeFinding) and finding.spike is not None
        incident = self._examine(step, finding.spike, finding.incident, has_failed)
        return self._examiner.with_bundle(step, finding.spike, incident, stops=action is Action.STOP)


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
