"""Measures what should be the same on every rank of a data-parallel run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.capture.view import View
from lightning_nanwatch.capture.weights import state_holder
from lightning_nanwatch.checks.replicas.judge import Replica
from lightning_nanwatch.compat.distributed import is_in_join
from lightning_nanwatch.utils.fingerprint import hashes, tensor_hashes
from lightning_nanwatch.utils.tensors import has_values, is_sharded

_MOST_VALUES = 1 << 16


def learning_rates(view: View) -> list[float]:
    """Return the shared weights' learning rates, except those on an accelerator, which would need a host sync."""
    optimizers = view.loop.optimizers
    shared = filter(view.ownership.updates_shared, optimizers) if optimizers[1:] else optimizers
    rates = [group.get("lr") for optimizer in shared for group in optimizer.param_groups]
    return [float(rate) for rate in rates if rate is not None and (not isinstance(rate, Tensor) or rate.is_cpu)]


def _uses_local_sgd(view: View) -> bool:
    names = [view.tap.comm_hook or "", *(type(optimizer).__name__ for optimizer in view.loop.optimizers)]
    return any("localsgd" in name.lower() for name in names)


def replicated_parameters(view: View) -> dict[str, Tensor]:
    ignored = view.loop.unreplicated()
    may_lag = any(map(is_in_join, view.loop.wrappers))  # A rank that has joined gets the others' weights at the end.
    if ignored is None or view.loop.support.sharded or may_lag or _uses_local_sgd(view):
        return {}
    return {
        name: parameter
        for name, parameter in view.loop.model.named_parameters()
        if has_values(parameter) and name not in ignored
    }


def sampled_parameters(view: View) -> list[Tensor]:
    """The same, with only some rows of an embedding that has sparse gradients. An epoch's end compares all rows."""
    sparse = view.weights.with_sparse_gradients
    parameters = replicated_parameters(view).values()
    return [each.detach()[:: each.numel() // _MOST_VALUES + 1] if id(each) in sparse else each for each in parameters]


def optimizer_state(view: View) -> dict[tuple[str, str], Tensor]:
    """The state for the replicated parameters. An optimizer that shards its state keeps it in an inner one."""
    names = {id(parameter): name for name, parameter in replicated_parameters(view).items()}
    return {
        (key, names[id(parameter)]): torch.as_tensor(value)
        for optimizer in view.loop.optimizers
        for parameter, state in (
            getattr(optimizer, "state", {}).items() if state_holder(optimizer) is optimizer else ()
        )
        for key, value in (state.items() if id(parameter) in names else ())
        if isinstance(value, (int, float))
        or (isinstance(value, Tensor) and has_values(value) and not is_sharded(value))
    }


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return a 32-bit hash that does not depend on the tensors' order, without waiting for the device."""
    return hashes(list(tensors), device).sum(dtype=torch.int32)


def _hashes(named: dict[Any, Tensor], device: torch.device) -> dict[Any, int]:
    return dict(zip(named, tensor_hashes(named.values(), device), strict=True))


def describe(view: View) -> Replica:
    loop = view.loop
    named = replicated_parameters(view)
    averaged = set(map(id, view.tap.averaged_parameters))
    unreduced = set(map(id, view.tap.ddp.parameters())) - averaged if view.tap.ddp is not None and averaged else set()
    groups = [group for optimizer in loop.optimizers for group in optimizer.param_groups]
    return Replica(
        _hashes(named, loop.device),
        learning_rates(view),
        [name for name, each in named.items() if each.requires_grad and id(each) in unreduced],
        view.updates.times,
        view.updates.are_local,
        state=_hashes(optimizer_state(view), loop.device),
        state_follows_weights=any(g.get("weight_decay") and not g.get("decoupled_weight_decay") for g in groups),
        options={key: str([g.get(key) for g in groups]) for key in ("weight_decay", "betas", "momentum", "eps")},
        frozen=[name for name, each in named.items() if not each.requires_grad],
        gradient_hooks=list(loop.style.gradient_hooks),
        unseen_backward=view.updates.unseen_backward,
        bypass=view.updates.bypass,
    )
