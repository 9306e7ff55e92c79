"""Loads the records of a failed step again, where their loader would load them.

A dataset may open a file or a connection on first use, and a worker that is forked later would share it. So if the
loader has workers, the dataset and ``collate_fn`` run only in a worker of our own.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, get_worker_info

from lightning_nanwatch.utils.batches import copied
from lightning_nanwatch.utils.random_state import random_state_kept

T = TypeVar("T")


def fetches_whole_batches(loader: DataLoader) -> bool:
    """Whether the user's dataset gets a batch's indices at once. It may then sort them, as HDF5 requires."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) in (TensorDataset, torch.Tensor):
        return False
    return loader.batch_sampler is None or bool(getattr(dataset, "__getitems__", None))


class Records(Dataset):
    """The records of one batch. As a dataset, it takes a function for an index, and returns what that gives."""

    def __init__(self, loader: DataLoader, indices: list[int]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.indices = indices
        self._is_batched = loader.batch_sampler is not None
        self.come_together = fetches_whole_batches(loader)

    def load(self, indices: list[int]) -> Any:
        """What the loader would hand to ``collate_fn`` for these indices."""
        if not self._is_batched:  # The sampler gives the dataset a whole batch's indices at once.
            return self.dataset[indices]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    @cached_property
    def items(self) -> Any:
        return self.load(self.indices)

    @property
    def are_listed(self) -> bool:
        """Whether ``items`` has an entry for each record. Otherwise the dataset has made a batch of them itself."""
        return self._is_batched and isinstance(self.items, list) and len(self.items) == len(self.indices)

    def collated(self, positions: list[int] | None = None) -> Any:
        """The batch of the records at these positions, or of all."""
        items = self.items if positions is None else [self.items[each] for each in positions]
        return copied(self.collate(list(map(copied, items)) if self.are_listed else copied(items)))

    def __getitem__(self, function: Callable[["Records"], Any]) -> tuple[Any, str | None]:
        try:
            return function(self), None
        except Exception:
            return None, traceback.format_exc(-1)


class Reloading:
    """Runs functions of the ``Records``. A function must be one that can be pickled."""

    def __init__(self, loader: DataLoader, indices: list[int], seconds: float) -> None:
        self._records = Records(loader, indices)
        self._request: list[Callable[[Records], Any]] = []
        self._worker: DataLoader | None = None
        if loader.num_workers:
            self._worker = DataLoader(
                self._records,
                batch_size=None,
                sampler=self._request,
                num_workers=1,
                collate_fn=_as_is,
                timeout=seconds,
                worker_init_fn=partial(_start_worker, loader.worker_init_fn),
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator(),
                persistent_workers=True,
            )

    def run(self, function: Callable[[Records], T]) -> T:
        """Return ``function(records)``.

        Raises:
            RuntimeError: If the function has raised, or the worker has died or has not answered in time.
        """
        if self._worker is None:
            result, error = self._records[function]
        else:
            self._request[:] = [function]
            result, error = next(iter(self._worker))
        if error is not None:
            raise RuntimeError(f"the records could not be loaded again: {error}")
        return result

    def close(self) -> None:
        self._worker = None  # A loader ends its workers when it is freed.


@contextmanager
def reloading(loader: DataLoader, indices: list[int], seconds: float) -> Iterator[Reloading]:
    """Nothing is loaded before the first ``run``, and each may take this many seconds in a worker."""
    with random_state_kept(torch.device("cpu")), closing(Reloading(loader, indices, seconds)) as opened:
        yield opened


def _as_is(answer: Any) -> Any:
    return answer


def _start_worker(users_function: Callable[[int], None] | None, worker_id: int) -> None:
    """Let the user's code find its own dataset in ``get_worker_info()``."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_function is not None:
        users_function(worker_id)
