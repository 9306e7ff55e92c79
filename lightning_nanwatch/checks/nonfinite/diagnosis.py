"""Decides how far a failure is diagnosed, and whether a replay bundle is written for it."""

from collections import Counter
from dataclasses import replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.nonfinite.judge import Failure
from lightning_nanwatch.doctor.link_test import failed_link_test
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.engine.settings import DiagnosisSettings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay import verdict
from lightning_nanwatch.replay.bundle_writer import write_bundle
from lightning_nanwatch.replay.peer_replay import SHARDED, PeerReplay
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.utils.attributes import changed, numbers_of

THOROUGH = 3  # This many incidents of a run are diagnosed in full, besides the one that stops it.


class Diagnosis:
    def __init__(self, context: Context, settings: DiagnosisSettings) -> None:
        self._loop, self._group, self._watcher = context.loop, context.group, context.watcher
        self._responder, self._settings = context.responder, settings
        # Diagnoses that a rank makes alone are counted separately, so that the shared count is equal on all ranks.
        self._counts: Counter[bool] = Counter()
        self._bundles, self._names, self._replayer = 0, context.names, context.replayer
        self._first_numbers = numbers_of(context.loop.model)

    def explain(self, step: Step, failure: Failure, is_final: bool) -> Incident:
        """Return the failure's incident with its cause. This is collective."""
        loop, group, watcher, incident = self._loop, self._group, self._watcher, failure.incident
        if incident.origin == "reduction" and loop.support.sees_gradients:
            user_code = group.first("the gradients' hooks", watcher.tap.user_code_in_between)
            link = failed_link_test(group) if user_code else None
            found = link.details["Found"] if link else None
            return verdict.failed_reduction(incident, failure.largest_norm, user_code, found)
        if "Cause" in incident.details:
            return incident
        if reason := self._why_not_rerun(failure):
            return verdict.undiagnosed(incident, reason)
        self._counts[group.is_alone] += 1
        thorough = is_final or self._counts[group.is_alone] <= THOROUGH
        replayer = self._replayer(loss_suffices=failure.is_harmless)
        replay = PeerReplay(group, watcher, replayer, self._names, step, incident, failure.failed_at, thorough)
        if self._settings.enabled:
            with watcher.paused_for("diagnosis"):
                incident = replay.diagnose()
            if incident.cause in ("computation", "precision"):
                incident = verdict.with_weights(incident, group.first("the weights", watcher.weights.largest) or 0)
        else:
            incident = verdict.undiagnosed(incident, "diagnose=False, so the step was not rerun")
        self._names.known |= {each["index"] for each in incident.samples if each["index"] is not None}
        wants_bundle = (
            not (failure.is_harmless or group.is_alone or loop.support.sharded)
            and self._bundles < self._settings.max_bundles
        )
        return self._with_bundle(incident, replay) if wants_bundle else incident

    def _why_not_rerun(self, failure: Failure) -> str | None:
        if not failure.failed_at:
            hooks = " or ".join(self._loop.style.gradient_hooks) or "the code after the backward pass"
            return f"the gradients were finite until {hooks} ran"
        if not self._loop.support.can_replay or (self._loop.support.sharded and self._group.is_alone):
            return SHARDED
        if self._group.is_alone and self._group.rank not in failure.incident.ranks:
            return "the ranks did not come to this update together, so it was not rerun"
        return None

    def _with_bundle(self, incident: Incident, replay: PeerReplay) -> Incident:
        """Send the failed batch to rank 0, which writes the bundle."""
        self._bundles += 1

        def own_case() -> Case:
            # Only the attributes that training changed are saved, so that a fix in the code can set the others.
            return replace(replay.case.on_host(), numbers=changed(self._first_numbers, numbers_of(self._loop.model)))

        def write(_: object) -> Incident | None:
            if case is None or case.batch is None:
                return None
            complete = self._responder.complete(incident)
            return write_bundle(
                self._loop.step_function,
                case,
                complete,
                replay.source_rank,
                self._responder.folder,
                self._watcher.weights.untouched(),
            )

        case = self._group.share("the replay bundle", replay.source_rank, own_case, [0])
        return self._group.agree("the replay bundle", lambda: None, write) or incident
