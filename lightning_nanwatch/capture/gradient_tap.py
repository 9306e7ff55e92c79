"""Each rank's own gradients, measured before they are averaged.

DDP reduces copies of the gradients, and writes the means back in a callback that it queues during the backward
pass. A callback queued earlier therefore finds every ``.grad`` still local, and reads them all in one fused op while
the all-reduce is in flight. That takes no communication hook, so the user keeps theirs and DDP's arithmetic is
untouched.

Where the reduction happens in place or early, each gradient is read by a parameter hook instead:
``gradient_as_bucket_view``, sparse gradients, reentrant checkpointing, compiled reducers and FSDP.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.capture.gradient_hooks import GradientHooks
from lightning_nanwatch.capture.gradient_sketch import Sketch
from lightning_nanwatch.capture.training import Support
from lightning_nanwatch.capture.weights import gradients_of
from lightning_nanwatch.records.internal_errors import InternalErrors, Tolerance
from lightning_nanwatch.utils.small_tensors import SmallTensors
from lightning_nanwatch.utils.tensors import has_values, total_norm
from lightning_nanwatch.utils.untraced import untraced


def _reduces_copies(ddp: DistributedDataParallel) -> bool:
    sparse = any(getattr(m, "sparse", False) for m in ddp.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
    unusual = ("gradient_as_bucket_view", "_use_python_reducer", "_delay_all_reduce_params", "mixed_precision")
    return not (sparse or any(getattr(ddp, name, None) for name in unusual))


class GradientTap:
    """Measures inside the context ``measuring``, so that a failed measurement does not end the backward pass."""

    def __init__(self, model: nn.Module, device: torch.device, support: Support, measuring: Tolerance) -> None:
        self._measuring = measuring
        self._errors = InternalErrors()
        self._model, self._device, self._sharded = model, device, support.sharded
        self.ddp = model if isinstance(model, DistributedDataParallel) else None
        # The first synchronised pass uses hooks, to learn whether any gradient arrives in a nested pass.
        self._use_hooks = True
        self._may_drop_hooks = self.ddp is not None and _reduces_copies(self.ddp)
        self.hooks = GradientHooks(model, device, support, measuring, self._on_gradient)
        self._passes: set[int] = set()
        #: While a sketch is set, each synchronised backward pass fills it.
        self.sketch: Sketch | None = None
        #: If this is true, the averaged gradients are also read before the user's code can change them.
        self.reads_reduced = False
        self.reduced_norm: Tensor | None = None
        self._small: dict[int, SmallTensors] = defaultdict(SmallTensors)

    def close(self) -> None:
        """Let go of DDP's wrapper, whose buckets are as large as the gradients."""
        self.hooks.close()
        del self._model, self.hooks
        self.ddp = None

    @property
    def reads_during_reduction(self) -> bool:
        """Whether this rank's own gradients are all read while DDP's plain all-reduce is in flight."""
        return self.ddp is not None and not (self._use_hooks or self.ddp._comm_hooks)

    @property
    def synchronises(self) -> bool:
        """Whether the coming backward pass averages the gradients."""
        return self._sharded or (self.ddp is not None and self.ddp.require_backward_grad_sync)

    @property
    def comm_hook(self) -> str | None:
        """The name of the user's communication hook."""
        return self.ddp._get_ddp_logging_data().get("comm_hook") if self.ddp is not None else None

    def user_code_in_between(self) -> str | None:
        """The user's code, if any, that can change gradients between their measurement and the end of the reduction."""
        if hook := self.comm_hook:
            return f"the comm hook {hook}"
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and self._has_users_hook(parameter):
                return f"a gradient hook on {name.removeprefix('module.')}"
        for name, layer in self._model.named_modules():
            if layer._backward_hooks or layer._backward_pre_hooks:
                return f"a backward hook on {name.removeprefix('module.')}"
        return None

    def _has_users_hook(self, parameter: Any) -> bool:
        own_hooks = int(self.hooks.is_on(parameter))
        if parameter._backward_hooks or len(parameter._post_accumulate_grad_hooks or ()) > own_hooks:
            return True
        # All Python hooks on the node that accumulates the gradient share one dict, which a new handle leads to.
        with torch.enable_grad(), get_gradient_edge(parameter).node.register_hook(lambda *_: None) as handle:
            return len(handle.hooks_dict_ref() or ()) > 1

    def unfinished_reduction(self) -> str | None:
        """If DDP still waits for an unused parameter's gradient, return the error that it will raise next."""
        with self._errors.tolerated("ask DDP for unused parameters", "DDP's own error will report them."):
            try:
                self.ddp.reducer._check_reducer_finalized()  # type: ignore[union-attr]
            except RuntimeError as error:
                return str(error)
        return None

    @cached_property
    def averaged_parameters(self) -> list[Tensor]:
        """The parameters that DDP averages over all ranks. It leaves out ignored ones and those frozen at wrapping."""
        ddp = self.ddp
        if ddp is None or ddp.process_group.size() != torch.distributed.get_world_size():
            return []
        try:
            buckets = ddp.reducer._get_zeros_like_grad_buckets()
        except (AttributeError, RuntimeError):
            return []
        averaged = {each.data_ptr() for bucket in buckets for each in bucket.parameters() if has_values(each)}
        return [each for each in ddp.parameters() if has_values(each) and each.data_ptr() in averaged]

    def backward(
        self,
        run: Callable[[], Any],
        loss: Tensor,
        groups: list[list[Tensor]],
        begun: Callable[[], None],
        computed: Callable[[], None],
        measured: Callable[[list[Tensor]], None],
    ) -> tuple[Any, list[Tensor]]:
        """Run a backward pass, and return its result and the norm of this rank's own gradients in each group.

        ``begun`` is called as the first gradient is computed. ``computed`` is called when this rank has done its part,
        before it waits for the others. ``measured`` then gets the norms, unless they are read by hooks.
        """
        hooks = self._use_hooks and self.synchronises
        sketch = self.sketch if self.synchronises else None
        queue = torch.autograd.Variable._execution_engine.queue_callback
        norms: list[Tensor] = []
        self.reduced_norm = None
        if sketch is not None and hooks:
            groups = [*groups, sketch.parameters]
            with self._measuring:
                sketch.note_all()  # A parameter that this pass does not use contributes its existing gradient.

        def on_end() -> None:
            with self._measuring:
                computed()
                norms[:] = [] if hooks else self._read(groups)
                if sketch is not None and not hooks:
                    sketch.note_all(count_writes=True)
            if norms:
                measured(norms)
            if sketch is not None or (self.reads_reduced and self.ddp is not None and self.synchronises):
                queue(untraced(after_reduction))  # This runs after DDP's own callback and before Lightning's hooks.

        def after_reduction() -> None:
            with self._measuring:
                if sketch is not None:
                    sketch.finish()
                if self.reads_reduced:
                    self.reduced_norm = torch.stack(self._read(groups)).sum()

        def on_start(_: Tensor) -> None:
            self._note_pass()
            begun()
            queue(untraced(on_end))

        with loss.register_hook(untraced(on_start)) if loss.requires_grad else nullcontext():
            if hooks:
                result, norms = self._backward_with_hooks(run, groups)
                return result, norms[: len(norms) - (sketch is not None)]
            result = run()
        with self._measuring:
            norms = norms or self._read(groups)
        return result, norms

    def _read(self, groups: list[list[Tensor]]) -> list[Tensor]:
        return [self.gradient_norm(group, index) for index, group in enumerate(groups)]

    def gradient_norm(self, parameters: list[Tensor], group_index: int) -> Tensor:
        return total_norm(self._small[group_index](gradients_of(parameters)), self._device)

    def _backward_with_hooks(self, run: Callable[[], Any], groups: list[list[Tensor]]) -> tuple[Any, list[Tensor]]:
        self._passes = set()
        result, norms = self.hooks.backward(run, groups)
        if self._may_drop_hooks and len(self._passes) == 1:
            self._use_hooks = False
            self.hooks.close()
        self._may_drop_hooks = False
        return result, norms

    def _note_pass(self) -> None:
        if self._may_drop_hooks:
            with self._errors.tolerated(
                "tell backward passes apart", "Each gradient is read by a hook, which is slower."
            ):
                self._passes.add(torch._C._current_graph_task_id())

    def _on_gradient(self, parameter: Tensor) -> None:
        self._note_pass()
        if self.sketch is not None:
            self.sketch.note(parameter)
