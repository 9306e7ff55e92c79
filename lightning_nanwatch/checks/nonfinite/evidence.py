"""What one rank finds when it looks closely at a step whose flags were raised."""

from collections.abc import Container
from dataclasses import dataclass, field, replace

from lightning_nanwatch.capture.step import Flag


@dataclass(frozen=True)
class Evidence:
    """Tensors are given as ``{name: "NaN" or "Inf"}``, and only those that are not finite."""

    flags: list[Flag] = field(default_factory=list)
    batch_indices: list[int] = field(default_factory=list)  # the batch_idx of each micro-batch
    inputs: list[dict[str, str]] = field(default_factory=list)  # for each micro-batch, by path
    loss: str | None = None
    gradients: dict[str, str] = field(default_factory=dict)  # as the optimizer would get them
    reduced_finite: bool = False  # known to have been so straight after the all-reduce, or there was none
    buffers: dict[str, str] = field(default_factory=dict)
    buffers_before: dict[str, str] = field(default_factory=dict)
    #: Buffers that turned non-finite outside the training step. They are no damage unless a step fails on them.
    buffers_outside: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    broken_by_update: tuple[int, int, int] | None = None  # that update's step, epoch and batch_idx
    unmeasured: bool = False  # a measurement failed, so ``flags`` may be incomplete

    @property
    def shows_damage(self) -> bool:
        return bool(self.gradients or self.buffers or self.buffers_before or self.parameters)

    def without(self, names: Container[str]) -> "Evidence":
        """The same, with these buffers left out."""
        now, before = (
            {n: k for n, k in each.items() if n not in names} for each in (self.buffers, self.buffers_before)
        )
        flags = [flag for flag in self.flags if now or flag.place != "buffer"]
        return replace(self, buffers=now, buffers_before=before, flags=flags)


@dataclass(frozen=True)
class EvaluationFault:
    """A non-finite output or logged value. ``batch_idx`` is None for a value logged after the last batch."""

    key: str
    batch_idx: int | None
    dataloader_idx: int
    count: int = 1
