"""Linux's Landlock, with which a process gives up for good, and for its children too, the right to write files."""

import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # These system calls have one number on all machines.
_PATH_RULE, _PORT_RULE = 1, 2
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_MAKE_AND_REMOVE = 0b1_1111_1111 << 4
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_CONNECT_TCP = 1 << 1
_FIRST_FREE_PORT = 1024  # The ranks connect to ports of their own choice. Web services are below these.


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return int(result)


def version() -> int:
    """The kernel's version of Landlock, or 0 if it has none."""
    try:
        return _call(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def make_rules(folder: str, blocks_web: bool) -> int:
    """Return a descriptor of rules that allow writing only under ``folder``, to devices and to shared memory."""
    level = version()
    writing = _WRITE_FILE | _TRUNCATE * (level >= 3)
    changing = writing | _MAKE_AND_REMOVE | _REFER * (level >= 2)
    blocks_web = blocks_web and level >= 4
    handled = struct.pack("QQ", changing, _CONNECT_TCP * blocks_web)
    rules = _call(_CREATE_RULESET, handled, len(handled), 0)
    for path, rights in {folder: changing, "/dev/shm": changing, "/dev": writing, "/proc": writing}.items():
        if os.path.isdir(path):
            opened = os.open(path, os.O_RDONLY)
            _call(_ADD_RULE, rules, _PATH_RULE, struct.pack("=Qi", rights, opened), 0)
            os.close(opened)
    call = ctypes.CDLL(None).syscall
    for port in range(_FIRST_FREE_PORT, 1 << 16) if blocks_web else ():
        call(_ADD_RULE, rules, _PORT_RULE, struct.pack("QQ", _CONNECT_TCP, port), 0)
    return rules


def submit_to(rules: int) -> None:
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, rules, 0)
