"""FSDP2 with bfloat16 autocast, or DDP inside a guard block."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from parts import has, mlp, table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_nanwatch import guard

dist.init_process_group("gloo")
torch.manual_seed(0)
if has("guard"):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
else:
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
data = table(160)
with guard(model, optimizer) if has("guard") else nullcontext():
    for _ in range(3):
        for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):
            with torch.autocast("cpu", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
