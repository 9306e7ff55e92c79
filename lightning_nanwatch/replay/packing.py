"""Converts between a step's Python objects and the plain containers that a bundle may hold."""

import dataclasses
import platform
import sys
from collections import namedtuple
from collections.abc import Iterable, Mapping
from importlib.metadata import PackageNotFoundError, version
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.batches import children, label, tensors_of
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import has_values

_PLAIN = (type(None), bool, int, float, str)


def layout_of(node: Any, path: str | None = None) -> Any:
    """Encode ``node`` as nested lists that start with a tag. Given a ``path``, tensors are stored as paths."""
    if isinstance(node, Tensor):
        return ["value", node.detach().cpu()] if path is None else ["tensor", path]
    if isinstance(node, np.ndarray):
        return ["array", node.tolist(), str(node.dtype)] if node.dtype.kind in "biufU" else ["value", None]
    if isinstance(node, np.generic):
        return layout_of(node.item())
    parts = children(node)
    if parts is None and isinstance(node, (list, tuple)):
        parts, path = list(enumerate(node)), None
    if parts is None:
        return ["value", node if type(node) in _PLAIN else None]
    tag = "fields" if hasattr(node, "_fields") else "dict" if isinstance(node, Mapping) else "object"
    if tag == "object" and isinstance(node, (list, tuple)):
        tag = "list" if isinstance(node, list) else "tuple"
    names = getattr(node, "_fields", None) or [key if type(key) in _PLAIN else str(key) for key, _ in parts]
    inner = [layout_of(child, None if path is None else path + label(node, key)) for key, child in parts]
    return [tag, list(names), inner, type(node).__module__, type(node).__qualname__]


def _loaded_class(module: str, name: str) -> Any:
    """Find a class among the modules already imported. A bundle must never be able to cause an import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if found is not None else None
    return found if isinstance(found, type) else None


class _Record(dict):
    """Stands in for a mapping class of the user's, whose keys may be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def from_layout(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    tag = layout[0]
    if tag in ("value", "tensor", "array"):
        return layout[1] if tag == "value" else tensors[layout[1]] if tag == "tensor" else np.array(*layout[1:])
    _, names, inner, module, name = layout
    values = [from_layout(each, tensors) for each in inner]
    named, kind = dict(zip(names, values, strict=True)), _loaded_class(module, name)
    if tag in ("list", "tuple"):
        return values if tag == "list" else tuple(values)
    if tag == "dict":
        return named if kind is dict else _Record(named)
    if tag == "fields":
        known = kind is not None and issubclass(kind, tuple) and list(getattr(kind, "_fields", ())) == names
        return tuple.__new__(kind if known else namedtuple("Batch", names), values)
    if kind is None or not (dataclasses.is_dataclass(kind) or hasattr(kind, "to")):
        return SimpleNamespace(**named)
    instance = object.__new__(kind)
    for key, value in named.items():
        object.__setattr__(instance, key, value)
    return instance


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)) and type(value) in (list, tuple, dict):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    return type(value) in _PLAIN


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": str(torch.version.cuda)}
    for package in ("lightning", "lightning-nanwatch"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "unknown"
    return found


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def pack(function: StepFunction, case: Case, incident: Incident, rank: int, limit: int) -> Bundle | None:
    """Build a bundle of at most ``limit`` bytes, without the weights if need be. Return None if it cannot fit."""
    module, batch = function.model, dict(tensors_of(case.batch))
    weights = {name: each for name, each in module.named_parameters() if has_values(each)}
    room = limit - _size(batch.values()) - _size(case.state.values())
    if room < 0:
        return None
    random, (precision, hyperparameters, lengths) = case.random, function.describe()
    return Bundle(
        incident=incident.to_dict(),
        rank=rank,
        batch={path: tensor.as_subclass(Tensor) for path, tensor in batch.items()},
        layout=layout_of(case.batch, ""),
        batch_size=case.size,
        arguments=[each if _is_plain(each) else None for each in case.arguments],
        parameters={n: p.detach().cpu() for n, p in weights.items()} if _size(weights.values()) <= room else {},
        buffers=dict(case.state),
        frozen=[name for name, learns in function.trainable().items() if not learns],
        in_eval_mode=[name for name, layer in module.named_modules() if not layer.training],
        random={"cpu": random.cpu, "accelerator": random.accelerator, "host": layout_of([random.python, random.numpy])},
        model_class=f"{type(module).__module__}.{type(module).__qualname__}",
        hyperparameters={k: v for k, v in hyperparameters.items() if _is_plain(v) and not k.startswith("_")},
        device_type=random.device_type,
        precision=precision,
        versions=_versions(),
        numbers=case.numbers,
        trainer=lengths,
        stay_on_host=sorted(case.stay_on_host),
    )


def unpack(bundle: Bundle) -> Case:
    python, numpy = from_layout(bundle.random["host"], {})
    random = RandomState(bundle.random["cpu"], bundle.random["accelerator"], bundle.device_type, python, numpy)
    batch = from_layout(bundle.layout, bundle.batch)
    state = bundle.parameters | bundle.buffers
    return Case(
        batch,
        tuple(bundle.arguments),
        bundle.batch_size,
        random,
        state,
        bundle.numbers,
        stay_on_host=frozenset(bundle.stay_on_host),
    )
