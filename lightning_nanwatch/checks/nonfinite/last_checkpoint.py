"""The checkpoint that a stopped run leaves behind, if its state is sound."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.nonfinite.examine import examine_state
from lightning_nanwatch.checks.nonfinite.judge import judge_state
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.trainer import loops
from lightning_nanwatch.utils.files import shown, unused

_UNTRUSTED = {"link_fault", "device_fault", "replica_drift"}  # finite weights prove nothing after these


def leave_checkpoint(run: Run, watcher: StepWatcher, folder: Path, incident: Incident) -> Incident:
    """Collective. Returns the incident, with where to resume if a checkpoint was written."""
    step = watcher.step
    if step is None or step.moved_midway or incident.kind in _UNTRUSTED:
        return incident
    if run.agree("the state to resume from", partial(examine_state, run, watcher), judge_state):
        return incident
    run.progress.enter("diagnosis")
    name = f"stopped_at_step_{run.trainer.global_step}.ckpt"
    path = run.agree("a checkpoint's name", lambda: None, lambda _: unused(folder / name))
    if (
        path is None
        or len(run.gather("a checkpoint", lambda: loops.write_checkpoint(run.trainer, path))) < run.world_size
    ):
        return incident
    details = incident.details | {"Resume": f"trainer.fit(..., ckpt_path={shown(path)!r})"}
    return replace(incident, checkpoint=path.name, details=details)
