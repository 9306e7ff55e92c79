"""Lists what cannot work under some strategies. The rest of the pack runs as usual."""

from lightning.pytorch import Trainer

from lightning_nanwatch.capture.training import Support
from lightning_nanwatch.replay.shards import Shards
from lightning_nanwatch.utils.tensors import is_sharded

_NO_REPLAY = "no replay, so no line, sample or cause; no replica or reduction check"
_BY_STRATEGY = {
    "DeepSpeedStrategy": Support(
        f"under DeepSpeed skip and rollback stop the run, and there is {_NO_REPLAY}",
        sharded=True,
        can_replay=False,
        sees_gradients=False,
        can_undo=False,
    ),
    "FSDPStrategy": Support(
        f"under FSDPStrategy skip and rollback stop the run, and there is {_NO_REPLAY}",
        sharded=True,
        can_replay=False,
        can_undo=False,
    ),
}
_ALONE = Support(
    f"without torch.distributed, as on XLA, each process is watched alone, skip and rollback stop it, "
    f"and there is {_NO_REPLAY}",
    sharded=True,
    can_replay=False,
    can_undo=False,
)
_SHARDED = Support(f"the model is sharded, so there is {_NO_REPLAY}", sharded=True, can_replay=False)
_FSDP2 = Support("the model is sharded, so there is no replay bundle, and no replica or reduction check", sharded=True)


def support_for(trainer: Trainer, connected: bool) -> Support:
    """Look up the strategy by its class name, which is the same under both of Lightning's import paths."""
    names = [each.__name__ for each in type(trainer.strategy).__mro__]
    if any("XLA" in name for name in names) or (trainer.world_size > 1 and not connected):
        return _ALONE
    if known := next((_BY_STRATEGY[name] for name in names if name in _BY_STRATEGY), None):
        return known
    if not any(map(is_sharded, trainer.lightning_module.parameters())):
        return Support()
    return _SHARDED if Shards.of(trainer.lightning_module) is None else _FSDP2
