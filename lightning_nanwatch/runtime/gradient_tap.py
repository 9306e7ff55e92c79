"""Each rank's own gradients, measured before they are averaged.

DDP reduces copies of the gradients, and writes the means back in a callback that it queues during the backward
pass. A callback queued earlier therefore finds every ``.grad`` still local, and reads them all in one fused op while
the all-reduce is in flight. That takes no communication hook, so the user keeps theirs and DDP's arithmetic is
untouched.

Where the reduction happens in place or early, each gradient is read by a parameter hook instead:
``gradient_as_bucket_view``, sparse gradients, reentrant checkpointing, compiled reducers and FSDP.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_nanwatch.runtime.gradient_sketch import Sketch
from lightning_nanwatch.runtime.sharding import unsharded_parameters
from lightning_nanwatch.runtime.tensors import has_values, total_norm
from lightning_nanwatch.runtime.weights import gradients_of


def _reduces_copies(ddp: DistributedDataParallel) -> bool:
    sparse = any(getattr(m, "sparse", False) for m in ddp.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
    unusual = ("gradient_as_bucket_view", "_use_python_reducer", "_delay_all_reduce_params", "mixed_precision")
    return not (sparse or any(getattr(ddp, name, None) for name in unusual))


class GradientTap:
    def __init__(self, model: nn.Module, device: torch.device, sharded: bool) -> None:
        self._model, self._device, self._sharded = model, device, sharded
        self.ddp = model if isinstance(model, DistributedDataParallel) else None
        # The first synchronised pass uses hooks, to learn whether any gradient arrives in a nested pass.
        self._use_hooks = True
        self._may_drop_hooks = self.ddp is not None and _reduces_copies(self.ddp)
        self._handles: dict[int, RemovableHandle] = {}
        self._hooked: dict[int, Tensor] | None = None
        self._passes: set[int] = set()
        #: While one is set, each synchronised backward pass fills it.
        self.sketch: Sketch | None = None
        #: Where the user's code may change the averaged gradients, they are also read before it can.
        self.reads_reduced = False
        self.reduced_norm: Tensor | None = None

    @property
    def synchronises(self) -> bool:
        """Whether the coming backward pass averages the gradients."""
        return self._sharded or (self.ddp is not None and self.ddp.require_backward_grad_sync)

    @property
    def comm_hook(self) -> str | None:
        """The name of the user's communication hook."""
        return self.ddp._get_ddp_logging_data().get("comm_hook") if self.ddp is not None else None

    def has_reduced(self) -> bool:
        """False if DDP still waits for the gradient of an unused parameter. It says so itself at the next step."""
        try:
            self.ddp.reducer._check_reducer_finalized()  # type: ignore[union-attr]
        except RuntimeError:
            return False
        return True

    def averaged_parameters(self) -> list[Tensor]:
        """Those that DDP averages over all ranks: not the ones it ignores, or that were frozen when it wrapped them."""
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
        self, run: Callable[[], Any], loss: Tensor, groups: list[list[Tensor]], computed: Callable[[], None]
    ) -> tuple[Any, list[Tensor]]:
        """Run a backward pass. Returns its result and the norm of this rank's own gradients in each group.

        ``computed`` is called when this rank has done its part, before it waits for the others.
        """
        hooks = self._use_hooks and self.synchronises
        sketch = self.sketch if self.synchronises else None
        queue = torch.autograd.Variable._execution_engine.queue_callback
        norms: list[Tensor] = []
        if sketch is not None and hooks:
            groups = [*groups, sketch.parameters]
            sketch.note_all()  # a parameter that this pass does not use contributes what it has

        def on_end() -> None:
            computed()
            norms[:] = [] if hooks else self._read(groups)
            if sketch is not None:
                if not hooks:
                    sketch.note_all()
                queue(sketch.finish)  # behind DDP's own callback, and ahead of the user's hooks
            if self.reads_reduced and self.ddp is not None and self.synchronises:
                queue(lambda: setattr(self, "reduced_norm", torch.stack(self._read(groups)).sum()))

        def on_start(_: Tensor) -> None:
            self._passes = {torch._C._current_graph_task_id()}
            queue(on_end)

        with loss.register_hook(on_start) if loss.requires_grad else nullcontext():
            if hooks:
                result, norms = self._backward_with_hooks(run, groups)
                return result, norms[: len(norms) - (sketch is not None)]
            result = run()
        return result, norms or self._read(groups)

    def _read(self, groups: list[list[Tensor]]) -> list[Tensor]:
        return [total_norm(gradients_of(group), self._device) for group in groups]

    def _backward_with_hooks(self, run: Callable[[], Any], groups: list[list[Tensor]]) -> tuple[Any, list[Tensor]]:
        stand_ins = unsharded_parameters(self._model) if self._sharded else {}
        groups = [[stand_ins.get(id(parameter), parameter) for parameter in group] for group in groups]
        for parameter in (p for group in groups for p in group if p.requires_grad and id(p) not in self._handles):
            self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._on_gradient)
        hooked: dict[int, Tensor] = {}
        self._hooked = hooked
        try:
            result = run()
        finally:
            self._hooked = None
        if self._may_drop_hooks and len(self._passes) == 1:
            self._use_hooks = False
            self.close()
        self._may_drop_hooks = False
        return result, [total_norm([hooked[id(p)] for p in g if id(p) in hooked], self._device) for g in groups]

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._hooked is not None and parameter.grad is not None:
            self._passes.add(torch._C._current_graph_task_id())
            self._hooked[id(parameter)] = total_norm([parameter.grad], self._device)
            if self.sketch is not None:
                self.sketch.note(parameter)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
