"""Joins the ranks' samples in a script that has no ``DataLoader``, where they first meet the model or its output.

The script's own tensor gets the joined values, so that its later use of that tensor's length is right too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.adapters.pytorch.data import plain_tensors
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.parity.probe.trace import CannotCompare, Folder, Trace
from lightning_nanwatch.utils.batches import batch_size


class LentInputs:
    """``on_batch`` gets the sizes of a batch's shares."""

    def __init__(self, order: Order, trace: Trace, ranks: int, on_batch: Callable[[list[int]], None]) -> None:
        self.is_open = False  # The model has been called for a backward pass that is still to come.
        self._order = order
        self._trace = trace
        self._ranks = ranks
        self._on_batch = on_batch
        self._seen: list[Tensor] = []
        self._kept: list[Tensor | None] = []  # A tensor that has no row for each sample is None.
        self._theirs: list[list[Tensor | None]] = []
        self._is_natural: bool | None = None  # One rank reads the ranks' samples by itself.
        self._is_full_size = False

    def meet(self, inputs: Any, is_of_module: bool) -> None:
        """These are the arguments of an outermost module, or of an op of the script's own."""
        tensors = [each for each in plain_tensors(inputs) if each.ndim]
        computed = [each for each in tensors if each.grad_fn is not None]
        fresh = [each for each in tensors if each.grad_fn is None and not isinstance(each, torch.nn.Parameter)]
        if not fresh or not (computed or is_of_module):
            return
        if not self.is_open:
            self._open()
        rows = len(computed[0]) if computed else batch_size(inputs[0] or inputs[1]) or len(fresh[0])
        self._trace.batch_size = self._trace.batch_size or rows
        for tensor in fresh:
            if not any(tensor is each for each in self._seen):
                self._seen.append(tensor)
                if self._theirs:
                    self._lend(tensor, len(self._seen) - 1, is_of_model=not computed)
                else:
                    self._kept.append(tensor.detach().to("cpu", copy=True) if len(tensor) == rows else None)
                    self._on_batch([rows])

    def _open(self) -> None:
        self.is_open = True
        number = len(self._trace.losses)
        if self._order.role is Role.ONE:
            count = self._order.shares_per_batch or self._ranks
            places = [divmod(each, self._ranks) for each in range(number * count, (number + 1) * count)]
        else:
            places = [(number, self._trace.rank)] * (self._order.role is Role.EVEN)
        source = Folder(self._order.source or "")
        if all(source.has("inputs", *each) for each in places):
            self._theirs = [source.load("inputs", *each) for each in places]

    def _lend(self, tensor: Tensor, at: int, is_of_model: bool) -> None:
        back = at - len(self._theirs[0])  # Counting from the end allows for a trial call on rank 0.
        parts = [part for each in self._theirs if -len(each) <= back < 0 and (part := each[back]) is not None]
        if len(parts) < len(self._theirs):
            return
        if len({each.shape[1:] for each in parts}) > 1:
            raise CannotCompare("the ranks' inputs have shapes that cannot be joined, and come from no DataLoader")
        whole = torch.cat(parts).to(tensor.device)
        if is_of_model:
            self._on_batch([len(each) for each in parts])
        if self._is_natural is None:
            self._is_full_size = whole.shape == tensor.shape
            self._is_natural = self._is_full_size and len(parts) > 1 and _has_same_rows(whole, tensor)
        if not self._is_natural and (is_of_model or self._is_full_size or whole.shape != tensor.shape):
            tensor.data = whole

    def close(self) -> None:
        """The backward pass begins."""
        if self.is_open and self._order.role is Role.RANKS:
            Folder(self._order.folder).save(self._kept, "inputs", len(self._trace.losses), self._trace.rank)
        self.is_open = False
        self._seen, self._kept, self._theirs = [], [], []
        self._is_natural = None


def _has_same_rows(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(each.detach().double().flatten().sort().values for each in (first, second)))
