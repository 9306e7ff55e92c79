"""Names the script's tensors, and gives a later run the first one's weights and buffers after every update.

Without that, rounding errors would grow from step to step, and one difference would spread to all that follow it.
"""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.adapters.pytorch.models import largest_holder, layers_of_wrapping
from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.parity.probe.trace import CannotCompare, Change, Folder, Trace
from lightning_nanwatch.utils.tensors import has_values, is_sharded

_MOST_VALUES = 1 << 18  # Of a larger tensor, evenly spaced values are compared.


def whole(tensor: Tensor) -> Tensor:
    """This is collective for a sharded tensor."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor.to_dense()  # type: ignore[attr-defined]


def sample(tensor: Tensor) -> Tensor:
    """A copy of some of a whole tensor's values, which is scaled to have about the norm of them all."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    stride = len(values) // _MOST_VALUES | 1
    return values[::stride].to("cpu", torch.float64) * math.sqrt(stride)


class Weights:
    def __init__(self, order: Order, trace: Trace) -> None:
        self.layers: dict[nn.Module, str] = {}
        self._order = order
        self._trace = trace
        self._models: dict[str, nn.Module] = {}
        self._loose: dict[str, Tensor] = {}  # An optimizer trains these, and they belong to no module.
        self._before: dict[str, Tensor] = {}

    def named(self) -> dict[str, Tensor]:
        found = [
            (f"{prefix}.{name}".removeprefix("."), tensor)
            for prefix, model in self._models.items()
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        ]
        once = {id(tensor): (name, tensor) for name, tensor in reversed([*found, *self._loose.items()])}
        return {name: tensor for name, tensor in reversed(once.values()) if has_values(tensor)}

    @property
    def size(self) -> int:
        """About this many bytes are saved after each update."""
        return sum(each.numel() * each.element_size() for each in self.named().values() if each.requires_grad)

    def adopt_trained(self, optimizer: Optimizer) -> list[nn.Module]:
        """Find what an optimizer trains, and return the models that are new."""
        models = []
        while unknown := self._unknown(parameters_of(optimizer)):
            model = largest_holder(set(map(id, unknown)))
            if model is None or model in self.layers:
                self._loose |= {f"parameter_{len(self._loose) + at}": each for at, each in enumerate(unknown)}
                self._lend_new(f"loose{len(self._loose)}")
                break
            models += self.adopt(model)
        return models

    def _unknown(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        known = set(map(id, self.named().values()))
        return [each for each in parameters if id(each) not in known and has_values(each)]

    def adopt(self, module: nn.Module) -> list[nn.Module]:
        """Return the model that this module is or wraps, if that is new."""
        model = layers_of_wrapping(module)[-1]
        if model in self.layers or next(chain(model.parameters(), model.buffers()), None) is None:
            return []
        kind = type(model).__name__.removeprefix("FSDP")
        names = ["", kind, *(f"{kind}_{number + 2}" for number in range(len(self._models)))]
        prefix = next(each for each in names if each not in self._models)
        self._models[prefix] = model
        self.layers = {layer: name for name, layer in model.named_modules(prefix=prefix)} | self.layers
        self._lend_new(f"model{prefix}")
        return [model]

    def _lend_new(self, tag: str) -> None:
        tensors = {name: each for name, each in self.named().items() if name not in self._before}
        self._exchange(tensors, {name: whole(each) for name, each in tensors.items()}, tag)

    def after_update(self, optimizer: Optimizer) -> tuple[dict[str, Change], dict[str, Change]]:
        """Return how this optimizer's parameters have changed, and how all other tensors have."""
        own = set(map(id, parameters_of(optimizer)))
        tensors = self.named()
        changes: dict[bool, dict[str, Change]] = {True: {}, False: {}}
        values = {}
        for name, tensor in tensors.items():
            now = sample(value := whole(tensor))
            before = self._before.get(name)
            is_comparable = before is not None and before.shape == now.shape
            if before is not None and is_comparable and not torch.equal(before, now):
                precision = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
                by = (now - before).nan_to_num(0, 0, 0).float()
                changes[id(tensor) in own][name] = Change(by, precision * float(now.nan_to_num(0, 0, 0).norm()))
            if id(tensor) in own or name in changes[False] or not is_comparable:
                values[name] = value.cpu()
        self._exchange(tensors, values, f"update{self._trace.updates}")
        return changes[True], changes[False]

    def _exchange(self, tensors: dict[str, Tensor], values: dict[str, Tensor], tag: str) -> None:
        """``values`` are those of the tensors that are new or have changed."""
        source = Folder(self._order.source or "")
        if self._order.role is Role.RANKS and self._trace.rank == 0:
            Folder(self._order.folder).save({name: each.to("cpu", copy=True) for name, each in values.items()}, tag)
        elif self._order.role in (Role.ONE, Role.EVEN) and source.has(tag):
            theirs = source.load(tag)
            for name, tensor in tensors.items():
                if name in theirs and theirs[name].shape == tensor.shape:
                    _write(tensor, theirs[name])
                    values[name] = theirs[name]
                elif isinstance(tensor, nn.Parameter) and name not in self._before:
                    raise CannotCompare(
                        f"the model on one rank is another one, since the ranks have no {name} of its shape"
                    )
        self._before |= {name: sample(each) for name, each in values.items()}


def _write(tensor: Tensor, values: Tensor) -> None:
    """The version counter is left alone, since a graph that is still needed may hold the tensor."""
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        sharded: Any = tensor
        own = distribute_tensor(values, sharded.device_mesh, sharded.placements, src_data_rank=None)
        sharded.detach().to_local().copy_(own.to_local())
    elif tensor.layout == torch.strided and 0 not in tensor.stride():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)
