"""Has a launcher start all ranks on this machine, or only one rank. It imports no torch."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_nanwatch.parity.probe.order import Order
from lightning_nanwatch.utils.imports import intercept, when_imported

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
SIZE_VARIABLES = (
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "PMI_SIZE"),
    *("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


def launched_rank() -> int:
    return next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), 0)


def follow(order: Order) -> None:
    if order.is_one_rank:
        if launched_rank():
            os._exit(0)
        os.environ.update(dict.fromkeys(os.environ.keys() & SIZE_VARIABLES, "1"))
    when_imported("torch.distributed.launcher.api", lambda api: intercept(api, "launch_agent", partial(_launch, order)))


def _launch(order: Order, launch: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """This serves torchrun and ``accelerate launch``. Their own rendezvous may be that of a job that is running."""
    config.nproc_per_node = 1 if order.is_one_rank else order.devices or config.nproc_per_node * config.max_nodes
    config.min_nodes = config.max_nodes = 1
    config.max_restarts = 0
    config.rdzv_backend = "static"
    config.rdzv_endpoint = f"127.0.0.1:{order.port}"
    config.rdzv_configs = {"rank": 0, "timeout": 900}
    return launch(config, *args, **kwargs)
