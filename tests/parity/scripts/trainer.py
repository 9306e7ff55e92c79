"""A Lightning script."""

import random
import time

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from parts import has, mlp, table
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = mlp(norm=has("norm"))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.register_buffer("centre", torch.zeros(3))

    def on_train_epoch_start(self):
        self.right = 0
        self.began = time.perf_counter()

    def training_step(self, batch, _):
        x, y = batch
        if has("noise"):
            x = x + torch.randn_like(x) * random.random() + torch.tensor(np.random.rand(len(x), 1)).float()
        scores = self.body(x)
        self.right += int((scores.argmax(1) == y).sum())
        if has("local_centre"):
            self.centre.lerp_(scores.detach().mean(0), 0.1)
        if has("gather"):
            scores, y = (self.all_gather(each).flatten(0, 1) for each in (scores, y))
        loss = F.cross_entropy(scores, y, reduction="sum" if has("sum") else "mean")
        loss = loss + 1e-4 * sum(each.square().sum() for each in self.parameters()) if has("gather") else loss
        self.log("train_loss", loss, on_epoch=True)
        self.log("batch", float(len(x)), on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return loss

    def on_train_epoch_end(self):
        if has("timed"):
            self.log("epoch_time", time.perf_counter() - self.began)
        if has("whole_count"):
            self.log("train_acc", self.right / 320)

    def validation_step(self, batch, _):
        scores = self.body(batch[0])
        self.accuracy(scores, batch[1])
        self.log("val_acc", self.accuracy)
        self.log("val_loss", F.cross_entropy(scores, batch[1]), sync_dist=not has("unsynced"))

    def configure_optimizers(self):
        world = self.trainer.world_size
        rate = 0.01 * (world if has("scaled_rate") else 1)
        optimizer = torch.optim.AdamW(
            self.parameters(), rate, weight_decay=0.5 * world if has("scaled_decay") else 0.01
        )
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


if __name__ == "__main__":
    callbacks = [ModelCheckpoint("kept", monitor="val_loss", save_last="link"), LearningRateMonitor()]
    trainer = pl.Trainer(
        accelerator="gpu" if has("gpus") else "cpu",
        devices=2,
        strategy="ddp_spawn" if has("spawn") else "auto",
        max_epochs=10,
        accumulate_grad_batches=2 if has("accumulate") else 1,
        gradient_clip_val=0.1,
        check_val_every_n_epoch=5,
        callbacks=callbacks + [NanWatch(sync_batchnorm=True)] * has("pack"),
    )
    trainer.fit(Model(), DataLoader(table(320), 8, shuffle=True), DataLoader(table(51, seed=1), 8))
