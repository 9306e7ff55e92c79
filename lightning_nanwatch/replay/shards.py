"""Reruns under FSDP2, where no rank holds the whole model.

The ranks take turns. The one that reruns asks through the store for each all-gather of parameters, and the others then
make that all-gather with it. So a rerun that raises, or takes another branch, leaves no rank waiting in a collective.
Gradients are looked at before FSDP would reduce them, and are then thrown away.
"""

import itertools
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.fsdp import Units
from lightning_nanwatch.records.internal_errors import RankLostError
from lightning_nanwatch.replay.sandbox import Sandbox
from lightning_nanwatch.utils.tensors import is_sharded, nonfinite_kind, total_norm

T = TypeVar("T")
_MOST_TURNS = 4


class Shards:
    def __init__(self, units: Units) -> None:
        self._units = units
        self._ask: Callable[[int], None] | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "Shards | None":
        """Return None unless this model is sharded in a way that can be rerun."""
        units = Units(model)
        return cls(units) if units.can_rerun(list(filter(is_sharded, model.parameters()))) else None

    def take_turns(self, group: RankGroup, label: str, ranks: list[int], rerun: Callable[[], T]) -> dict[int, T]:
        """Call ``rerun`` on the first few of these ranks, one after another. This is collective."""
        answers: list[T] = []
        self._units.reset()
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
            self._units.join_gather(index)

    def gathering(self, box: Sandbox) -> AbstractContextManager[None]:
        """Let FSDP's own work pass the rerun's dispatch mode, so that its all-gathers are real."""
        assert self._ask is not None, "a sharded model is rerun only within take_turns"
        return self._units.alone(self._ask, partial(_keep, box.sharded_gradients))


def _keep(kept: list[Tensor], gradient: Tensor) -> None:
    if not nonfinite_kind(gradient):
        kept.append(total_norm([gradient], gradient.device))
    elif sum(each.ndim > 0 for each in kept) < 2:
        kept.append(gradient)
