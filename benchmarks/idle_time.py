"""How long an accelerator idles after the pack's host sync: ``python -m benchmarks.idle_time``.

It is the host's time from the end of that sync until the optimizer has its gradients and goes on with its own code. It
is measured on two ranks with 300 tensors, on CUDA if there is a GPU, and otherwise on the tests' stand-in device.
"""

import sys
import tempfile
import time
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import nn

from tests.support.accelerators import on
from tests.support.models import Net, batches, fit
from tests.support.ranks import run_ranks

TARGET_MS = 0.5
STEPS = 56


def idle_times(rank: int, kind: str) -> list[float]:
    synced = 0.0
    times = []
    to_numpy = torch.Tensor.numpy

    def numpy(tensor: torch.Tensor) -> Any:
        nonlocal synced
        synced = time.perf_counter()  # The table is read as `.cpu().numpy()`.
        return to_numpy(tensor)

    def timed(closure: Any) -> Any:
        loss = closure()
        times.append(time.perf_counter() - synced)
        return loss

    def step(optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        return original(optimizer, lambda: timed(closure))

    original = torch.optim.SGD.step
    step.__module__ = original.__module__
    model = Net(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01), norm=nn.Identity)
    model.body.extend(nn.Linear(16, 16) for _ in range(148))
    torch.Tensor.numpy = numpy
    torch.optim.SGD.step = step
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, model, batches(rank, STEPS), **on(kind))
    return times[36:]


def main() -> int:
    kind = "cuda" if torch.cuda.is_available() else "standin"
    slowest = max(median(each) for each in run_ranks(partial(idle_times, kind=kind), timeout=300)) * 1e3
    print(f"\nFrom the host sync to the optimizer, on {kind}: {slowest:.2f} ms on the slower rank, against {TARGET_MS}")
    return int(slowest > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
