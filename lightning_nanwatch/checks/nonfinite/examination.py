"""The records of what one rank finds when it checks a suspect step exactly."""

from dataclasses import dataclass, field

from lightning_nanwatch.capture.step import Flag
from lightning_nanwatch.capture.weights import BrokenAt


@dataclass(frozen=True)
class Examination:
    """One rank's view of a step. It lists only the non-finite tensors, as ``{name: "NaN" or "Inf"}``."""

    flags: list[Flag] = field(default_factory=list)
    batch_indices: list[int] = field(default_factory=list)  # This is the batch_idx of each micro-batch.
    inputs: list[dict[str, str]] = field(default_factory=list)  # Each micro-batch has its tensors listed by path.
    loss: str | None = None
    gradients: dict[str, str] = field(default_factory=dict)  # These are as the optimizer would get them.
    reduced_finite: bool = False  # The gradients were finite straight after the all-reduce, or there was none.
    buffers: dict[str, str] = field(default_factory=dict)
    buffers_before: dict[str, str] = field(default_factory=dict)
    #: These buffers are no running statistics. They were spoiled before this step, or have been by it.
    spoiled_before: dict[str, str] = field(default_factory=dict)
    spoiled: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    broken_at: BrokenAt | None = None

    unmeasured: bool = False  # A measurement failed, so ``flags`` may be incomplete.

    @property
    def shows_damage(self) -> bool:
        return bool(self.gradients or self.buffers or self.buffers_before or self.parameters)
