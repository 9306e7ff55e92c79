"""Reads how many steps a scheduler says it was planned for. None of its code is run."""

import inspect
import math
import re
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from lightning_nanwatch.compat.optimizers import parts_of_schedule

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
_STEPS = "(steps?|iters?|iterations|updates)"
_WHOLE_RUN = re.compile(rf"(num_|n_)?(total|max|train|training)(_train|_training)?(_{_STEPS})?|t_max|t_total", re.I)
_SOME_LENGTH = re.compile(rf"(num_|n_|lr_)?(decay_)?{_STEPS}", re.I)  # A decay may end at a floor before the run does.


class Length(NamedTuple):
    steps: int
    spans_the_run: bool  # A warm-up, a cycle or a decay to a floor may well be shorter than the run.


def lengths_of(scheduler: Any) -> list[Length]:
    """The lengths that the scheduler may have been given."""
    stated = vars(scheduler)
    inner, milestones = parts_of_schedule(scheduler)
    if inner:
        if not milestones:
            return [length for each in inner for length in lengths_of(each)]
        last = lengths_of(inner[-1]) or [Length(0, False)]
        return [Length(milestones[-1] + each.steps, each.spans_the_run) for each in last] + last
    if functions := stated.get("lr_lambdas"):
        return _given_to(functions[0])
    for name in _ATTRIBUTES:
        if _is_length(stated.get(name)):
            may_be_shorter = name == "T_0" or "factor" in stated or stated.get("end_factor", 0) > 0
            return [Length(int(stated[name]), not may_be_shorter)]
    return []


def _is_length(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 1 < value < math.inf


def _given_to(function: Any) -> list[Length]:
    numbers = {name.lstrip("_"): int(value) for name, value in _bound_values(function).items() if _is_length(value)}
    whole = [Length(steps, True) for name, steps in numbers.items() if _WHOLE_RUN.fullmatch(name)]
    return whole + [Length(steps, False) for name, steps in numbers.items() if _SOME_LENGTH.fullmatch(name)]


def _bound_values(function: Any) -> dict[str, Any]:
    """What a ``partial``, a closure or a callable object holds, by name."""
    if isinstance(function, partial):
        names = list(inspect.signature(function.func).parameters) if function.args else []
        return _bound_values(function.func) | dict(zip(names, function.args, strict=False)) | function.keywords
    if inspect.ismethod(function):
        return {}  # Its owner may be the whole model, with many other numbers.
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    values = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable may not have been set yet.
            values[name] = cell.cell_contents
    return values
