"""The user's containers are read and copied without any of their own methods."""

from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from lightning_nanwatch.utils.batches import batch_size, map_tensors, select, structure, tensors_of

METHODS = "__getitem__ __setitem__ __iter__ __getattr__ __setattr__ __copy__ __reduce_ex__ __init__ __new__"
METHODS += " items values keys append extend update"


def refuse(*_, **__):
    raise AssertionError("A method of the user's was called.")


def sealed(base, fill):
    kind = type("Sealed", (base,), {})
    batch = fill(kind)
    for name in METHODS.split():
        setattr(kind, name, refuse)
    return batch


class Wrapped(Mapping):
    def __init__(self, store):
        self.options = {"pad": 0}
        self.store = store

    __getitem__ = __iter__ = __len__ = refuse


class Graph:
    def __init__(self, x):
        self.x = x


class SlottedGraph:
    __slots__ = ("x",)
    __init__ = Graph.__init__


@pytest.mark.parametrize(
    ("base", "items", "path"),
    [
        (list, lambda x: [x], "[0]"),
        (tuple, lambda x: [x], "[0]"),
        (dict, lambda x: {"x": x}, "['x']"),
        (OrderedDict, lambda x: {"x": x}, "['x']"),
        (UserDict, lambda x: {"x": x}, "['x']"),
        (Wrapped, lambda x: OrderedDict(x=x), "['x']"),
        (Graph, lambda x: x, ".x"),
        (SlottedGraph, lambda x: x, ".x"),
    ],
)
def test_no_method_of_a_container_is_called(base, items, path):
    x = torch.ones(5, 2)
    batch = sealed(base, lambda kind: kind(items(x)))
    twin = map_tensors(batch, lambda _, tensor: tensor * 2, skims=True)
    assert type(twin) is type(batch)
    assert [(name, each.sum()) for name, each in tensors_of(twin)] == [(path, 20)]
    assert tensors_of(batch)[0][1] is x and x.sum() == 10
    assert batch_size(batch) == 5 and batch_size(select(batch, [0, 3], 5)) == 2
    assert structure(batch, 5) == {f"batch{path}: float32 with 2 axes"}


def test_a_copy_works_as_its_original_does():
    class Dotted(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Ragged(list):
        def __init__(self, items, sizes):
            super().__init__(items)
            self.sizes = sizes

    @dataclass(frozen=True, slots=True)
    class Slotted:
        x: torch.Tensor

    one = torch.ones(2, 1)
    batch = [Dotted(x=one), Slotted(one), SimpleNamespace(x=one), Ragged([one], [2]), defaultdict(list, x=one)]
    batch += [one.max(1), pack_sequence([one]), MappingProxyType({"x": one})]
    dotted, slotted, space, ragged, default, most, packed, proxy = map_tensors(batch, lambda _, tensor: tensor * 2)
    doubled = [dotted.x, dotted["x"], slotted.x, space.x, ragged[0], default["x"], most.values, packed.data, proxy["x"]]
    assert [each.sum() for each in doubled] == [4] * 9 and default["new"] == []
    ragged.sizes.append(3)
    assert batch[3].sizes == [2] and batch[0].x is one and "new" not in batch[4]
