"""How a ``Trainer`` takes its optimizer steps, and which of the user's hooks take part."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.adapters.lightning.step_function import callbacks_of, unwrap
from lightning_nanwatch.capture.loop import StepStyle
from lightning_nanwatch.compat.optimizers import loss_scale


def overrides(owner: object, hook: str) -> bool:
    """Whether this method is the user's and not Lightning's. It looks through the pack's own wrappers."""
    home = getattr(inspect.unwrap(getattr(owner, hook)), "__module__", None) or "lightning."
    return not home.startswith(("lightning.", "pytorch_lightning."))


def step_style(trainer: Trainer) -> StepStyle:
    model = trainer.lightning_module
    plugin = trainer.precision_plugin
    owners = (model, *callbacks_of(trainer))
    in_backward = [(each, "on_after_backward") for each in owners] + [(model, "backward")]
    in_backward += [(each, hook) for each in (plugin, trainer.strategy) for hook in ("backward", "post_backward")]
    later = [(each, "on_before_optimizer_step") for each in owners] + [(model, "configure_gradient_clipping")]
    steps_itself = any(overrides(owner, "optimizer_step") for owner in (model, plugin, trainer.strategy))
    # Lightning makes a mock optimizer if `configure_optimizers` returns None.
    has_optimizer = any(type(each).__name__ != "_MockOptimizer" for each in trainer.optimizers)
    by_value = trainer.gradient_clip_val is not None and trainer.gradient_clip_algorithm == "value"
    scaler = getattr(plugin, "scaler", None)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    return StepStyle(
        automatic=model.automatic_optimization,
        user_steps=steps_itself or not (model.automatic_optimization and has_optimizer),
        has_optimizer=has_optimizer,
        gradient_hooks=[f"{type(each).__name__}.{hook}" for each, hook in in_backward + later if overrides(each, hook)],
        hooks_in_backward=any(overrides(*each) for each in in_backward),
        clips_first=by_value or overrides(model, "configure_gradient_clipping"),
        clips=lambda: bool(trainer.gradient_clip_val),
        scaler=scaler,
        loss_scale=_loss_scale(trainer.strategy, scaler),
        unwrap=unwrap,
    )


def _loss_scale(strategy: Any, scaler: Any) -> Callable[[], Any]:
    if scaler is not None:
        return partial(loss_scale, scaler)
    return (
        partial(_deepspeed_scale, strategy) if hasattr(type(strategy.model), "fp16_enabled") else StepStyle.loss_scale
    )


def _deepspeed_scale(strategy: Any) -> float | None:
    """In float16, DeepSpeed scales the loss and skips the steps that overflow, as a ``GradScaler`` does."""
    engine = strategy.model
    if not engine.fp16_enabled():
        return None
    return float(getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", 1.0))
