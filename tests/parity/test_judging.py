"""The parts of a command's comparison that need no second process."""

import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from lightning_nanwatch.parity.command.judge_logged import LoggedFigures
from lightning_nanwatch.parity.probe.joining import Carrier, join
from lightning_nanwatch.parity.probe.stated_size import StatedSize
from lightning_nanwatch.parity.probe.trace import CannotCompare, Figure, Moment, Reading, Trace
from lightning_nanwatch.parity.shared_noise import SharedNoise


def causes(one, ranks, is_of_epoch=True, is_result=False):
    """A rank whose value is None has not logged it. Each rank has had two batches of 8."""

    def trace(rank, value, losses):
        figures = {} if value is None else {Moment("figure", is_of_epoch, 2): Figure(float(value), False, is_result)}
        return Trace(rank, figures=figures, losses=losses, readings={"": Reading(9, 8, [8, 8])})

    traces = [trace(rank, value, [[2.2, 1.1], [1.8, 0.9]][rank]) for rank, value in enumerate(ranks)]
    return [each.cause for each in LoggedFigures(trace(0, one, [2.0, 1.0]), traces, 1e-3, True).differences]


@pytest.mark.parametrize(
    ("one", "ranks", "options", "expected"),
    [
        (0.5, [0.5, 0.5], {}, []),
        (0.5, [0.25, 0.25], {}, ["divided_by_n"]),
        (0.3, [0.6, None], {}, ["counted_n_times"]),
        (0.5, [0.47, 0.47], {}, ["unknown"]),
        (0.5, [0.4, None], {}, ["own_share"]),
        (0.5, [0.4, 0.6], {"is_result": True}, ["own_share"]),
        (0.5, [0.4, 0.6], {}, []),  # Nothing acts on this one.
        (1.5, [1.65, 1.35], {"is_result": True}, []),  # This is each rank's own mean loss.
        (25, [50, 50], {}, ["counted_n_times"]),
        (16, [8, 8], {}, []),  # This is the batch size.
        (1, [2, 2], {}, []),  # This is the world size.
        (0.5, [0.4, 0.6], {"is_of_epoch": False}, []),
        (70, [35, 35], {"is_of_epoch": False}, []),
        (0.7, [1.4, 1.4], {"is_of_epoch": False}, ["counted_n_times"]),
    ],
)
def test_logged_figures(one, ranks, options, expected):
    assert causes(one, ranks, **options) == expected


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("seed", range(8))
def test_each_sample_keeps_its_random_mask_however_it_is_padded(side, seed):
    def collate(rows):
        tokens = pad_sequence(rows, batch_first=True, padding_side=side)
        return {"tokens": tokens.masked_fill((torch.rand(tokens.shape) < 0.3) & (tokens > 0), 1)}

    def unpadded(*batches):
        return [row[row > 0].tolist() for each in batches for row in each["tokens"]]

    draw = random.Random(seed)
    rows = [[torch.arange(2, draw.randint(4, 12)) for _ in range(draw.randint(2, 4))] for _ in range(3)]
    shares = [Carrier(collate, True, None)(each) for each in rows]
    whole, padded = join(shares, collate)
    assert unpadded(whole) == unpadded(*(each.batch for each in shares))
    assert padded is None or torch.equal(torch.cat([each["tokens"] for each in padded]), whole["tokens"])


@pytest.mark.parametrize("seed", range(8))
def test_a_sample_keeps_its_noise_and_its_label_in_a_batch_that_is_sorted(seed):
    def collate(rows):
        rows = sorted(rows, key=lambda each: -len(each[0]))
        values = pad_sequence([row + torch.rand(len(row)) for row, _ in rows])
        return values, torch.tensor([len(row) for row, _ in rows]), torch.tensor([label for _, label in rows])

    def samples(*batches):
        rows = (zip(values.T, lengths, labels, strict=True) for values, lengths, labels in batches)
        return sorted((int(label), row[:length].tolist()) for each in rows for row, length, label in each)

    draw = random.Random(seed)
    rows = [[(torch.full((draw.randint(9, 12),), 5.0), draw.randint(0, 1)) for _ in range(4)] for _ in range(2)]
    shares = [Carrier(collate, True, None)(each) for each in rows]
    whole, _ = join(shares, collate)
    assert samples(whole) == samples(*(each.batch for each in shares))
    assert whole[1].tolist() == sorted(whole[1].tolist(), reverse=True)


def test_ready_made_batches_are_concatenated_if_they_fit():
    def shares(*widths):
        return [Carrier(lambda each: each, False, 3)((torch.ones(4, each), list("abcd"))) for each in widths]

    whole, _ = join(shares(5, 5), default_collate)
    assert (whole[0].shape, whole[1]) == ((6, 5), list("abcabc"))
    with pytest.raises(CannotCompare, match="cannot be joined"):
        join(shares(5, 7), default_collate)


@pytest.mark.parametrize("sizes", [[4, 4], [5, 2], [2, 2, 2]])
def test_a_sample_gets_the_same_noise_on_one_device(sizes):
    def draws(noise, shares):
        noise.note_batch(shares)
        noise.begin()
        try:
            rows = torch.randn(sum(shares), 3) + torch.from_numpy(np.random.rand(sum(shares), 1))
            return rows + torch.rand(3) * random.random()
        finally:
            noise.close()

    ranks = [SharedNoise(None) for _ in sizes]
    parts = [draws(noise, [size]) for noise, size in zip(ranks, sizes, strict=True)]
    whole = draws(SharedNoise({shape for each in ranks for shape in each.shapes}), sizes)
    assert len(whole.unique()) > 3 and torch.equal(whole, torch.cat(parts))


def test_only_the_number_that_is_the_world_size_becomes_1():
    def train(rank, epochs, options):
        size.note_size(options["nodes"] * options["gpus"])
        return epochs, options

    size = StatedSize()
    assert size.run(train, [0, 2, {"layers": 2, "nodes": 1, "gpus": 2}], {}, 2) == (
        2,
        {"layers": 2, "nodes": 1, "gpus": 1},
    )
