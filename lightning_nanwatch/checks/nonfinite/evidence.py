"""The records of what one rank finds when it checks a suspect step exactly."""

from collections.abc import Container
from dataclasses import dataclass, field, replace

from lightning_nanwatch.capture.step import Flag


@dataclass(frozen=True)
class Evidence:
    """One rank's view of a step. It lists only the non-finite tensors, as ``{name: "NaN" or "Inf"}``."""

    flags: list[Flag] = field(default_factory=list)
    batch_indices: list[int] = field(default_factory=list)  # This is the batch_idx of each micro-batch.
    inputs: list[dict[str, str]] = field(default_factory=list)  # Each micro-batch has its tensors listed by path.
    loss: str | None = None
    gradients: dict[str, str] = field(default_factory=dict)  # These are as the optimizer would get them.
    reduced_finite: bool = False  # The gradients were finite straight after the all-reduce, or there was none.
    buffers: dict[str, str] = field(default_factory=dict)
    buffers_before: dict[str, str] = field(default_factory=dict)
    #: These turned non-finite outside the training step. They count as damage only if a step fails on them.
    buffers_outside: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    broken_by_update: tuple[int, int, int] | None = None  # This is that update's step, epoch and batch_idx.
    unmeasured: bool = False  # A measurement failed, so ``flags`` may be incomplete.

    @property
    def shows_damage(self) -> bool:
        return bool(self.gradients or self.buffers or self.buffers_before or self.parameters)

    def without(self, names: Container[str]) -> "Evidence":
        """Return a copy that leaves out these buffers."""
        now, before = (
            {n: k for n, k in each.items() if n not in names} for each in (self.buffers, self.buffers_before)
        )
        flags = [flag for flag in self.flags if now or flag.place != "buffer"]
        return replace(self, buffers=now, buffers_before=before, flags=flags)
