"""A detector's loss reaches the millions, then NaN, and the job claims success.

The stand-in for the cause: the learning rate warms up to far too high a value.
"""

import torch
import torch.distributed as dist
from parts import say, shard, squares, start
from torch import nn
from torch.nn import functional as F

start()
detector = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(128, 2))
model = nn.parallel.DistributedDataParallel(detector)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e-2 * 1.15**step)
for step, (images, _, _, corners) in enumerate(shard(squares(1280))):
    optimizer.zero_grad()
    loss = F.mse_loss(model(images), corners / 10)
    loss.backward()
    optimizer.step()
    warmup.step()
    say(f"Step {step}: loss {loss.item():.3g}")
say("Training finished successfully.")
dist.destroy_process_group()
