"""Lists what cannot work under some strategies. The rest of the pack runs as usual."""

from typing import Any

from lightning_nanwatch.capture.loop import Support
from lightning_nanwatch.engine.support import NO_REPLAY, support_of

_BY_STRATEGY = {
    "DeepSpeedStrategy": Support(
        f"under DeepSpeed skip and rollback stop the run, and there is {NO_REPLAY}",
        sharded=True,
        can_replay=False,
        sees_gradients=False,
        can_undo=False,
    ),
    "FSDPStrategy": Support(
        f"under FSDPStrategy skip and rollback stop the run, and there is {NO_REPLAY}",
        sharded=True,
        can_replay=False,
        can_undo=False,
    ),
}
_ALONE = Support(
    f"without torch.distributed's store, as on XLA, each process is watched alone, skip and rollback stop it, "
    f"and there is {NO_REPLAY}",
    sharded=True,
    can_replay=False,
    can_undo=False,
)


def support_for(trainer: Any, connected: bool) -> Support:
    if trainer.world_size > 1 and not connected:
        return _ALONE
    return support_under(trainer.strategy) or support_of(trainer.lightning_module)


def support_under(strategy: object) -> Support | None:
    """Look up the strategy by its class name, which is the same under each of Lightning's import paths."""
    names = [each.__name__ for each in type(strategy).__mro__]
    if any("XLA" in name for name in names):
        return _ALONE
    return next((_BY_STRATEGY[name] for name in names if name in _BY_STRATEGY), None)
