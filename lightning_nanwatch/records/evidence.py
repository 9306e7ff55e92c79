"""What was found about an incident. Its ``details`` and its message are made from this."""

from dataclasses import dataclass, fields

_LABELS = {"other_errors": "Also", "failed_before": "Again", "mechanism": "Cause", "reason": "Cause", "remedy": "Next"}


@dataclass(frozen=True)
class Evidence:
    """Each field that is set becomes one row of the message, in this order."""

    found: str | None = None  # This is what was observed, with its figures.
    origin: str | None = None  # This is the op, line or tensor at which it began.
    layer: str | None = None  # A divergence began in this layer.
    other_errors: str | None = None  # Other ranks have raised these.
    calls: str | None = None  # These are the collectives that the ranks made at one turn.
    ranks: str | None = None  # This says where each rank stands.
    memory: str | None = None  # These are a dead rank's last figures.
    sample: str | None = None
    batch: str | None = None  # This lists the batch's dataset indices.
    value: str | None = None  # This is what stands out in the sample.
    before: str | None = None  # This grew in the steps before a non-finite value.
    float16: str | None = None  # This says how close the outputs came to overflow.
    weights: str | None = None  # This is set if the weights had exploded before the step.
    buffer: str | None = None  # This buffer has been non-finite since the start.
    buffers: str | None = None  # This says how the buffers are now.
    scale: str | None = None
    effect: str | None = None
    why: str | None = None  # This is a likely explanation, which has not been tested.
    failed_before: tuple[int, ...] = ()  # The same record has failed at these steps.
    limit: str | None = None  # This says why the run stops although the user asked for it to go on.
    mechanism: str | None = None  # This is a cause that was shown, and that ``Incident.cause`` has no word for.
    reason: str | None = None  # This backs ``Incident.cause``, or says why that is unknown.
    tested: str | None = None  # These are the reruns, with their results.
    reached: str | None = None  # The bad value has spread to this.
    state: str | None = None  # This says how the weights and buffers are left.
    remedy: str | None = None
    replay: str | None = None  # This is the command or the call that replays the bundle.
    resume: str | None = None

    def rows(self, cause: str) -> dict[str, str]:
        """Return the text of each row, by its label.

        >>> Evidence(remedy="remove it", reason="it passes without it").rows("data")
        {'Cause': 'data: it passes without it', 'Next': 'remove it'}
        """
        texts = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.reason:
            texts["reason"] = f"{cause}: {self.reason}"
        if self.failed_before:
            texts["failed_before"] = f"the same record failed before, at step {', '.join(map(str, self.failed_before))}"
        return {_LABELS.get(name, name.capitalize()): text for name, text in texts.items() if text}
