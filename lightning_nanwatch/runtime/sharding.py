"""What differs when ranks hold parts of a model and not copies of it."""

from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.runtime.tensors import is_sharded

_SHARDING_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}


def strategy_names(trainer: Any) -> set[str]:
    """The names of the strategy's classes, which are the same under both of Lightning's import paths."""
    return {each.__name__ for each in type(trainer.strategy).__mro__}


def model_is_sharded(trainer: Any, module: nn.Module) -> bool:
    return bool(strategy_names(trainer) & _SHARDING_STRATEGIES) or any(is_sharded(p) for p in module.parameters())


def data_shard(trainer: Any) -> int:
    """Ranks with the same number read the same data by design, as under tensor parallelism."""
    return int((getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("rank", trainer.global_rank))


def unsharded_parameters(model: nn.Module) -> dict[int, Tensor]:
    """For the id of each FSDP2 shard, the gathered parameter that receives this rank's own gradient."""
    found = {}
    for layer in model.modules():
        state = layer._get_fsdp_state() if hasattr(layer, "_get_fsdp_state") else None  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for entry in (entry for group in groups if group is not None for entry in group.fsdp_params):
            if hasattr(entry, "_unsharded_param"):
                found[id(entry.sharded_param)] = entry._unsharded_param
    return found
