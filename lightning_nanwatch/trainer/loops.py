"""The places in Lightning's loops that every rank passes, whatever its data.

Callback hooks will not do. A rank with no validation batch skips them, a resumed epoch has no start, a spawned rank
never sees ``on_exception``, and a weights-only checkpoint has no ``on_save_checkpoint``.
"""

from collections.abc import Callable
from typing import Any

import torch

from lightning_nanwatch.utils.patches import Patches

Around = Callable[..., Any]


def around_run(trainer: Any, patches: Patches, around: Around) -> None:
    """After the strategy is set up and a checkpoint restored, until just before they are torn down."""
    patches.wrap(trainer, "_run_stage", around)


def around_epoch(trainer: Any, patches: Patches, around: Around) -> None:
    patches.wrap(trainer.fit_loop.epoch_loop, "run", around)


def around_batch(trainer: Any, patches: Patches, around: Around) -> None:
    """From before the batch is fetched, and before Lightning's own broadcast."""
    patches.wrap(trainer.fit_loop.epoch_loop, "advance", around)


def evaluation_loop(trainer: Any) -> Any:
    loops = {"fit": trainer.fit_loop.epoch_loop.val_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(trainer.state.fn.value)


def around_evaluation(trainer: Any, patches: Patches, around: Around) -> None:
    if (loop := evaluation_loop(trainer)) is not None:
        patches.wrap(loop, "run", around)


def on_log(loop: Any, patches: Patches, listener: Callable[[str, Any, int | None], None]) -> None:
    """Hear the name, value and batch size of each ``self.log`` in a loop, before the value is synced."""

    @torch.compiler.disable
    def log(original: Around, hook: str, name: str, value: Any, **options: Any) -> None:
        listener(name, value, options.get("batch_size"))
        original(hook, name, value, **options)

    patches.wrap(loop._results, "log", log)


def computed_results(trainer: Any) -> dict[str, torch.Tensor]:
    """``trainer.callback_metrics`` as last computed. The property itself may sync."""
    results = trainer._logger_connector._callback_metrics
    return {name: value for name, value in results.items() if isinstance(value, torch.Tensor)}


def is_logging_step(trainer: Any) -> bool:
    every = trainer.log_every_n_steps
    return every > 0 and (logging_step(trainer) + 1) % every == 0


def logging_step(trainer: Any) -> int:
    """The step at which the trainer's loggers would put a value now."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Any) -> bool:
    """Under automatic optimization, whether no update follows this batch."""
    return not trainer.strategy.handles_gradient_accumulation and bool(trainer.fit_loop._should_accumulate())


def window_is_cut_short(trainer: Any) -> bool:
    """Whether an update follows this batch only because it is the epoch's last.

    It is never said before Lightning 2.5.2. Without the broadcast that starts each batch from then on, a shorter window
    on one rank does no harm.
    """
    loop = trainer.fit_loop.epoch_loop
    in_step = trainer.lightning_module.automatic_optimization and hasattr(loop, "_broadcast_sigterm_tensor")
    return in_step and not loop._accumulated_batches_reached()


def is_stopping(trainer: Any) -> bool:
    return bool(trainer.should_stop and trainer.fit_loop._can_stop_early)


def reason_to_end(trainer: Any) -> str:
    """Why this rank's epoch or run is over."""
    if is_stopping(trainer):
        return "should_stop"
    return "max_steps" if 0 <= trainer.max_steps <= trainer.global_step else "data"


def has_optimizer(trainer: Any) -> bool:
    """False if ``configure_optimizers`` returned None, for which Lightning makes a stand-in."""
    return any(type(each).__name__ != "_MockOptimizer" for each in trainer.optimizers)


def evaluation_loaders(trainer: Any) -> list[tuple[Any, float]]:
    """Each loader of the evaluation loop, with the number of its batches that are used."""
    loop = evaluation_loop(trainer)
    loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
    return list(zip(loaders, loop.max_batches, strict=False))


def write_checkpoint(trainer: Any, path: Any) -> None:
    """``trainer.save_checkpoint`` without its barrier, which would strand the others if the disk failed rank 0."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
    type(trainer.strategy).save_checkpoint(trainer.strategy, checkpoint, path)
