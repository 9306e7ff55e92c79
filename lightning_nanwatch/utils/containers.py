"""Reads and copies the user's containers by what they store, without calling a method that the user has written.

Such a method may draw random numbers, load data, or write to state that a copy shares with the original.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

PLAIN_SCALARS = frozenset({str, bytes, int, float, bool})
ENDLESS = 1024  # A container with more items than this is neither searched nor copied at each step.
_SCALARS = PLAIN_SCALARS | {type(None)}
_BUILT_IN = (list, tuple, dict)
_KNOWN_BASES = (object, list, dict, OrderedDict, defaultdict, SimpleNamespace)


def _slots(node: object) -> dict[str, MemberDescriptorType]:
    members = (each for kind in type(node).__mro__ for each in vars(kind).items())
    return {name: each for name, each in members if type(each) is MemberDescriptorType and name[:2] != "__"}


def own_dict(node: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(node, "__dict__")
    except AttributeError:
        return {}


def attributes_of(node: object) -> dict[str, Any]:
    """The attributes in an object's dict and in its slots."""
    found = dict(dict.items(own_dict(node)))
    for name, slot in _slots(node).items():
        with suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(node)
    return found


def _store_of(attributes: dict[str, Any]) -> str | None:
    """Name the attribute in which a mapping such as a ``UserDict`` keeps its items, if only one can be meant."""
    if any(isinstance(each, Tensor) for each in attributes.values()):
        return None
    stores = {name: each for name, each in attributes.items() if issubclass(type(each), dict)}
    rich = [name for name, each in stores.items() if not _SCALARS.issuperset(map(type, islice(dict.values(each), 64)))]
    names = rich or list(stores)
    return names[0] if len(names) == 1 else None


def stored(node: Any) -> Any:
    """Return the items of a list, tuple or mapping as a built-in one, and anything else as it is.

    A mapping with no single dict of items gives its attributes.
    """
    kind = type(node)
    if kind in _BUILT_IN or kind in _SCALARS or kind is Tensor:
        return node
    if issubclass(kind, list):
        return list.copy(node)
    if issubclass(kind, tuple):
        return tuple(tuple.__iter__(node))
    if issubclass(kind, dict):
        return dict(OrderedDict.items(node) if issubclass(kind, OrderedDict) else dict.items(node))
    if kind is MappingProxyType:
        return dict(node)
    if issubclass(kind, Mapping):
        attributes = attributes_of(node)
        return attributes if (name := _store_of(attributes)) is None else stored(attributes[name])
    return node


def _empty_like(node: object) -> Any:
    kind = type(node)
    base: Any = next(each for each in kind.__mro__ if type(vars(each).get("__new__")) is BuiltinFunctionType)
    return base.__new__(kind) if base in _KNOWN_BASES else copy.copy(node)  # Only a type in C knows its own state.


def _set_attributes(duplicate: Any, original: object, changed: dict[str, Any]) -> Any:
    """Short lists, dicts and sets are copied, so that a rerun does not write to those of the original."""
    slots = _slots(original)
    for name, value in (attributes_of(original) | changed).items():
        if name not in changed and type(value) in (list, dict, set) and len(value) <= ENDLESS:
            value = value.copy()
        if name not in slots:
            own_dict(duplicate)[name] = value
        else:
            with suppress(AttributeError):  # A type in C may have a member that is read-only.
                slots[name].__set__(duplicate, value)
    return duplicate


def _dict_like(node: dict[Any, Any], parts: list[tuple[Any, Any]]) -> Any:
    duplicate = _empty_like(node)
    base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
    for key, value in parts:
        base.__setitem__(duplicate, key, value)
    # Some classes keep each item as an attribute too.
    twins = {name for name, each in attributes_of(node).items() if dict.get(node, name, node) is each}
    return _set_attributes(duplicate, node, {key: value for key, value in parts if key in twins})


def rebuild(node: Any, parts: list[tuple[Any, Any]]) -> Any:
    """A container like ``node`` that holds ``parts``. Their keys are those of ``stored``, or names of attributes."""
    kind = type(node)
    if kind in (dict, MappingProxyType):
        return dict(parts)
    if issubclass(kind, dict):
        return _dict_like(node, parts)
    if issubclass(kind, (list, tuple)):
        values = [value for _, value in parts]
        if kind in (list, tuple, torch.Size) or hasattr(kind, "n_fields"):  # Such a tuple is defined in C.
            return kind(values)
        if issubclass(kind, tuple):
            return _set_attributes(tuple.__new__(kind, values), node, {})
        list.__setitem__(duplicate := _empty_like(node), slice(None), values)
        return _set_attributes(duplicate, node, {})
    changed = dict(parts)
    if issubclass(kind, Mapping) and (name := _store_of(attributes := attributes_of(node))) is not None:
        changed = {name: rebuild(attributes[name], parts)}
    return _set_attributes(_empty_like(node), node, changed)
