"""Reads this rank's own gradients one by one as they arrive, for where they are reduced in place or early.

The tensor that receives a gradient is not always the parameter that the optimizer holds. FSDP2 gathers each shard into
a whole parameter. FSDP1 joins the parameters of each wrapped unit into one flat parameter. DeepSpeed takes each
gradient away as soon as it has been accumulated, so there it is read just before that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_nanwatch.capture.loop import Support
from lightning_nanwatch.capture.step import Norms
from lightning_nanwatch.compat.autograd import accumulation_hooks
from lightning_nanwatch.compat.fsdp import WHOLE, gradient_receivers
from lightning_nanwatch.records.internal_errors import Tolerance
from lightning_nanwatch.utils.tensors import norm_of
from lightning_nanwatch.utils.untraced import untraced


class GradientHooks:
    """``on_gradient`` is called with each tensor whose gradient has just been read."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        support: Support,
        measuring: Tolerance,
        on_gradient: Callable[[Tensor], None],
    ) -> None:
        self._model = model
        self._device = device
        self._support = support
        self._measuring = measuring
        self._on_gradient = on_gradient
        self._handles: dict[int, RemovableHandle] = {}
        # During a backward pass, this gives the part of each tensor that belongs to each parameter, by their ids.
        self._parts: dict[int, dict[int, slice]] = {}
        self._norms: dict[int, Tensor] = {}

    def is_on(self, parameter: Tensor) -> bool:
        return id(parameter) in self._handles

    def backward(self, run: Callable[[], Any], groups: list[list[Tensor]]) -> tuple[Any, list[Norms]]:
        """Run a backward pass, and return its result with the norms of each group's gradients."""
        self._norms = {}
        with self._measuring:
            receivers = gradient_receivers(self._model) if self._support.sharded else {}
            for parameter in (each for group in groups for each in group if each.requires_grad and each.is_leaf):
                receiver, part = receivers.get(id(parameter), (parameter, WHOLE))
                self._parts.setdefault(id(receiver), {})[id(parameter)] = part
                self._hook(receiver)
        try:
            result = run()
        finally:
            self._parts = {}
        with self._measuring:
            return result, list(map(self._norms_of, groups))
        return result, []

    def _norms_of(self, group: list[Tensor]) -> Norms:
        owners = list(filter(self._norms.__contains__, map(id, group)))
        norms = list(map(self._norms.__getitem__, owners))
        each = torch.stack(norms) if norms else torch.zeros(0, dtype=torch.float32, device=self._device)
        return Norms(torch.linalg.vector_norm(each), each, owners)

    def norms_by_name(self) -> dict[str, Tensor]:
        """The norm of each parameter's own gradient in the last backward pass."""
        return {name: self._norms[id(each)] for name, each in self._model.named_parameters() if id(each) in self._norms}

    def _hook(self, receiver: Any) -> None:
        handle = self._handles.get(id(receiver))
        hooks = accumulation_hooks(receiver)
        if not receiver.requires_grad:
            return
        if not self._support.sees_gradients:
            self._handles[id(receiver)] = handle or receiver.register_hook(untraced(partial(self._read, receiver)))
        elif handle is None or not hooks or next(reversed(hooks)) != handle.id:
            # Our hook comes after the user's, so that it reads the gradient that goes into the all-reduce.
            if handle is not None:
                handle.remove()
            hook = untraced(lambda tensor: self._read(tensor, tensor.grad))
            self._handles[id(receiver)] = receiver.register_post_accumulate_grad_hook(hook)

    def _read(self, receiver: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and id(receiver) in self._parts:
            with self._measuring:
                for owner, part in self._parts[id(receiver)].items():
                    self._norms[owner] = norm_of(gradient if part is WHOLE else gradient[part], self._device)
                self._on_gradient(receiver)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
