"""A sketch is a small linear projection of the gradients. One is taken before DDP's all-reduce and one after it."""

import torch
from torch import Tensor

from lightning_nanwatch.compat.tensors import version_of, wide_dtype
from lightning_nanwatch.utils.tensors import total_norm

LENGTH = 1021  # This is a prime, so that no layer's shape lines up with it.
PROJECTIONS = 4


def _fold(gradient: Tensor) -> Tensor:
    flat = (torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient).reshape(-1)
    whole = len(flat) // LENGTH * LENGTH
    folded = flat[:whole].view(-1, LENGTH).sum(0, dtype=torch.float32)
    folded[: len(flat) - whole] += flat[whole:]
    return folded


class Sketch:
    """The sketches of one backward pass. Nothing here waits for the device.

    Args:
        is_probe: There is only one small parameter, and its sketch is a copy of its gradient. That is cheap enough
            for every step.
    """

    def __init__(self, parameters: list[Tensor], device: torch.device, is_probe: bool = False) -> None:
        self.parameters = parameters
        self._device = device
        self.is_probe = is_probe
        self._own: dict[int, Tensor] = {}
        self._wanted = set(map(id, parameters))
        self._versions: list[tuple[Tensor, int]] = []
        #: Whether something other than DDP wrote to a gradient between the two readings.
        self.overwritten = False
        self.local: Tensor | None = None
        self.reduced: Tensor | None = None
        #: This is the norm of the parts that were added up for ``local``, in which they may have cancelled.
        self.size: Tensor | None = None

    def note(self, parameter: Tensor) -> None:
        """Record this rank's own gradient of one parameter, replacing any earlier record of it."""
        if id(parameter) in self._wanted and (gradient := parameter.grad) is not None and not gradient.is_sparse:
            values = gradient.detach()
            is_kept_whole = self.is_probe or values.numel() <= LENGTH
            self._own[id(parameter)] = values.clone() if is_kept_whole else _fold(values)

    def note_all(self, count_writes: bool = False) -> None:
        for parameter in self.parameters:
            self.note(parameter)
            if count_writes and parameter.grad is not None:
                self._versions.append((parameter.grad, version_of(parameter.grad)))

    def _total(self) -> Tensor:
        """The projection is linear, so gradients of one shape are added up before they are folded."""
        own = list(self._own.values())
        self._own = {}
        if self.is_probe and own:
            return own[0]
        alike: dict[object, list[Tensor]] = {}
        for each in own:
            alike.setdefault((each.shape, each.dtype, each.device), []).append(each)
        total = torch.zeros(LENGTH, dtype=torch.float32, device=self._device)
        for group in alike.values():
            total += _fold(torch.stack(group).sum(0, dtype=wide_dtype(group[0].dtype))).to(self._device)
        return total

    def finish(self) -> None:
        """Complete the ``local`` and ``reduced`` sketches. Call this once DDP has written the means back."""
        versions = self._versions
        self._versions = []
        self.overwritten = any(version_of(gradient) > version + 1 for gradient, version in versions)
        self.size = None if self.is_probe else total_norm(list(self._own.values()), self._device)
        self.local = self._total()
        self.note_all()
        self.reduced = self._total()


def signs(device: torch.device) -> Tensor:
    """Fixed directions that turn a sketch into a few numbers for the table."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (PROJECTIONS, LENGTH), generator=generator, device="cpu").mul(2).sub(1).float().to(device)
