"""Looks after each backward pass whether DDP has finished averaging.

If it has not, and the ranks have launched different numbers of all-reduces, their next collectives would hang or abort,
so the run is stopped. If all are alike, DDP raises an error of its own at the next step, and that is explained then.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_nanwatch.capture.events import BackwardEnded, BackwardStarted, Failed, on_event
from lightning_nanwatch.checks.unused_parameters.judge import Missing, unused_parameters
from lightning_nanwatch.compat.collective_counts import collectives_made
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.liveness import peers
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident

_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]*)")


class UnusedParameters(Check):
    kind = "unused_parameters"

    @classmethod
    @override
    def applies(cls, context: Context) -> bool:
        return super().applies(context) and context.view.tap.ddp is not None

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tap = self.view.tap
        self._made = 0
        self._had_gradients = False
        self._pending: Incident | None = None

    @property
    def _ddp(self) -> DistributedDataParallel:
        assert self._tap.ddp is not None
        return self._tap.ddp

    @property
    def _parameters(self) -> dict[str, Tensor]:
        return self._tap.expected_parameters

    @on_event
    def _count_collectives(self, event: BackwardStarted) -> None:
        if self._tap.ddp is not None:  # A script may have dropped its wrapper.
            self._made = collectives_made(self._ddp.process_group)

    @on_event
    def _look(self, event: BackwardEnded) -> Iterator[Finding]:
        if self._tap.ddp is None or not self._tap.synchronises:
            return
        if (error := self._tap.unfinished_reduction()) is not None:
            indices = [int(each) for found in _INDICES.findall(error) for each in found.split()]
            names = list(self._parameters)
            missing = [names[each] for each in indices if each < len(names)]
            yield from self._compare(missing or self._not_reached(event.loss))
        elif self._made != collectives_made(self._ddp.process_group):
            self._had_gradients = True
        elif self.loop.style.automatic and len(names := self._not_reached(event.loss)) == len(self._parameters):
            yield from self._compare(names)

    def _not_reached(self, loss: Tensor) -> list[str]:
        """The parameters to which the loss's graph does not lead."""
        pending: list[Any] = [loss.grad_fn]
        nodes = set()
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [child for child, _ in node.next_functions]
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        return [name for name, each in self._parameters.items() if id(each) not in reached]

    def _compare(self, names: list[str]) -> Iterator[Finding]:
        group = self.group
        progress = group.progress
        frozen = [name for name in names if not self._parameters[name].requires_grad]
        own = Missing(names, len(names) == len(self._parameters), frozen, self._had_gradients, group.collectives_made())
        key = f"missing gradients/{progress.position}"
        group.gather_available(key, own, seconds=0)
        # The next collective would make this rank wait for the others anyway.
        is_among_all = self._ddp.process_group.size() == group.world_size
        is_stuck = is_among_all and peers.is_a_peer_ahead(group, key, own.collectives)
        missing = group.gather_available(key, own, seconds=1 if is_stuck else 0)
        incident = unused_parameters(
            missing, group.world_size, self._ddp.find_unused_parameters, self._ddp.static_graph
        )
        incident = replace(incident, step=progress.step, epoch=progress.epoch, batch_idx=progress.batch_idx)
        if is_stuck or len({each.collectives for each in missing.values()}) > 1:
            if not group.claim("unused parameters"):
                group.wait_for_report()
            with group.alone():
                yield Finding(incident)
        elif not own.is_everything:
            self._pending = incident

    @on_event
    def _explain(self, event: Failed) -> Iterator[Finding]:
        if self._pending is not None and "Expected to have finished reduction" in str(event.error):
            self.group.gather_available("reducer's error", True)  # Each rank gets to raise DDP's own error.
            yield Finding(self._pending, is_duplicate=not self.group.claim("unused parameters"))
