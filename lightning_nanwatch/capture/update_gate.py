"""Holds each optimizer until its update has been judged, and calls off an update that is dropped.

An update is caught at the first of these points, so that the guard does not depend on any single one:

- where the loop clips gradients, which is after every ``on_before_optimizer_step`` hook;
- in the ``step`` of an optimizer that is not torch's own, which is wrapped so that it can be left out whole;
- in torch's hook for all optimizers, which also sees a wrapper's inner optimizer and one that is made in mid-run.

If ``step`` is given a closure, the gradients exist only once that has run, so the update is caught there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanwatch.capture.optimizers import is_torchs_own
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.capture.step_watcher import StepWatcher
from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.untraced import call_around


class UpdateJudge(Protocol):
    def judge_update(self, step: Step, exchange: bool) -> None:
        """Judge the update of ``step.optimizer``, with the other ranks if ``exchange``. This may drop the step."""

    def allows_side_update(self, optimizer: Optimizer) -> bool:
        """Judge an update that is no part of the step, and return whether it may go ahead."""

    def stop_unskippable(self, optimizer: Optimizer) -> None:
        """Stop the run, because a dropped update cannot be called off."""


class _Dropped(BaseException):
    """Unwinds from the decision to just outside ``optimizer.step``, past any ``except Exception``."""


def _change_closure(args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    """Return the arguments of a ``step`` with ``change`` applied to its closure, or None if it has no closure."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": change(kwargs["closure"])}
    return ((change(args[0]), *args[1:]), kwargs) if args and callable(args[0]) else None


class UpdateGate:
    def __init__(self, watcher: StepWatcher, progress: Progress, judge: UpdateJudge, patches: Patches) -> None:
        self._watcher, self._progress, self._judge, self._patches = watcher, progress, judge, patches
        self._training = watcher.training
        self._wrapped: WeakSet[Optimizer] = WeakSet()
        self._stepping: list[Optimizer] = []  # These optimizers are in the middle of a step in one of our wrappers.
        # This is the optimizer whose update is under way, and the number of the backward pass that it follows.
        self._allowed: tuple[Optimizer, int] | None = None
        self._side = False  # This is true if that update is a side update (see ``_belongs_to``).
        #: This counts the updates of the model that have been caught.
        self.updates = 0
        if self._training.support.sees_gradients:
            patches.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)))
            patches.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
            for optimizer in self._training.all_optimizers():
                self._wrap(optimizer)

    def _wrap(self, optimizer: Optimizer) -> None:
        if optimizer not in self._wrapped and not is_torchs_own(optimizer):
            self._wrapped.add(optimizer)
            self._patches.wrap(optimizer, "step", partial(self._step, optimizer))

    def optimizer_step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Wrap the loop's own call that steps an optimizer."""
        if not self._watcher.active():
            return original(optimizer, *args, **kwargs)
        return self._guarded(optimizer, partial(original, optimizer, *args, **kwargs))

    def _guarded(self, optimizer: Optimizer, call: Callable[[], Any]) -> Any:
        """Make a call that steps this optimizer. If the update is dropped, the call is cut short and returns None."""
        watcher, outermost = self._watcher, not self._stepping
        self._stepping.append(optimizer)
        try:
            result = call()
            if optimizer not in self._stepping[:-1]:
                self._note_update(optimizer)
            return result
        except _Dropped:
            # Without this mark, a scheduler warns that it was stepped before the optimizer.
            optimizer._opt_called = True  # type: ignore[attr-defined]
            return None
        finally:
            self._stepping.pop()
            if outermost:
                self._allowed, watcher.repeats_batch = None, False
                watcher.release_batches()

    def clip_gradients(self, optimizer: Optimizer, clip: Callable[[], None]) -> None:
        """Judge the update where the loop clips its gradients, which is done by calling ``clip``.

        Clipping by norm spreads one NaN over all gradients, so the decision comes before it. Clipping by value, or the
        user's own, may repair the gradients, so the decision comes after those.
        """
        if clips_first := self._training.style.clips_first:
            clip()
        # The optimizer that is named here may be inside a wrapper, so the outermost one counts.
        if self._stepping and self._watcher.active() and not self._allows(self._stepping[0], scaler_follows=True):
            if (scaler := self._watcher.scaler) is not None:
                scaler._per_optimizer_states.pop(id(optimizer), None)
            raise _Dropped
        if not clips_first:
            clip()

    def ask(self, optimizer: Optimizer) -> bool:
        """Judge the update now, for a loop that asks before it steps, and return whether it may be made."""
        return self._allows(optimizer, scaler_follows=True)

    def _watches(self, optimizer: Optimizer) -> bool:
        return self._watcher.active() and (
            optimizer in self._stepping or self._watcher.ownership.updates_model(optimizer)
        )

    def _step(self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Replace the ``step`` of an optimizer that is not torch's own."""
        if not self._watches(optimizer):
            return original(*args, **kwargs)

        def call() -> Any:
            arguments = _change_closure(args, kwargs, lambda closure: self._judging(optimizer, closure))
            if arguments is None:
                self._check(optimizer)
            positional, named = arguments or (args, kwargs)
            return original(*positional, **named)

        return self._guarded(optimizer, call)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = self._training.unwrap(optimizer)
        if (optimizer in self._stepping and optimizer in self._wrapped) or not self._watches(optimizer):
            return None
        self._wrap(optimizer)  # The wrapper takes effect from the optimizer's next step.
        arguments = _change_closure(args[1:], kwargs, lambda closure: self._judging(optimizer, closure))
        if arguments is None:
            return self._check(optimizer)
        return (args[0], *arguments[0]), arguments[1]

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        optimizer = self._training.unwrap(optimizer)
        if not self._stepping and self._watches(optimizer):
            self._note_update(optimizer)
            self._watcher.repeats_batch = False
            self._watcher.release_batches()

    def _judging(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        return partial(call_around, partial(self._after_closure, optimizer), closure)

    def _after_closure(self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._check(optimizer)
        return loss

    def _check(self, optimizer: Optimizer) -> None:
        """Call off the update that is about to be made, if it is dropped."""
        if self._allows(optimizer) or is_torchs_own(optimizer):
            return  # A dropped update has lost its gradients, so torch's own step does nothing.
        if not self._stepping:
            self._judge.stop_unskippable(optimizer)
        raise _Dropped

    def _allows(self, optimizer: Optimizer, scaler_follows: bool = False) -> bool:
        watcher, step = self._watcher, self._watcher.step
        under_way = self._allowed[0] if self._allowed and self._allowed[1] == watcher.backward_passes else None
        if under_way is not None and (under_way is optimizer or (self._stepping and is_torchs_own(under_way))):
            return True
        self.updates += bool(optimizer.param_groups)
        inner = under_way is not None and bool(self._stepping)  # A wrapper may have changed the gradients.
        side = step is None or inner or not self._belongs_to(step, optimizer)
        if step is None or side:
            dropped = step is not None and step.dropped and watcher.in_batch
            left_to_scaler = (scaler_follows and watcher.scaler is not None) or watcher.skips_overflow(optimizer)
            allowed = not dropped and (left_to_scaler or self._judge.allows_side_update(optimizer))
        else:
            step.scaler_follows = scaler_follows
            allowed = self._decide(step, optimizer)
        if not allowed:
            for parameter in parameters_of(optimizer):
                parameter.grad = None
        elif not inner:
            with watcher.measuring:
                watcher.weights.before_update(optimizer)
        if not inner:
            self._allowed, self._side = (optimizer, watcher.backward_passes) if allowed else None, side
        return allowed

    def _belongs_to(self, step: Step, optimizer: Optimizer) -> bool:
        """Whether this update is the one that the step has been computing gradients for.

        The others are side updates, such as that of a probe which one rank trains for itself.
        """
        watcher = self._watcher
        if watcher.in_backward:
            return False
        if watcher.automatic:
            return not watcher.in_forward and (watcher.awaits_update or not step.decided)
        return (watcher.in_forward or not step.decided) and self._watcher.ownership.updates_shared(optimizer)

    def _decide(self, step: Step, optimizer: Optimizer) -> bool:
        watcher = self._watcher
        step.moved_midway, watcher.repeats_batch = watcher.repeats_batch, bool(self._stepping)
        step.decided, watcher.awaits_update = True, False
        if not step.dropped:
            self._progress.enter("optimizer")
            watcher.set_optimizer(step, optimizer)
            try:
                with watcher.apart_from_model():
                    self._judge.judge_update(step, watcher.exchanges_at_update)
            except BaseException:
                watcher.clear_dropped_gradients()
                raise
        return not step.dropped

    def _note_update(self, optimizer: Optimizer) -> None:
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
            self._progress.enter("between steps")
