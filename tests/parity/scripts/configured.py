"""A Trainer that Hydra or LightningCLI sets up."""

import hydra
import lightning.pytorch as pl
from lightning.pytorch.cli import LightningCLI
from parts import has, table
from torch.utils.data import DataLoader
from trainer import Model


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(table(160), 16 // self.trainer.world_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(table(48, seed=1), 8)


@hydra.main(version_base="1.3")
def main(config):
    pl.Trainer(accelerator="cpu", devices=config.devices, max_epochs=5).fit(Model(), datamodule=Data())


if __name__ == "__main__":
    LightningCLI(Model, Data) if has("fit") else main()
