"""Notes which arguments an object was built with. It keeps only numbers, and so no secret and nothing alive."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from types import FrameType
from typing import Any

#: This stands for an argument that was no number and not its default.
NOT_KEPT = object()
_MOST_YOUNG = 10_000
_given: dict[int, dict[str, object]] = {}


def note_arguments(original: Callable[..., None], built: object, /, *args: Any, **kwargs: Any) -> None:
    """Wrap a base class's ``__init__``, which is called from within that of the object's own class."""
    with suppress(Exception):  # Without the note, the defaults are assumed.
        constructor = inspect.unwrap(type(built).__init__)
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code is not constructor.__code__:
            frame = frame.f_back
        if frame is not None:
            values = _variables(frame)
            parameters = list(inspect.signature(constructor).parameters.values())[1:]
            given = {each.name: values[each.name] for each in parameters if values[each.name] is not each.default}
            for each in (each for each in parameters if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)):
                rest = given.pop(each.name)
                given |= rest if isinstance(rest, dict) else {each.name: rest} if rest else {}
            weakref.finalize(built, _given.pop, id(built), None).atexit = False
            _given[id(built)] = {name: _kept(value) for name, value in given.items()}
    original(built, *args, **kwargs)


def _variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 this read refills the dict that ``locals()`` has just given the user, so that is put back."""
    young = [each for age in (0, 1) for each in gc.get_objects(age)[-_MOST_YOUNG:] if type(each) is dict]
    before = {id(each): each.copy() for each in young}
    shared = frame.f_locals
    variables = dict(shared)
    if id(shared) in before:
        shared.clear()
        shared.update(before[id(shared)])
    return variables


def _kept(value: object) -> object:
    is_list = type(value) in (list, tuple) and all(type(each) in (int, float) for each in value)  # type: ignore[attr-defined]
    return value if value is None or type(value) in (int, float, bool) else copy(value) if is_list else NOT_KEPT


def arguments_given(built: object) -> dict[str, object]:
    """Those that were not left at their defaults. There are none if its construction was not seen."""
    return _given.get(id(built), {})
