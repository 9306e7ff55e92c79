"""How much diagnosis a failure gets, and what is kept of it."""

import shlex
from collections import Counter
from dataclasses import dataclass, replace

from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.nonfinite.judge import Finding
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.doctor.link_test import failed_link_test
from lightning_nanwatch.engine.responder import Responder
from lightning_nanwatch.records.bundle import FILE_NAME
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.replay import verdict
from lightning_nanwatch.replay.packing import pack
from lightning_nanwatch.replay.peer_replay import SHARDED, PeerReplay
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.trainer.user_hooks import gradient_hooks, import_name
from lightning_nanwatch.utils.attributes import changed, numbers_of
from lightning_nanwatch.utils.files import replacing, shown, unused

THOROUGH = 3  # incidents of a run that are diagnosed in full, besides the one that stops it
MAX_BUNDLE_BYTES = 1 << 30


@dataclass(frozen=True)
class DiagnosisSettings:
    enabled: bool
    seconds: float
    max_bundles: int


class Diagnosis:
    def __init__(self, run: Run, watcher: StepWatcher, responder: Responder, settings: DiagnosisSettings) -> None:
        self._run, self._watcher, self._responder, self._settings = run, watcher, responder, settings
        self._held: Counter[bool] = Counter()  # with the other ranks, and alone
        self._bundles = 0
        self._first_numbers = numbers_of(run.module)

    def hold(self, step: Step, table: Table, finding: Finding, final: bool) -> Incident:
        """Collective. The finding's incident with its cause. ``final`` says that it is going to stop the run."""
        run, incident = self._run, finding.incident
        if incident.origin == "reduction" and run.support.sees_gradients:
            largest = float((table["grad_norm"] * table["scale"].clip(min=1)).max())
            hooks = run.gather("the gradients' hooks", self._watcher.tap.user_code_in_between)
            user_code = next(filter(None, hooks.values()), None)
            failed = failed_link_test(run) if user_code else None
            return verdict.failed_reduction(incident, largest, user_code, failed.details["Found"] if failed else None)
        if "Cause" in incident.details:
            return incident
        if not finding.micro_batches:
            suspects = " or ".join(gradient_hooks(run.trainer)) or "the code after the backward pass"
            return verdict.undiagnosed(incident, f"the gradients were finite until {suspects} ran")
        if run.sharded:
            return verdict.undiagnosed(incident, SHARDED)
        if run.is_alone and run.rank not in incident.ranks:
            return verdict.undiagnosed(incident, "the ranks did not come to this update together, so it was not rerun")
        self._held[run.is_alone] += 1
        thorough = final or self._held[run.is_alone] <= THOROUGH
        examination = PeerReplay(run, self._watcher, step, finding, self._settings.seconds, thorough)
        if self._settings.enabled:
            with self._watcher.paused_for("diagnosis"):
                incident = examination.conduct()
            if incident.cause in ("computation", "precision"):
                incident = verdict.with_weights(
                    incident, run.gather("the weights", self._watcher.weights.largest).get(run.present[0], 0)
                )
        else:
            incident = verdict.undiagnosed(incident, "diagnose=False, so the step was not rerun")
        if incident.severity == "error" and self._bundles < self._settings.max_bundles and not run.is_alone:
            self._bundles += 1
            case = run.share("the replay bundle", examination.lead, lambda: self._parcel(examination.case), [0])
            kept = run.agree("the replay bundle", lambda: None, lambda _: self._keep(incident, case, examination.lead))
            incident = kept or incident
        return incident

    def _parcel(self, case: Case) -> Case:
        """Attributes that are as they began are left to the model's code, where a fix may change them."""
        return replace(case.on_host(), numbers=changed(self._first_numbers, numbers_of(self._run.module)))

    def _keep(self, incident: Incident, case: Case | None, rank: int) -> Incident | None:
        if case is None or case.batch is None:
            return None
        module, incident = self._run.module, replace(incident, step=self._run.progress.step)
        if (bundle := pack(module, case, self._responder.complete(incident), rank, MAX_BUNDLE_BYTES)) is None:
            return replace(incident, details=incident.details | {"Replay": "no bundle: it would exceed 1 GiB"})
        folder = unused(self._responder.folder / f"step_{incident.step}")
        with replacing(folder / FILE_NAME) as scratch:
            bundle.write(scratch)
        command = f"replay_bundle({shown(folder)!r}, model)"
        if name := import_name(type(module)):
            command = shlex.join(["nanwatch", "replay", shown(folder), "--model", name])
        return replace(incident, bundle=folder.name, details=incident.details | {"Replay": command})
