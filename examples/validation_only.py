"""A U-Net trains well, but its validation loss is NaN, and only on several devices.

The stand-in for the cause: eight unlabelled images, which the sampler deals into one batch of rank 1.
"""

import torch
import torch.distributed as dist
from parts import UNet, say, shard, squares, start

start()
held_out = squares(64, seed=1)
held_out.tensors[1][33:48:2] = -100  # Cross-entropy ignores this label.
model = torch.nn.parallel.DistributedDataParallel(UNet())
criterion = torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for images, masks, _, _ in shard(squares(256)):
    optimizer.zero_grad()
    criterion(model(images), masks).backward()
    optimizer.step()

model.eval()
total = torch.zeros(())
with torch.no_grad():
    for images, masks, _, _ in shard(held_out, shuffle=False):
        total += criterion(model(images), masks)
dist.all_reduce(total)
say(f"Validation loss {total.item() / 8:.3g}")
dist.destroy_process_group()
