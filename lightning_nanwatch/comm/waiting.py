"""Tells from a rank's stack whether it waits for the other ranks, and whether an error came out of such a wait."""

import re
from collections.abc import Iterable
from itertools import dropwhile, takewhile
from pathlib import Path
from traceback import walk_tb
from types import FrameType

import torch.distributed as dist

from lightning_nanwatch.compat.distributed import SYNC_BUFFERS
from lightning_nanwatch.records.internal_errors import RankLostError

Stack = tuple[tuple[str, int, str], ...]  # Each frame has its file, line and function. The innermost comes first.

_PASSES_ON = re.compile(r"lightning_nanwatch/.*/(history|patches|collective_tap|untraced)\.py$|/_dynamo/")
TAP = "lightning_nanwatch/capture/collective_tap.py"
# Writing a sharded checkpoint is work, although its code is under torch/distributed too.
_COMMUNICATES = re.compile(
    rf"torch/distributed/(?!(_shard/)?checkpoint/)|torch/nn/parallel/|lightning_nanwatch/comm/|{re.escape(TAP)}"
)
_LOADS = re.compile(r"torch/utils/data/dataloader\.py$|/loops/fetchers\.py$")
_SPAWNED_FROM = "spawn_main"  # Above this, a child of multiprocessing has one frame that looks like the user's.
_AUTOGRAD = "torch/autograd/"  # A backward pass computes first, and then waits for DDP's all-reduce.
_TABLES_WAIT = "lightning_nanwatch/comm/exchange.py:_wait"
_GLOOS_SOURCE = re.compile(r"gloo/[\w/]+\.(cc|h):\d+")


def stack_of(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    """Describe these frames, innermost first, without our own that only pass a collective on."""
    described = [(Path(frame.f_code.co_filename).as_posix(), line, frame.f_code.co_name) for frame, line in frames]
    described = list(takewhile(lambda each: each[2] != _SPAWNED_FROM, described))
    stack = tuple(dropwhile(lambda each: _PASSES_ON.search(each[0]), described))
    taps = [each for each in described[: len(described) - len(stack)] if TAP in each[0]]
    # Code that calls a method of a process group itself has no frame of torch's to show that it waits.
    return (stack if not taps or waits_for_peers(stack, True) else (taps[0], *stack))[:100]


def waits_for_peers(stack: Stack, is_computing: bool) -> bool:
    """Whether the stack ends in a wait for other ranks. Under NCCL, any line that reads a tensor may be one too.

    Args:
        is_computing: The rank has not finished its own part of a backward pass.
    """
    if any(function == dist.destroy_process_group.__name__ for _, _, function in stack):
        return False  # The rank is done, however long the backend keeps it there.
    file = stack[0][0] if stack else ""
    return bool(_COMMUNICATES.search(file)) or (_AUTOGRAD in file and not is_computing)


def is_loading(stack: Stack) -> bool:
    """Whether the stack is that of a rank which fetches a batch, or waits for its loader's workers."""
    return any(_LOADS.search(file) for file, _, _ in stack)


def is_communication_error(error: BaseException) -> bool:
    """Whether this is what a rank sees when another has gone.

    gloo raises a plain ``RuntimeError`` for that, so it counts by where it was raised: in one of torch's collectives,
    or in gloo's own C++ source, which is all that shows of a backward pass or of the user's own ``wait``.
    """
    if isinstance(error, (dist.DistError, RankLostError)):
        return True
    if type(error) is not RuntimeError:
        return False
    frames = [*walk_tb(error.__traceback__)][::-1]
    if frames and frames[0][0].f_code.co_filename == dist.distributed_c10d.__file__:
        return True
    is_in_a_wait = any(
        function == SYNC_BUFFERS or f"{file}:{function}".endswith(_TABLES_WAIT)
        for file, _, function in stack_of(frames)[:1]
    )
    return is_in_a_wait or bool(_GLOOS_SOURCE.search(str(error)))
