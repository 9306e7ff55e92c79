"""A batch as plain lists that load with ``weights_only=True``, and the batch that is built from those again.

A batch's own class is used only if the model's code has imported it. Nothing is imported and no constructor is run on
the word of a bundle.
"""

import dataclasses
import sys
import types
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanwatch.records.user_code import OWN, distance
from lightning_nanwatch.utils.batches import children, label

PLAIN = (type(None), bool, int, float, str)
_TAGS = {Mapping: "dict", list: "list", tuple: "tuple"}


def layout_of(node: Any, path: str | None = None) -> Any:
    """Encode ``node`` as nested lists that start with a tag. Given a ``path``, tensors are stored as paths."""
    if isinstance(node, Tensor):
        return ["value", node.detach().cpu()] if path is None else ["tensor", path]
    if isinstance(node, np.ndarray):
        return ["array", node.tolist(), str(node.dtype)] if node.dtype.kind in "biufU" else ["value", None]
    if isinstance(node, weakref.ref):  # The store of a graph refers to that graph in this way.
        return ["parent"]
    if isinstance(node, np.generic):
        return layout_of(node.item())
    parts = children(node)
    if parts is None and isinstance(node, (list, tuple)):
        parts = list(enumerate(node))
        path = None
    if parts is None:
        return ["value", node if type(node) in PLAIN else None]
    if hasattr(node, "_fields"):
        tag = "fields"
    else:
        tag = next((tag for kind, tag in _TAGS.items() if isinstance(node, kind)), "object")
    names = getattr(node, "_fields", None) or [key if type(key) in PLAIN else str(key) for key, _ in parts]
    inner = [layout_of(child, None if path is None else path + label(node, key)) for key, child in parts]
    bases = [[each.__module__, each.__qualname__] for each in type(node).__bases__]
    extra = {"bases": bases} | (_mapping_state(node) if tag == "dict" else {})
    return [tag, list(names), inner, type(node).__module__, type(node).__qualname__, extra]


def _mapping_state(node: Mapping[Any, Any]) -> dict[str, Any]:
    """The attribute in which a mapping of the user's keeps its items, and its other attributes."""
    held = dict(getattr(node, "__dict__", {}))
    store = next((name for name, each in held.items() if isinstance(each, dict) and list(each) == list(node)), None)
    return {"store": store, "state": {name: layout_of(each) for name, each in held.items() if name != store}}


def _loaded_class(module: str, name: str, home: str) -> Any:
    found: Any = sys.modules.get(home if module in ("__main__", "__mp_main__") else module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _batch_class(module: str, name: str, bases: list[list[str]], home: str) -> Any:
    """The batch's class, if it is loaded and is fit to hold data. One made at run time, as PyG's is, is made again."""
    kind = _loaded_class(module, name, home)
    parents = [_loaded_class(m, n, home) for m, n in bases]
    if kind is None and len(parents) > 1 and all(parents):
        kind = types.new_class(name, tuple(parents))
    if kind is None or hasattr(kind, "__del__"):
        return None
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users = kind.__module__ == home or (file is not None and distance(file) == OWN)
    holds_data = dataclasses.is_dataclass(kind) or hasattr(kind, "to") or issubclass(kind, (Mapping, tuple))
    return kind if is_users or holds_data else None


class _Record(dict):
    """Stands in for a mapping class of the user's, whose keys may be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


_PARENT = object()


def from_layout(layout: Any, tensors: Mapping[str, Tensor], home: str = "") -> Any:
    tag = layout[0]
    if tag == "value":
        return layout[1]
    if tag == "tensor":
        return tensors[layout[1]]
    if tag == "array":
        return np.array(*layout[1:])
    if tag == "parent":
        return _PARENT
    names, inner, module, name = layout[1:5]
    extra = layout[5] if layout[5:] else {}  # Format 1 has no last entry.
    values = [from_layout(each, tensors, home) for each in inner]
    named = dict(zip(names, values, strict=True))
    kind = _batch_class(module, name, extra.get("bases", []), home)
    if tag in ("list", "tuple"):
        return values if tag == "list" else tuple(values)
    if tag == "fields":
        known = kind is not None and issubclass(kind, tuple) and list(getattr(kind, "_fields", ())) == names
        return tuple.__new__(kind if known else namedtuple("Batch", names), values)
    if tag == "object":
        return SimpleNamespace(**named) if kind is None else _filled(object.__new__(kind), named)
    if kind is dict or kind is None or not (issubclass(kind, dict) or extra.get("store")):
        return named if kind is dict else _Record(named)
    state = {key: from_layout(each, tensors, home) for key, each in extra.get("state", {}).items()}
    if not issubclass(kind, dict):
        return _filled(object.__new__(kind), state | {extra["store"]: named})
    instance = dict.__new__(kind)
    for key, value in named.items():
        (OrderedDict if isinstance(instance, OrderedDict) else dict).__setitem__(instance, key, value)
    return _filled(instance, state)


def _filled(instance: Any, attributes: dict[str, Any]) -> Any:
    for key, value in attributes.items():
        object.__setattr__(instance, key, value)
        held = getattr(value, "__dict__", {})
        for name in [name for name, each in held.items() if each is _PARENT]:
            held[name] = weakref.ref(instance)
    return instance
