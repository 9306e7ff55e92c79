"""A ``Trainer``'s loaders."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_nanwatch.adapters.lightning.step_style import overrides
from lightning_nanwatch.capture.drawn_indices import DrawnIndices
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.compat.tensors import version_of
from lightning_nanwatch.engine.capabilities import EpochEnds, Epochs
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.patches import Patches

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def evaluation_loop(trainer: Trainer) -> Any:
    """Lightning's loop for the validation or test of this run, or None if it only predicts."""
    loops = {"fit": trainer.fit_loop.epoch_loop.val_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(trainer.state.fn or "")


class TrainerData(Data, Epochs, EpochEnds):
    """Create it before the trainer asks for its loaders."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self.indices = DrawnIndices(patches)
        self._reordered: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._arrived: list[tuple[int, int]] = []
        self._hooks_rewrite_batches = False
        if trainer.state.fn != "predict":
            with InternalErrors().tolerated("follow the loaders", "Samples get no dataset index."):
                self._follow_loaders(patches)

    def _follow_loaders(self, patches: Patches) -> None:
        trainer = self._trainer
        for loop in {trainer.fit_loop.epoch_loop, evaluation_loop(trainer)}:
            patches.after(loop, "_on_before_fetch", self.indices.before_fetch)
            patches.after(loop, "_on_after_fetch", self.indices.after_fetch)
        patches.wrap(trainer.strategy, "process_dataloader", self._process)
        patches.wrap(trainer._data_connector, "_prepare_dataloader", self._prepare)
        owners = (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
        if any(overrides(each, "on_train_batch_start") for each in owners):
            patches.wrap(trainer.strategy, "batch_to_device", self._note_arrival)
            patches.wrap(trainer.strategy, "on_train_batch_start", self._after_hooks)

    def _note_arrival(self, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        batch = original(*args, **kwargs)
        self._arrived = _marks(batch) if self._trainer.training else []
        return batch

    def _after_hooks(self, original: Callable[..., object], batch: object, *args: Any, **kwargs: Any) -> object:
        """A hook that reorders the samples must change every tensor."""
        arrived = self._arrived
        self._arrived = []
        if arrived and not set(arrived) & set(_marks(batch)):
            self._hooks_rewrite_batches = True
        return original(batch, *args, **kwargs)

    def _prepare(self, original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> object:
        prepared = original(loader, *args, **kwargs)
        sampler = getattr(loader, "sampler", None)
        # torch's own samplers are either random or in the order of the dataset, which sharding keeps.
        is_users = not type(sampler).__module__.startswith("torch.")
        if prepared is not loader and is_users and not _keeps_order(prepared.sampler):
            self._reordered[prepared] = type(sampler).__name__
        return prepared

    def _process(self, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        self.indices.follow(loader := original(*args, **kwargs))
        return loader

    @property
    def loaders(self) -> dict[str, Any]:
        combined = self._trainer.fit_loop._combined_loader  # Keeping it would keep a replaced loader alive.
        if combined is None:
            return {}
        iterables = combined.iterables
        return {"": iterables} if type(iterables) is DataLoader else _paths(iterables, combined.flattened)

    @property
    def batches_per_epoch(self) -> float:
        return self._trainer.num_training_batches

    @property
    def batches_per_step(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    def may_reorder(self) -> bool:
        owners = (self._trainer.lightning_module, getattr(self._trainer, "datamodule", None))
        transfers = any(overrides(owner, hook) for owner in owners if owner is not None for hook in _TRANSFER_HOOKS)
        return transfers or self._hooks_rewrite_batches

    def drawn(self) -> dict[str, list[int]]:
        fetcher = self._trainer.fit_loop._data_fetcher
        if fetcher is None or fetcher.length is None:  # Without a length, Lightning reads one batch ahead.
            return {}
        return {path: indices for path, loader in self.loaders.items() if (indices := self.indices.latest(loader))}

    def reason_to_end(self) -> str:
        trainer = self._trainer
        if trainer.should_stop and trainer.fit_loop._can_stop_early:
            return "should_stop"
        return "max_steps" if 0 <= trainer.max_steps <= trainer.global_step else "data"

    def worker_seed(self, loader: object) -> int | None:
        return self.indices.worker_seed(loader)

    def reordered_sampler(self, loader: object) -> str | None:
        return self._reordered.get(loader) if isinstance(loader, DataLoader) else None

    def inner_indices(self, sampler: object) -> list[Any] | None:
        # Lightning shards a custom sampler by listing what it yields, and giving each rank a part of that list.
        return getattr(getattr(sampler, "dataset", None), "_sampler_list", None)


def _marks(batch: object) -> list[tuple[int, int]]:
    """What changes when a tensor of the batch is replaced or written to."""
    with suppress(Exception):  # A batch may be of a class that cannot be read.
        return [(hash((path, id(each))), version_of(each)) for path, each in tensors_of(batch, skims=True)]
    return []


def _keeps_order(sampler: Any) -> bool:
    return "Wrapper" in type(sampler).__name__ and not sampler.shuffle


def _paths(node: object, loaders: list[Any], path: str = "") -> dict[str, Any]:
    if any(node is loader for loader in loaders):
        return {path: node}
    items = enumerate(node) if isinstance(node, (list, tuple)) else ()
    parts = node.items() if isinstance(node, dict) else items
    return {
        found: loader for key, child in parts for found, loader in _paths(child, loaders, f"{path}[{key!r}]").items()
    }
