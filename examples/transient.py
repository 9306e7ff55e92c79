"""MoCo goes NaN at a different step in each run.

The stand-in for the cause: one layer's output is NaN once, on rank 1, and the gather carries it into every queue.
"""

import copy

import torch
import torch.distributed as dist
from parts import ResNet, say, shard, squares, start
from torch import Tensor, nn
from torch.nn import functional as F


class MoCo(nn.Module):
    queue: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.query_encoder = ResNet(16)
        self.key_encoder = copy.deepcopy(self.query_encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(128, 16)))

    def forward(self, images: Tensor) -> Tensor:
        queries = F.normalize(self.query_encoder(images))
        keys = F.normalize(self.key_encoder(images.roll(1, dims=-1)))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], dim=1)
        gathered = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, keys)
        self.queue.copy_(torch.cat([*gathered, self.queue])[: len(self.queue)])
        return logits / 0.2


def spoil_once(layer: nn.Module) -> None:
    def spoil(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        hook.remove()
        return output + torch.nan

    hook = layer.register_forward_hook(spoil)


rank = start()
moco = MoCo()
model = nn.parallel.DistributedDataParallel(moco)
optimizer = torch.optim.SGD(moco.query_encoder.parameters(), 0.003, momentum=0.9)
for step, (images, _, _, _) in enumerate(shard(squares(320))):
    if (rank, step) == (1, 17):
        spoil_once(moco.key_encoder.layer.conv)
    for key, query in zip(moco.key_encoder.parameters(), moco.query_encoder.parameters(), strict=True):
        key.lerp_(query.detach(), 0.01)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), torch.zeros(len(images), dtype=torch.int64))
    loss.backward()
    optimizer.step()
say(f"Last loss {loss.item():.3g}. The queue is {'finite' if moco.queue.isfinite().all() else 'not finite'}.")
dist.destroy_process_group()
