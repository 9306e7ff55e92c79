"""A U-Net trains on one device. On two, its loss rises at once and turns NaN.

The stand-in for the cause: what the all-reduce delivers is garbled beneath DDP.
"""

from typing import Any

import torch
import torch.distributed as dist
from parts import UNet, say, shard, squares, start
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode


class BrokenLink(TorchDispatchMode):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.c10d.allreduce_.default:
            dist.Work.unbox(result[1]).wait()
            args[0][0].mul_(self.gain)
        return result


start()
model = torch.nn.parallel.DistributedDataParallel(UNet())
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step, (images, masks, _, _) in enumerate(shard(squares(96))):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), masks)
    with BrokenLink(-10 if step < 2 else torch.nan):
        loss.backward()
    optimizer.step()
    say(f"Step {step}: loss {loss.item():.3g}")
dist.destroy_process_group()
