"""The dispatch mode that every op of a replay passes through."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.compat import local_collectives
from lightning_nanwatch.compat.autograd import current_node
from lightning_nanwatch.compat.dispatch import TorchDispatchMode, default_arguments, named_arguments, written_arguments
from lightning_nanwatch.compat.tensors import storage_key, tree_leaves, tree_map
from lightning_nanwatch.replay.index_checks import check_indices
from lightning_nanwatch.utils.tensors import is_float

NARROW = (torch.float16, torch.bfloat16)
# Only the first output of these fused kernels is a result. The others are scratch, which may hold anything.
_HAS_SCRATCH = re.compile(r"attention(?!.*backward)|ctc_loss(?!.*backward)")
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
_FIRST_IS_UNREAD = {
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"),
    *("full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones", "lift_fresh"),
}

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
    draws: bool = False  # It has drawn random numbers.


def _tensors(value: object) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def _floats(value: object) -> Iterator[Tensor]:
    return filter(is_float, _tensors(value))


def _running_statistics(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """The running statistics that an op of BatchNorm writes, although its schema does not say so."""
    if name == "batch_norm_update_stats":
        return list(_floats(args[1:3]))
    is_told_to_train = len(args) > 5 and args[5] is True
    trains = "backward" not in name and ("gather_stats" in name or is_told_to_train)
    return list(_floats(args[3:5])) if "batch_norm" in name and trains else []


def _draws(op: Any, given: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = default_arguments(op) | given
    return given.get("dropout_p", given.get("dropout")) != 0


class ReplayMode(TorchDispatchMode):
    """Answers collectives locally, keeps the time limit, and shows each op to an observer.

    Args:
        widen: Turn every cast to a 16-bit float into one to float32, the user's own included.
        is_cut: Samples have been taken out of the batch.
        shared: These tensors are the model's own memory, so ``running`` puts back any that the step has written to.
    """

    def __init__(
        self, observe: Callable[[Op], None], deadline: float, widen: bool, is_cut: bool, shared: list[Tensor]
    ) -> None:
        super().__init__()
        self._observe = observe
        self._deadline = deadline
        self._widen = widen
        self._is_cut = is_cut
        self._shared: dict[int | None, list[Tensor]] = {}
        for tensor in shared:
            self._shared.setdefault(storage_key(tensor), []).append(tensor.data)
        self._undo = ExitStack()
        self._scratch: dict[int | None, Tensor] = {}
        self.saw_narrow = False
        self.saw_collective = False
        self.saw_own_generator = False
        #: An accelerator has drawn 16-bit random numbers, which its kernels lay out in another way than 32-bit ones.
        self.saw_narrow_draw = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the block in this mode, and then undo what it has written to the model's own memory."""
        _running.append(self)
        self._undo.callback(_running.pop)
        with self._undo, self:
            yield

    def _widened(self, value: Any) -> Any:
        is_frozen = isinstance(value, Tensor) and value.dtype in NARROW and storage_key(value) in self._shared
        return value.float() if is_frozen else value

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
            self.saw_own_generator = True
            self._undo.callback(generator.set_state, generator.get_state())

        given = named_arguments(func, args, kwargs)
        in_place = written_arguments(func)
        for target in _tensors([given.get(each) for each in in_place]):
            for shared in self._shared.pop(storage_key(target), ()):
                self._undo.callback(shared.copy_, shared.clone())
        if self._widen and name != "embedding":  # Frozen weights are still narrow, and are widened one op at a time.
            args = tree_map(self._widened, args)
        written = list(_floats(kwargs.get("out", args[0]))) if in_place and args else []
        written = written or _running_statistics(name, args)
        read = args[1:] if name in _FIRST_IS_UNREAD else args
        sources = [*_tensors(read), *_tensors({key: value for key, value in kwargs.items() if key != "out"})]
        sources = [each for each in sources if not (self._scratch and storage_key(each) in self._scratch)]
        inputs = [each.clone() if any(each is target for target in written) else each for each in sources]
        check_indices(func, given, self._is_cut)
        result = func(*args, **kwargs)
        result = result.float() if self._widen and name == "embedding" and result.dtype in NARROW else result
        outputs = [*_floats(result), *written]
        if _HAS_SCRATCH.search(name):
            self._scratch |= {storage_key(each): each for each in outputs[1:]}
            outputs = outputs[:1]
        draws = _draws(func, given)
        self.saw_narrow_draw |= draws and any(each.dtype in NARROW and not each.is_cpu for each in outputs)
        if name in _UNINITIALISED and result.layout == torch.strided:
            result.zero_()  # Uninitialised memory must not look like a fault.
        self.saw_narrow |= any(tensor.dtype in NARROW for tensor in outputs)
        scalars = [each for each in args if isinstance(each, (int, float)) and not isinstance(each, bool)]
        self._observe(Op(name, inputs, sources, scalars, outputs, bool(in_place), *current_node(), draws))
        return result
