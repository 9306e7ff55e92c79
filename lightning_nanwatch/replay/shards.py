"""Reruns under FSDP2, where no rank holds the whole model.

The ranks take turns. The one that reruns asks through the store for each all-gather of parameters, and the others then
make that all-gather with it. So a rerun that raises, or takes another branch, leaves no rank waiting in a collective.
Gradients are looked at before FSDP would reduce them, and are then thrown away.
"""

import itertools
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.utils import _python_dispatch

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.internal_errors import RankLostError
from lightning_nanwatch.replay.sandbox import Sandbox
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.tensors import is_sharded, nonfinite_kind, total_norm

T = TypeVar("T")
_MOST_TURNS = 4


class Shards:
    def __init__(self, states: list[Any]) -> None:
        self._states = states
        self._groups = [group for state in states for group in state._fsdp_param_groups]
        self._ask: Callable[[int], None] | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "Shards | None":
        """Return None unless FSDP2 alone shards this model, and torch can reset it after a step that has raised."""
        layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "reset_iter_state")]
        shards = cls(list({id(state := layer._get_fsdp_state()): state for layer in layers}.values()))
        entries = [entry for group in shards._groups for entry in group.fsdp_params]
        managed = {id(entry.sharded_param) for entry in entries if not entry.is_dtensor}
        is_plain = all(id(each) in managed for each in model.parameters() if is_sharded(each))
        return shards if entries and is_plain and not any(g._use_post_forward_mesh for g in shards._groups) else None

    def take_turns(self, group: RankGroup, label: str, ranks: list[int], rerun: Callable[[], T]) -> dict[int, T]:
        """Call ``rerun`` on the first few of these ranks, one after another. This is collective."""
        answers: list[T] = []
        self._reset()
        for turn in ranks[:_MOST_TURNS]:
            requests = f"all-gathers/{group.agree(label, lambda: None, lambda _: uuid.uuid4().hex)}"
            if group.rank == turn:
                answers += self._lead(group, requests, label, rerun)
            else:
                self._serve(group, requests)
        return {rank: each[0] for rank, each in group.gather(label, lambda: answers).items() if each}

    def _lead(self, group: RankGroup, requests: str, label: str, rerun: Callable[[], T]) -> list[T]:
        numbers = itertools.count()
        self._ask = ask = lambda index: group.channel.put(f"{requests}/{next(numbers)}", index)
        try:
            with group.errors.tolerated(f"examine {label}"):
                return [rerun()]
            return []
        finally:
            self._ask = None
            ask(-1)

    def _serve(self, group: RankGroup, requests: str) -> None:
        for number in itertools.count():
            key = f"{requests}/{number}"
            if not group.channel.wait(partial(group.channel.store.check, [key]), group.channel.patience):
                raise RankLostError(f"Rank {group.rank} waited in vain for another rank's rerun.")
            if (index := group.channel.peek(key)) < 0:
                return
            self._groups[index].unshard()
            self._groups[index].wait_for_unshard()
            self._groups[index].reshard()

    def _reset(self) -> None:
        """Leave FSDP as between two steps, with every parameter sharded."""
        for state in self._states:
            if state._is_root:
                state._reset_iter_state()

    @contextmanager
    def gathering(self, box: Sandbox) -> Iterator[None]:
        """Let FSDP's own work pass the rerun's dispatch mode, so that its all-gathers are real."""
        assert self._ask is not None, "a sharded model is rerun only within take_turns"
        with Patches() as undo:
            undo.callback(self._reset)
            for index, group in enumerate(self._groups):
                undo.set(group, "reduce_grads", False)
                undo.wrap(group, "unshard", partial(self._unshard, index, group))
                undo.wrap(group, "wait_for_unshard", _unobserved)
                undo.wrap(group, "post_backward", partial(self._take_gradients, group, box))
            try:
                yield
            finally:
                for group in self._groups:
                    self._take_gradients(group, Sandbox(), lambda: None)

    def _unshard(self, index: int, group: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        is_skipped = not group.unshard_in_backward and group._training_state.name == "PRE_BACKWARD"
        if self._ask is not None and group._all_gather_result is None and not (group.is_unsharded or is_skipped):
            self._ask(index)
        _unobserved(original, *args, **kwargs)

    def _take_gradients(self, group: Any, box: Sandbox, original: Callable[..., None], *args: Any) -> None:
        with _python_dispatch._disable_current_modes():
            for whole in (getattr(entry, "_unsharded_param", None) for entry in group.fsdp_params):
                if whole is not None and (gradient := whole.grad) is not None:
                    whole.grad, kept = None, box.sharded_gradients
                    if not nonfinite_kind(gradient):
                        kept.append(total_norm([gradient], gradient.device))
                    elif sum(each.ndim > 0 for each in kept) < 2:
                        kept.append(gradient)
            original(*args)


def _unobserved(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with _python_dispatch._disable_current_modes():
        original(*args, **kwargs)
