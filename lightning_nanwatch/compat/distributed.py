"""Process groups, their store, and ``DistributedDataParallel``."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

#: This maps each collective method of ``ProcessGroup`` to its op, and to the position of the tensors that a rank gives
#: it. No release of torch has all of them.
COLLECTIVES: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("allgather", "all_gather_single", "_allgather_base"), ("all_gather", 1)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"), ("reduce_scatter", 1)),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), ("all_to_all", 1)),
    **dict.fromkeys(("barrier", "monitored_barrier"), ("barrier", None)),
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", None),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
}
#: DDP broadcasts buffers with this function of ``torch.distributed``.
BROADCAST_BUFFERS = "_broadcast_coalesced"
#: This method of DDP calls it.
SYNC_BUFFERS = "_distributed_broadcast_coalesced"
#: This function of ``distributed_c10d`` is given None when the default group is destroyed or aborted.
SET_DEFAULT_GROUP = "_update_default_pg"
#: This method of DDP refuses ``nn.SyncBatchNorm`` on the CPU, and does nothing else.
REFUSE_SYNC_BATCH_NORM = "_passing_sync_batchnorm_handle"

comm_hooks: Callable[[Any], list[Any]] = attrgetter("_comm_hooks")
is_in_join: Callable[[Any], bool] = attrgetter("_join_config.enable")


def has_store() -> bool:
    return hasattr(dist.distributed_c10d, "_get_default_store")


def default_store(prefix: str) -> dist.Store:
    """This process's existing connection to the store of the process group."""
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def process_groups() -> list[dist.ProcessGroup]:
    """All process groups, in the order in which torch aborts them. That is the same on every rank."""
    names = dict(dist.distributed_c10d._world.pg_names)
    return sorted(names, key=names.__getitem__, reverse=True)


def backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def _can_group_calls(backend: Any) -> bool:
    return hasattr(backend, "_group_start") or getattr(backend, "supports_coalescing", False)


@contextmanager
def nccl_group_call() -> Iterator[None]:
    """Have NCCL take the calls in the block together. Aborts that it takes one by one can wait for each other."""
    with ExitStack() as stack:
        with suppress(AttributeError, RuntimeError, StopIteration):  # Other backends have no such call.
            backend = next(filter(_can_group_calls, backends(dist.group.WORLD)))
            if hasattr(backend, "_group_start"):
                backend._group_start()
                stack.callback(backend._group_end)
            else:  # From 2.16 on, torch's own abort does this.
                backend._start_coalescing()
                stack.callback(backend._end_coalescing)
        yield


def timeout_of(group: Any) -> float | None:
    """The seconds after which a collective fails in this process group, if its backend says so."""
    with suppress(AttributeError, RuntimeError, ValueError):
        return min(each.options._timeout for each in backends(group)).total_seconds()
    return None


def functional_collectives() -> ModuleType:
    return import_module("torch.distributed._functional_collectives")


def register_fake_backend() -> None:
    """Make the backend ``"fake"`` known, whose collectives do nothing."""
    import_module("torch.testing._internal.distributed.fake_pg")


def has_unusual_reducer(ddp: Any) -> bool:
    """Whether DDP is set to reduce gradients in place, late, in Python or in another precision."""
    settings = ("gradient_as_bucket_view", "_use_python_reducer", "_delay_all_reduce_params", "mixed_precision")
    return any(getattr(ddp, name, None) for name in settings)


def comm_hook_name(ddp: Any) -> str | None:
    return ddp._get_ddp_logging_data().get("comm_hook")


def unfinished_reduction(ddp: Any) -> str | None:
    """If DDP still waits for an unused parameter's gradient, return the error that it will raise next."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    return None


def bucketed_parameters(ddp: Any) -> list[Tensor]:
    """Tensors that share their memory with the parameters that DDP averages, or none if it does not say."""
    try:
        return [each for bucket in ddp.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()]
    except (AttributeError, RuntimeError):
        return []


def inputs_on(device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move a model's inputs to its device, as DDP's forward pass does."""
    (moved_args,), (moved_kwargs,) = import_module("torch.distributed.utils")._to_kwargs(args, kwargs, device, False)
    return moved_args, moved_kwargs


#: ``torch.multiprocessing.spawn`` calls the user's function in each child through this function of its module.
SPAWNED = "_wrap"
