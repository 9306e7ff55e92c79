"""A user's script, for Lightning's own launchers and torchrun: ``launched.py FOLDER STRATEGY``."""

import sys

from lightning_nanwatch import NanWatch
from tests.support.models import batches, loader, make_trainer
from tests.support.setups import Kinked


class Model(Kinked):
    def train_dataloader(self):
        own = batches(self.global_rank)
        for index in (3, 4) if self.global_rank == 1 else ():
            own[index][0][5] = 0
        return loader(own)


if __name__ == "__main__":
    watch = NanWatch("skip", max_consecutive_skips=1)
    make_trainer(sys.argv[1], [watch], devices=2, strategy=sys.argv[2], use_distributed_sampler=False).fit(Model())
