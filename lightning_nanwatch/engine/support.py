"""What cannot work for a model that is sharded."""

from torch import nn

from lightning_nanwatch.capture.loop import Support
from lightning_nanwatch.compat.fsdp import shards_of
from lightning_nanwatch.replay.shards import Shards
from lightning_nanwatch.utils.tensors import is_sharded

NO_REPLAY = "no replay, so no line, sample or cause; no replica or reduction check"
_FSDP1 = Support(
    f"under FSDP1 skip and rollback stop the run, and there is {NO_REPLAY}",
    sharded=True,
    can_replay=False,
    can_undo=False,
)
_FSDP2 = Support("the model is sharded, so there is no replay bundle, and no replica or reduction check", sharded=True)
_OTHER = Support(f"the model is sharded, so there is {NO_REPLAY}", sharded=True, can_replay=False)


def support_of(model: nn.Module) -> Support:
    if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in model.modules()):
        return _FSDP1
    if not (any(map(is_sharded, model.parameters())) or shards_of(model)):
        return Support()
    return _OTHER if Shards.of(model) is None else _FSDP2
