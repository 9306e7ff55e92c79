"""The number of collectives that a rank has begun, corrected so that it can be compared with other ranks'."""

import threading
from contextlib import suppress
from typing import Any

from lightning_nanwatch.compat.distributed import COLLECTIVES, backends, process_groups

#: gloo counts each transfer between two ranks as a collective. These methods make such transfers.
TRANSFERS = ("send", "recv", "recv_anysource", "monitored_barrier")

_miscounted: dict[str, int] = {}  # The keys are names, so that no process group is kept alive.
_inexact: set[str] = set()


def collectives_made(group: Any) -> int:
    """How many collectives this rank has begun in a process group, or 0 if the backend does not count them."""
    try:
        return int(group._get_sequence_number_for_group()) - _miscounted.get(group.group_name, 0)
    except (AttributeError, RuntimeError):
        return 0


def _take_off(group: Any, count: int) -> None:
    _miscounted[group.group_name] = _miscounted.get(group.group_name, 0) + count


def discount_transfer(group: Any, method: str, before: int) -> None:
    """Correct the count of collectives after this method of ``TRANSFERS``. It was ``before`` when the method began."""
    if (counted := collectives_made(group) - before) <= 0:
        return
    if threading.current_thread() is not threading.main_thread():  # The count may have been read in between.
        _inexact.add(group.group_name)
    else:
        _take_off(group, counted - 1 if method in COLLECTIVES else 1)


def has_exact_count(group: Any) -> bool:
    """Whether ``collectives_made`` can be compared with that of other ranks."""
    return not _inexact or getattr(group, "group_name", None) not in _inexact


def count_afresh() -> None:
    """All ranks are at one point, so give them one count in each group of gloo's, whatever they have sent before."""
    with suppress(AttributeError, RuntimeError):
        for group in process_groups():
            if all(each.name() == "gloo" for each in backends(group)):
                _take_off(group, collectives_made(group) - 1)  # 0 would say that the backend does not count.


def forget_counts() -> None:
    """The process groups are gone, and new ones may get their names."""
    _miscounted.clear()
    _inexact.clear()
