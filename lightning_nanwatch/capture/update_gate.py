"""Holds each optimizer until the engine has decided on its update, and calls off an update that is refused.

An update is caught at the first of these points, so that the guard does not depend on any single one:

- where the loop clips gradients, which is after every ``on_before_optimizer_step`` hook;
- in the ``step`` of an optimizer that is not torch's own, which is wrapped so that it can be left out whole;
- in torch's hook for all optimizers, which also sees a wrapper's inner optimizer and one that is made in mid-run.

If ``step`` is given a closure, the gradients exist only once that has run, so the update is caught there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanwatch.capture.optimizers import is_torchs_own
from lightning_nanwatch.capture.recorder import Recorder
from lightning_nanwatch.capture.step import Status, Step
from lightning_nanwatch.capture.update import APPLY, SKIP, Decision, Update
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.capture.weights import gradients_of, parameters_of
from lightning_nanwatch.compat.optimizers import forget_unscaling, mark_stepped
from lightning_nanwatch.compat.tensors import version_of
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.untraced import call_around


class _Dropped(BaseException):
    """Unwinds from the decision to just outside ``optimizer.step``, past any ``except Exception``."""


def _change_closure(args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    """Return the arguments of a ``step`` with ``change`` applied to its closure, or None if it has no closure."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": change(kwargs["closure"])}
    return ((change(args[0]), *args[1:]), kwargs) if args and callable(args[0]) else None


class _Allowed(NamedTuple):
    """An update that is under way."""

    optimizer: Optimizer
    backward_passes: int  # It was allowed after this many. A closure that makes another needs a new decision.
    is_side: bool
    marks: object = None  # If the loop has asked ahead of its step, these show whether the gradients have changed.


def _take_gradients(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def _marks(optimizer: Optimizer) -> object:
    gradients = gradients_of(parameters_of(optimizer))
    return list(map(id, gradients)), list(map(version_of, gradients))


class UpdateGate:
    """``stop`` is called with an incident if an update that was refused cannot be called off.

    An observed loop calls ``before_step`` and ``after_step`` from hooks of its own. It may begin within an optimizer's
    step, where no hook can be added.
    """

    def __init__(
        self, recorder: Recorder, progress: Progress, stop: Callable[[Incident], None], patches: Patches
    ) -> None:
        self._recorder = recorder
        self._view = recorder.view
        self._loop = recorder.view.loop
        self._progress = progress
        self._stop = stop
        self._patches = patches
        self._wrapped: WeakSet[Optimizer] = WeakSet()
        self._stepping: list[Optimizer] = []  # These optimizers are in the middle of a step in one of our wrappers.
        self._allowed: _Allowed | None = None
        self._decided_after = 0  # There had been this many backward passes when a step was last decided.
        #: This counts the updates of the model that have been caught.
        self.updates = 0
        if self._loop.support.sees_gradients and not self._loop.style.is_observed:
            patches.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self.before_step)))
            patches.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self.after_step)))
        for optimizer in self._loop.all_optimizers() if self._loop.support.sees_gradients else ():
            self.wrap(optimizer)

    def wrap(self, optimizer: Optimizer, steps_others: bool = False) -> None:
        """Wrap a ``step`` that has to be left out whole, or within which other optimizers step."""
        if optimizer not in self._wrapped and (steps_others or not is_torchs_own(optimizer)):
            self._wrapped.add(optimizer)
            self._patches.wrap(optimizer, "step", partial(self._step, optimizer))

    def optimizer_step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Wrap the loop's own call that steps an optimizer."""
        if not self._recorder.is_active():
            return original(optimizer, *args, **kwargs)
        return self._guarded(optimizer, partial(original, optimizer, *args, **kwargs))

    def _guarded(self, optimizer: Optimizer, call: Callable[[], Any]) -> Any:
        """Make a call that steps this optimizer. If the update is dropped, the call is cut short and returns None."""
        self._stepping.append(optimizer)
        try:
            result = call()
            if optimizer not in self._stepping[:-1]:
                self._note_update(optimizer)
            return result
        except _Dropped:
            mark_stepped(optimizer)
            return None
        finally:
            self._stepping.pop()
            if not self._stepping:
                self._end_update()

    def _end_update(self) -> None:
        self._allowed = None
        step = self._view.step
        if step is not None and step.status is Status.UPDATING:
            step.status = Status.UPDATED
        self._recorder.release_batches()

    def clip_gradients(self, optimizer: Optimizer, clip: Callable[[], None]) -> None:
        """Judge the update where the loop clips its gradients, which is done by calling ``clip``.

        Clipping by norm spreads one NaN over all gradients, so the decision comes before it. Clipping by value, or the
        user's own, may repair the gradients, so the decision comes after those. So it does if nothing is
        clipped, since the device idles from the decision until the update.
        """
        if clips_first := self._loop.style.clips_first or not self._loop.style.clips():
            clip()
        # The optimizer that is named here may be inside a wrapper, so the outermost one counts.
        if self._stepping and self._recorder.is_active() and not self._allows(self._stepping[0], scaler_follows=True):
            if (scaler := self._loop.style.scaler) is not None:
                forget_unscaling(scaler, optimizer)
            raise _Dropped
        if not clips_first:
            clip()

    def ask(self, optimizer: Optimizer) -> bool:
        """Judge the update now, for a loop that asks before it steps, and return whether it may be made."""
        is_allowed = self._allows(optimizer, scaler_follows=True)
        if self._allowed is not None and self._allowed.marks is None:
            self._allowed = self._allowed._replace(marks=_marks(optimizer))
        return is_allowed

    def withdraw(self) -> None:
        """The update that was allowed may not have been made: a ``GradScaler`` has returned, or its model is gone."""
        if not self._stepping:
            self._end_update()

    def _still_allows(self, optimizer: Optimizer) -> bool:
        """Judge the gradients once more, if the loop has changed them since it asked."""
        allowed = self._allowed
        if allowed is None or allowed.optimizer is not optimizer or allowed.marks is None:
            return True
        is_left_to_scaler = getattr(optimizer, "found_inf", None) is not None
        if allowed.marks == _marks(optimizer) or self._decide_side(optimizer, is_left_to_scaler).applies:
            return True
        self._allowed = None
        _take_gradients(optimizer)
        return False

    def _watches(self, optimizer: Optimizer) -> bool:
        if not self._recorder.is_active():
            return False
        is_known = optimizer in self._stepping or optimizer in self._loop.optimizers
        return is_known or self._loop.guards_every_optimizer or self._view.ownership.updates_model(optimizer)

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

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = self._loop.style.unwrap(optimizer)
        if (optimizer in self._stepping and optimizer in self._wrapped) or not self._watches(optimizer):
            return None
        self.wrap(optimizer)  # The wrapper takes effect from the optimizer's next step.
        arguments = _change_closure(args[1:], kwargs, lambda closure: self._judging(optimizer, closure))
        if arguments is None:
            return self._check(optimizer)
        return (args[0], *arguments[0]), arguments[1]

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        optimizer = self._loop.style.unwrap(optimizer)
        if not self._stepping and self._watches(optimizer):
            self._note_update(optimizer)
            self._end_update()

    def _judging(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        return partial(call_around, partial(self._after_closure, optimizer), closure)

    def _after_closure(self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._check(optimizer)
        step = self._view.step
        if step is not None and step.status is Status.UPDATED and self._allowed and not self._allowed.is_side:
            step.status = Status.UPDATING  # The optimizer may call the closure again.
        return loss

    def _check(self, optimizer: Optimizer) -> None:
        """Call off the update that is about to be made, if it is dropped."""
        if (self._allows(optimizer) and self._still_allows(optimizer)) or is_torchs_own(optimizer):
            return  # A dropped update has lost its gradients, so torch's own step does nothing.
        if not self._stepping:
            self._stop(_unskippable(optimizer, self._loop.placement.rank))
        raise _Dropped

    def _allows(self, optimizer: Optimizer, scaler_follows: bool = False) -> bool:
        """Return whether the update may be made. If it may not, its gradients are taken away."""
        passes = self._recorder.backward_passes
        allowed = self._allowed if self._allowed and self._allowed.backward_passes == passes else None
        is_inner = allowed is not None and bool(self._stepping)  # A wrapper may have changed the gradients.
        if allowed is not None:
            is_unchanged = is_inner and is_torchs_own(allowed.optimizer)
            if allowed.optimizer is optimizer or is_unchanged:
                return True
        self.updates += bool(optimizer.param_groups)
        scaler_follows = scaler_follows and self._loop.style.loss_scale() is not None
        scaler_follows |= getattr(optimizer, "found_inf", None) is not None  # A scaler tells a fused optimizer so.
        step = None if is_inner else self._step_of(optimizer)
        decision = (
            self._decide_side(optimizer, scaler_follows)
            if step is None
            else self._decide(step, optimizer, scaler_follows)
        )
        if not decision.applies:
            _take_gradients(optimizer)
        if not is_inner:
            self._allowed = _Allowed(optimizer, passes, is_side=step is None) if decision.applies else None
        if decision.applies and not is_inner:
            with self._recorder.measuring:
                self._view.weights.before_update(optimizer)
        return decision.applies

    def _step_of(self, optimizer: Optimizer) -> Step | None:
        """The step that has been computing gradients for this update, or None for a side update."""
        step = self._view.step
        phase = self._view.phase
        if step is None or phase is Phase.BACKWARD:
            return None
        if self._loop.style.automatic:
            has_new_gradients = self._recorder.backward_passes != self._decided_after
            is_own = phase is not Phase.FORWARD and (has_new_gradients or not step.decided)
        elif self._loop.style.is_observed:
            is_own = self._loop.expects_update(optimizer)
        else:
            is_own = (phase is Phase.FORWARD or not step.decided) and self._view.ownership.updates_shared(optimizer)
        return step if is_own else None

    def _decide(self, step: Step, optimizer: Optimizer, scaler_follows: bool) -> Decision:
        self._decided_after = self._recorder.backward_passes
        self._recorder.update_is_due(step, optimizer)
        try:
            decision = self._recorder.ask(Update(step, optimizer, scaler_follows=scaler_follows))
        except BaseException:
            step.status = Status.DROPPED if step.dropped else Status.UPDATED
            if step.dropped:
                self._recorder.clear_gradients()
            raise
        if decision.applies:
            step.status = Status.UPDATING if self._stepping else Status.UPDATED
        else:
            step.status = Status.DROPPED
        return decision

    def _decide_side(self, optimizer: Optimizer, scaler_follows: bool) -> Decision:
        step = self._view.step
        is_in_its_batch = self._view.phase is not Phase.IDLE and not self._loop.style.is_observed
        if step is not None and step.dropped and is_in_its_batch:
            return SKIP
        if scaler_follows:
            return APPLY
        own_step = Step(self._progress.step, self._progress.epoch)
        return self._recorder.ask(
            Update(own_step, optimizer, is_side=True, is_in_backward=self._view.phase is Phase.BACKWARD)
        )

    def _note_update(self, optimizer: Optimizer) -> None:
        allowed = self._allowed
        step = self._view.step
        if allowed is not None and allowed.optimizer is optimizer:
            self._allowed = None
            if step is not None and not allowed.is_side:
                self._recorder.update_was_made(step)
            when = (step.number, step.epoch, step.micro_batches[-1].batch_idx) if step and step.sound else None
            with self._recorder.measuring:
                self._view.weights.updated(optimizer, when)
        if self._view.phase not in (Phase.FORWARD, Phase.BACKWARD):
            self._progress.enter("between steps")


def _unskippable(optimizer: Optimizer, rank: int) -> Incident:
    name = type(optimizer).__name__
    evidence = Evidence(
        limit=f"not skipped: this is the first step of a new {name}, which cannot be left out whole",
        state="the update was not made",
    )
    return Incident("nonfinite", "A dropped step cannot be skipped", [rank], evidence=evidence)
