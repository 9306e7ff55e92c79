"""The random state of torch, the rank's accelerator, Python and NumPy. Taking it does not wait for the device."""

import _random
import ctypes
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.records.table import EXACT

_ACCELERATORS = ("cuda", "xpu", "mps")
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]


def device_state(device: torch.device) -> Tensor:
    """The state of the generator that ops on this device draw from."""
    own = device.type in _ACCELERATORS
    return torch.get_device_module(device).get_rng_state(device) if own else torch.get_rng_state()


@lru_cache(maxsize=2)
def _memory_of(generator: Any) -> Any:
    """A live view of a Mersenne Twister's words and position. The cache keeps the generator alive."""
    if type(generator) is np.random.MT19937:
        address, size = generator.ctypes.state_address, 625 * 4
    elif type(generator) is random.Random:
        address, size = id(generator) + object.__basicsize__, _random.Random.__basicsize__ - object.__basicsize__
    else:
        return b""
    return (ctypes.c_char * size).from_address(address)


class RandomState(NamedTuple):
    cpu: Tensor
    accelerator: Tensor | None
    device_type: str
    python: tuple[Any, ...]
    numpy: Any
    python_memory: tuple[bytes, float | None] | None = None
    numpy_memory: bytes = b""

    @classmethod
    def take(cls, device: torch.device, earlier: "RandomState | None" = None) -> "RandomState":
        """Python's and NumPy's states are slow to copy and seldom move, so ``earlier``'s serve if they have not."""
        python_memory = bytes(_memory_of(_PYTHON)), _PYTHON.gauss_next
        numpy_memory = bytes(_memory_of(np.random.get_bit_generator()))  # type: ignore[attr-defined]
        python = earlier.python if earlier and earlier.python_memory == python_memory else random.getstate()
        unmoved = earlier and numpy_memory and earlier.numpy_memory == numpy_memory
        numpy = earlier.numpy if earlier and unmoved else np.random.get_state(False)
        kind = device.type
        accelerator = device_state(device) if kind in _ACCELERATORS else None
        return cls(torch.get_rng_state(), accelerator, kind, python, numpy, python_memory, numpy_memory)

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
