"""Lets a ``Trainer`` or a ``guard`` block take over from ``nanwatch run``, so that no step is watched twice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: Each is called as one takes over, with whether all ranks are doing so.
listeners: list[Callable[[bool], None]] = []
_in_charge: list[object] = []


@contextmanager
def taking_over(is_shared: bool) -> Iterator[None]:
    for listener in listeners:
        listener(is_shared)
    _in_charge.append(None)
    try:
        yield
    finally:
        _in_charge.pop()


def is_taken() -> bool:
    return bool(_in_charge)
