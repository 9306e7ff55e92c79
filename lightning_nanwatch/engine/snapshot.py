"""A copy in host memory of all that an update changes: weights, buffers, optimizer state and loss scale."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.capture.loop import Loop
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.capture.weights import state_holder
from lightning_nanwatch.compat.tensors import sharded_like, tree_leaves, tree_map
from lightning_nanwatch.utils.tensors import has_values, is_sharded, nonfinite_kind, write_back


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


@dataclass(frozen=True)
class _Stored:
    values: Tensor
    device: torch.device
    sharding: Callable[[Tensor], Tensor] | None

    @classmethod
    def of(cls, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        sharding = sharded_like(value) if is_sharded(value) else None
        return cls(_local(value).to("cpu", copy=True), value.device, sharding)

    @classmethod
    def load(cls, stored: Any) -> Any:
        if not isinstance(stored, cls):
            return copy.deepcopy(stored)
        values = stored.values.to(stored.device, copy=True)
        return values if stored.sharding is None else stored.sharding(values)


def _states(loop: Loop) -> list[dict[Any, Any]]:
    return list({id(each): each for each in (state_holder(o).state for o in loop.all_optimizers())}.values())


class Snapshot:
    """Taking one waits for the device."""

    def __init__(self, view: View, only_trained: bool = False) -> None:
        self._view = view
        loop = view.loop
        self.step = loop.global_step
        module = loop.model
        kept = ((name, each) for name, each in module.named_parameters() if each.requires_grad or not only_trained)
        self._parameters = {name: _Stored.of(each) for name, each in kept if has_values(each)}
        buffers = () if only_trained else module.named_buffers()
        self._buffers = {name: _Stored.of(each) for name, each in buffers if has_values(each)}
        self._states = _states(loop)
        self._optimizers = [{key: tree_map(_Stored.of, dict(each)) for key, each in s.items()} for s in self._states]
        self._scaler = view.loop.style.scaler.state_dict() if view.loop.style.scaler is not None else {}
        moments = (leaf for state in self._optimizers for leaf in tree_leaves(list(state.values())))
        self.finite = not (
            view.weights.damage()
            or (not only_trained and view.buffers.damage())
            or any(isinstance(leaf, _Stored) and nonfinite_kind(leaf.values) for leaf in moments)
        )

    @torch.no_grad()
    def restore(self) -> None:
        view = self._view
        module = view.loop.model
        for layer in module.modules() if view.loop.support.sharded else ():
            if hasattr(layer, "reshard"):
                layer.reshard()  # type: ignore[operator]  # or the values would go into gathered copies
        for name, parameter in module.named_parameters():
            if name in self._parameters:
                _local(parameter).data.copy_(self._parameters[name].values)
        for name, buffer in module.named_buffers():
            if name in self._buffers:
                write_back(_local(buffer) if is_sharded(buffer) else buffer, self._buffers[name].values)
        for state in _states(view.loop):  # an optimizer that was made since then starts afresh
            state.clear()
        for state, saved in zip(self._states, self._optimizers, strict=True):
            state.update({key: tree_map(_Stored.load, each) for key, each in saved.items()})
        if view.loop.style.scaler is not None:
            view.loop.style.scaler.load_state_dict(self._scaler)
        view.weights.forget_update()
        if self._buffers:
            view.buffers.save()
