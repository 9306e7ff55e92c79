"""How a ``Trainer`` takes its optimizer steps, and which of the user's hooks take part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.capture.training import StepStyle


def overrides(owner: object, hook: str) -> bool:
    """Whether this method is the user's and not Lightning's."""
    home = getattr(getattr(owner, hook), "__module__", None) or "lightning."
    return not home.startswith(("lightning.", "pytorch_lightning."))


def step_style(trainer: Trainer, callbacks_now: Callable[[], Sequence[object]]) -> StepStyle:
    model, plugin, callbacks = trainer.lightning_module, trainer.precision_plugin, list(callbacks_now())
    hooks = [(each, hook) for each in (model, *callbacks) for hook in ("on_after_backward", "on_before_optimizer_step")]
    hooks += [(model, "configure_gradient_clipping"), (model, "backward")]
    hooks += [(each, hook) for each in (plugin, trainer.strategy) for hook in ("backward", "post_backward")]
    steps_itself = any(overrides(owner, "optimizer_step") for owner in (model, plugin, trainer.strategy))
    by_value = trainer.gradient_clip_val is not None and trainer.gradient_clip_algorithm == "value"
    scaler = getattr(plugin, "scaler", None)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    return StepStyle(
        automatic=model.automatic_optimization,
        user_steps=not model.automatic_optimization or steps_itself,
        # Lightning makes a mock optimizer if `configure_optimizers` returns None.
        has_optimizer=any(type(each).__name__ != "_MockOptimizer" for each in trainer.optimizers),
        gradient_hooks=[f"{type(owner).__name__}.{hook}" for owner, hook in hooks if overrides(owner, hook)],
        clips_first=by_value or overrides(model, "configure_gradient_clipping"),
        scaler=scaler,
        loss_scale=partial(_deepspeed_scale, trainer.strategy) if scaler is None else scaler._get_scale_async,
        has_new_hooks=lambda: callbacks_now() != callbacks,
    )


def _deepspeed_scale(strategy: Any) -> float | None:
    """In float16, DeepSpeed scales the loss and skips the steps that overflow, as a ``GradScaler`` does."""
    engine = strategy.model
    if not (hasattr(type(engine), "fp16_enabled") and engine.fp16_enabled()):
        return None
    return float(getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", 1.0))
