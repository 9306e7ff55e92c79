"""A classifier learns worse on two devices than on one, and nothing fails. Give this one to ``nanwatch parity``.

No fault is injected. The loss is a sum, and BatchNorm is not synced.
"""

import torch
import torch.distributed as dist
from parts import ResNet, say, shard, squares, start
from torch.nn import functional as F

start()
model = torch.nn.parallel.DistributedDataParallel(ResNet())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = shard(squares(320))
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for images, _, labels, _ in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels, reduction="sum")
        loss.backward()
        optimizer.step()
    say(f"Epoch {epoch}: loss {loss.item():.3g}")
dist.destroy_process_group()
