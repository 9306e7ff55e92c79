"""Gives the ranks a process group of their own on this machine, and makes a group of one behave as one device."""

import os
from collections.abc import Callable
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_nanwatch.compat.distributed import SPAWNED
from lightning_nanwatch.parity.probe.order import Order
from lightning_nanwatch.parity.probe.stated_size import StatedSize, name_of
from lightning_nanwatch.parity.probe.trace import Trace
from lightning_nanwatch.utils.imports import arguments_of, intercept


class Group:
    """Stands between the script and torch.distributed.

    Args:
        source: These are the traces of the first run.
        on_error: This is told of an exception that ends a spawned process.
    """

    def __init__(
        self, order: Order, trace: Trace, gpus: int, source: list[Trace], on_error: Callable[[BaseException], None]
    ) -> None:
        self._order = order
        self._trace = trace
        self._gpus = gpus
        self._source = source
        self._on_error = on_error
        self._size = StatedSize()

    def install(self) -> None:
        for module in (dist, dist.distributed_c10d, import_module("torch.distributed.device_mesh")):
            if hasattr(module, "init_process_group"):
                intercept(module, "init_process_group", self._init)
        intercept(dist, "new_group", self._new_group)
        intercept(import_module("torch.multiprocessing.spawn"), SPAWNED, self._spawned)
        intercept(BaseProcess, "run", self._run)
        if self._order.is_one_rank:
            intercept(dist, "all_gather", _gather_list)
            intercept(dist, "all_gather_into_tensor", _gather_into)
            intercept(DistributedSampler, "__init__", _sample_alone)

    def _init(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = arguments_of(original, *args, **kwargs)
        rank, size = (
            given[name] if given.get(name, -1) >= 0 else int(os.environ[name.upper()])
            for name in ("rank", "world_size")
        )
        if self._order.is_one_rank:
            if rank:
                os._exit(0)
            self._size.note_size(size)
            self._trace.states_its_size = size > 1
            size = 1
        self._trace.rank = rank
        self._trace.world_size = size
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self._order.port))
        given |= {"rank": rank, "world_size": size, "init_method": "env://", "store": None}
        original(**self._with_backend(given))

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(**self._with_backend(arguments_of(original, *args, **kwargs)))

    def _with_backend(self, given: dict[str, Any]) -> dict[str, Any]:
        """NCCL refuses two ranks on one GPU."""
        if self._gpus >= self._trace.world_size:
            return given
        return {name: value for name, value in given.items() if name not in ("device_id", "pg_options")} | {
            "backend": "gloo"
        }

    def _spawned(self, original: Callable[..., None], function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(lambda *arguments: self._enter(function, *arguments), *args, **kwargs)

    def _run(self, original: Callable[[Any], None], process: Any) -> None:
        if (target := getattr(process, "_target", None)) is not None and not _is_torchs(target):
            process._target = lambda *args, **kwargs: self._enter(target, *args, **kwargs)
        original(process)

    def _enter(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._trace.entry = name_of(function)
        is_rank = self._order.is_one_rank and self._source[0].entry == self._trace.entry
        is_of_script = not getattr(function, "__module__", "").startswith(("lightning.", "pytorch_lightning."))
        try:
            self._size.run(function, list(args), kwargs, len(self._source) if is_rank and is_of_script else None)
        except Exception as error:
            self._on_error(error)
            raise


def _is_torchs(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _gather_list(
    original: Callable[..., Any], tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """One device gathers nothing, and so loses no gradient."""
    work = original(tensor_list, tensor.detach(), *args, **kwargs)
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor_list[0] = tensor.clone()
    return work


def _gather_into(
    original: Callable[..., Any], output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    work = original(output_tensor, input_tensor.detach(), *args, **kwargs)
    if input_tensor.requires_grad and torch.is_grad_enabled():
        output_tensor.copy_(input_tensor.reshape(output_tensor.shape))
    return work


def _sample_alone(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(**arguments_of(original, *args, **kwargs) | {"num_replicas": 1, "rank": 0})
