"""Reads the variables of a running function, and leaves no trace in it.

Before Python 3.13, ``frame.f_locals`` refills one dict that the frame keeps. That dict is also the function's
``locals()``. So a plain read would keep objects alive past a ``del``, and would change a ``config = locals()``.
"""

import ctypes
import inspect
import sys
from itertools import islice
from types import FrameType

_MOST_VARIABLES = 256
_WORDS = ctypes.c_size_t * 8


def variables_of(frame: FrameType) -> dict[str, object]:
    """Return the variables of a frame on this thread's stack, or none if its function holds its own ``locals()``."""
    code = frame.f_code
    refills = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if refills and _holds_its_locals(frame):
        return {}
    snapshot = frame.f_locals
    held = dict(islice(snapshot.items(), _MOST_VARIABLES))
    if refills:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return held


def _holds_its_locals(frame: FrameType) -> bool:
    """Python cannot tell this without refilling the dict, so it is read from the interpreter's own record.

    In Python 3.10 to 3.12, the dict's address follows those of the globals and the builtins. From 3.11 on, the frame
    object points to that record from its fourth word.
    """
    words = _WORDS.from_address(id(frame))[:]
    if sys.version_info >= (3, 11):
        words = _WORDS.from_address(words[3])[:]
    address = words[max(words.index(id(frame.f_globals)), words.index(id(frame.f_builtins))) + 1]
    return address != 0 and ctypes.c_ssize_t.from_address(address).value > 1  # This is its reference count.
