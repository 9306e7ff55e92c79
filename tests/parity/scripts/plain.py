"""A DDP script for torchrun, which is written for GPUs and logs to TensorBoard."""

import os
import shutil

import torch
import torch.distributed as dist
from parts import has, mlp, table
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

dist.init_process_group("nccl")
rank, world, device = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(device)
if rank == 0:
    shutil.rmtree("kept", ignore_errors=True)
    os.makedirs("kept")
    writer = SummaryWriter("kept")
inner = mlp(norm=has("norm")).to(device)
if has("sync_norm"):
    inner = torch.nn.SyncBatchNorm.convert_sync_batchnorm(inner)
model = inner if has("by_hand") else torch.nn.parallel.DistributedDataParallel(inner, device_ids=[device])
for parameter in inner.parameters():
    dist.broadcast(parameter.data, 0)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
data, held = table(160), table(48, seed=1)
size = 16 // world if has("fixed_global") else 8
loader = DataLoader(data, size, sampler=DistributedSampler(data), num_workers=int(has("workers")))
validation = DataLoader(held, 8, sampler=None if has("rank_0_validates") else DistributedSampler(held))
for epoch in range(5):
    model.train()
    total = 0
    for step, (x, y) in enumerate(loader):
        scores = (inner if has("bypass") else model)(x.cuda(non_blocking=True))
        loss = F.cross_entropy(scores, y.to(f"cuda:{device}"), reduction="sum" if has("over_size") else "mean")
        loss = loss / size if has("over_size") else loss
        if has("reduced_loss"):
            dist.all_reduce(loss)
            loss = loss / world
        optimizer.zero_grad()
        (loss * world if has("times_world") else loss).backward()
        for parameter in model.parameters() if has("by_hand") else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= world
        optimizer.step()
        total += loss.item()
        if rank == 0:
            writer.add_scalar("loss", loss, step)
    if has("at_the_end") and epoch < 4:
        continue
    model.eval()
    sums = torch.zeros(2, device=device)
    with torch.no_grad():
        for x, y in validation if rank == 0 or not has("rank_0_validates") else ():
            sums += torch.stack([F.cross_entropy(inner(x.to(device)), y.to(device)), torch.ones((), device=device)])
    if not (has("own_share") or has("rank_0_validates")):
        dist.all_reduce(sums)
    if rank == 0:
        writer.add_scalar("epoch_loss", total / len(loader), epoch)
        writer.add_scalar("val_loss", sums[0] / sums[1], epoch)
        torch.save(obj=inner.state_dict(), f="kept/last.ckpt")
        inner.load_state_dict(torch.load("kept/last.ckpt"))
dist.destroy_process_group()
