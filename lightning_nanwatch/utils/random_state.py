"""The random state of torch, the rank's accelerator, Python and NumPy. Taking it does not wait for the device."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.records.table import EXACT

_ACCELERATORS = ("cuda", "xpu", "mps")


def device_state(device: torch.device) -> Tensor:
    """The state of the generator that ops on this device draw from."""
    own = device.type in _ACCELERATORS
    return torch.get_device_module(device).get_rng_state(device) if own else torch.get_rng_state()


class RandomState(NamedTuple):
    cpu: Tensor
    accelerator: Tensor | None
    device_type: str
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def take(cls, device: torch.device) -> "RandomState":
        accelerator = device_state(device) if device.type in _ACCELERATORS else None
        return cls(torch.get_rng_state(), accelerator, device.type, random.getstate(), np.random.get_state(False))

    def hash_if_used(self, device: torch.device) -> int:
        """Return a non-zero hash of this state if the device's generator has been used since, or else 0."""
        before = self.cpu if self.accelerator is None else self.accelerator
        return 0 if torch.equal(before, device_state(device)) else zlib.crc32(before.numpy()) % (EXACT - 1) + 1  # type: ignore[arg-type]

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
