"""How much of the host's memory is in use, against the limit at which the kernel would kill this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
#: For each version of control groups, these are the folder, the limit, the use, and the cache that can be given back.
_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def used_and_limit() -> tuple[int, int]:
    """Return the bytes of the machine, or of the control group with the lowest limit, as under Slurm or Kubernetes."""
    machine = psutil.virtual_memory()
    return min([(machine.total - machine.available, machine.total), *_of_groups()], key=lambda pair: pair[1])


def _of_groups() -> Iterator[tuple[int, int]]:
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in _FILES:
            continue
        root, limit_file, use_file, cache = _FILES[controller]
        own = Path(name.lstrip("/"))
        for folder in (_GROUPS / root / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # A group with no limit has no such file, or holds "max".
                limit = int((folder / limit_file).read_text())
                figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / use_file).read_text()) - int(figures[cache]), limit
