"""Reads how many steps a scheduler was planned for, without stepping it."""

import dis
import math
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

_ATTRIBUTES = (
    "total_steps",
    "T_max",
    "total_iters",
    "t_initial",
    "T_0",
    "num_training_steps",
    "max_steps",
    "max_iters",
)
_PURE = {"abs", "min", "max", "pow", "round", "len", "sum", "divmod", "isinstance", "getattr", "hasattr", "dict.get"}
_PURE |= {"issubclass", "array", "asarray", "interp", "where"}  # The last four are NumPy's.
_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}


class Length(NamedTuple):
    steps: int
    spans_the_run: bool  # It is a decay. A warm-up or a cycle may well be shorter than the run.


def lengths_of(scheduler: Any, horizon: int) -> list[Length]:
    """The lengths that the scheduler may have been given. A function is followed for ``horizon`` steps."""
    if inner := getattr(scheduler, "_schedulers", None):
        if not (milestones := getattr(scheduler, "_milestones", None)):
            return [length for each in inner for length in lengths_of(each, horizon)]
        last = lengths_of(inner[-1], horizon) or [Length(0, False)]
        return [Length(milestones[-1] + each.steps, each.spans_the_run) for each in last] + last
    if functions := getattr(scheduler, "lr_lambdas", None):
        return _probe(functions[0], horizon) if "Multiplicative" not in type(scheduler).__name__ else []
    for name in _ATTRIBUTES:
        if isinstance(steps := getattr(scheduler, name, None), (int, float)) and 0 < steps < math.inf:
            rises = getattr(scheduler, "end_factor", 0) > getattr(scheduler, "start_factor", 1)
            return [Length(int(steps), not (rises or name == "T_0" or hasattr(scheduler, "factor")))]
    return []


class _SideEffect(BaseException):
    """Ends a probe just before the function would change something."""


@lru_cache(maxsize=256)
def _writes(code: Any) -> bool:
    return any(each.opname in _WRITES for each in dis.get_instructions(code))


def _refuse_side_effects(frame: FrameType, event: str, function: Any) -> None:
    if event == "call" and _writes(frame.f_code):
        raise _SideEffect
    if event == "c_call" and frame.f_code is not _value.__code__:
        is_maths = getattr(function, "__module__", None) in ("math", "_bisect")
        if not (is_maths or function.__qualname__ in _PURE):
            raise _SideEffect


def _value(function: Callable[[int], float], step: int) -> float:
    """Call the function, with every call that it makes checked beforehand. Past the end of a table it gives 0."""
    sys.setprofile(_refuse_side_effects)
    try:
        return float(function(step))
    except IndexError:
        return 0.0
    finally:
        sys.setprofile(None)


def _probe(function: Callable[[int], float], horizon: int) -> list[Length]:
    """Find where the function's decay ends or, if it only rises, where its warm-up does."""
    if sys.getprofile() is not None:  # The user's profiler must stay in place.
        return []
    steps = np.unique(np.geomspace(1, horizon + 2, 600).round().astype(int) - 1).tolist()
    try:
        values = [max(_value(function, step), 0.0) for step in steps]
        peak = next((at for at in range(len(steps) - 1) if values[at] > values[at + 1]), None)
        if peak is None:
            top = values.index(values[-1])
            return [Length(steps[top], False)] if 0 < top < len(steps) - 1 else []
        end = next((at for at in range(peak + 1, len(steps) - 1) if values[at + 1] >= values[at]), None)
        if end is None or end - peak < 4:  # It decays for ever, or drops in stairs.
            return []
        nearby = np.unique(np.linspace(steps[end - 1], steps[end + 1], 200).astype(int)).tolist()
        last = min(nearby, key=lambda step: max(_value(function, step), 0.0))
    except (_SideEffect, Exception):
        return []
    restarts = values[end + 1] - values[end] > 0.3 * (values[peak] - values[end])
    return [Length(last, not restarts)]
