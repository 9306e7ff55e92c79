"""A small model, data and ``fit`` that the tests share. Faults are passed in as functions."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_nanwatch import NanWatch, NanWatchError, read_incidents
from lightning_nanwatch.reporting.run_status import find_records, read_status
from tests.support.ranks import run_ranks

NAN, INF = float("nan"), float("inf")


class Net(LightningModule):
    """``loss(self, batch, batch_idx)`` replaces the usual loss; ``optimizer(parameters)`` the usual optimizer."""

    def __init__(self, loss=None, optimizer=None, norm=nn.BatchNorm1d, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 16), norm(16), nn.ReLU(), nn.Dropout(dropout))
        self.head = nn.Linear(16, 3)
        self.custom_loss, self.custom_optimizer = loss, optimizer

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.custom_loss(self, batch, batch_idx) if self.custom_loss else self.loss(batch)

    def configure_optimizers(self):
        return (self.custom_optimizer or (lambda p: torch.optim.AdamW(p, 1e-2)))(self.parameters())


class Validated(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        return {"loss": self.loss(batch)}

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def samples(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def dataset(count=96, seed=0):
    return TensorDataset(*samples(count, seed))


def batches(rank, count=6, size=8):
    """This rank's own batches, as a list that a test may spoil."""
    return [list(samples(size, 1000 * rank + index + 1)) for index in range(count)]


def spoiled(rank, guilty, index=3, value=NAN, count=6):
    own = batches(rank, count)
    if rank == guilty:
        own[index][0][2, 1] = value
    return own


class Ready(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def as_is(item):
    return item


def loader(items):
    return DataLoader(Ready(items), batch_size=None, collate_fn=as_is)


def hooks(**functions):
    """A callback from keyword arguments: ``hooks(on_train_start=lambda trainer, module: ...)``."""
    return type("Hooks", (Callback,), {name: staticmethod(each) for name, each in functions.items()})()


def state_of(model, trainer=None):
    """Weights, buffers and optimizer state, copied."""
    state = {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}
    for number, optimizer in enumerate(trainer.optimizers if trainer else []):
        for index, entries in optimizer.state_dict()["state"].items():
            state |= {f"{number}.{index}.{k}": v.cpu().clone() for k, v in entries.items() if torch.is_tensor(v)}
    return {name: each.to_local() if hasattr(each, "to_local") else each for name, each in state.items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def finite(state):
    return all(tensor.isfinite().all() for tensor in state.values())


@dataclass
class Outcome:
    state: dict
    error: object  # the incident of a NanWatchError
    steps: int
    random: torch.Tensor
    extra: dict = field(default_factory=dict)


def make_trainer(folder, callbacks=None, trainer_class=Trainer, **options):
    world = int(os.environ.get("TEST_WORLD_SIZE", 1))  # Lightning deletes WORLD_SIZE after a run
    defaults = {
        "accelerator": "cpu",
        "devices": world // options.get("num_nodes", 1),
        "strategy": "ddp" if world > 1 else "auto",
        "max_epochs": 1,
        "logger": TensorBoardLogger(folder, name="", version=""),
        "default_root_dir": folder,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return trainer_class(callbacks=[NanWatch()] if callbacks is None else callbacks, **defaults | options)


def fit(folder, model, data, callbacks=None, val=None, ckpt_path=None, **options):
    """Fit on this rank. A list as ``data`` is this rank's own batches."""
    if isinstance(data, list):
        data, options = loader(data), {"use_distributed_sampler": False} | options
    trainer, error = make_trainer(folder, callbacks, **options), None
    try:
        trainer.fit(model, data, loader(val) if isinstance(val, list) else val, ckpt_path=ckpt_path)
    except NanWatchError as stop:
        error = stop.incident
    return Outcome(state_of(model, trainer), error, trainer.global_step, torch.get_rng_state())


def alarms(folder):
    """The errors and warnings of a run."""
    return [incident for incident in read_incidents(folder) if incident.severity != "note"]


def the_alarm(folder, function=None, world=2):
    """The one error or warning of a run, which is launched here if ``function`` is given."""
    if function is not None:
        run_ranks(function, world)
    found = alarms(folder)
    assert len(found) == 1, "\n".join(each.message for each in found)
    return found[0]


def events(folder, run):
    return EventAccumulator(str(Path(folder, run)), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def curve(folder, run, tag):
    return {each.step: each.value for each in events(folder, run).Scalars(tag)}


OWN = {"use_distributed_sampler": False}


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def status(folder):
    """What ``nanwatch status --json`` prints."""
    return read_status(find_records(Path(folder))[-1]).to_dict()
