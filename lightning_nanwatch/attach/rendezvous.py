"""Watches a script's ``init_process_group``, and finds out whether every rank has the pack."""

import inspect
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

from lightning_nanwatch.adapters.pytorch.loop import placement_from_launcher
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.compat.distributed import default_store

_SKEW = 15.0  # Ranks that a launcher has started together may come to the rendezvous this many seconds apart.
_SIGNING_IN = 20.0


def expected_placement(init: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Placement | None:
    """This process's place as the arguments and the launcher's variables give it, or None if they do not."""
    given = inspect.signature(init).bind(*args, **kwargs).arguments
    numbers = [given.get(name, -1) for name in ("rank", "world_size")]
    rank, world_size = (
        each if each >= 0 else int(os.environ.get(name, -1))
        for each, name in zip(numbers, ("RANK", "WORLD_SIZE"), strict=True)
    )
    if rank < 0 or world_size < 2:
        return None
    placement = placement_from_launcher(torch.device("cpu"), rank, world_size)
    if given.get("timeout") is not None:
        placement = replace(placement, timeout=given["timeout"].total_seconds())
    url = urlsplit(given.get("init_method") or "env://")
    host, port = url.hostname, url.port
    if url.scheme == "env":
        host, port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT", 0))
    has_address = host and port and given.get("store") is None
    return replace(placement, address=(str(host), int(port or 0))) if has_address else placement


def time_to_arrive() -> float:
    return min(2 * (time.time() - psutil.Process().create_time()), _SKEW)


def sign_in() -> None:
    default_store("nanwatch/attached").set(str(dist.get_rank()), "")


def have_all_signed_in() -> bool:
    """Call this where all ranks come anyway. Each of them that has the pack gets the same answer."""
    store = default_store("nanwatch/attached")
    keys = list(map(str, range(dist.get_world_size())))
    deadline = time.monotonic() + _SIGNING_IN
    while not (store.check(keys) or store.check(["answer"])) and time.monotonic() < deadline:
        time.sleep(0.05)
    return store.compare_set("answer", "", "all" if store.check(keys) else "some") == b"all"
