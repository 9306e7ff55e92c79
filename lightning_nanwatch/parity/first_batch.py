"""The global batch that N ranks would train on first, from a data module or a model's own loader."""

import logging
from itertools import islice
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_nanwatch.adapters.lightning.bare_trainer import lightning_of
from lightning_nanwatch.utils.batches import batch_size, select, tensors_of
from lightning_nanwatch.utils.tensors import nonfinite_kind

_TRIES = 4


def first_batch(module: LightningModule, datamodule: LightningDataModule | None, devices: int) -> tuple[Any, int]:
    """A batch that divides among ``devices``, and its size.

    A ``DataLoader`` with a ``batch_size`` gives one batch's worth for each rank, collated together so that padding
    agrees. Any other loader gives its first batch. A batch that holds a NaN is passed over if one of the next few
    holds none.

    Raises:
        ValueError: If there is no training data.
    """
    pl = lightning_of(module)
    source = module if datamodule is None else datamodule
    if not pl.utilities.model_helpers.is_overridden("train_dataloader", source):
        raise ValueError("There is no training data: give the config a `data` entry, or the model a train_dataloader.")
    level = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        source.trainer = pl.Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
    finally:
        logging.disable(level)
    source.prepare_data()
    source.setup("fit")
    loader = source.train_dataloader()
    drawn = None
    if isinstance(loader, DataLoader) and loader.batch_size and not isinstance(loader.dataset, IterableDataset):
        indices = list(islice(loader.sampler, loader.batch_size * devices * _TRIES))
        drawn = min(len(indices), loader.batch_size * devices)
        groups = list(BatchSampler(indices, drawn or 1, drop_last=True))
        loader = DataLoader(loader.dataset, batch_sampler=groups, collate_fn=loader.collate_fn)
    elif isinstance(loader, DataLoader):
        drawn = loader.batch_size
    elif isinstance(loader, (dict, list, tuple)):
        loader = pl.utilities.CombinedLoader(loader)
    combined = isinstance(loader, pl.utilities.CombinedLoader)
    batches = [each[0] if combined else each for each in islice(loader, _TRIES)]
    if not batches:
        raise ValueError("The training loader is empty.")
    batch = min(batches, key=lambda each: any(nonfinite_kind(tensor) == "NaN" for _, tensor in tensors_of(each)))
    size = batch_size(batch, drawn)
    kept = size - size % devices if size > devices else size
    return (batch if kept == size else select(batch, list(range(kept)), size)), kept
