"""The iterator of a ``DataLoader``."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch.utils.data import dataloader

#: This method of a loader makes a new iterator. With persistent workers, ``__iter__`` calls it only once.
MAKE_ITERATOR = "_get_iterator"

batches_yielded: Callable[[Any], int] = attrgetter("_num_yielded")
worker_seed: Callable[[Any], int] = attrgetter("_base_seed")


def sampler_of(iterator: object) -> object:
    """The sampler or batch sampler from which an iterator draws, or None if it is not a loader's."""
    return getattr(iterator, "__dict__", {}).get("_index_sampler")


def iterator_class() -> type:
    """The class whose ``__next__`` hands out every batch, with or without workers."""
    return dataloader._BaseDataLoaderIter
