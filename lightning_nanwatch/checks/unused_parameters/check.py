"""Looks after each backward pass whether DDP has finished averaging.

If it has not, and the ranks have launched different numbers of all-reduces, their next collectives would hang or abort,
so the run is stopped. If all are alike, DDP raises an error of its own at the next step, and that is explained then.
"""

import re
import time
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_nanwatch.capture.optimizers import reduced_parameters
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.unused_parameters.judge import Missing, unused_parameters
from lightning_nanwatch.comm.heartbeat import BRIEF_WAIT
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.incident import Incident

_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]*)")


class UnusedParameters(Check):
    def __init__(self, context: Context, ddp: DistributedDataParallel) -> None:
        super().__init__(context)
        self._ddp, self._tap, self._parameters = ddp, context.watcher.tap, reduced_parameters(ddp)
        context.patches.callback(delattr, self, "_ddp")
        self._made, self._had_gradients = 0, False
        self._pending: Incident | None = None

    @override
    def backward_start(self, step: Step) -> None:
        self._made = self.group.collectives_made(self._ddp.process_group)

    @override
    def backward_end(self, step: Step, loss: Tensor) -> None:
        if not self._tap.synchronises:
            return
        if (error := self._tap.unfinished_reduction()) is not None:
            indices = [int(each) for found in _INDICES.findall(error) for each in found.split()]
            names = list(self._parameters)
            self._compare([names[each] for each in indices if each < len(names)] or self._not_reached(loss))
        elif self._made != self.group.collectives_made(self._ddp.process_group):
            self._had_gradients = True
        elif self.loop.style.automatic and len(names := self._not_reached(loss)) == len(self._parameters):
            self._compare(names)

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

    def _compare(self, names: list[str]) -> None:
        group, progress = self.group, self.group.progress
        frozen = [name for name in names if not self._parameters[name].requires_grad]
        own = Missing(names, len(names) == len(self._parameters), frozen, self._had_gradients, group.collectives_made())
        key = f"missing gradients/{progress.position}"
        group.gather_available(key, own, seconds=0)
        is_stuck = self._wait_for_peers(key, own)
        missing = group.gather_available(key, own, seconds=1 if is_stuck else 0)
        incident = unused_parameters(
            missing, group.world_size, self._ddp.find_unused_parameters, self._ddp.static_graph
        )
        incident = replace(incident, step=progress.step, epoch=progress.epoch, batch_idx=progress.batch_idx)
        if is_stuck or len({each.collectives for each in missing.values()}) > 1:
            if not group.claim("unused parameters"):
                self._wait_for_report()
            with group.alone():
                self.submit(Finding(incident))
        elif not own.is_everything:
            self._pending = incident

    def _wait_for_peers(self, key: str, own: Missing) -> bool:
        """Wait until all ranks have posted, or return True once one has launched an all-reduce that this rank has not.

        The next collective would make this rank wait for the others anyway.
        """
        group, keys = self.group, [f"{key}/{rank}" for rank in range(self.group.world_size)]
        next_read, is_stuck = time.monotonic() + group.heartbeat.interval, False

        def settled() -> bool:
            nonlocal next_read, is_stuck
            if time.monotonic() > next_read:
                next_read = time.monotonic() + group.heartbeat.interval
                peers = group.channel.peek_ranks("progress")
                is_stuck = any(each is not None and each.collectives > own.collectives for each in peers)
            if group.channel.store.check(keys):  # This is read last, because a rank may post and go on at once.
                is_stuck = False
                return True
            return is_stuck

        if self._ddp.process_group.size() == group.world_size:
            group.channel.wait(settled, group.timeout)
        return is_stuck

    @override
    def failed(self, error: BaseException) -> None:
        if self._pending is not None and "Expected to have finished reduction" in str(error):
            self.context.failure_is_explained = True
            self.group.gather_available("reducer's error", True)  # Each rank gets to raise DDP's own error.
            if self.group.claim("unused parameters"):
                self.responder.tell(self._pending)
            self._wait_for_report()

    def _wait_for_report(self) -> None:
        self.group.channel.wait(lambda: self.group.heartbeat.over, BRIEF_WAIT, interruptible=False)
