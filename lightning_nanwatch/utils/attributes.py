"""Reads the state that a model keeps outside its parameters and buffers, such as counters and temperatures."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.compat.metrics import is_metric

Numbers = dict[str, float]

_MOST_ITEMS = 64  # A longer container is taken to be a log or a dataset, and not state.


def _public_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, layer in module.named_modules():
        for key, value in () if is_metric(layer) else vars(layer).items():
            if not key.startswith("_") and key != "training":
                yield f"{prefix}.{key}" if prefix else key, value


def numbers_of(module: nn.Module) -> Numbers:
    """Return the public attributes that are plain numbers or booleans, by path."""
    return {path: value for path, value in _public_attributes(module) if type(value) in (bool, int, float)}


def changed(before: Numbers, after: Numbers) -> Numbers:
    """Return the numbers that are new or have a new value.

    >>> changed({"tau": 1.0, "heads": 4}, {"tau": 0.5, "heads": 4})
    {'tau': 0.5}
    """
    return {path: value for path, value in after.items() if (was := before.get(path)) is not value and was != value}


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors inside public attributes that are small tuples, lists or dicts, by path."""

    def inside(path: str, node: object, depth: int) -> Iterator[tuple[str, Tensor]]:
        if depth and isinstance(node, (tuple, list, dict)) and len(node) <= _MOST_ITEMS:
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                if type(child) is Tensor:
                    yield f"{path}[{key!r}]", child
                yield from inside(f"{path}[{key!r}]", child, depth - 1)

    return dict(each for path, value in _public_attributes(module) for each in inside(path, value, 3))
