"""Each rank's own gradients, measured before they are averaged.

DDP reduces copies of the gradients, and writes the means back in a callback that it queues during the backward
pass. A callback queued earlier therefore finds every ``.grad`` still local, and reads them all in one fused op while
the all-reduce is in flight. That takes no communication hook, so the user keeps theirs and DDP's arithmetic is
untouched.

Where the reduction happens in place or early, each gradient is read by a parameter hook instead:
``gradient_as_bucket_view``, sparse gradients, reentrant checkpointing, compiled reducers and FSDP.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.capture.gradient_hooks import GradientHooks
from lightning_nanwatch.capture.gradient_sketch import Sketch
from lightning_nanwatch.capture.loop import Loop
from lightning_nanwatch.capture.optimizers import reduced_parameters
from lightning_nanwatch.capture.step import Norms
from lightning_nanwatch.capture.weights import gradients_of, with_gradients
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.autograd import accumulation_hooks, at_end_of_backward, backward_pass_id, gradient_hooks
from lightning_nanwatch.compat.collective_counts import collectives_made
from lightning_nanwatch.compat.distributed import (
    bucketed_parameters,
    comm_hook_name,
    comm_hooks,
    has_unusual_reducer,
    is_in_join,
    unfinished_reduction,
)
from lightning_nanwatch.compat.modules import has_backward_hooks
from lightning_nanwatch.records.internal_errors import Tolerance
from lightning_nanwatch.utils.small_tensors import SmallTensors
from lightning_nanwatch.utils.tensors import has_values
from lightning_nanwatch.utils.untraced import untraced

# In this many first passes DDP lays its buckets out anew, and a broken link mostly shows.
_STEADY = 10


def _reduces_copies(ddp: DistributedDataParallel) -> bool:
    sparse = any(getattr(m, "sparse", False) for m in ddp.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
    return not (sparse or has_unusual_reducer(ddp))


class _Reducer:
    """What is known of one of DDP's wrappers. It does not keep that alive."""

    def __init__(self, ddp: DistributedDataParallel | None) -> None:
        # The first synchronised pass uses hooks, to learn whether any gradient arrives in a nested pass.
        self.uses_hooks = True
        self.may_drop_hooks = ddp is not None and _reduces_copies(ddp)
        self.launched: deque[int] = deque(maxlen=_STEADY)  # The last synchronised passes made this many collectives.
        self.expected = {} if ddp is None else reduced_parameters(ddp)
        self.averaged: list[Tensor] | None = None


class BackwardPass(NamedTuple):
    """What one backward pass has shown on this rank."""

    norms: list[Norms]  # This has the norms of this rank's own gradients in each group.
    synchronises: bool  # The pass was meant to average the gradients.
    has_averaged: bool  # A pass that reaches none of DDP's parameters has not, and one rank may make it alone.
    has_returned: bool  # Otherwise DDP is still averaging.


class GradientTap:
    """Measures inside the context ``measuring``, so that a failed measurement does not end the backward pass."""

    def __init__(self, loop: Loop, group: RankGroup, measuring: Tolerance) -> None:
        self._loop = loop
        self._group = group
        self._measuring = measuring
        self._model = loop.model
        self.hooks = GradientHooks(loop.sharded_root, loop.device, loop.support, measuring, self._on_gradient)
        self._reducers: WeakKeyDictionary[DistributedDataParallel, _Reducer] = WeakKeyDictionary()
        self._no_reducer = _Reducer(None)
        self._passes: set[int] = set()
        self._counts_passes = False
        self.follow_wrappers()
        #: While a sketch is set, each synchronised backward pass fills it.
        self.sketch: Sketch | None = None
        #: Where the user's code can change the averaged gradients, this is their norm from before that.
        self.reduced_norm: Tensor | None = None
        self._small: dict[int, SmallTensors] = defaultdict(partial(SmallTensors, loop.device))

    def follow_wrappers(self) -> None:
        self.sketch = None
        for ddp in self._loop.wrappers:
            if ddp not in self._reducers:
                self._reducers[ddp] = _Reducer(ddp)

    def close(self) -> None:
        self.hooks.close()
        self._reducers.clear()
        del self._model, self.hooks

    @property
    def ddp(self) -> DistributedDataParallel | None:
        wrappers = self._loop.wrappers
        return wrappers[0] if wrappers else None

    @property
    def _reducer(self) -> _Reducer:
        return self._no_reducer if (ddp := self.ddp) is None else self._reducers[ddp]

    @property
    def expected_parameters(self) -> dict[str, Tensor]:
        """The parameters that DDP expects a gradient for, in the order of its indices."""
        return self._reducer.expected

    @property
    def synchronises(self) -> bool:
        """Whether the coming backward pass averages the gradients."""
        return self._loop.support.sharded or ((ddp := self.ddp) is not None and ddp.require_backward_grad_sync)

    @property
    def is_kept_local(self) -> bool:
        """Whether DDP is under ``no_sync``, or under ``join``, where a rank may answer only DDP's own collectives."""
        return (ddp := self.ddp) is not None and (not ddp.require_backward_grad_sync or is_in_join(ddp))

    @property
    def comm_hook(self) -> str | None:
        """The name of the user's communication hook."""
        return comm_hook_name(self.ddp) if self.ddp is not None else None

    def user_code_in_between(self) -> str | None:
        """The user's code, if any, that can change gradients between their measurement and the end of the reduction."""
        if hook := self.comm_hook:
            return f"the comm hook {hook}"
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and self._has_users_hook(parameter):
                return f"a gradient hook on {name}"
        for name, layer in self._model.named_modules():
            if has_backward_hooks(layer):
                return f"a backward hook on {name}"
        return None

    def _has_users_hook(self, parameter: Any) -> bool:
        own_hooks = int(self.hooks.is_on(parameter))
        if gradient_hooks(parameter) or len(accumulation_hooks(parameter) or ()) > own_hooks:
            return True
        # All Python hooks on the node that accumulates the gradient share one dict, which a new handle leads to.
        with torch.enable_grad(), get_gradient_edge(parameter).node.register_hook(lambda *_: None) as handle:
            return len(handle.hooks_dict_ref() or ()) > 1

    def unfinished_reduction(self) -> str | None:
        """If DDP still waits for an unused parameter's gradient, return the error that it will raise next."""
        with self._group.errors.tolerated("ask DDP for unused parameters", "DDP's own error will report them."):
            return unfinished_reduction(self.ddp)
        return None

    @property
    def averaged_parameters(self) -> list[Tensor]:
        """The parameters that DDP averages over all ranks. It leaves out ignored ones and those frozen at wrapping."""
        ddp = self.ddp
        if ddp is None:
            return []
        reducer = self._reducers[ddp]
        if reducer.averaged is None and ddp.process_group.size() != dist.get_world_size():
            reducer.averaged = []
        if reducer.averaged is None:
            bucketed = {each.data_ptr() for each in bucketed_parameters(ddp) if has_values(each)}
            reducer.averaged = [each for each in ddp.parameters() if has_values(each) and each.data_ptr() in bucketed]
        return reducer.averaged

    def backward(
        self,
        run: Callable[[], Any],
        loss: Tensor,
        groups: list[list[Tensor]],
        computed: Callable[[], None],
        finish: Callable[[BackwardPass], None],
    ) -> tuple[Any, BackwardPass | None]:
        """Run a backward pass, and return its result and what it has shown.

        Args:
            computed: This is called when this rank has done its part, before it waits for the others.
            finish: This gets what the pass has shown, in place of the caller, if a collective of ours may overlap
                DDP's last bucket.
        """
        synchronises = self.synchronises
        reducer = self._reducer
        self._counts_passes = reducer.may_drop_hooks
        uses_hooks = reducer.uses_hooks and synchronises
        sketch = self.sketch if synchronises else None
        style = self._loop.style
        user_code_follows = style.user_steps or style.gradient_hooks or style.clips_first
        reads_reduced = bool(user_code_follows) and self.ddp is not None and synchronises
        norms: list[Norms] = []
        before = 0
        after = 0
        is_finished = False
        self.reduced_norm = None

        def on_start(_: Tensor) -> None:
            nonlocal before
            self._note_pass()
            before = self._collectives()
            at_end_of_backward(untraced(on_end))

        def on_end() -> None:
            nonlocal after, norms, is_finished
            with self._measuring:
                after = self._collectives()
                computed()
                if not uses_hooks:
                    norms = self._read(groups)
                    if sketch is not None:
                        sketch.note_all(count_writes=True)
            if norms and synchronises and not is_finished and self._may_overlap(after - before):
                is_finished = True
                finish(BackwardPass(norms, synchronises=True, has_averaged=True, has_returned=False))
            if sketch is not None or reads_reduced:
                at_end_of_backward(untraced(after_reduction))  # DDP's own callback runs first.

        def after_reduction() -> None:
            with self._measuring:
                if sketch is not None:
                    sketch.finish()
                if reads_reduced:
                    self.reduced_norm = torch.stack(list(map(self.gradient_norm, groups, count()))).sum()

        with loss.register_hook(untraced(on_start)) if loss.requires_grad else nullcontext():
            if uses_hooks:
                result, norms = self._backward_with_hooks(run, groups, sketch)
            else:
                result = run()
        if synchronises:
            reducer.launched.append(after - before)
        if is_finished:
            return result, None
        with self._measuring:
            norms = norms if norms or uses_hooks else self._read(groups)
        has_averaged = synchronises and (after > before or after == before == 0)
        return result, BackwardPass(norms, synchronises, has_averaged, has_returned=True)

    def _collectives(self) -> int:
        """How many collectives this rank has begun in DDP's process group, or 0 if that is not known."""
        return 0 if (ddp := self.ddp) is None else collectives_made(ddp.process_group)

    def _may_overlap(self, launched: int) -> bool:
        """Whether DDP has launched every bucket, and nothing that the row should show can happen before it returns.

        The ranks need not agree on this. A rank that waits for the return makes no other collective until then.
        """
        ddp = self.ddp
        if ddp is None or ddp.process_group is not dist.group.WORLD or comm_hooks(ddp) or self._loop.wrappers[1:]:
            return False
        earlier = self._reducers[ddp].launched
        is_steady = launched > 0 and len(earlier) == _STEADY and launched == earlier[-1]
        is_audited = self.sketch is not None and not self.sketch.is_probe
        return is_steady and not (is_audited or self._loop.style.hooks_in_backward)

    def _read(self, groups: list[list[Tensor]]) -> list[Norms]:
        found = []
        for index, group in enumerate(groups):
            gradients = gradients_of(group)
            owners = group if len(gradients) == len(group) else with_gradients(group)
            each, places = self._small[index].norms(gradients)
            found.append(Norms(torch.linalg.vector_norm(each), each, list(map(id, map(owners.__getitem__, places)))))
        return found

    def gradient_norm(self, parameters: list[Tensor], group_index: int) -> Tensor:
        return self._small[group_index].total(gradients_of(parameters))

    def _backward_with_hooks(
        self, run: Callable[[], Any], groups: list[list[Tensor]], sketch: Sketch | None
    ) -> tuple[Any, list[Norms]]:
        self._passes = set()
        if sketch is not None:
            with self._measuring:
                sketch.note_all()  # A parameter that this pass does not use contributes its existing gradient.
        result, norms = self.hooks.backward(run, groups if sketch is None else [*groups, sketch.parameters])
        reducer = self._reducer
        if reducer.may_drop_hooks and len(self._passes) == 1:
            reducer.uses_hooks = False
            self.hooks.close()
        reducer.may_drop_hooks = False
        return result, norms[: len(groups)]

    def _note_pass(self) -> None:
        if self._counts_passes:
            with self._group.errors.tolerated(
                "tell backward passes apart", "Each gradient is read by a hook, which is slower."
            ):
                self._passes.add(backward_pass_id())

    def _on_gradient(self, parameter: Tensor) -> None:
        self._note_pass()
        if self.sketch is not None:
            self.sketch.note(parameter)
