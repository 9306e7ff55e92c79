"""Collectives on the stand-in. They run over gloo until ``stall`` is called."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.standin.device import as_host, state


@dataclass
class Queue:
    is_stalled: bool = False
    is_aborted: bool = False
    length: int = 0


queue = Queue()


def stall():
    """From now on collectives are queued and never finish, as under NCCL when a peer makes another one or none.

    Each call returns at once, and the next host sync waits until the process group is aborted.
    """
    queue.is_stalled = True


def _kernel_for(op):
    def kernel(*args):
        if queue.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        if queue.is_stalled:
            queue.length += 1
            state.is_idle.clear()
        else:
            result = op(*tree_map_only(Tensor, as_host, args))
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        future = torch.futures.Future()
        future.set_result(args[0])
        work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
        return (args[0], work) if len(op._schema.returns) == 2 else work

    return kernel


def _abort(group):
    queue.is_aborted = True
    state.is_idle.set()


def _without_own_frames(current_frames=sys._current_frames):
    """A real device's code is C++, which does not show in a Python stack."""
    frames = current_frames()
    for thread, frame in frames.items():
        while frame is not None:
            if Path(frame.f_code.co_filename).parent == Path(__file__).parent:
                frames[thread] = frame.f_back
            frame = frame.f_back
    return frames


library = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch says that these replace its own kernels.
    for _name in ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "barrier"):
        library.impl(_name, _kernel_for(getattr(torch.ops.c10d, _name).default), "PrivateUse1")
_issued = dist.ProcessGroup._get_sequence_number_for_group
dist.ProcessGroup._get_sequence_number_for_group = lambda group: _issued(group) + queue.length
dist.ProcessGroup.abort = _abort
sys._current_frames = _without_own_frames
