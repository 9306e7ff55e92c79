"""A large buffer is copied and read only in the steps that write it, so that a table or a mask costs nothing.

A tensor's version shows most writes. One through ``.data``, NumPy, a custom kernel or DDP's broadcast does not show,
and an inference tensor has no version. So the buffer is compared with its copy now and then, and is treated as written
in every step if it has ever differed.
"""

import torch
from torch import Tensor

from lightning_nanwatch.compat.tensors import version_of

LARGE = 1 << 16  # A buffer is large from this many values on.
_COMPARED_EVERY = 64  # Before this step, it is compared at each power of two.


def _marks_of(tensor: Tensor) -> tuple[int, int, int]:
    return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else version_of(tensor)


class LargeBuffer:
    def __init__(self, tensor: Tensor) -> None:
        self.copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self.is_copy_new = True
        self._marks: tuple[int, int, int] | None = None
        self._shows_writes: bool | None = None  # This is not known before the first comparison.
        self._saves = 0

    def fits(self, tensor: Tensor) -> bool:
        return (self.copy.shape, self.copy.dtype, self.copy.device) == (tensor.shape, tensor.dtype, tensor.device)

    def _looks_unchanged(self, tensor: Tensor) -> bool:
        return _marks_of(tensor) == self._marks

    def is_written(self, tensor: Tensor) -> bool:
        """Whether it may differ from its copy."""
        return not (self._shows_writes and self._looks_unchanged(tensor))

    def save(self, tensor: Tensor) -> None:
        self._saves += 1
        self.is_copy_new = self.is_written(tensor)
        if self.is_copy_new:
            self.copy.copy_(tensor)
        self._marks = _marks_of(tensor)

    def compare(self, tensor: Tensor) -> Tensor | None:
        """If a comparison is due, return whether it has a hidden write, without waiting for the device."""
        is_due = self._saves % _COMPARED_EVERY == 0 or _COMPARED_EVERY % self._saves == 0 or self._shows_writes is None
        if not is_due or self._shows_writes is False or not self._looks_unchanged(tensor):
            return None
        return self.copy.ne(tensor).any()

    def note_comparison(self, has_differed: bool) -> None:
        self._shows_writes = not has_differed
