"""Holds each optimizer until its update has been judged, and calls off an update that is dropped.

An update is caught at the first of these points, so that the guard rests on no single one:

- where Lightning clips gradients, which is after every ``on_before_optimizer_step`` hook;
- in the ``step`` of an optimizer that is not torch's own, which is wrapped so that it can be left out whole;
- in torch's hook for all optimizers, which also sees a wrapper's inner optimizer and one that is made in mid-run.

If ``step`` is given a closure, the gradients exist only once that has run, so the update is caught there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanwatch.capture.optimizers import is_torchs_own, optimizers_of, unwrapped
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.comm.rank_group import Run
from lightning_nanwatch.trainer.user_hooks import overrides


class Listener(Protocol):
    def on_update(self, step: Step, exchange: bool) -> None:
        """Judge the update of ``step.optimizer``, with the other ranks if ``exchange``. It may drop the step."""

    def on_side_update(self, optimizer: Any) -> bool:
        """Judge an update that is no part of the step. Returns whether it may go ahead."""

    def on_unskippable(self, optimizer: Any) -> None:
        """Stop the run, because a dropped update cannot be called off."""


class _Dropped(BaseException):
    """Unwinds from the decision to just outside ``optimizer.step``, past any ``except Exception``."""


def _change_closure(args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    """The arguments of a ``step`` with its closure changed, or None if there is no closure."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": change(kwargs["closure"])}
    return ((change(args[0]), *args[1:]), kwargs) if args and callable(args[0]) else None


class UpdateGate:
    def __init__(self, run: Run, watcher: StepWatcher, listener: Listener) -> None:
        self._run, self._watcher, self._listener = run, watcher, listener
        self._wrapped: WeakSet[Any] = WeakSet()
        self._stepping: list[Any] = []  # the optimizers whose step is under way in one of our wrappers
        self._allowed: tuple[Any, int] | None = None  # the update under way, and the backward pass that it follows
        self._side = False  # whether that is a side update
        #: How many updates of the model have been caught.
        self.updates = 0
        trainer, patches = run.trainer, run.patches
        # Clipping by norm smears a NaN over all gradients, so the decision comes before it. Clipping by value, or the
        # user's own, may repair the gradients, so the decision comes after those.
        by_value = trainer.gradient_clip_val is not None and trainer.gradient_clip_algorithm == "value"
        self._clips_first = by_value or overrides(run.module, "configure_gradient_clipping")
        watcher.tap.reads_reduced |= self._clips_first
        patches.wrap(trainer.strategy, "optimizer_step", self._strategy_step)
        if hasattr(trainer.precision_plugin, "_clip_gradients"):
            patches.wrap(trainer.precision_plugin, "_clip_gradients", self._clip_gradients)
        if run.support.sees_gradients:
            patches.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)))
            patches.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
            for optimizer in optimizers_of(trainer):
                self._wrap(optimizer)

    def _wrap(self, optimizer: Any) -> None:
        if optimizer not in self._wrapped and not is_torchs_own(optimizer):
            self._wrapped.add(optimizer)
            self._run.patches.wrap(optimizer, "step", torch.compiler.disable(partial(self._step, optimizer)))

    def _strategy_step(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._watcher.active():
            return original(optimizer, *args, **kwargs)
        return self._guarded(optimizer, partial(original, optimizer, *args, **kwargs))

    def _guarded(self, optimizer: Any, call: Callable[[], Any]) -> Any:
        """Make a call that steps this optimizer, and that a dropped update may unwind."""
        watcher, outermost = self._watcher, not self._stepping
        self._stepping.append(optimizer)
        try:
            result = call()
            if optimizer not in self._stepping[:-1]:
                self._note_update(optimizer)
            return result
        except _Dropped:
            optimizer._opt_called = True  # or the scheduler warns that it was stepped before the optimizer
            return None
        finally:
            self._stepping.pop()
            if outermost:
                self._allowed, watcher.repeats_batch = None, False
                watcher.release_batches()

    def _clip_gradients(self, original: Callable[..., Any], model: Any, optimizer: Any, *a: Any, **k: Any) -> None:
        if self._clips_first:
            original(model, optimizer, *a, **k)
        # An optimizer of the trainer's that wraps another may be the one that is named here, so the outermost counts.
        if self._stepping and self._watcher.active() and not self._allows(self._stepping[0], scaler_follows=True):
            if (scaler := self._watcher.scaler) is not None:
                scaler._per_optimizer_states.pop(id(optimizer), None)
            raise _Dropped
        if not self._clips_first:
            original(model, optimizer, *a, **k)

    def _watches(self, optimizer: Any) -> bool:
        return self._watcher.active() and (
            optimizer in self._stepping or self._watcher.ownership.updates_model(optimizer)
        )

    def _step(self, optimizer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for the ``step`` of an optimizer that is not torch's own."""
        if not self._watches(optimizer):
            return original(*args, **kwargs)

        def call() -> Any:
            arguments = _change_closure(args, kwargs, lambda closure: partial(self._after_closure, optimizer, closure))
            if arguments is None:
                self._check(optimizer)
            positional, named = arguments or (args, kwargs)
            return original(*positional, **named)

        return self._guarded(optimizer, call)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = unwrapped(optimizer)
        if (optimizer in self._stepping and optimizer in self._wrapped) or not self._watches(optimizer):
            return None
        self._wrap(optimizer)  # for its later steps
        arguments = _change_closure(args[1:], kwargs, lambda closure: partial(self._after_closure, optimizer, closure))
        if arguments is None:
            return self._check(optimizer)
        return (args[0], *arguments[0]), arguments[1]

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        optimizer = unwrapped(optimizer)
        if not self._stepping and self._watches(optimizer):
            self._note_update(optimizer)
            self._watcher.repeats_batch = False

    def _after_closure(self, optimizer: Any, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._check(optimizer)
        return loss

    def _check(self, optimizer: Any) -> None:
        """Call off the update that is about to be made, if it is dropped."""
        if self._allows(optimizer):
            return
        if is_torchs_own(optimizer):
            return  # it has no gradients now, so its step does nothing
        if not self._stepping:
            self._listener.on_unskippable(optimizer)
        raise _Dropped

    def _allows(self, optimizer: Any, scaler_follows: bool = False) -> bool:
        watcher, step = self._watcher, self._watcher.step
        under_way = self._allowed[0] if self._allowed and self._allowed[1] == watcher.backward_passes else None
        if under_way is not None and (under_way is optimizer or (self._stepping and is_torchs_own(under_way))):
            return True
        self.updates += bool(optimizer.param_groups)
        inner = under_way is not None and bool(self._stepping)  # its wrapper may have changed the gradients
        side = step is None or inner or not self._belongs_to(step, optimizer)
        if step is None or side:
            dropped = step is not None and step.dropped and watcher.in_batch
            left_to_scaler = (scaler_follows and watcher.scaler is not None) or watcher.skips_overflow(optimizer)
            allowed = not dropped and (left_to_scaler or self._listener.on_side_update(optimizer))
        else:
            step.scaler_follows = scaler_follows
            allowed = self._decide(step, optimizer)
        if not allowed:
            for parameter in parameters_of(optimizer):
                parameter.grad = None
        if not inner:
            self._allowed, self._side = (optimizer, watcher.backward_passes) if allowed else None, side
        return allowed

    def _belongs_to(self, step: Step, optimizer: Any) -> bool:
        """Whether this update is the one that the step has been computing gradients for.

        The others are side updates, such as that of a probe which one rank trains for itself.
        """
        watcher = self._watcher
        if watcher.in_backward:
            return False
        if watcher.automatic:
            return not watcher.in_forward and (watcher.awaits_update or not step.decided)
        return (watcher.in_forward or not step.decided) and self._watcher.ownership.updates_shared(optimizer)

    def _decide(self, step: Step, optimizer: Any) -> bool:
        run, watcher = self._run, self._watcher
        step.moved_midway, watcher.repeats_batch = watcher.repeats_batch, bool(self._stepping)
        step.decided, watcher.awaits_update = True, False
        if not step.dropped:
            run.progress.enter("optimizer")
            watcher.aim_at(step, optimizer)
            try:
                with watcher.apart_from_model():
                    self._listener.on_update(step, watcher.exchanges_at_update)
            except BaseException:
                watcher.clear_dropped_gradients()
                raise
        return not step.dropped

    def _note_update(self, optimizer: Any) -> None:
        watcher, step = self._watcher, self._watcher.step
        if self._allowed is not None and self._allowed[0] is optimizer:
            self._allowed, when = None, None
            if step is not None:
                step.updates += not self._side
                watcher.last_updated_step = watcher.last_updated_step if self._side else step.number
                when = (step.number, step.epoch, step.micro_batches[-1].batch_idx) if step.sound else None
            with watcher.measuring:
                watcher.weights.updated(optimizer, when)
        if not (watcher.in_forward or watcher.in_backward):
            self._run.progress.enter("between steps")
