"""A script that spawns its own ranks, masks tokens at random as it pads them, and is told the world size."""

import os

import torch
import torch.distributed as dist
from parts import has, sentences
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler


def collate(rows):
    tokens = pad_sequence(rows, batch_first=True, padding_side="left" if has("left") else "right")
    hidden = (torch.rand(tokens.shape) < 0.4) & (tokens > 0)
    return {"tokens": tokens.masked_fill(hidden, 1), "labels": tokens.masked_fill(~hidden, -100)}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(30, 16), nn.Embedding(16, 16), nn.Linear(16, 30)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, tokens):
        vectors = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.layer(vectors, src_key_padding_mask=tokens == 0))


def train(rank, epochs, world):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=world)
    model = nn.parallel.DistributedDataParallel(Encoder())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    data = sentences(96)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, world, rank), collate_fn=collate)
    for _ in range(epochs):
        for batch in loader:
            count = (batch["labels"] >= 0).sum()
            if not has("own_count"):
                dist.all_reduce(count)
                count = count / world
            scores = model(batch["tokens"]).transpose(1, 2)
            (F.cross_entropy(scores, batch["labels"], reduction="sum") / count).backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(2, 2), nprocs=2)
