"""Notes each call of a model that may lead to a backward pass, so that it can be found in that pass and rerun."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.adapters.pytorch.setup import autocast_now
from lightning_nanwatch.adapters.pytorch.targets import Target
from lightning_nanwatch.compat.autograd import next_node_number, number_of
from lightning_nanwatch.compat.tensors import version_of
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.utils.batches import UnreadableBatchError, map_tensors, tensors_of
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import dense, has_values

_MOST_MEASURED = 8  # A call's further outputs are not checked for NaN.


class Upstream:
    """The nodes that made a call's inputs. The graph of its outputs holds this, so that it is freed with that graph."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []


@dataclass(eq=False)
class Call:
    """It holds no part of autograd's graph."""

    module: Callable[[], nn.Module | None]
    target: Target
    line: tuple[str, int] | None
    random: RandomState
    autocast: str | None
    is_through_ddp: bool
    #: The arguments, by position or by name. This is None if they cannot be read.
    inputs: dict[int | str, Any] | None = None
    versions: list[tuple[Tensor, int]] = field(default_factory=list)
    nodes: range = range(0)  # These are the numbers of the nodes that it has made.
    outputs: dict[tuple[int, int], str] = field(default_factory=dict)  # Each output's edge in the graph has its path.
    peaks: list[Tensor] = field(default_factory=list)  # The largest value of each output shows a NaN or an Inf.
    upstream: Callable[[], Upstream | None] = lambda: None
    expects_backward: bool = False  # It was made in training mode, and DDP will average its gradients.
    is_left_out: bool = False  # The script has gone on to another batch, with no backward pass so far.

    @classmethod
    def begin(
        cls, module: nn.Module, target: Target, device: torch.device, random: RandomState, is_through_ddp: bool
    ) -> "Call":
        return cls(weakref.ref(module), target, calling_line(), random, autocast_now(device), is_through_ddp)

    def note_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Upstream:
        upstream = Upstream()

        def keep(_: str, tensor: Tensor) -> Tensor:
            if not tensor.is_inference():
                self.versions.append((tensor.detach(), version_of(tensor)))
            if tensor.grad_fn is None:
                return tensor
            upstream.nodes.append((tensor.grad_fn, tensor.output_nr))
            return tensor.detach().requires_grad_()

        with suppress(UnreadableBatchError):
            self.inputs = map_tensors({**dict(enumerate(args)), **kwargs}, keep, skims=True)
        self.nodes = range(next_node_number(), 0)
        return upstream

    def note_outputs(self, output: object, upstream: Upstream) -> None:
        self.nodes = range(self.nodes.start, next_node_number())
        self.upstream = weakref.ref(upstream)
        with suppress(UnreadableBatchError):
            for path, tensor in tensors_of(output, skims=True):
                node: Any = tensor.grad_fn
                if node is not None and number_of(node) in self.nodes:
                    node.metadata[Upstream] = upstream
                    self.outputs[number_of(node), tensor.output_nr] = path
                    self._measure(tensor)

    def _measure(self, output: Tensor) -> None:
        is_measurable = output.is_floating_point() and has_values(output) and len(self.peaks) < _MOST_MEASURED
        if is_measurable and (values := dense(output)).numel():
            self.peaks.append(values.amax())

    def has_failed(self) -> bool:
        """Whether an output holds NaN or +Inf. A mask's -Inf does not count. This waits for the device."""
        return any(not each < torch.inf for each in self.peaks)
