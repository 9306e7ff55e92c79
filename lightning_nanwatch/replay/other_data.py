"""Counts the values that a rerun reads from elsewhere than its batch and its model, as from a second loader."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_nanwatch.compat.tensors import base_of, storage_key
from lightning_nanwatch.replay.replay_mode import Op
from lightning_nanwatch.replay.sites import Site

_CONSTANTS = 64  # Fewer values than this are taken for constants, such as the means of an image's channels.


class OtherData:
    def __init__(self, own: Iterable[Tensor]) -> None:
        self._known = set(map(storage_key, own))
        self._values = 0

    @property
    def was_read(self) -> bool:
        return self._values >= _CONSTANTS

    def observe(self, op: Op, site: Site) -> None:
        if op.backward_of is None:
            from_python = op.outputs if op.name == "lift_fresh" else []
            for tensor in (*op.sources, *from_python):
                self._read(tensor)
        self._known.update(map(storage_key, op.outputs))

    def _read(self, tensor: Tensor) -> None:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter)  # FSDP makes its own.
        if tensor.is_floating_point() and not is_weight and storage_key(tensor) not in self._known:
            self._known.add(storage_key(tensor))
            self._values += tensor.numel()
