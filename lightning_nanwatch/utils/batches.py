"""Reads batches of any shape, such as nested tuples, dicts, dataclasses, objects and detection-style lists."""

import copy
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.utils.containers import ENDLESS, PLAIN_SCALARS, attributes_of, own_dict, rebuild, stored


class Opaque:
    """A value of the pack's own that stands in a batch, and is never opened as a container."""

    __slots__ = ()


MAX_DEPTH = 32
_SCALARS = (str, bytes, int, float, Number)
_NO_CONTAINERS = (Tensor, np.ndarray, *_SCALARS, type, nn.Module, PurePath, Opaque)
_LONG_LIST = 16
_LONG_MAPPING = 64


class UnreadableBatchError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it contains itself or is nested more than {MAX_DEPTH} levels deep")


def _ends(node: Any, count: int) -> list[Any]:
    """The first and last items of a list, or the first values of a mapping."""
    if isinstance(node, dict):
        return list(islice(node.values(), 2 * count))
    return list(node) if len(node) <= 2 * count else [*node[:count], *node[-count:]]


def _may_hold_arrays(node: Any, depth: int = 0) -> bool:
    if not isinstance(node := stored(node), (list, tuple, dict)):
        return not (node is None or isinstance(node, _SCALARS))
    items = _ends(node, _LONG_MAPPING // 2 if isinstance(node, dict) and len(node) <= _LONG_MAPPING else 2)
    is_flat = PLAIN_SCALARS.issuperset(map(type, items))
    return not is_flat and (depth > 4 or any(_may_hold_arrays(each, depth + 1) for each in items))


def _is_bulk(node: object) -> bool:
    """Whether this is a long container in which a glance shows no tensor, or one of any kind that is very long."""
    if not isinstance(node, (list, tuple, dict)) or len(node) <= (
        _LONG_MAPPING if isinstance(node, dict) else _LONG_LIST
    ):
        return False
    return len(node) > ENDLESS or not _may_hold_arrays(node)


def children(node: Any, skims: bool = False) -> list[tuple[Any, Any]] | None:
    """Return ``(key, child)`` for each part of a container, or None for a leaf such as a list of strings or numbers.

    Args:
        skims: Take a long container of Python values for a leaf too. Code that runs on every batch passes this.
    """
    if type(node) in (list, tuple) and 0 < len(node) <= _LONG_LIST and type(node[0]) is Tensor:
        return list(enumerate(node))  # This is the usual batch.
    if node is None or isinstance(node, _NO_CONTAINERS):
        return None
    node = stored(node)
    if skims and _is_bulk(node):
        return None
    if isinstance(node, (list, tuple)):
        if node and isinstance(node[0], _SCALARS):
            first = node[:64]
            if PLAIN_SCALARS.issuperset(map(type, first)) or all(isinstance(item, _SCALARS) for item in first):
                return None
        return list(enumerate(node))
    if isinstance(node, dict):
        return list(node.items())
    if dataclasses.is_dataclass(node):
        return [(each.name, getattr(node, each.name, None)) for each in dataclasses.fields(node)]
    attributes = attributes_of(node) if hasattr(type(node), "__slots__") else own_dict(node)
    if attributes and (
        inspect.getattr_static(node, "to", None) or any(isinstance(value, Tensor) for value in attributes.values())
    ):
        return list(attributes.items())
    return None


def label(node: object, key: object) -> str:
    return f"[{key!r}]" if isinstance(node, (list, tuple, Mapping)) else f".{key}"


def leaves(batch: object, path: str = "", depth: int = 0, skims: bool = False) -> list[tuple[str, Any]]:
    """Every leaf with its path.

    >>> leaves((1.5, {"boxes": None}))
    [('[0]', 1.5), ("[1]['boxes']", None)]
    """
    parts = children(batch, skims)
    if parts is None:
        return [(path, batch)]
    if depth >= MAX_DEPTH:
        raise UnreadableBatchError
    return [leaf for key, child in parts for leaf in leaves(child, path + label(batch, key), depth + 1, skims)]


def tensors_of(batch: object, skims: bool = False) -> list[tuple[str, Tensor]]:
    if type(batch) is Tensor:
        return [("", batch)]
    return [(path, leaf) for path, leaf in leaves(batch, skims=skims) if isinstance(leaf, Tensor)]


def map_leaves(
    batch: Any, change: Callable[[str, Any], Any], path: str = "", depth: int = 0, skims: bool = False
) -> Any:
    """Return a copy of the batch's containers, with ``change(path, leaf)`` in place of each leaf."""
    parts = children(batch, skims)
    if parts is None:
        return change(path, batch)
    if depth >= MAX_DEPTH:
        raise UnreadableBatchError
    return rebuild(batch, [(k, map_leaves(v, change, path + label(batch, k), depth + 1, skims)) for k, v in parts])


def map_tensors(batch: Any, change: Callable[[str, Tensor], Any], skims: bool = False) -> Any:
    if type(batch) in (list, tuple) and len(batch) <= _LONG_LIST and set(map(type, batch)) == {Tensor}:
        return type(batch)([change(f"[{index}]", each) for index, each in enumerate(batch)])  # This is the usual batch.
    return map_leaves(batch, lambda path, leaf: change(path, leaf) if isinstance(leaf, Tensor) else leaf, skims=skims)


def own_containers(batch: Any) -> Any:
    """The same tensors in new containers, since the user's code may take items out of theirs."""
    return map_tensors(batch, lambda _, tensor: tensor, skims=True)


def some_of(leaf: Any, most: int = 4096) -> list[Any]:
    """At most this many of the values in a leaf, spread evenly over any lists and dicts in it.

    >>> some_of([[1, 2, 3, 4], {"a": 5}], most=4)
    [1, 3, 5]
    """
    if not isinstance(leaf := stored(leaf), (list, tuple, dict)):
        return [leaf]
    items = list(islice(leaf.values(), most)) if isinstance(leaf, dict) else leaf
    if not PLAIN_SCALARS.issuperset(map(type, _ends(items, 2))):
        items = items[:: -(-len(items) // min(most, 64))]
        return [value for each in items for value in some_of(each, most // len(items))] if most > 1 else []
    return list(items[:: -(-len(items) // most) or 1])


def copied(record: Any) -> Any:
    """A deep copy in which each tensor has only its own values, and not the whole storage that it is a view of."""
    return copy.deepcopy(record, {id(tensor): tensor.detach().clone() for _, tensor in tensors_of(record)})


def _shape(leaf: object) -> tuple[int, ...]:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return (leaf.size(0),)
    if isinstance(leaf, (Tensor, np.ndarray)):
        return tuple(leaf.shape)
    return (len(leaf),) if isinstance(leaf, (list, tuple)) else ()


def _kind(node: object) -> object:
    if isinstance(node, (Tensor, np.ndarray)):
        return node.dtype, node.ndim
    return frozenset(stored(node)) if isinstance(node, Mapping) else type(node)


def _uniform(node: Any) -> bool:
    """Whether this is a plain list or tuple of items of one kind, which may therefore be one for each sample."""
    return type(node) in (list, tuple) and len({_kind(item) for item in node}) == 1


def _like_images(node: Any) -> bool:
    return all(len(shape := _shape(item)) == 3 and shape[0] in (1, 3) for item in node)


def _sizes(node: Any, top: bool = False) -> list[int]:
    """Return the batch sizes that fit this part of a batch, most likely first."""
    parts = children(node, skims=True)
    if parts is None:
        return list(_shape(node)[:1])
    votes = Counter(size for _, child in parts for size in _sizes(child))
    most = max(votes.values(), default=0)
    inner = [size for size, count in votes.items() if count == most]
    if not _uniform(node):
        return inner
    if isinstance(node[0], Tensor) and top and inner and len(node) <= 3:
        return [*inner, len(node)]  # This is probably a tuple such as (input, target).
    if most < len(node) or _like_images(node) or not isinstance(node[0], (Tensor, list, tuple, Mapping)):
        return [len(node), *inner[: 1 if most == len(node) else 0]]
    return [*inner, len(node)]


def batch_size(batch: Any, drawn: int | None = None) -> int:
    """The number of samples, or 0 if the batch does not show it.

    ``drawn`` is how many indices the loader drew. It decides ambiguous layouts, such as time-first sequences.

    >>> images = [torch.zeros(3, 8, 8), torch.zeros(3, 9, 9)]
    >>> batch_size((images, [{"image_id": torch.tensor(7)}, {"image_id": torch.tensor(8)}]))
    2
    """
    if drawn and type(batch) in (list, tuple) and batch and _shape(batch[0])[:1] == (drawn,):
        return drawn  # This is a fast path for the usual batch.
    is_flat = not drawn and type(batch) in (list, tuple) and len(batch) <= 3 and set(map(type, batch)) == {Tensor}
    if is_flat and len(lengths := {_shape(each)[:1] for each in batch}) == 1 and (length := lengths.pop()):
        return length[0]  # This is the same for a loader that does not batch.
    if inspect.getattr_static(batch, "num_graphs", None) is not None and isinstance(batch.num_graphs, int):
        return batch.num_graphs
    sizes = _sizes(batch, top=True)
    if drawn and (drawn in sizes or any(drawn in _shape(leaf)[:2] for _, leaf in leaves(batch, skims=True))):
        return drawn
    return sizes[0] if sizes else 0


def possible_sizes(batch: object) -> set[int]:
    """The lengths that every tensor has along one of its first two axes. Images are taken to be batch-first.

    >>> possible_sizes((torch.zeros(35, 8, 4), torch.zeros(8)))
    {8}
    """
    shapes = [shape for _, tensor in tensors_of(batch) if (shape := _shape(tensor))]
    axes = [set(shape[:1] if len(shape) == 4 else shape[:2]) for shape in shapes]
    return set.intersection(*axes) if axes else set()


def structure(batch: Any, size: int, path: str = "") -> set[str]:
    """Describe each tensor by its path, dtype and number of axes. Shapes and the lengths of lists are left out."""
    if path and type(batch) in (list, tuple) and len(batch) == size and any(each is None for each in batch):
        return set()  # Only some samples have this field.
    parts = children(batch, skims=True)
    if parts is None:
        if not isinstance(batch, Tensor) or 0 in _shape(batch):
            return set()
        return {f"batch{path}: {str(batch.dtype).removeprefix('torch.')} with {batch.ndim} axes"}
    repeated = holds_samples(batch, size) or (bool(path) and _uniform(batch))
    return set().union(*(structure(v, size, path + ("[*]" if repeated else label(batch, k))) for k, v in parts))


def holds_samples(node: Any, size: int) -> bool:
    """Whether ``node`` is a list with one entry for each sample, and not, say, two views of a batch of two."""
    if type(node) not in (list, tuple) or len(node) != size:
        return False
    if not (_uniform(node) or all(isinstance(item, Mapping) for item in node)):
        return False
    if len({_kind(item[0]) for item in node if type(item) in (list, tuple) and item}) > 1:
        return False  # This is a tuple such as (images, targets), in a batch of two.
    return _like_images(node) or any(_shape(leaf)[:1] != (size,) for _, leaf in leaves(node))


def change_part(batch: Any, part: str, change: Callable[[Any], Any]) -> Any:
    """Return the batch with ``change`` applied to the part at this path.

    >>> change_part({"a": "x", "b": [{"c": "y"}]}, "['b'][0]", len)
    {'a': 'x', 'b': [1]}
    """
    if not part:
        return change(batch)
    parts = children(batch) or []
    for place, (key, child) in enumerate(parts):
        if part.startswith(step := label(batch, key)):
            parts[place] = key, change_part(child, part.removeprefix(step), change)
            return rebuild(batch, parts)
    return batch


def select(batch: Any, positions: list[int], size: int, time_first: bool = False) -> Any:
    """Return the batch with only the samples at these positions.

    A tensor is indexed along whichever of its first two axes has length ``size``. If both have, the first is used, or
    the second if ``time_first``.
    """
    parts = children(batch)
    if holds_samples(batch, size) or (parts is None and isinstance(batch, (list, tuple)) and len(batch) == size):
        items = stored(batch)
        return rebuild(batch, [(position, items[position]) for position in positions])
    if parts is not None:
        return rebuild(batch, [(key, select(child, positions, size, time_first)) for key, child in parts])
    if not isinstance(batch, (Tensor, np.ndarray)) or size not in batch.shape[:2]:
        return batch
    axis = 1 if time_first and batch.shape[1:2] == (size,) else batch.shape.index(size)
    if isinstance(batch, np.ndarray):
        return batch.take(positions, axis)
    return batch.index_select(axis, torch.tensor(positions, dtype=torch.long, device=batch.device))
