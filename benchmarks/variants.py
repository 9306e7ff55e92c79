"""The ways of training that are compared. Each is a function that trains on one of two ranks."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, SpikeDetection
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks import models
from benchmarks.peers import IsFiniteLoop, MinimalGuard

RANKS = 2


@dataclass(frozen=True)
class Job:
    workload: str
    steps: int
    gpus: int
    folder: str
    after_step: Callable[[], None]

    def device(self, rank: int) -> torch.device:
        return torch.device("cuda", rank % self.gpus) if self.gpus else torch.device("cpu")

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus > 1 else "gloo"


def nan_watch() -> Callback:
    from lightning_nanwatch import NanWatch  # The other variants' processes never import the pack.

    return NanWatch()


def fit(job: Job, callback: Callable[[], Callback] = Callback, sharded: bool = False, **options: Any) -> None:
    devices = [job.device(rank) for rank in range(RANKS)]
    if sharded:
        strategy: Any = ModelParallelStrategy(RANKS, 1, process_group_backend=job.backend)
    else:
        strategy = DDPStrategy(parallel_devices=devices, process_group_backend=job.backend)
    trainer = Trainer(
        accelerator=devices[0].type,
        strategy=strategy,
        devices=RANKS if job.gpus != 1 else 1,
        max_epochs=1,
        callbacks=[callback(), LambdaCallback(on_train_batch_end=lambda *_: job.after_step())],
        default_root_dir=job.folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    model = (models.ShardedClassifier if sharded else models.Classifier)(models.network(job.workload))
    trainer.fit(model, DataLoader(models.batches(job.workload, job.steps * RANKS), batch_size=None))


def own_loop(job: Job, guarded: bool) -> None:
    rank = int(os.environ["RANK"])
    dist.init_process_group(job.backend)
    model = DistributedDataParallel(models.network(job.workload).to(device := job.device(rank)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if guarded:
        from lightning_nanwatch import guard
    with guard(model, optimizer, dirpath=job.folder) if guarded else nullcontext() as watch:
        for batch in models.batches(job.workload, job.steps * RANKS)[rank::RANKS]:
            optimizer.zero_grad()
            batch = [each.to(device) for each in batch]
            if watch is None:
                models.compute_loss(model, batch).backward()
            else:
                watch.step(models.compute_loss, batch)
            if watch is None or watch.ok():
                optimizer.step()
            job.after_step()


def attached(job: Job) -> None:
    """Do in this process what ``nanwatch run`` does as a Python starts, and run the loop with no ``guard``."""
    from lightning_nanwatch.attach.request import Request
    from lightning_nanwatch.attach.triggers import Triggers

    Triggers(Request({"dirpath": job.folder}, job.folder, job.folder, os.uname().nodename, 0))
    own_loop(job, guarded=False)


#: Each variant has its function, and the variant that its time is divided by.
VARIANTS: dict[str, tuple[Callable[[Job], None], str | None]] = {
    "bare": (fit, None),
    "bare again": (fit, "bare"),
    "detect_anomaly": (partial(fit, detect_anomaly=True), "bare"),
    "isfinite loop": (partial(fit, callback=IsFiniteLoop), "bare"),
    "minimal guard": (partial(fit, callback=MinimalGuard), "bare"),
    "SpikeDetection": (partial(fit, callback=partial(SpikeDetection, atol=1e9)), "bare"),
    "NanWatch": (partial(fit, callback=nan_watch), "bare"),
    "own loop": (partial(own_loop, guarded=False), None),
    "guard": (partial(own_loop, guarded=True), "own loop"),
    "nanwatch run": (attached, "own loop"),
    "FSDP2": (partial(fit, sharded=True), None),
    "NanWatch under FSDP2": (partial(fit, callback=nan_watch, sharded=True), "FSDP2"),
}
