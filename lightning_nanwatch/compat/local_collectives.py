"""Answers c10d's ops without communicating, as if every rank held this rank's values."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.compat.dispatch import named_arguments
from lightning_nanwatch.compat.tensors import copy_all


class UnfaithfulReplayError(RuntimeError):
    """The step does something that cannot be repeated on one rank alone."""


def is_collective(op: Any) -> bool:
    return op.namespace in ("c10d", "_c10d_functional", "_c10d_functional_autograd")


def answer(op: Any, args: tuple[Any, ...]) -> Any:
    named = named_arguments(op, args, {})
    name = op.overloadpacket.__name__
    if op.namespace != "c10d":
        return _functional(name, args[0], named)
    _in_place(name, args, dist.ProcessGroup.unbox(named["process_group"]), named.get("reduce_op"))
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
    return [None, work, (args[0], work)][len(op._schema.returns)]


def _in_place(name: str, args: tuple[Any, ...], group: dist.ProcessGroup, reduce_op: Any) -> None:
    rank = group.rank()
    size = group.size()
    # Older releases of torch do not show which reduction it is, and a sum is by far the most common.
    summed = reduce_op is not None and (not hasattr(reduce_op, "op") or reduce_op.op() == dist.ReduceOp.SUM.value)
    factor = size if summed else 1
    if name in ("allreduce_", "allreduce_coalesced_", "reduce_"):
        for tensor in args[0]:
            if tensor.dtype != torch.bool:
                tensor.mul_(factor)
    elif name in ("allgather_", "gather_"):
        for outputs, own in zip(args[0], args[1], strict=False):
            for output in outputs:
                output.copy_(own)
    elif name == "_allgather_base_":
        args[0].view(size, -1).copy_(args[1].reshape(1, -1))
    elif name == "reduce_scatter_":
        for output, parts in zip(args[0], args[1], strict=True):
            output.copy_(parts[rank] * factor)
    elif name == "_reduce_scatter_base_":
        args[0].view(-1).copy_(args[1].reshape(size, -1)[rank] * factor)
    elif name == "scatter_":  # What another rank would send is a gradient for this one, and is left out.
        args[0][0].copy_(args[1][0][rank]) if args[1] else args[0][0].zero_()
    elif name == "alltoall_" and all(out.shape == own.shape for out, own in zip(args[0], args[1], strict=True)):
        copy_all(args[0], args[1])
    elif name == "alltoall_base_" and args[0].shape == args[1].shape:
        args[0].copy_(args[1])
    elif name not in ("broadcast_", "barrier", "monitored_barrier_", "send"):
        raise UnfaithfulReplayError(f"the step needs another rank's data ({name.strip('_')})")


def _functional(name: str, own: Tensor, named: dict[str, Any]) -> Tensor:
    if name in ("wait_tensor", "_wrap_tensor_autograd", "broadcast_"):
        return own
    group = named["group_name"]
    group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    factor = group.size() if named.get("reduce_op") == "sum" else 1
    if name in ("all_reduce", "broadcast"):
        return own * factor
    if name == "all_reduce_":
        return own.mul_(factor)
    if name == "all_gather_into_tensor":
        return torch.cat([own] * group.size())
    if name == "reduce_scatter_tensor":
        return own.chunk(group.size())[group.rank()] * factor
    raise UnfaithfulReplayError(f"the step needs another rank's data ({name.strip('_')})")
