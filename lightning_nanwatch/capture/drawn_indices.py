"""The training loaders, and the dataset indices that they draw.

Indices are noted as the loader's own iterator takes them from its sampler, so no iterator or random number is used up.
"""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.utils.patches import Patches

_AHEAD = 4096  # batches that workers may have drawn before the trainer gets them


class _NotingSampler:
    """Takes the sampler's place inside a loader's iterator, and nowhere else."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.pending: deque[tuple[int, Any]] = deque(maxlen=_AHEAD)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        return map(self._note, enumerate(self._sampler))

    def _note(self, numbered: tuple[int, Any]) -> Any:
        number, indices = numbered
        self.pending.append((number, list(indices) if isinstance(indices, list) else indices))
        return indices


def _as_ints(indices: Any) -> list[int]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []


class Loaders:
    """Create it before the trainer asks for its loaders."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._noted: dict[int, tuple[_NotingSampler, Any]] = {}
        self._combined: Any = None
        self._training: dict[str, Any] = {}
        patches.wrap(trainer.strategy, "process_dataloader", self._process)
        patches.callback(self._noted.clear)

    def _process(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        ordinary = isinstance(loader, DataLoader) and type(loader)._get_iterator is DataLoader._get_iterator
        if ordinary and not isinstance(loader.dataset, IterableDataset) and "_get_iterator" not in vars(loader):
            self._patches.wrap(loader, "_get_iterator", lambda make: self._make_iterator(make, loader))
        return loader

    def _make_iterator(self, make: Callable[[], Any], loader: Any) -> Any:
        name = "batch_sampler" if loader.batch_sampler is not None else "sampler"
        if not (self._trainer.state.fn == "fit" and getattr(loader, "in_order", True)):
            return make()
        sampler = _NotingSampler(getattr(loader, name))
        with Patches() as briefly:
            briefly.set(loader, name, sampler)
            iterator = make()
        self._noted[id(loader)] = sampler, weakref.ref(iterator)
        return iterator

    @property
    def training(self) -> dict[str, Any]:
        """Each training loader, by the path of its part of the batch."""
        combined = self._trainer.fit_loop._combined_loader
        if combined is not self._combined:
            self._combined = combined
            self._training = {} if combined is None else _paths(combined.iterables, combined.flattened)
        return self._training

    @property
    def stream_batch_size(self) -> int:
        """That of the one training loader, if it draws no indices, and otherwise 0."""
        only = self.training.get("")
        if isinstance(only, DataLoader) and isinstance(only.dataset, IterableDataset):
            return only.batch_size or 0
        return 0

    def drawn(self) -> dict[str, list[int]]:
        """The indices of the batch that the trainer has just fetched, for each loader where they are certain."""
        fetcher = self._trainer.fit_loop._data_fetcher
        if fetcher is None or fetcher.length is None:  # without a length, Lightning reads a batch ahead
            return {}
        found = {}
        for path, loader in self.training.items():
            sampler, reference = self._noted.get(id(loader), (None, lambda: None))
            iterator = reference()
            if sampler is None or iterator is None:
                continue
            while sampler.pending and sampler.pending[0][0] < iterator._num_yielded:
                number, indices = sampler.pending.popleft()
                if number == iterator._num_yielded - 1 and (ints := _as_ints(indices)):
                    found[path] = ints
        return found


def _paths(node: Any, loaders: list[Any], path: str = "") -> dict[str, Any]:
    if any(node is loader for loader in loaders):
        return {path: node}
    parts = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, (list, tuple)) else ()
    return {
        found: loader for key, child in parts for found, loader in _paths(child, loaders, f"{path}[{key!r}]").items()
    }
