"""The dispatch mode that every op of a replay passes through."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_nanwatch.replay import local_collectives
from lightning_nanwatch.utils.tensors import is_float

NARROW = (torch.float16, torch.bfloat16)
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_ONLY_SHAPE = {"full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones"}


class OutOfTime(BaseException):
    """Ends a rerun at its deadline. It is not an ``Exception``, so that the user's step cannot swallow it."""


@dataclass(frozen=True)
class Op:
    """One op that has run. ``inputs`` are as they were before it; ``sources`` are the same tensors as they are now."""

    name: str
    inputs: list[Tensor]
    sources: list[Tensor]
    scalars: list[float]
    outputs: list[Tensor]
    in_place: bool
    node: int  # This links a backward op to the forward op that it differentiates.
    backward_of: str | None


class Observer(Protocol):
    def observe(self, op: Op) -> None: ...


def storage_key(tensor: Tensor) -> int | None:
    """A key that a tensor shares with its views, or None for a layout without plain storage."""
    if tensor.is_sparse:
        tensor = tensor._values()
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided and not tensor.is_nested else None


def _tensors(value: object) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def _floats(value: object) -> Iterator[Tensor]:
    return filter(is_float, _tensors(value))


class ReplayMode(TorchDispatchMode):
    """Answers collectives locally, keeps the time limit, and shows each op to an observer.

    Args:
        widen: Turn every cast to a 16-bit float into one to float32, the user's own included.
    """

    def __init__(self, observer: Observer, deadline: float, widen: bool) -> None:
        super().__init__()
        self._observer, self._deadline, self._widen = observer, deadline, widen
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self.saw_narrow = self.saw_collective = False

    @property
    def saw_own_generator(self) -> bool:
        return bool(self._generators)

    def rewind_generators(self) -> None:
        for generator, state in self._generators.values():
            generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if time.monotonic() > self._deadline:
            raise OutOfTime
        if local_collectives.is_collective(func):
            self.saw_collective = True
            with self:
                return local_collectives.answer(func, args)
        name = func.overloadpacket.__name__
        if func.is_view and name != "lift_fresh":
            return func(*args, **kwargs)
        if self._widen and kwargs.get("dtype") in NARROW:
            kwargs["dtype"] = torch.float32
        if (generator := kwargs.get("generator")) is not None:
            self._generators.setdefault(generator._cdata, (generator, generator.get_state()))

        in_place = func._schema.is_mutable
        written = list(_floats(kwargs.get("out", args[0]))) if in_place and args else []
        if "batch_norm" in name and "backward" not in name and len(args) > 5 and args[5] is True:
            written = list(_floats(args[3:5]))  # The schema omits that the running statistics are written.
        read = args[1:] if name in _OVERWRITES | _ONLY_SHAPE else () if name == "lift_fresh" else args
        sources = [*_tensors(read), *_tensors({key: value for key, value in kwargs.items() if key != "out"})]
        inputs = [each.clone() if any(each is target for target in written) else each for each in sources]
        result = func(*args, **kwargs)
        outputs = [*_floats(result), *written]
        if name in _UNINITIALISED and result.layout == torch.strided:
            result.zero_()  # Uninitialised memory must not look like a fault.
        self.saw_narrow |= any(tensor.dtype in NARROW for tensor in outputs)
        node: Any = None if torch.is_grad_enabled() else torch._C._current_autograd_node()
        number = node._sequence_nr() if node is not None else torch._C._autograd._get_sequence_nr() - 1
        scalars = [each for each in args if isinstance(each, (int, float)) and not isinstance(each, bool)]
        self._observer.observe(Op(name, inputs, sources, scalars, outputs, in_place, number, node and node.name()))
        return result
