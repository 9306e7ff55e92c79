"""Converts between a step's Python objects and the plain containers that a bundle may hold."""

import platform
from collections.abc import Container, Iterable
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.redaction import redact_all
from lightning_nanwatch.replay.batch_layout import PLAIN, from_layout, layout_of
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.utils.batches import tensors_of
from lightning_nanwatch.utils.fingerprint import tensor_hash
from lightning_nanwatch.utils.random_state import RandomState
from lightning_nanwatch.utils.tensors import has_values


def is_plain_value(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)) and type(value) in (list, tuple, dict):
        return all(map(is_plain_value, [*value, *value.values()] if isinstance(value, dict) else value))
    return type(value) in PLAIN


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": str(torch.version.cuda)}
    for package in ("lightning", "lightning-nanwatch"):
        found[package] = next((each.version for each in distributions(name=package)), "unknown")
    return found


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def pack(
    function: StepFunction, case: Case, incident: Incident, rank: int, limit: int, base: Container[str] | None
) -> Bundle | None:
    """Return None if the batch and buffers alone exceed ``limit`` bytes. If the weights do, they are left out.

    The caller adds what the model was built with.

    Args:
        base: The frozen parameters, of which only a fingerprint is kept. With None, no parameter is read at all.
    """
    module = function.model
    batch = dict(tensors_of(case.batch))
    readable = {} if base is None else {name: each for name, each in module.named_parameters() if has_values(each)}
    weights = {name: each for name, each in readable.items() if name not in (base or ())}
    room = limit - _size(batch.values()) - _size(case.state.values())
    if room < 0:
        return None
    random = case.random
    precision, _, lengths = function.describe()
    return Bundle(
        incident=incident.to_dict(),
        rank=rank,
        batch={path: tensor.as_subclass(Tensor) for path, tensor in batch.items()},
        layout=redact_all(layout_of(case.batch, "")),
        batch_size=case.size,
        arguments=[each if is_plain_value(each) else None for each in case.arguments],
        parameters={n: p.detach().cpu() for n, p in weights.items()} if _size(weights.values()) <= room else {},
        buffers=dict(case.state),
        frozen=[name for name, learns in function.trainable().items() if not learns],
        in_eval_mode=[name for name, layer in module.named_modules() if not layer.training],
        random={"cpu": random.cpu, "accelerator": random.accelerator, "host": layout_of([random.python, random.numpy])},
        model_class=f"{type(module).__module__}.{type(module).__qualname__}",
        hyperparameters={},
        device_type=random.device_type,
        precision=precision,
        versions=_versions(),
        numbers=case.numbers,
        trainer=lengths,
        fingerprints={name: fingerprint(each) for name, each in readable.items() if name not in weights},
        stay_on_host=sorted(case.stay_on_host),
    )


def fingerprint(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype).removeprefix("torch."), int(tensor_hash(tensor))]


def unpack(bundle: Bundle, home: str) -> Case:
    """``home`` is the module of the model's class, where a class that the run had in ``__main__`` is looked for."""
    python, numpy = from_layout(bundle.random["host"], {})
    random = RandomState(bundle.random["cpu"], bundle.random["accelerator"], bundle.device_type, python, numpy)
    batch = from_layout(bundle.layout, bundle.batch, home)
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
