"""Temporary replacements of attributes on live objects, all undone together when a run ends."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from lightning_nanwatch.compat.dynamo import MARK_PREFIX, set_eval_frame
from lightning_nanwatch.utils.untraced import call_around

_ABSENT = object()


class _Wrapper:
    """Replaces a method on one instance. A pickle or deep copy of the instance gets the original method back.

    The method's own attributes are read and set through it, as schedulers and mocks expect.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        vars(self).update(__wrapped__=original, __doc__=original.__doc__, _place=(owner, name), _around=around)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A copy must go through `__reduce__`, and dynamo must not take this for the function inside.
        if name == "__deepcopy__" or name.startswith(MARK_PREFIX):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        # This is evaluated before the copy's own attributes are set, so it finds the method of the class.
        return getattr, self._place


def _pass_on(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _retire(wrapper: Callable[[], object]) -> None:
    """A cache such as dynamo's may keep a wrapper for good, which must then keep nothing of the run."""
    getattr(wrapper(), "__dict__", {})["_around"] = _pass_on


class _UntracedWrapper(_Wrapper):
    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiler = set_eval_frame(None)
        if compiler is None:  # This saves each of a step's dozen wrappers two calls.
            return self._around(self.__wrapped__, *args, **kwargs)
        set_eval_frame(compiler)
        return call_around(self._around, self.__wrapped__, *args, **kwargs)


def weak_reference(value: object) -> Callable[[], Any]:
    """A weak reference, or a strong one for the few types that allow no other."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


@contextmanager
def room_for_frames() -> Iterator[None]:
    """A call of a module takes at least three frames, and a wrap adds one. A deep recursion must still fit."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(raised := min(before + before // 3 + 50, 2**31 - 1))
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:
            sys.setrecursionlimit(before)


class Patches(ExitStack):
    """An exit stack that also undoes changes to attributes, in reverse order. It keeps no owner alive."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an instance attribute, bypassing the owner's ``__setattr__``."""
        before = vars(owner).get(name, _ABSENT)
        vars(owner)[name] = value
        find_owner = weak_reference(owner)
        find_value = weak_reference(value)  # A wrapper refers to its owner.

        def undo() -> None:
            attributes = getattr(find_owner(), "__dict__", {})
            ours = find_value()
            if attributes.get(name, _ABSENT) is not ours:  # Other code has changed it since, and that change is kept.
                if isinstance(ours, _Wrapper):
                    vars(ours)["gives_way_to"] = before
                return
            earlier = before
            while isinstance(earlier, _Wrapper) and "gives_way_to" in vars(earlier):  # It was undone while covered.
                earlier = vars(earlier)["gives_way_to"]
            if earlier is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = earlier

        self.callback(undo)

    def set_on_class(self, owner: type, name: str, value: object) -> None:
        """If other code wraps it in turn, it stays in place, and so must by then only pass its calls on."""
        before = vars(owner)[name]
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is value:
                setattr(owner, name, before)

        self.callback(undo)

    def wrap_on_class(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        """Route a method's calls on every instance through ``around(original, instance, ...)``."""
        original = getattr(owner, name)
        current = [around]
        self.callback(current.__setitem__, 0, _pass_on)
        self.set_on_class(owner, name, wraps(original)(lambda *args, **kwargs: current[0](original, *args, **kwargs)))

    def wrap(self, owner: object, name: str, around: Callable[..., Any], is_of_model: bool = False) -> None:
        """Route calls of ``owner.name(...)`` through ``around(original, ...)``.

        Args:
            is_of_model: ``around`` is part of a layer, so ``torch.compile`` may trace it. It traces no other.
        """
        wrapper = (_Wrapper if is_of_model else _UntracedWrapper)(owner, name, around)
        self.callback(_retire, weakref.ref(wrapper))
        self.set(owner, name, wrapper)

    def after(self, owner: object, name: str, ours: Callable[[], None]) -> None:
        """Call ``ours`` after each call of ``owner.name()``, a method that returns nothing."""

        def both(original: Callable[[], None]) -> None:
            original()
            ours()

        self.wrap(owner, name, both)
