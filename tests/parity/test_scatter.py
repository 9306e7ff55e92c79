"""``check_scatter``, held against torch's own ``scatter`` with only the copy to a GPU taken out."""

import itertools
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import zeros
from torch.nn.parallel import scatter_gather

from lightning_nanwatch import check_scatter

Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: object


@pytest.fixture
def scatter(monkeypatch):
    on_cpu = SimpleNamespace(apply=lambda devices, _, dim, tensor: tensor.chunk(len(devices), dim))
    monkeypatch.setattr(scatter_gather, "Scatter", on_cpu)
    return lambda inputs, devices, dim=0: scatter_gather.scatter(inputs, range(devices), dim)


def found(inputs, devices=2, **options):
    return [(each.path, each.kind) for each in check_scatter(inputs, devices, **options)]


def target(boxes):
    return {"boxes": zeros(boxes, 4), "labels": zeros(boxes), "image_id": torch.tensor(7)}


@pytest.mark.parametrize("sequence", [list, tuple])
@pytest.mark.parametrize("boxes", [(2,), (2, 2), (4, 1), (0, 2, 5), (3, 3, 3), (4, 4, 4, 4)])
def test_a_detection_batch(scatter, sequence, boxes):
    inputs = sequence(zeros(3, 8, 8) for _ in boxes), sequence(map(target, boxes))
    findings = {each.path: each.message for each in check_scatter(inputs, [0, 1])}
    assert len(findings) == 4 * len(boxes)
    for index in range(len(boxes)):
        assert "channels are cut across devices into 2, 1" in findings[f"[0][{index}]"]
        assert "its boxes are" in findings[f"[1][{index}]['boxes']"]
        assert "0-dim" in findings[f"[1][{index}]['image_id']"]
    assert all('strategy="ddp"' in message for message in findings.values())
    with pytest.raises(RuntimeError, match="1-dimensional"):
        scatter(inputs, 2)
    assert [len(images[0]) for images in scatter(inputs[0], 2)] == [2, 1]


@pytest.mark.parametrize(
    "inputs",
    [
        (),
        zeros(8, 3),
        [zeros(8, 3, 4, 4), zeros(8)],
        (zeros(8, 3), None, "mode", 0.5, [], {}, ["cat", "dog"], Record("text")),
        ({"ids": zeros(4, 9), "more": OrderedDict(mask=zeros(4, 9)), "shape": (1, 3, 8, 8)}, Pair(zeros(4), zeros(4))),
        ([zeros(4, 3, 8, 8), zeros(4, 3, 6, 6)], zeros(4)),
        ([zeros(4, 3, 8, 8)] * 4,),
        ([{"x": zeros(6, 2)}, {"x": zeros(6, 2)}],),
    ],
)
def test_inputs_that_split_well(inputs):
    assert found(inputs) == []


def test_shares_and_dropped_samples_match_torch(scatter):
    for size, other, devices in itertools.product(range(1, 12), range(1, 12), range(2, 6)):
        inputs = zeros(size, 2), zeros(other)
        shares = [len(first) for first, _ in scatter((inputs[0], None), devices)]
        findings = check_scatter(inputs, devices)
        kinds = {each.kind for each in findings}
        assert ("idle_device" in kinds, "single_sample" in kinds) == (len(shares) < devices, 1 in shares)
        assert ("unequal_sizes" in kinds) == (size != other)
        delivered = sum(len(x) + len(y) for x, y in scatter(inputs, devices))
        assert any("dropped" in each.message for each in findings) == (delivered < size + other)


@pytest.mark.parametrize(
    "whole",
    [
        Record([zeros(4)]),
        UserDict(x=zeros(4)),
        SimpleNamespace(x=zeros(4)),
        np.zeros((4, 2)),
        list("abcd"),
        tuple("abcd"),
        [5, 3, 2, 1],
        [{"file": "a"}] * 4,
    ],
)
def test_what_every_device_gets_whole(scatter, whole):
    assert found((zeros(4, 2), whole)) == [("[1]", "copied_whole")]
    assert all(copy is whole or copy == whole for _, copy in scatter((zeros(4, 2), whole), 2))


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("bad", [torch.tensor(1.0), zeros(4, 2).to_sparse(), defaultdict(list, x=zeros(4))])
def test_what_scatter_raises_on(scatter, bad, devices):
    assert found({"bad": bad}, devices) == [("['bad']", "unsplittable")]
    with pytest.raises((RuntimeError, TypeError)):
        scatter({"bad": bad}, devices)


@pytest.mark.parametrize("boxes", [(2, 2, 2, 2), (2, 4, 6, 2)])
def test_boxes_beside_stacked_images(boxes):
    inputs = zeros(4, 3, 8, 8), [zeros(count, 4) for count in boxes]
    assert found(inputs) == [(f"[1][{index}]", "cut_sample") for index in range(4)]
    assert found(inputs, 1) == []


def test_a_bare_list_of_images():
    assert found([zeros(3, 8, 8), zeros(3, 9, 9)]) == [("[0]", "cut_sample"), ("[1]", "cut_sample")]


def test_another_axis():
    inputs = zeros(7, 4, 2), zeros(9, 4)
    assert found(inputs, dim=1) == []
    assert found((*inputs, zeros(4)), dim=1) == [("[2]", "unsplittable")]


@pytest.mark.parametrize("devices", [0, -1, [], "2", 2.0, True, None])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="`devices` must be"):
        check_scatter((), devices)


def test_inputs_that_contain_themselves():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        check_scatter(loop, 2)
