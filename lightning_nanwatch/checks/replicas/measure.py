"""Measures what should be the same on every rank of a data-parallel run."""

import torch
from torch import Tensor

from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.checks.replicas.judge import Replica
from lightning_nanwatch.utils.fingerprint import tensor_hash, tensor_hashes
from lightning_nanwatch.utils.tensors import has_values


def learning_rates(watcher: StepWatcher) -> list[float]:
    """Return the shared weights' learning rates, except those on an accelerator, which would need a host sync."""
    optimizers = watcher.training.optimizers
    shared = filter(watcher.ownership.updates_shared, optimizers) if optimizers[1:] else optimizers
    rates = [group.get("lr") for optimizer in shared for group in optimizer.param_groups]
    return [float(rate) for rate in rates if rate is not None and (not isinstance(rate, Tensor) or rate.is_cpu)]


def _uses_local_sgd(watcher: StepWatcher) -> bool:
    names = [watcher.tap.comm_hook or "", *(type(optimizer).__name__ for optimizer in watcher.training.optimizers)]
    return any("localsgd" in name.lower() for name in names)


def replicated_parameters(watcher: StepWatcher) -> dict[str, Tensor]:
    if watcher.tap.ddp is None or watcher.training.support.sharded or _uses_local_sgd(watcher):
        return {}
    ignored = watcher.tap.ddp.parameters_to_ignore
    return {
        name: parameter
        for name, parameter in watcher.training.model.named_parameters()
        if has_values(parameter) and not {name, f".{name}"} & ignored
    }


def checksum(watcher: StepWatcher) -> tuple[Tensor, Tensor]:
    """Return the two halves of a 32-bit hash of the replicated parameters, without waiting for the device."""
    hashes = [tensor_hash(each).to(watcher.training.device) for each in replicated_parameters(watcher).values()]
    total = tensor_hash(torch.stack(hashes) if hashes else torch.zeros(1, device=watcher.training.device))
    return (total >> 16).float(), (total & 0xFFFF).float()


def describe(watcher: StepWatcher) -> Replica:
    named = replicated_parameters(watcher)
    hashes = dict(zip(named, tensor_hashes(named.values(), watcher.training.device), strict=True))
    averaged = set(map(id, watcher.tap.averaged_parameters))
    unreduced = [name for name, each in named.items() if averaged and each.requires_grad and id(each) not in averaged]
    return Replica(hashes, learning_rates(watcher), unreduced, watcher.update_times, watcher.steps_locally)
