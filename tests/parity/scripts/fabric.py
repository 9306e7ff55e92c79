"""A Fabric script."""

import lightning
import torch
from parts import mlp, table
from torch.nn import functional as F
from torch.utils.data import DataLoader

fabric = lightning.Fabric(accelerator="cpu", devices=2)
fabric.launch()
model = mlp()
model, optimizer = fabric.setup(model, torch.optim.RMSprop(model.parameters(), 0.01))
loader = fabric.setup_dataloaders(DataLoader(table(160), 8, shuffle=True))
for _ in range(3):
    for x, y in loader:
        fabric.backward(loss := F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        fabric.log("loss", fabric.all_reduce(loss.detach()))
