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
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.huggingface.accelerate import accelerated_setup, follow_batches
from lightning_nanwatch.adapters.lightning.fabric import fabric_setup
from lightning_nanwatch.adapters.lightning.loggers import destinations, folders_for
from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.loop import PlainDashboards, PlainLoop, device_of
from lightning_nanwatch.adapters.pytorch.models import Models
from lightning_nanwatch.adapters.pytorch.observer import Host, Observer
from lightning_nanwatch.adapters.pytorch.optimizers import Optimizers
from lightning_nanwatch.adapters.pytorch.passes import Passes
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.adapters.pytorch.turns import taking_over
from lightning_nanwatch.adapters.pytorch.watch import Watch
from lightning_nanwatch.checks.registry import plan_for_all
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.engine.support import support_of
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
        scaler: Your ``GradScaler``, with which ``step`` then scales the loss. Only ``step`` needs it, and it finds that
            of Fabric or Accelerate without this.
        fabric: Your ``Fabric``, whose loggers then get the curves and incidents.
        log_every_n_steps: The interval between points of the curves. The default is 1 for 200 steps, and then 50.
        **options: Further options of ``NanWatch``, except ``sync_batchnorm``, ``track`` and ``checkpoint_on_stop``.

    Raises:
        ValueError: If an option has a value that it cannot take.

    Examples:
        >>> import torch
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> with guard(model, optimizer):
        ...     model(torch.ones(4, 2)).mean().backward()
        ...     optimizer.step()

        Hand a step over as a function, and the whole of it can be rerun after a failure:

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
    setup = fabric_setup(model, optimizer, getattr(fabric, "loggers", ())) or accelerated_setup(
        model, optimizer, scaler
    )
    setup = setup or Setup.plain(model, optimizer, scaler)
    support = setup.reduced or support_of(setup.model)
    ddp = setup.wrapped if isinstance(setup.wrapped, DistributedDataParallel) else None
    is_shared = can_reach_ranks() and (
        support.sharded or (ddp is not None and ddp.process_group.size() == dist.get_world_size())
    )
    if dirpath is not None and not is_shared and dist.is_initialized() and dist.get_rank():
        settings = replace(settings, dirpath=os.path.join(dirpath, f"process_{dist.get_rank()}"))
    with taking_over(is_shared), Patches() as patches:
        models = Models()
        models.join(setup.model, ddp)
        optimizers = Optimizers()
        optimizers.add(setup.optimizer)
        data = PlainData(patches)
        follow_batches(data, patches)
        folders = partial(folders_for, setup.loggers, "")
        loop = PlainLoop(setup.model, models, optimizers, data, support, is_shared, folders, device_of(setup.model))
        loop.capabilities.append(
            PlainDashboards(loop, partial(destinations, setup.loggers, patches), log_every_n_steps)
        )
        session = Session(loop, plan_for_all(settings), patches)
        observer = Observer(Host(), models, optimizers, data, patches)
        watch = Watch(observer, setup)
        patches.callback(watch._close)
        if setup.strategy is not None:
            patches.wrap(setup.strategy, "clip_gradients_norm", watch._clip)
        with session.running(lambda: setattr(observer, "passes", Passes(session, loop, data))):
            yield watch
            if observer.passes is not None:
                observer.passes.finish()
