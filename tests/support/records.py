"""A dataset of dicts with file names, which Lightning shards. Rank ``r`` of ``n`` gets indices ``r, r + n, ...``."""

from pathlib import Path

import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.models import Net, samples


def records(count=96, **changes):
    """``changes`` maps a field to ``{index: value}``."""
    rows = [
        {"x": x, "y": y, "file_name": f"scan_{i}.npy"} for i, (x, y) in enumerate(zip(*samples(count), strict=True))
    ]
    for name, values in changes.items():
        for index, value in values.items():
            rows[index][name] = value
    return rows


def in_order(rows, rank, world=2, size=8, **options):
    return DataLoader(rows, size, sampler=DistributedSampler(rows, world, rank, shuffle=False), **options)


class OnRecords(Net):
    def loss(self, batch):
        return F.cross_entropy(self(batch["x"]), batch["y"])  # the loss


def line_of(marker, file):
    """The ``source`` of the line that ends with this comment."""
    lines = Path(file).read_text().splitlines()
    return f"{Path(file).name}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {marker}'))}"


def named(incident):
    return [(each["index"], each["id"]) for each in incident.samples]


def number_of(source):
    """The line of a ``source``. A function that is sent to the ranks by value loses the name of its file."""
    return int(source.rpartition(":")[2])


def marked(marker, file):
    return number_of(line_of(marker, file))
