"""What one backward pass shows on this rank."""

from collections.abc import Callable

from torch import Tensor

from lightning_nanwatch.capture.step import Step


class BackwardPass:
    """The gradient tap calls ``begun`` and ``computed`` from inside the pass.

    Args:
        spreads: The pass is meant to average the gradients over the ranks.
        count: Returns how many collectives this rank has begun in DDP's process group, or 0 if that is not known.
    """

    def __init__(self, step: Step, spreads: bool, count: Callable[[], int]) -> None:
        self._step, self.spreads, self._count = step, spreads, count
        self._before = self._after = 0
        self.buffer_norm: Tensor | None = None

    def begun(self) -> None:
        self._before = self._count()

    def computed(self) -> None:
        self._after = self._count()

    @property
    def collectives(self) -> int:
        """How many collectives the pass has launched."""
        return self._after - self._before

    @property
    def has_averaged(self) -> bool:
        """A pass that reaches none of DDP's parameters makes no all-reduce, and one rank may make it alone."""
        return self.spreads and (self.collectives > 0 or self._after == self._before == 0)

    def note(self, norms: list[Tensor]) -> None:
        """Record in the step the norm of this rank's own gradients for each optimizer."""
        self._step.local_norms = norms
        for index, norm in enumerate(norms):
            self._step.mark("backward", norm, index, spreads=self.spreads)
