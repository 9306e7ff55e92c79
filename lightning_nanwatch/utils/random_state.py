"""The random state of torch, the rank's accelerator, Python and NumPy. Taking it does not wait for the device."""

import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.records.table import EXACT


class RandomState(NamedTuple):
    cpu: Tensor
    accelerator: Tensor | None
    device_type: str
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def take(cls, device: torch.device) -> "RandomState":
        has_own = device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")
        accelerator = torch.get_device_module(device).get_rng_state(device) if has_own else None
        return cls(torch.get_rng_state(), accelerator, device.type, random.getstate(), np.random.get_state(False))

    def _hashes(self) -> list[int]:
        states = [each.numpy().tobytes() for each in (self.accelerator, self.cpu) if each is not None]
        states += [pickle.dumps(each) for each in (self.numpy, self.python)]
        return [zlib.crc32(each) % (EXACT - 1) + 1 for each in states]

    def hashes_of_used(self, device: torch.device) -> list[int]:
        """A non-zero hash of this state for each generator that has been drawn from since."""
        return [then for then, now in zip(self._hashes(), self.take(device)._hashes(), strict=True) if then != now]

    def apply(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and device.type == self.device_type:
            torch.get_device_module(device).set_rng_state(self.accelerator, device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = RandomState.take(device)
    try:
        yield
    finally:
        state.apply(device)


@contextmanager
def own_draws_undone() -> Iterator[None]:
    """Undo what this thread draws from Python's ``random``. Use it only on a thread of the pack's.

    Nothing is undone if another thread has drawn since this one began to, as that would get its numbers again.
    """
    generator = random.random.__self__  # type: ignore[attr-defined]
    first = None
    latest = None
    is_alone = True

    def follow(_: object, event: str, function: object) -> None:
        nonlocal first, latest, is_alone
        if event.startswith("c_") and getattr(function, "__self__", None) is generator:
            state = random.getstate()
            is_alone &= event != "c_call" or latest in (None, state)
            first = first or state
            latest = state

    sys.setprofile(follow)
    try:
        yield
    finally:
        sys.setprofile(None)
        if first is not None and is_alone and random.getstate() == latest:
            random.setstate(first)
