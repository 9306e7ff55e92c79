"""What differs when ranks hold parts of a model and not copies of it."""

from torch import Tensor, nn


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
