"""A user's script that never mentions the pack. ``LAUNCHER`` says how it starts its ranks."""

import os

import torch
from lightning.pytorch import LightningModule, Trainer


class Unchanged(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        rows = torch.randn(32, 2, generator=torch.Generator().manual_seed(self.global_rank))
        rows[20] /= self.global_rank == 0
        return torch.utils.data.DataLoader(rows, 8)


def train(_=None):
    strategy = "ddp_spawn" if os.environ["LAUNCHER"] == "ddp_spawn" else "ddp"
    Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, use_distributed_sampler=False).fit(
        Unchanged()
    )


if __name__ == "__main__":
    if os.environ["LAUNCHER"] == "hydra":
        import hydra

        train = hydra.main(version_base=None)(train)
    train()
