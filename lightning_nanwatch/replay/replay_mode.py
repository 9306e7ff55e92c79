"""The dispatch mode that every op of a replay passes through."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_nanwatch.replay import local_collectives
from lightning_nanwatch.replay.index_checks import check_indices
from lightning_nanwatch.utils.tensors import is_float

NARROW = (torch.float16, torch.bfloat16)
# Only the first output of these fused kernels is a result. The others are scratch, which may hold anything.
_HAS_SCRATCH = re.compile(r"attention(?!.*backward)|ctc_loss(?!.*backward)")
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_ONLY_SHAPE = {"full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones"}


_running: list["ReplayMode"] = []


def is_rerunning() -> bool:
    return bool(_running)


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


def _running_statistics(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """The running statistics that an op of BatchNorm writes, although its schema does not say so."""
    if name == "batch_norm_update_stats":
        return list(_floats(args[1:3]))
    trains = "backward" not in name and ("gather_stats" in name or (len(args) > 5 and args[5] is True))
    return list(_floats(args[3:5])) if "batch_norm" in name and trains else []


def _draws(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {each.name: each.default_value for each in op._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return given.get("dropout_p", given.get("dropout")) != 0


class ReplayMode(TorchDispatchMode):
    """Answers collectives locally, keeps the time limit, and shows each op to an observer.

    Args:
        widen: Turn every cast to a 16-bit float into one to float32, the user's own included.
        is_cut: Samples have been taken out of the batch.
        shared: These tensors are the model's own memory, so ``running`` puts back any that the step has written to.
    """

    def __init__(self, observer: Observer, deadline: float, widen: bool, is_cut: bool, shared: list[Tensor]) -> None:
        super().__init__()
        self._observer, self._deadline, self._widen = observer, deadline, widen
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._is_cut = is_cut
        self._shared: dict[int | None, list[Tensor]] = {}
        for tensor in shared:
            self._shared.setdefault(storage_key(tensor), []).append(tensor.data)
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._scratch: dict[int | None, Tensor] = {}
        self.saw_narrow = self.saw_collective = False
        #: An accelerator has drawn 16-bit random numbers, which its kernels lay out in another way than 32-bit ones.
        self.saw_narrow_draw = False

    @property
    def saw_own_generator(self) -> bool:
        return bool(self._generators)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the block in this mode, and then undo what it has written to the model's own memory."""
        _running.append(self)
        try:
            with self:
                yield
        finally:
            _running.pop()
            self._undo()

    def _undo(self) -> None:
        for tensor, values in self._overwritten:
            tensor.copy_(values)
        for generator, state in self._generators.values():
            generator.set_state(state)

    def _save_shared(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        declared = op._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        targets = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for target in _tensors(targets):
            self._overwritten += [(each, each.clone()) for each in self._shared.pop(storage_key(target), ())]

    def _widened(self, name: str, tensor: Tensor) -> Tensor:
        is_frozen = tensor.dtype in NARROW and storage_key(tensor) in self._shared
        return tensor.float() if is_frozen and name != "embedding" else tensor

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

        if in_place := func._schema.is_mutable:
            self._save_shared(func, args, kwargs)
        if self._widen:  # Frozen weights are still narrow, and are widened one op at a time.
            args = tree_map_only(Tensor, partial(self._widened, name), args)
        written = list(_floats(kwargs.get("out", args[0]))) if in_place and args else []
        written = written or _running_statistics(name, args)
        read = args[1:] if name in _OVERWRITES | _ONLY_SHAPE else () if name == "lift_fresh" else args
        sources = [*_tensors(read), *_tensors({key: value for key, value in kwargs.items() if key != "out"})]
        sources = [each for each in sources if not (self._scratch and storage_key(each) in self._scratch)]
        inputs = [each.clone() if any(each is target for target in written) else each for each in sources]
        check_indices(func, args, kwargs, self._is_cut)
        result = func(*args, **kwargs)
        result = result.float() if self._widen and name == "embedding" and result.dtype in NARROW else result
        outputs = [*_floats(result), *written]
        if _HAS_SCRATCH.search(name):
            self._scratch |= {storage_key(each): each for each in outputs[1:]}
            outputs = outputs[:1]
        if any(each.dtype in NARROW and not each.is_cpu for each in outputs):
            self.saw_narrow_draw |= _draws(func, args, kwargs)
        if name in _UNINITIALISED and result.layout == torch.strided:
            result.zero_()  # Uninitialised memory must not look like a fault.
        self.saw_narrow |= any(tensor.dtype in NARROW for tensor in outputs)
        node: Any = None if torch.is_grad_enabled() else torch._C._current_autograd_node()
        number = node._sequence_nr() if node is not None else torch._C._autograd._get_sequence_nr() - 1
        scalars = [each for each in args if isinstance(each, (int, float)) and not isinstance(each, bool)]
        self._observer.observe(Op(name, inputs, sources, scalars, outputs, in_place, number, node and node.name()))
        return result
