"""Noticing weights that are updated with no ``optimizer.step``, which is the one thing that the pack can hold back."""

import torch
from torch import Tensor, nn

from lightning_nanwatch.utils.tensors import has_values, total_norm


class UnseenUpdates:
    """It looks only until the first optimizer step is seen, and at ever longer intervals."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._batches = self._changes = 0
        self._norms: Tensor | None = None

    def after_batch(self) -> bool:
        """Call it after each batch until an optimizer has stepped. Returns whether the weights move all the same."""
        self._batches += 1
        if self._changes < 2 and self._batches.bit_count() == 1:
            learning = [each for each in self._module.parameters() if each.requires_grad and has_values(each)]
            norms = torch.tensor([float(total_norm([each], self._device)) for each in learning], device="cpu")
            # Code that clamps or normalises weights changes only some of them, or changes them only once.
            if self._norms is not None and norms.shape == self._norms.shape:
                self._changes += 2 * int((norms != self._norms).sum()) > len(norms)
            self._norms = norms
        return self._changes >= 2
