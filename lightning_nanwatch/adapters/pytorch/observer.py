"""The calls of torch's through which any training loop can be seen: of a module, of ``backward`` and of a step.

They are wrapped for the whole process. Global module hooks would warn under ``torch.compile``, and hooks on the model
itself would end up in its pickles.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.graph import Graph
from lightning_nanwatch.adapters.pytorch.models import Models
from lightning_nanwatch.adapters.pytorch.optimizers import Optimizers
from lightning_nanwatch.adapters.pytorch.passes import Passes, Reach
from lightning_nanwatch.adapters.pytorch.targets import Target, Targets
from lightning_nanwatch.capture.view import Phase
from lightning_nanwatch.compat.autograd import is_transformed
from lightning_nanwatch.compat.dynamo import never_compile, place_of_module_call
from lightning_nanwatch.compat.optimizers import forget_unscaling, mark_stepped, note_no_overflow
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.user_code import calling_line
from lightning_nanwatch.utils.patches import Patches, room_for_frames
from lightning_nanwatch.utils.untraced import call_around

_IN_SCRIPT = (Phase.BATCH, Phase.FORWARD)
_OPTIONS = ("grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs")  # These are backward's.


def _listed(tensors: Any) -> list[Any]:
    """An iterator is left unread."""
    return list(
        tensors.values() if isinstance(tensors, dict) else tensors if isinstance(tensors, Sequence) else [tensors]
    )


class Host:
    """Whoever has installed the observer. This one knows its model from the start."""

    def is_on(self) -> bool:
        return True

    def before_call(self) -> None:
        """The script is about to call a module."""

    def admit(self, layers: list[nn.Module]) -> None:
        """An optimizer trains the last of these modules, which the others wrap, and it is none of the known models."""

    def admit_parameters(self, optimizers: list[Optimizer]) -> None:
        """These optimizers train parameters that no call of a known model has used."""


class Observer:
    """``passes`` is None while there is no session. Closing ``patches`` removes every wrap."""

    def __init__(self, host: Host, models: Models, optimizers: Optimizers, data: PlainData, patches: Patches) -> None:
        self.passes: Passes | None = None
        self.targets = Targets(models, optimizers, host.admit)
        self.is_inside = False  # A module or a backward pass is running, so no call of a module is the script's own.
        #: In a loop that hands over its steps, these say how the latest one has called the model.
        self.has_called_ddp = False
        self.direct_call: tuple[str, int] | None = None
        self._host = host
        self._models = models
        self._optimizers = optimizers
        self._data = data
        self._thread: threading.Thread | None = None
        self._is_in_ddp = False
        self._scaler: GradScaler | None = None  # This has scaled a loss since the last backward pass.
        self._errors = InternalErrors()
        data.around_fetch = self._fetch
        data.on_end = self._end_of_loader
        patches.callback(self._close)
        self._wrap_module_call(patches)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap_on_class(GradScaler, "scale", self._scale)
        patches.wrap_on_class(GradScaler, "step", partial(call_around, self._scaler_step))
        patches.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)))
        patches.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))

    def _wrap_module_call(self, patches: Patches) -> None:
        original = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self.is_inside:
                return original(module, *args, **kwargs)
            return call_around(self._call, original, module, args, kwargs)

        patches.enter_context(room_for_frames())
        patches.set_on_class(nn.Module, "__call__", wraps(original)(call))
        with self._errors.tolerated("hide from torch.compile", "Compiling may take longer."):
            never_compile(call.__code__)
            patches.set(*place_of_module_call(), call)

    def _close(self) -> None:
        """Dynamo's caches or the user's own wrap may keep this object for good, so it only passes calls on."""
        self.passes = None
        self.is_inside = True
        self.targets.forget()
        self._data.release()

    def forget_thread(self) -> None:
        """Begin afresh in a forked child."""
        self.passes = None
        self.is_inside = False
        self._thread = None

    def _has_turn(self) -> bool:
        """Whether this call is the script's own, on the thread that trains."""
        if not self._host.is_on() or (self.passes and self.passes.session.recorder.timeline.phase not in _IN_SCRIPT):
            return False
        thread = self._thread
        return thread is None or thread is threading.current_thread() or not thread.is_alive()

    def _watching(self) -> Passes | None:
        passes = self.passes
        return passes if passes is not None and passes.session.is_watching() else None

    def _at_work(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run something of torch's. A script that stands still in there is stuck, even after its training."""
        if (passes := self.passes) is None:
            return run(*args, **kwargs)
        progress = passes.session.group.progress
        progress.moves += 1
        before = progress.is_in_script
        progress.is_in_script = False
        try:
            result = run(*args, **kwargs)
            progress.moves += 1  # A wait that ends in an error, such as a time-out, is no progress.
            return result
        finally:
            progress.is_in_script = before

    def _as_inside(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self.is_inside
        self.is_inside = True
        try:
            return self._at_work(run, *args, **kwargs)
        finally:
            self.is_inside = before

    def _call(self, original: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Any:
        if not self._has_turn():
            return original(module, *args, **kwargs)
        self._data.module_calls += 1
        self._host.before_call()
        target = Target()
        with self._errors.tolerated("tell which model the script calls"):
            target = self.targets.of(module) if torch.is_grad_enabled() and not is_transformed() else target
        passes = self._watching()
        run = partial(original, module)
        if passes is not None and not torch.is_grad_enabled():
            return self._evaluate(passes, run, module, args, kwargs)
        if passes is None or (target.member is None and not target.is_passed_through):
            return self._as_inside(run, *args, **kwargs)
        self._thread = threading.current_thread()
        is_through_ddp = target.is_ddp or self._is_in_ddp
        if not passes.loop.style.is_observed:
            return self._in_step_function(run, target, args, kwargs)
        if target.is_ddp:
            passes.note_left_out()
        if not target.is_passed_through:
            return self._as_inside(passes.call, run, target, is_through_ddp, args, kwargs)
        if target.is_ddp:
            passes.open_batch(target.member)  # DDP broadcasts the buffers before it calls the model.
        before = self._is_in_ddp
        self._is_in_ddp = is_through_ddp
        try:
            return self._at_work(run, *args, **kwargs)
        finally:
            self._is_in_ddp = before

    def _evaluate(self, passes: Passes, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        output = self._as_inside(run, *args, **kwargs)
        with self._errors.tolerated("look at an evaluation"):
            if not is_transformed():
                passes.evaluation.note_call(module, self.targets.is_trained(module), (args, kwargs), output)
        return output

    def _in_step_function(self, run: Callable[..., Any], target: Target, args: tuple[Any, ...], kwargs: Any) -> Any:
        if target.is_passed_through and not target.is_ddp:
            return run(*args, **kwargs)
        self.has_called_ddp |= target.is_ddp
        if not target.is_ddp and self.direct_call is None:
            self.direct_call = calling_line()
        return self._as_inside(run, *args, **kwargs)

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._has_turn():
            return original(tensors, *args, **kwargs)
        if self.passes is not None and not self.passes.loop.style.is_observed:
            return self.passes.session.recorder.other_backward(original, tensors, *args, **kwargs)
        run = partial(original, tensors, *args, **kwargs)
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        roots = [each for each in _listed(tensors) if isinstance(each, Tensor) and each.requires_grad]
        scaler = self._scaler
        self._scaler = None
        # Whether the ranks exchange their rows must not depend on whether one of them fails to read its graph.
        found = Reach(Graph([], []), self._models.members, [])
        with self._errors.tolerated("read a backward pass", "A failure in it gets no line."):
            found = self._reach(roots, options.get("inputs"))
        passes = self._watching()
        if passes is None or not roots or not passes.is_training(found):
            return self._as_inside(run)
        self._thread = threading.current_thread()
        passes.loop.use_scaler(scaler or self._optimizers.scaler_of(found.optimizers))
        for optimizer in found.optimizers:
            passes.session.gate.wrap(optimizer, self._optimizers.steps_others(optimizer))
        keeps_graph = bool(options.get("retain_graph") or options.get("create_graph"))
        self._as_inside(passes.backward, run, roots[0], keeps_graph, found)

    def _reach(self, roots: list[Tensor], inputs: object) -> Reach:
        """``inputs`` are the only tensors that get a gradient, if the script has listed them."""
        graph = Graph(roots, [] if self.passes is None else self.passes.calls)
        inputs = inputs if isinstance(inputs, (Tensor, Sequence, dict)) else None
        calls = graph.calls if inputs is None else []
        leaves = graph.leaves if inputs is None else _listed(inputs)
        through_ddp = [each for each in calls if each.is_through_ddp]
        members = [each.target.member for each in (*through_ddp, *calls) if each.target.member is not None]
        optimizers = [each for call in calls for ref in call.target.optimizers if (each := ref()) is not None]
        if leaves:
            self._optimizers.look_again()
            holders = self._optimizers.holding(set(map(id, leaves)))
            if holders and not calls and not self._models.with_parameters(leaves):
                self._host.admit_parameters(holders)
            optimizers += holders
            members = members or self._models.with_parameters(leaves)
        return Reach(graph, list(dict.fromkeys(members)), list(dict.fromkeys(optimizers)))

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        passes = self._watching()
        if passes is None or self.is_inside or not self._has_turn():
            return fetch()
        passes.note_fetch()
        passes.session.group.progress.enter("between steps")
        return self._at_work(fetch)

    def _end_of_loader(self, is_complete: bool) -> None:
        if (passes := self._watching()) is not None:
            passes.session.group.progress.has_left_loop = True
            if is_complete and not self.is_inside and self._has_turn():
                passes.epochs.end_epoch()

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and scaler.is_enabled():
            self._scaler = scaler
        return original(scaler, *args, **kwargs)

    def _scaler_step(
        self, original: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """A scaler leaves out ``optimizer.step`` after a NaN, so its update is judged here."""
        passes = self._watching()
        own = optimizer if passes is None else passes.loop.style.unwrap(optimizer)
        if passes is None or not (scaler.is_enabled() and self._has_turn() and own in passes.loop.optimizers):
            return original(scaler, optimizer, *args, **kwargs)
        self._optimizers.note_step(own, scaler)
        passes.loop.use_scaler(scaler)
        passes.before_update(own)
        result = original(scaler, optimizer, *args, **kwargs) if self.ask(own, optimizer) else None
        passes.session.gate.withdraw()
        passes.after_update(own)
        return result

    def ask(self, optimizer: Optimizer, as_scaler_knows_it: Optimizer | None = None) -> bool:
        """Judge an update ahead of its step, and return whether to make it."""
        assert self.passes is not None
        session = self.passes.session
        if self._at_work(session.gate.ask, optimizer):
            return True
        mark_stepped(optimizer)
        session.recorder.release_batches()
        if (scaler := self.passes.loop.style.scaler) is not None:
            # After this, the scaler works whether or not `update` is called for this step.
            forget_unscaling(scaler, as_scaler_knows_it or optimizer)
            note_no_overflow(scaler, as_scaler_knows_it or optimizer, self.passes.loop.device)
        return False

    def _may_step(self) -> bool:
        """An optimizer may also step within a backward pass, on one of autograd's threads."""
        passes = self.passes
        is_in_backward = passes is not None and passes.session.recorder.timeline.phase is Phase.BACKWARD
        return is_in_backward or self._has_turn()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._may_step():
            if self._host.is_on() and self._thread is not threading.current_thread():
                self._errors.warn_once("threads", "several threads train at once, and only the first is guarded.")
            return None
        self._optimizers.note_step(optimizer)
        if self.passes is None:
            with self._errors.tolerated("tell which model the script trains"):
                self._optimizers.look_again()
                self._host.admit_parameters([optimizer])
        if (passes := self._watching()) is None:
            return None
        passes.before_update(optimizer)
        return self._at_work(passes.session.gate.before_step, optimizer, args, kwargs)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if (passes := self._watching()) is not None and self._may_step():
            passes.session.gate.after_step(optimizer)
            passes.after_update(optimizer)
