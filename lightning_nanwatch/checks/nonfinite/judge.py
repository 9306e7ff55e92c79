"""Works out from what each rank has examined where a NaN or an Inf began."""

from dataclasses import dataclass, field, replace

import numpy as np

from lightning_nanwatch.capture.step import Flag
from lightning_nanwatch.checks.nonfinite.examination import Examination
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.finding import Finding, Harm
from lightning_nanwatch.records.incident import Incident, listed, module_of, name_ranks
from lightning_nanwatch.records.table import Table


@dataclass(frozen=True)
class Failure(Finding):
    """A finding, with what its diagnosis needs."""

    harm: Harm = Harm.UPDATE
    #: This gives the first failing micro-batch of each rank that failed, even if the failure began elsewhere.
    failed_at: dict[int, int] = field(default_factory=dict)
    is_harmless: bool = False  # Only the loss is not finite.
    largest_norm: float = 0.0  # This is the largest of the ranks' own gradient norms, before any unscaling.


def _some(found: dict[str, str]) -> str:
    return listed(found, 3)


def _kind(found: dict[str, str]) -> str:
    return "NaN" if "NaN" in found.values() else "Inf"


def judge_state(examined: dict[int, Examination], before_step: bool = False) -> Failure | None:
    """Find weights or buffers that were damaged before the current step or outside any step."""
    if broken := {rank: each for rank, each in examined.items() if each.parameters}:
        return _broken_weights(broken)
    buffers = {r: found for r, e in examined.items() if (found := e.buffers_before if before_step else e.buffers)}
    if not buffers:
        return None
    found = next(iter(buffers.values()))
    name = next(iter(found))
    incident = Incident(
        "nonfinite",
        f"{_kind(found)} in a buffer",
        sorted(buffers),
        origin="buffer",
        cause="state",
        path=name,
        module=module_of(name),
        evidence=Evidence(
            origin=f"buffer {_some(found)}",
            reason="it was damaged outside a training step, or loaded that way",
            remedy="check the checkpoint that the run began from, and code that writes to this buffer",
        ),
    )
    # DDP's broadcast may since have replaced the damaged buffer with rank 0's sound one.
    if before_step and not any(each.buffers for each in examined.values()):
        return Failure(incident, restores_buffers=False)
    return Failure(incident, harm=Harm.STATE)


def _broken_weights(broken: dict[int, Examination]) -> Failure:
    first = next(iter(broken.values()))
    name = next(iter(first.parameters))
    step, epoch, batch_idx = first.broken_at or (None, None, None)
    by_optimizer = first.broken_at is not None
    if by_optimizer:
        reason = "the gradients were finite, and its update made the weights non-finite"
        remedy = "lower the learning rate; in float16 raise Adam's eps, which rounds to 0 below 6e-8, or use 16-mixed"
    else:
        reason = "the weights are damaged, and no optimizer step was seen to do it"
        remedy = (
            "check code that writes to the weights, as an EMA does, the learning rate, and the checkpoint that the run "
            'began from; on_nonfinite="rollback" can tell which'
        )

    incident = Incident(
        "nonfinite",
        f"{_kind(first.parameters)} in the weights",
        sorted(broken),
        step=step,
        epoch=epoch,
        batch_idx=batch_idx,
        origin="optimizer" if by_optimizer else "parameter",
        cause="optimizer" if by_optimizer else "state",
        path=name,
        module=module_of(name),
        evidence=Evidence(origin=f"parameter {_some(first.parameters)}", reason=reason, remedy=remedy),
    )
    return Failure(incident, harm=Harm.STATE)


def _bad_inputs(examined: dict[int, Examination]) -> dict[int, int]:
    """The first micro-batch of each rank that holds a NaN or an Inf, other than a mask's -Inf."""
    bad = {
        rank: [at for at, found in enumerate(each.inputs) if {*found.values()} - {"-Inf"}]
        for rank, each in examined.items()
    }
    return {rank: each[0] for rank, each in bad.items() if each}


def judge_moments(overflowed: dict[int, list[str]]) -> Incident | None:
    """Report Inf in the optimizer's state. It is only a warning, since the weights stay finite."""
    if not (found := {rank: names for rank, names in overflowed.items() if names}):
        return None
    evidence = Evidence(
        origin=listed(next(iter(found.values())), 3),
        reason="a finite gradient overflowed when squared, and the weights concerned no longer move",
        remedy="clip gradients, or keep the weights in float32; resume from an earlier checkpoint, or without this "
        "optimizer state",
    )
    summary = "Inf in the optimizer's state"
    return Incident(
        "nonfinite", summary, sorted(found), "warning", origin="optimizer", cause="optimizer", evidence=evidence
    )


def first_failures(flags: dict[int, list[Flag]]) -> dict[int, Flag]:
    """Return the ranks that failed before any other rank's failure could reach them."""
    failed = {rank: each for rank, each in flags.items() if any(not flag.in_collective for flag in each)}
    eras = [flag.collectives_before for each in failed.values() for flag in each if flag.spreads]
    first = {rank: each[0] for rank, each in failed.items()}
    return {rank: flag for rank, flag in first.items() if not eras or flag.collectives_before <= min(eras)}


def _failed_in_backward(flags: list[Flag]) -> bool:
    return any(flag.place == "backward" for flag in flags)


def judge_step(examined: dict[int, Examination], scaled: bool) -> Failure | None:
    """Find where the step failed. Return None if the norms overflowed while every value was finite.

    Args:
        scaled: A ``GradScaler`` is in use, so gradients may also overflow on ranks that have no fault.
    """
    if stale := judge_state(examined, before_step=True):
        # A step that writes weights itself, as to an EMA codebook, may have passed its input's NaN on to them.
        may_be_fresh = stale.incident.origin == "parameter" and stale.incident.step is None
        return replace(stale, failed_at=_bad_inputs(examined)) if may_be_fresh else stale
    bad_gradients = next((each.gradients for each in examined.values() if each.gradients), {})
    bad_buffers = any(each.buffers for each in examined.values())
    bad_loss = any(each.loss for each in examined.values())
    if not (bad_gradients or bad_buffers or bad_loss):
        return None

    flags = {rank: each.flags for rank, each in examined.items()}
    if scaled and (bad_loss or bad_buffers):
        if not any(each.loss and _failed_in_backward(each.flags) for each in examined.values()):
            bad_gradients = {}
        flags = {rank: [flag for flag in each if flag.place != "backward"] for rank, each in flags.items()}
    elif bad_gradients and not bad_buffers:  # A harmless NaN loss on another rank is not the origin.
        flags = {rank: each for rank, each in flags.items() if _failed_in_backward(each)}
    began = first_failures(flags)
    if not began and any(each.unmeasured for each in examined.values()):
        return _unmeasured_failure(examined) if bad_gradients or bad_buffers else None
    if not began:
        return _failed_reduction(examined) if bad_gradients else None
    failed_at = {rank: each[0].micro for rank, each in flags.items() if each}

    rank, flag = min(began.items(), key=lambda item: (item[1].micro, item[1].collectives_before, item[0]))
    own = examined[rank]
    # A non-finite input that healthy ranks also hold, such as a mask's -Inf, is there by design.
    usual = {path for other, each in examined.items() if other not in began for found in each.inputs for path in found}
    usual |= {path for found in own.inputs[: flag.micro] for path in found}
    inputs = {path: kind for path, kind in own.inputs[flag.micro].items() if path not in usual}
    if own.loss:
        summary = f"{own.loss.lstrip('-')} loss"
    elif bad_gradients:
        summary = f"{_kind(bad_gradients)} gradient"
    else:
        summary = f"{_kind(own.buffers)} in a buffer"
    origin, path, where = _origin(flag, own, inputs, bad_gradients)
    if len(own.batch_indices) > 1:
        where += f", in micro-batch {flag.micro + 1} of {len(own.batch_indices)}"
    harmless = not (bad_gradients or bad_buffers)
    if harmless:
        summary += " with finite gradients"
        remedy = "a mean over no items does this, as when every label in a rank's batch is ignored"
        evidence = Evidence(origin=where, remedy=remedy)
    else:
        damaged = own.buffers or next((each.buffers for each in examined.values() if each.buffers), {})
        reached = f"buffer {_some(damaged)}" if damaged else f"the gradient of {_some(bad_gradients)}"
        evidence = Evidence(origin=where, reached=reached)

    incident = Incident(
        "nonfinite",
        summary,
        sorted(began),
        severity="warning" if harmless else "error",
        batch_idx=own.batch_indices[flag.micro],
        origin=origin,
        path=path,
        module=module_of(path or "") if origin == "buffer" else None,
        evidence=evidence,
    )
    return Failure(incident, harm=Harm.NONE if harmless else Harm.UPDATE, failed_at=failed_at, is_harmless=harmless)


def _origin(
    flag: Flag, examined: Examination, inputs: dict[str, str], gradients: dict[str, str]
) -> tuple[str, str | None, str]:
    """Return the earliest place that the flags show, the tensor concerned, and a description of both."""
    if suspects := {path: kind for path, kind in inputs.items() if gradients or examined.buffers}:
        path = next((path for path, kind in suspects.items() if kind != "-Inf"), next(iter(suspects)))
        return "input", path, f"{suspects[path]} in {_some({path: '', **suspects})}"
    buffer = next(iter(examined.buffers), None)
    is_only_in_buffer = buffer and not (examined.loss or gradients)
    if flag.place == "forward" and not is_only_in_buffer:
        return "forward", None, "the forward pass, ahead of a synced layer or a gather"
    if flag.place == "loss":
        return ("forward", buffer, "the forward pass") if buffer else ("loss", None, "the loss, or the forward pass")
    if flag.place == "backward" and gradients:
        return "backward", next(iter(gradients)), "the backward pass, with the loss finite"
    return "buffer", buffer, f"buffer {_some(examined.buffers)}, with loss and gradients finite"


def _failed_reduction(examined: dict[int, Examination]) -> Failure:
    """Report gradients that were finite when each rank had computed its own."""
    ranks = sorted(rank for rank, each in examined.items() if each.gradients)
    is_local = all(examined[rank].reduced_finite for rank in ranks)
    gradients = examined[ranks[0]].gradients
    where = (
        "code between the backward pass and the optimizer" if is_local else "the all-reduce: each rank's own was finite"
    )

    incident = Incident(
        "nonfinite",
        f"{_kind(gradients)} gradient",
        ranks,
        origin="backward" if is_local else "reduction",
        path=next(iter(gradients)),
        evidence=Evidence(origin=where, reached=f"the gradient of {_some(gradients)}"),
    )
    return Failure(incident)


def _unmeasured_failure(examined: dict[int, Examination]) -> Failure:
    """Name the ranks that could not measure their step, since those that could were healthy."""
    unmeasured = {rank: each for rank, each in examined.items() if each.unmeasured}
    ranks = [rank for rank, each in unmeasured.items() if each.buffers or any(each.inputs)] or list(unmeasured)
    gradients = next((each.gradients for each in examined.values() if each.gradients), {})
    found = gradients or next(each.buffers for each in examined.values() if each.buffers)
    evidence = Evidence(
        reached=f"{'the gradient of' if gradients else 'buffer'} {_some(found)}",
        reason=f"the step could not be measured on {name_ranks(unmeasured)}",
    )
    summary = f"{_kind(found)} {'gradient' if gradients else 'in a buffer'}"
    return Failure(Incident("nonfinite", summary, sorted(ranks), "error", path=next(iter(found)), evidence=evidence))


def side_update(optimizer: str, gradients: dict[str, str], ranks: list[int]) -> Incident:
    """Report the non-finite gradients of an optimizer that is not the training step's own."""
    evidence = Evidence(
        reached=f"the gradient of {_some(gradients)}",
        reason=f"{optimizer} got these gradients apart from the step's backward pass, so nothing was traced or rerun",
    )
    summary = f"{_kind(gradients)} gradient"
    return Incident("nonfinite", summary, ranks, origin="backward", path=next(iter(gradients)), evidence=evidence)


def judge_spoiled(buffers: dict[int, dict[str, str]], where: str = "outside the training step") -> Incident | None:
    """Note the buffers that have turned non-finite and are no running statistics."""
    if not (found := {rank: each for rank, each in buffers.items() if each}):
        return None
    first = next(iter(found.values()))
    evidence = Evidence(
        found=f"{_some(first)} turned non-finite {where}. No loss or gradient has been hit",
        remedy="If training does not read it, ignore this. A step that depends on it still fails",
    )
    summary = f"{_kind(first)} in a buffer"
    path = next(iter(first))
    return Incident("nonfinite", summary, sorted(found), "note", origin="buffer", path=path, evidence=evidence)


def from_table(table: Table, present: list[int]) -> Failure:
    """Judge from the table alone, for when some rank could not check its tensors exactly."""
    own = ~(np.isfinite(table["loss"]) & np.isfinite(table["grad_norm"]) & np.isfinite(table["buffers"]))
    rows = np.flatnonzero(own).tolist() or np.flatnonzero(table["unmeasured"]).tolist() or range(table.world_size)
    ranks = [present[row] for row in rows]
    evidence = Evidence(reason="the step could not be examined on every rank")
    incident = Incident("nonfinite", "Non-finite step", ranks, severity="error", evidence=evidence)
    return Failure(incident, harm=Harm.UPDATE if table.finite("weights") else Harm.STATE)


def unjudged_step(ranks: list[int]) -> Incident:
    """Report a step that is not known to be finite, because the checks themselves raised an exception."""
    evidence = Evidence(
        reason="NanWatch failed while it judged this step, as the warning above says",
        limit="not skipped: the ranks could not agree on it",
        state="this update was not made",
    )
    return Incident("nonfinite", "Non-finite step", ranks, "error", evidence=evidence)
