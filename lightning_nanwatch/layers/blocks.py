"""Groups a model's layers into a bounded number of blocks, and adds up the norms of their parameters."""

import math
from collections.abc import Container, Sequence
from itertools import repeat, takewhile

import numpy as np
from torch import nn

from lightning_nanwatch.compat.fsdp import WRAPPED
from lightning_nanwatch.layers.history import Reading

MOST_BLOCKS = 64
_RANGE = " to "


def plain_name(name: str) -> str:
    """A module's name without FSDP1's wrappers."""
    return f"{name}.".replace(WRAPPED, "").removesuffix(".")


def grouped(layers: Sequence[str], most: int = MOST_BLOCKS) -> dict[str, str]:
    """Give each layer its block, which is the deepest ancestor that leaves no more than ``most`` blocks.

    Where that would leave very few, as with one long list of layers, neighbours share a block.

    >>> grouped(["a.0.x", "a.0.y", "a.1.x", "b"], most=3)
    {'a.0.x': 'a.0', 'a.0.y': 'a.0', 'a.1.x': 'a.1', 'b': 'b'}
    >>> sorted(set(grouped([f"a.{each}" for each in range(10)], most=5).values()))[0]
    'a.0 to a.1'
    """
    paths = {layer: layer.split(".") for layer in layers}
    blocks = dict.fromkeys(layers, "")
    for depth in range(1, max(map(len, paths.values()), default=0) + 1):
        finer = {layer: ".".join(path[:depth]) for layer, path in paths.items()}
        names = list(dict.fromkeys(finer.values()))
        if len(names) <= most:
            blocks = finer
            continue
        if len(set(blocks.values())) > most // 4:
            break
        length = math.ceil(len(names) / most)
        runs = [names[start : start + length] for start in range(0, len(names), length)]
        merged = {name: _RANGE.join(dict.fromkeys([run[0], run[-1]])) for run in runs for name in run}
        return {layer: merged[name] for layer, name in finer.items()}
    return blocks


def common_module(blocks: Sequence[str]) -> str | None:
    """The innermost module that holds all of these blocks, or None for the model itself.

    >>> common_module(["a.b.0 to a.b.7"]), common_module(["a.b"]), common_module(["a", "b"])
    ('a.b', 'a.b', None)
    """
    levels = zip(*(name.split(".") for block in blocks for name in block.split(_RANGE)), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)) or None


class Blocks:
    """The blocks of the parameters that train, or whose ids are in ``also``. It keeps none of them alive."""

    def __init__(self, model: nn.Module, also: Container[int]) -> None:
        named = [(name, id(each)) for name, each in model.named_parameters() if each.requires_grad or id(each) in also]
        layers = {key: plain_name(name.rpartition(".")[0]) or name for name, key in named}
        blocks = grouped(list(dict.fromkeys(layers.values())))
        self.names = tuple(dict.fromkeys(blocks.values()))
        numbers = {name: number for number, name in enumerate(self.names)}
        self.numbers = {key: numbers[blocks[layer]] for key, layer in layers.items()}
        self._layouts: dict[int, tuple[list[int], np.ndarray, np.ndarray]] = {}

    def knows(self, owners: list[int]) -> bool:
        return self._is_familiar(owners) or self.numbers.keys() >= set(owners)

    def _is_familiar(self, owners: list[int]) -> bool:
        """Whether the latest reading of this many parameters was of the same ones."""
        return len(owners) in self._layouts and self._layouts[len(owners)][0] == owners

    def reading(self, owners: list[int], norms: np.ndarray) -> Reading:
        """Each block's norm, from those of the parameters with these ids. A block that has none of them gets NaN."""
        count = len(self.names)
        if not self._is_familiar(owners):
            numbers = np.fromiter(map(self.numbers.get, owners, repeat(count)), np.intp, len(owners))
            absent = np.where(np.bincount(numbers, minlength=count)[:count], 0.0, np.nan)
            self._layouts = dict([*self._layouts.items()][-3:]) | {len(owners): (owners, numbers, absent)}
        _, numbers, absent = self._layouts[len(owners)]
        return Reading(self.names, np.sqrt(np.bincount(numbers, np.square(norms, dtype=float), count)[:count] + absent))
