"""Notices weights that change without ``optimizer.step``. The pack cannot hold back such an update."""

import torch
from torch import Tensor, nn

from lightning_nanwatch.utils.tensors import each_norm, has_values


class UnseenUpdates:
    """Compares the weights' norms after batches 1, 2, 4, 8 and so on, until an optimizer step is seen."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._batches = 0
        self._changes = 0
        self._norms: Tensor | None = None

    def after_batch(self) -> bool:
        """Return whether the weights are being updated. Call this after each batch until an optimizer has stepped."""
        self._batches += 1
        if self._changes < 2 and self._batches.bit_count() == 1:
            learning = [each for each in self._module.parameters() if each.requires_grad and has_values(each)]
            norms = each_norm(learning, self._device)[0].cpu()
            # Code that clamps or normalises weights changes only some of them, or changes them only once.
            if self._norms is not None and norms.shape == self._norms.shape:
                self._changes += 2 * int((norms != self._norms).sum()) > len(norms)
            self._norms = norms
        return self._changes >= 2
