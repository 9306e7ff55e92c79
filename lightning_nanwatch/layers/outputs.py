"""Measures the modules' outputs during a forward pass that runs anyway.

``nn.Module``'s own method is wrapped, and only for that pass. A hook would run before the user's later hooks, and
anything that is set on a module would go into its copies. The wrap is taken off before dynamo could see it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lightning_nanwatch.capture.view import Phase, View
from lightning_nanwatch.compat.autograd import is_transformed
from lightning_nanwatch.compat.dispatch import outside_function_modes
from lightning_nanwatch.compat.dynamo import before_compiling, has_compiled, never_compile, set_eval_frame
from lightning_nanwatch.compat.modules import CALL
from lightning_nanwatch.layers.blocks import plain_name
from lightning_nanwatch.layers.history import INPUT, OUTPUT, PEAK, Reading
from lightning_nanwatch.records.internal_errors import Tolerance
from lightning_nanwatch.utils.patches import room_for_frames
from lightning_nanwatch.utils.tensors import is_plain, norm_of

_MOST_MODULES = 512  # A larger model is measured only down to the depth that has this many.
_MOST_CALLS = 1024


class _Entry(NamedTuple):
    signal: str
    name: str
    divisor: float


def _first_tensor(value: object) -> Tensor | None:
    """The first floating-point tensor of a module's output. Only built-in containers are opened."""
    items: Any = dict.values(value) if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    for item in items:
        if isinstance(item, Tensor) and is_plain(item) and item.is_floating_point() and item.ndim and item.numel():
            return item
    return None


def measured_modules(model: nn.Module) -> dict[int, str]:
    """The name of each module that is measured, by its id."""
    names = {id(module): plain_name(name) for name, module in model.named_modules() if name}
    counts = Counter(name.count(".") for name in names.values())
    depth = 0
    while counts[depth + 1] and sum(counts[each] for each in range(depth + 2)) <= _MOST_MODULES:
        depth += 1
    return {key: name for key, name in names.items() if name.count(".") <= depth}


class OutputTap:
    def __init__(self, view: View, names: Mapping[int, str], measuring: Tolerance) -> None:
        self._view = view
        self._names = names
        self._measuring = measuring
        self._entries: list[_Entry] = []
        self._values: list[Tensor] = []

    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            with self._measuring:
                if not has_compiled() and len(self._entries) < _MOST_CALLS:
                    self._wrap(undo)
            return forward(*args, **kwargs)

    def _wrap(self, undo: ExitStack) -> None:
        original = getattr(nn.Module, CALL)
        is_on = True

        def measure(name: str, output: object) -> None:
            compiler = set_eval_frame(None)  # Under `Module.compile`, dynamo may be on and yet have compiled nothing.
            try:
                self._measure(name, output)
            finally:
                set_eval_frame(compiler)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not is_on or (name := self._names.get(id(module))) is None:
                return original(module, *args, **kwargs)
            if not self._entries:
                measure(INPUT, args[:1])
            output = original(module, *args, **kwargs)
            if is_on:
                measure(name, output)
            return output

        def unwrap(*_: object) -> None:
            nonlocal is_on
            is_on = False
            if getattr(nn.Module, CALL) is call:
                setattr(nn.Module, CALL, original)

        never_compile(call.__code__)
        never_compile(measure.__code__)
        undo.enter_context(room_for_frames())
        undo.enter_context(before_compiling(unwrap))
        undo.callback(unwrap)
        setattr(nn.Module, CALL, call)

    def _measure(self, name: str, output: object) -> None:
        if self._view.phase is not Phase.FORWARD or len(self._entries) >= _MOST_CALLS:
            return
        with self._measuring, outside_function_modes():
            if is_transformed() or (tensor := _first_tensor(output)) is None:
                return
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                return
            device = self._view.loop.device
            self._add(_Entry(OUTPUT, name, math.sqrt(tensor.numel())), norm_of(tensor, device))
            if tensor.dtype == torch.float16:
                peak = torch.linalg.vector_norm(tensor.detach(), math.inf)
                self._add(_Entry(PEAK, name, 1.0), peak.to(device, torch.float32, non_blocking=True))

    def _add(self, entry: _Entry, value: Tensor) -> None:
        self._values.append(value)
        self._entries.append(entry)

    def take(self) -> tuple[Tensor, list[_Entry]] | None:
        """All that has been measured since the last call, as a vector on the device and the key to it."""
        entries = self._entries
        values = self._values
        self._entries = []
        self._values = []
        return (torch.stack(values).float(), entries) if values else None


def readings(values: np.ndarray, entries: list[_Entry]) -> dict[str, Reading]:
    """Each module's largest figure, by signal. The modules are in the order in which they first returned."""
    found: dict[str, dict[str, float]] = {}
    for value, (signal, name, divisor) in zip(values.tolist(), entries, strict=True):
        sizes = found.setdefault(signal, {})
        sizes[name] = max(value / divisor, sizes.get(name, 0.0))
    return {signal: Reading(tuple(sizes), np.array(list(sizes.values()))) for signal, sizes in found.items()}
