"""The random state of torch, the rank's accelerator, Python and NumPy. Taking it does not wait for the device."""

import ctypes
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.records.table import EXACT

_ACCELERATORS = ("cuda", "xpu", "mps")


def device_state(device: torch.device) -> Tensor:
    """The state of the generator that ops on this device draw from."""
    own = device.type in _ACCELERATORS
    return torch.get_device_module(device).get_rng_state(device) if own else torch.get_rng_state()


def _numpy_bytes() -> bytes:
    """The memory of NumPy's global Mersenne Twister: 624 words and a position."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return ctypes.string_at(generator.ctypes.state_address, 625 * 4) if type(generator) is np.random.MT19937 else b""


@dataclass(frozen=True)
class RandomState:
    cpu: Tensor
    accelerator: Tensor | None
    device_type: str
    python: tuple[Any, ...]
    numpy: Any
    raw: bytes = b""

    @classmethod
    def take(cls, device: torch.device, earlier: "RandomState | None" = None) -> "RandomState":
        """NumPy's state is slow to copy and seldom moves, so that of ``earlier`` is used again if it has not."""
        raw = _numpy_bytes()
        numpy = earlier.numpy if raw and earlier and earlier.raw == raw else np.random.get_state(False)
        accelerator = device_state(device) if device.type in _ACCELERATORS else None
        return cls(torch.get_rng_state(), accelerator, device.type, random.getstate(), numpy, raw)

    def hash_if_used(self, device: torch.device) -> int:
        """0 if the device's generator has not moved since this state was taken."""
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
