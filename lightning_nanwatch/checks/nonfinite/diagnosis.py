"""Decides how far a failure is diagnosed, and whether a replay bundle is written for it."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from torch import Tensor

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.update import Action
from lightning_nanwatch.checks.nonfinite import script
from lightning_nanwatch.checks.nonfinite.judge import Failure
from lightning_nanwatch.checks.nonfinite.spoiled import nonfinite_inputs
from lightning_nanwatch.doctor.link_test import failed_link_test
from lightning_nanwatch.engine.bundles import Recording
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay import verdict
from lightning_nanwatch.replay.peer_replay import SHARDED, PeerReplay
from lightning_nanwatch.replay.samples.names import with_samples

THOROUGH = 3  # This many incidents of a run are diagnosed in full, besides the one that stops it.


class Diagnosis:
    def __init__(self, context: Context) -> None:
        self._context = replace(context, reruns_model=True)
        self._loop = context.loop
        self._group = context.group
        self._view = context.view

        # Diagnoses that a rank makes alone are counted separately, so that the shared count is equal on all ranks.
        self._counts: Counter[bool] = Counter()

    def explain(self, step: Step, failure: Failure, action: Action) -> Incident:
        """Return the failure's incident with its cause. This is collective."""
        group = self._group
        view = self._view
        incident = failure.incident
        if incident.origin == "reduction" and self._loop.support.sees_gradients:
            user_code = group.first("the gradients' hooks", view.tap.user_code_in_between)
            link = failed_link_test(group) if user_code else None
            found = link.evidence.found if link else None
            return verdict.failed_reduction(incident, failure.largest_norm, user_code, found)
        has_failed = action is not Action.APPLY
        reruns = self._context.reruns(has_failed)
        if incident.origin == "parameter" and failure.failed_at:
            return self._explain_weights(step, failure, reruns)
        if incident.evidence.reason is not None:
            return incident
        is_observed = self._loop.style.is_observed
        if is_observed and (traced := script.outside_model(self._context, step, failure, reruns)) is not None:
            return self._noting_samples(traced)
        if reason := self._why_not_rerun(failure):
            return self._observed(step, verdict.undiagnosed(incident, reason))
        self._counts[group.is_alone] += reruns
        thorough = action is Action.STOP or self._counts[group.is_alone] <= THOROUGH
        replay = self._replay(step, incident, failure, thorough)
        if reruns:
            with view.rerunning():
                incident = self._diagnose(replay, step, failure)
            if incident.cause in ("computation", "precision"):
                incident = verdict.with_weights(incident, group.first("the weights", view.weights.largest) or 0)
        else:
            incident = self._observed(step, verdict.undiagnosed(incident, self._context.why_no_rerun))
        self._noting_samples(incident)

        def record() -> Recording | None:
            return None if replay.case.batch is None else self._context.bundles.record(replay.micro, replay.case)

        return self._context.bundles.write_from(replay.source_rank, record, incident, has_failed)

    def _noting_samples(self, incident: Incident) -> Incident:
        self._context.damage.failed_indices |= {each["index"] for each in incident.samples if each["index"] is not None}
        return incident

    def _diagnose(self, replay: PeerReplay, step: Step, failure: Failure) -> Incident:
        incident = replay.diagnose()
        if self._loop.style.is_observed:
            return script.in_terms_of_batch(self._context, step, failure, incident, replay.source_rank)
        return incident

    def _replay(
        self, step: Step, incident: Incident, failure: Failure, thorough: bool, weights: dict[str, Tensor] | None = None
    ) -> PeerReplay:
        replayer = self._context.replayer(loss_suffices=failure.is_harmless)
        names = self._context.names(may_load=True)
        step = script.as_rerun(self._context, step)
        return PeerReplay(
            self._group, self._view, replayer, names, step, incident, failure.failed_at, thorough, weights
        )

    def _observed(self, step: Step, incident: Incident, ranks: Container[int] = ()) -> Incident:
        """Add the samples that hold a non-finite value, if the failure may have begun there. Nothing is rerun."""
        ranks = incident.ranks if incident.origin == "input" else ranks
        if not ranks:
            return incident
        is_asked = self._group.rank in ranks
        found = self._group.gather("the batches", lambda: nonfinite_inputs(self._context, step) if is_asked else [])
        return with_samples(incident, [sample for each in found.values() for sample in each], incident.ranks[0])

    def _explain_weights(self, step: Step, failure: Failure, reruns: bool) -> Incident:
        """Weights are broken and the batch is not finite. See whether it fails with finite weights too."""
        incident = failure.incident
        if not reruns or self._loop.support.sharded or self._why_not_rerun(failure):
            return self._observed(step, incident, failure.failed_at)
        broken = self._view.weights.damage()
        finite = {
            name: each.detach().nan_to_num(0, 0, 0)
            for name, each in self._loop.model.named_parameters()
            if name in broken
        }
        suspected = replace(incident, ranks=sorted(failure.failed_at), cause="unknown", evidence=Evidence())
        with self._view.rerunning():
            found = self._diagnose(self._replay(step, suspected, failure, True, finite), step, failure)
        return found.with_evidence(reached=incident.evidence.origin) if found.cause == "data" else incident

    def _why_not_rerun(self, failure: Failure) -> str | None:
        if not failure.failed_at:
            hooks = " or ".join(self._loop.style.gradient_hooks) or "the code after the backward pass"
            return f"the gradients were finite until {hooks} ran"
        if self._context.function is None:
            return self._context.why_no_rerun
        if not self._loop.support.can_replay or (self._loop.support.sharded and self._group.is_alone):
            return SHARDED
        if self._group.is_alone and self._group.rank not in failure.incident.ranks:
            return "the ranks did not come to this update together, so it was not rerun"
        return None
