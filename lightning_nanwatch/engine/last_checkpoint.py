"""Writes a checkpoint when a run is stopped, if its state is sound."""

from dataclasses import replace
from functools import partial

from lightning_nanwatch.engine.capabilities import Checkpoints
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.utils.files import remove, shown, unused

_UNTRUSTED = {"link_fault", "device_fault", "replica_drift"}  # After these, even finite weights may be wrong.


def leave_checkpoint(context: Context, incident: Incident, is_rolled_back: bool) -> Incident:
    """Return the incident, with where to resume if a checkpoint was written. This is collective."""
    loop = context.loop
    group = context.group
    view = context.view
    checkpoints = loop.find(Checkpoints)
    if checkpoints is None or not context.options.checkpoint_on_stop or incident.kind in _UNTRUSTED:
        return incident
    if view.step is None or (view.step.moved_midway and not is_rolled_back):
        return incident
    if group.first("the state to resume from", lambda: view.weights.damage() or view.buffers.damage()):
        return incident

    group.progress.enter("diagnosis")
    wanted = context.responder.folder / f"stopped_at_step_{loop.global_step}.ckpt"
    path = group.on_rank_0("a checkpoint's name", lambda: unused(wanted))
    if path is None:
        return incident
    if len(group.gather("a checkpoint", partial(checkpoints.save, path))) < group.world_size:
        group.on_rank_0("an incomplete checkpoint", lambda: remove(path))
        return incident.with_evidence(resume="the checkpoint could not be written, so resume from an earlier one")

    return replace(incident, checkpoint=path.name).with_evidence(resume=f"trainer.fit(..., ckpt_path={shown(path)!r})")
