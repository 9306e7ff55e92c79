"""Turns the results of the reruns into a cause, and words the evidence for it."""

from dataclasses import dataclass, field, replace

from lightning_nanwatch.records.damaged_table import LINK_REMEDY
from lightning_nanwatch.records.incident import Incident, listed, name_ranks
from lightning_nanwatch.replay.replayer import Result
from lightning_nanwatch.replay.samples.names import Sample, with_samples
from lightning_nanwatch.replay.sites import Site
from lightning_nanwatch.replay.tracer import FirstNonFinite

_FLOAT16_MAX = 65504.0
RNN_DROPOUT = "cuDNN draws other dropout masks for an RNN in a rerun, so that is no proof"
OTHER_DATA = "the step reads other data than its batch, and a rerun may have got other values there"
_EXPLODED = 1e4
_VERBS = {"passed": "passes", "failed": "fails", "threw": "could not be rerun"}


@dataclass(frozen=True)
class Experiments:
    """What was tried with the batch of ``rank``, the first of those where the failure began."""

    rank: int
    own: Result
    batch_size: int = 0
    doubt: str | None = None  # Why a rerun may differ from the step that failed.
    peers: dict[int, Result] = field(default_factory=dict)
    float32: Result | None = None
    samples: list[Sample] = field(default_factory=list)
    confirmed: bool = False  # Whether the batch passes without those samples.
    lone: Sample | None = None  # This is the sample of a batch that has only one.

    @property
    def from_input(self) -> bool:
        return self.own.first_nonfinite is not None and self.own.first_nonfinite.kind == "input"

    @property
    def from_buffer(self) -> bool:
        return self.own.first_nonfinite is not None and self.own.first_nonfinite.kind == "buffer"

    @property
    def fails_on_peers(self) -> bool:
        return all(each.status == "failed" for each in self.peers.values())


def cause_of(tried: Experiments) -> tuple[str, str]:
    """The cause, and the reason for saying so."""
    own = tried.own
    first = tried.own.first_nonfinite
    if own.status == "threw":
        return "unknown", f"the step could not be rerun ({own.error})"
    if own.status == "passed":
        if tried.doubt:
            return "unknown", f"it passes when rerun, but {tried.doubt}"
        caveat = f". Unless it depends on {listed(own.writes, 3)}, which the step had changed" if own.writes else ""
        return "transient", f"the same batch, weights and random state pass when rerun on the same device{caveat}"
    if tried.from_input:
        return "data", "non-finite values in the batch reach the failure"
    if first is not None and first.kind == "buffer":
        return "state", f"the step depends on the buffer {first.name}, which was not finite before it began"
    if first is not None and first.kind == "attribute":
        return "unknown", f"the attribute {first.name} is not finite, and what it held before the step was not saved"
    statuses = {each.status for each in tried.peers.values()}
    if statuses == {"passed"}:
        if own.own_generator:
            return "unknown", "it passes on other ranks, but the model has a random generator of its own"
        if own.rnn_dropout or own.other_data:
            return "unknown", f"it passes on other ranks, but {OTHER_DATA if own.other_data else RNN_DROPOUT}"
        return "device", "this device fails where its peers pass, on the same weights, batch and random state"
    if not tried.fails_on_peers:
        error = next((each.error for each in tried.peers.values() if each.error), "the other ranks disagree")
        return "unknown", f"it fails again here, but the comparison with other ranks is not clear ({error})"
    what = f": {first.pattern[0]}" if first is not None and first.pattern else ""
    if own.narrow and (tried.float32 is None or tried.float32.status == "threw"):
        return "unknown", f"it fails everywhere, and was not rerun in float32{what}"
    if tried.float32 is not None and tried.float32.status == "passed":
        if not (own.narrow_draw or own.rnn_dropout):
            return "precision", f"the same step passes in float32{what}"
        caveat = "that rerun may have drawn other dropout masks, so its pass is no proof"
        if first is not None and first.pattern and "float16" in first.pattern[0]:  # The tracer saw the overflow itself.
            return "precision", f"the step meets{what[1:]}. It also passes in float32, but {caveat}"
        return "unknown", f"it passes in float32, but {caveat}{what}"
    subject = "this sample" if len(tried.samples) == 1 else "this batch"
    if not what:
        return "computation", f"the code gives this from the finite values of {subject}"
    return "computation", f"{subject} meets{what[1:]}"


_REMEDIES = {
    "data": "repair or remove this data",
    "state": "check the code that writes to this buffer, and the checkpoint that the run began from",
    "transient": "suspect the device's memory, power or heat, or a race in a kernel; run `nanwatch doctor --soak 60`",
    "device": "run `nanwatch doctor` and try without this device; code that depends on the rank looks the same",
    "precision": "use bf16-mixed, or run this layer in float32",
}


def origin_of(first: FirstNonFinite) -> tuple[str, str]:
    """The ``origin`` field, and the lines that describe it."""
    if first.kind == "buffer":
        return "buffer", f"{first.value} in buffer {first.name}"
    if first.kind in ("input", "attribute"):
        return ("input", f"{first.value} in batch{first.name}") if first.kind == "input" else ("forward", first.name)
    return origin_at(first.name, first.site, first.backward, first.inputs and f"from {first.inputs}")


def origin_at(name: str, site: Site, backward: bool, figures: str) -> tuple[str, str]:
    """The same for an op."""
    op = f"backward of {name}" if backward else name
    place = ", ".join(filter(None, [op, site.source, site.module and f"in {site.module}"]))
    lines = [place, site.code and f"    {site.code}", figures]
    origin = "forward" if site.in_model else "loss"
    return "backward" if backward else origin, "\n".join(filter(None, lines))


def _tested(tried: Experiments) -> str:
    again = {"passed": "passes when rerun", "failed": "fails again"}.get(tried.own.status, _VERBS["threw"])
    parts = [f"{again} on rank {tried.rank}"]
    for status, verb in _VERBS.items():
        if ranks := [rank for rank, each in tried.peers.items() if each.status == status]:
            parts.append(f"{verb} on {name_ranks(ranks)}")
    if tried.float32 is not None:
        parts.append(f"{_VERBS[tried.float32.status]} in float32")
    if tried.confirmed:
        parts.append(f"passes without {'that sample' if len(tried.samples) == 1 else 'those samples'}")
    return "; ".join(parts) + ("; collectives were answered locally" if tried.own.collectives else "")


def conclude(incident: Incident, tried: Experiments) -> Incident:
    """Complete and correct the incident with what the experiments showed."""
    cause, reason = cause_of(tried)
    first = tried.own.first_nonfinite
    pattern = first.pattern if first is not None and cause in ("computation", "unknown") else None
    remedy = pattern[1] if pattern else _REMEDIES.get(cause)
    incident = _located(incident, tried.own).because(cause, reason, tested=_tested(tried), remedy=remedy)
    if tried.batch_size == 1 and not tried.samples:
        lone = tried.lone.words(tried.rank).partition(" of the batch")[2] if tried.lone else ""
        incident = incident.with_evidence(sample=f"this rank's batch had one sample{lone}")
    return with_samples(incident, tried.samples, tried.rank)


def _located(incident: Incident, own: Result) -> Incident:
    """Return the incident with the origin that its rerun shows."""
    first = own.first_nonfinite
    if own.status == "passed" and incident.origin == "input":  # The batch's bad values are harmless.
        origin = "backward" if incident.summary.endswith("gradient") else "forward"
        return replace(incident, origin=origin, path=None).with_evidence(origin=f"the {origin} pass")
    if first is None or first.kind == "attribute":
        return incident
    origin, words = origin_of(first)
    evidence = replace(incident.evidence, origin=words)
    path = incident.path if incident.origin != "input" else None
    if first.kind == "input":
        path = f"batch{first.name}"
        evidence = replace(evidence, reached=None)
    elif first.kind == "buffer":
        path = first.name
    elif own.reached == "buffer" and incident.origin in ("buffer", "input"):
        origin = "buffer"
    site = first.site
    return replace(incident, origin=origin, path=path, module=site.module, source=site.source, evidence=evidence)


def released_batch(incident: Incident, rank: int, samples: list[Sample]) -> Incident:
    """Complete the incident for a micro-batch that was released to save memory, and so cannot be rerun."""
    untested = "whether these values cause the failure" if samples else "the line, the sample and the cause"
    reason = f"this micro-batch was released to save memory, so it was not rerun, and {untested} could not be tested"
    remedy = _REMEDIES["data"] if samples else "run this batch with accumulate_grad_batches=1 to diagnose it"
    return undiagnosed(with_samples(incident, samples, rank).with_evidence(remedy=remedy), reason)


def with_weights(incident: Incident, largest: float) -> Incident:
    """Add a note if the weights have exploded, since the op that overflowed is then only a symptom."""
    if largest < _EXPLODED:
        return incident
    weights = f"finite, but as large as {largest:.3g}: training had diverged before this step"
    remedy = "lower the learning rate or warm it up, clip gradients, and resume from an earlier checkpoint"
    evidence = replace(incident.evidence, sample=None, weights=weights, remedy=remedy)
    return replace(incident, samples=[], evidence=evidence)  # No record is at fault.


def undiagnosed(incident: Incident, reason: str) -> Incident:
    return incident.with_evidence(reason=reason)


def failed_reduction(incident: Incident, largest: float, user_code: str | None, link_failure: str | None) -> Incident:
    """Explain a non-finite mean of finite gradients, which DDP's averaging cannot produce by overflow.

    Args:
        largest: The largest norm of any rank's own gradients.
        user_code: The user's hook that ran between the two measurements, if any.
        link_failure: What a test of the links with known values got wrong, if anything.
    """
    cause = "link"
    reason = "each rank's own gradients were finite, and the reduced ones were not"
    remedy = LINK_REMEDY
    if link_failure:
        reason += f". A test with known values fails too ({link_failure})"
    elif user_code and "fp16" in user_code.lower() and largest > _FLOAT16_MAX:
        cause = "precision"
        reason = f"{user_code} sends float16, and gradients of norm {largest:.3g} overflow it"
        remedy = "use bf16_compress_hook, or no compression"
    elif user_code:
        cause = "unknown"
        reason = f"{reason}, but {user_code} ran in between. No test of the links has failed"
        remedy = "try without that hook; if it fails all the same, run `nanwatch doctor`"
    return incident.because(cause, reason, remedy=remedy)
