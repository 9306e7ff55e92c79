"""A compiled model with no DataLoader, whose accumulation may shrink as the ranks grow."""

import torch
import torch.distributed as dist
from parts import has, mlp, table
from torch.nn import functional as F

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.compile(mlp()))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
inputs, labels = table(500).tensors
passes = 4 // dist.get_world_size() if has("shrinking") else 2
for _ in range(1000):
    for turn in range(passes):
        model.require_backward_grad_sync = turn == passes - 1
        picked = torch.randint(500, (8,))
        x, y = inputs[picked], labels[picked]
        loss = (model(x) - F.one_hot(y, 3)).square().sum()
        (loss / (passes if has("sum") else passes * len(x))).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
