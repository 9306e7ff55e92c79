"""The pack for a training loop that the user has written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.adapters.lightning.fabric import fabric_setup
from lightning_nanwatch.adapters.lightning.loggers import destinations, folders_for
from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.loop import PlainDashboards, PlainLoop
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.adapters.pytorch.watch import Watch
from lightning_nanwatch.checks.registry import plan_for_all
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.options import Options, PathLike, require, require_count
from lightning_nanwatch.utils.patches import Patches


@contextmanager
def guard(
    model: nn.Module,
    optimizer: Optimizer,
    on_nonfinite: str = "raise",
    dirpath: PathLike | None = None,
    *,
    scaler: GradScaler | None = None,
    fabric: Any = None,
    log_every_n_steps: int | None = None,
    **options: Any,
) -> Iterator[Watch]:
    """Guard a training loop of your own, in plain PyTorch or with Fabric. Every rank must enter the block.

    Args:
        model: The model as you call it, with any DDP, FSDP2, ``torch.compile`` or Fabric wrapper.
        optimizer: Its optimizer.
        on_nonfinite: ``"raise"``, ``"skip"``, ``"rollback"`` or ``"warn"``, as for ``NanWatch``.
        dirpath: The folder for incidents and curves. Without it or a logger of Fabric's, a healthy run writes nothing,
            and a failing one writes to a new folder under ``nanwatch/``.
        scaler: Your ``GradScaler``, with which ``step`` then scales the loss. Fabric's own is found without this.
        fabric: Your ``Fabric``, whose loggers then get the curves and incidents.
        log_every_n_steps: The interval between points of the curves. The default is 1 for 200 steps, and then 50.
        **options: Further options of ``NanWatch``, except ``sync_batchnorm``, ``track`` and ``checkpoint_on_stop``.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Examples:
        >>> import torch
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> with guard(model, optimizer) as watch:
        ...     loss = watch.step(lambda model, batch: model(batch).mean(), torch.ones(4, 2))
        ...     if watch.ok():
        ...         optimizer.step()
    """
    require(isinstance(model, nn.Module), "model", type(model), "a torch.nn.Module")
    require(isinstance(optimizer, Optimizer), "optimizer", type(optimizer), "one torch optimizer")
    require_count("log_every_n_steps", 1 if log_every_n_steps is None else log_every_n_steps, 1)
    for name in ("sync_batchnorm", "track", "checkpoint_on_stop"):
        if options.pop(name, None):
            raise ValueError(f"`{name}` needs a Trainer, so `guard` does not take it.")
    settings = Options(on_nonfinite=on_nonfinite, dirpath=dirpath, **options)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    setup = fabric_setup(model, optimizer, getattr(fabric, "loggers", ())) or Setup.plain(model, optimizer, scaler)

    with Patches() as patches:
        data = PlainData(patches)
        loop = PlainLoop(setup, data, partial(folders_for, setup.loggers, ""))
        loop.capabilities.append(
            PlainDashboards(loop, partial(destinations, setup.loggers, patches), log_every_n_steps)
        )
        is_watched_alone = loop.placement.world_size == 1 and dist.is_initialized()
        if dirpath is not None and is_watched_alone and dist.get_rank():
            settings = replace(settings, dirpath=os.path.join(dirpath, f"process_{dist.get_rank()}"))
        session = Session(loop, plan_for_all(settings), patches)
        watch = Watch(session, loop, setup, data)
        with session.running(watch._connect):
            patches.callback(watch._close)
            yield watch
            watch._finish()
