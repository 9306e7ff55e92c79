"""A ResNet is NaN on the first device and fine on the second.

The stand-in for the cause: one layer's output is always NaN on rank 0, whatever the data.
"""

import torch
import torch.distributed as dist
from parts import ResNet, say, shard, squares, start
from torch.nn import functional as F

rank = start()
model = torch.nn.parallel.DistributedDataParallel(ResNet())
if rank == 0:
    model.module.layer.conv.register_forward_hook(lambda module, inputs, output: output + torch.nan)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step, (images, _, labels, _) in enumerate(shard(squares(96))):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    say(f"Step {step}: loss {loss.item():.3g}")
dist.destroy_process_group()
