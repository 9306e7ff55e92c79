"""Records each update: its losses, its gradients before any clipping, its settings, and what it has changed."""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.parity.measured import Measured
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.parity.probe.trace import Folder, Trace, Update
from lightning_nanwatch.parity.probe.weights import Weights, sample, whole

_MOMENTUM_CYCLE = "max_momentum"  # A schedule that also sets the momentum leaves this key in its groups.


class Updates:
    def __init__(self, order: Order, trace: Trace, weights: Weights) -> None:
        self.step = Measured()  # This is for the next update.
        self._order = order
        self._trace = trace
        self._weights = weights
        self._losses: list[float] = []
        self._first_pass = 0
        self._has_updated = False
        self._is_measured = False
        self._unclipped: dict[int, Tensor] = {}
        self._settings: list[dict[str, Any]] = []
        self._own: list[dict[str, Any]] = []

    def note_loss(self, loss: float) -> None:
        self._unclipped = {}
        if self._is_measured:  # The optimizer calls its closure again.
            return
        if self._has_updated:
            self._has_updated = False
            self._losses = []
            self._first_pass = len(self._trace.losses)
        self._losses.append(loss)

    def before_clipping(self, parameters: Iterable[Tensor]) -> None:
        for each in parameters:
            if each.grad is not None and id(each) not in self._unclipped:
                self._unclipped[id(each)] = sample(whole(each.grad)).float()

    def begin(self, optimizer: Optimizer) -> None:
        """Lend the first run's learning rates, since a recipe that differs is no fault in the maths."""
        groups = optimizer.param_groups
        self._settings = [_settings(each) for each in groups]
        self._own = []
        source = Folder(self._order.source or "")
        if self._order.role in (Role.ONE, Role.EVEN) and source.has("settings", self._trace.updates):
            for group, theirs in zip(groups, source.load("settings", self._trace.updates), strict=False):
                scheduled = {"lr", "momentum", "betas"} if _MOMENTUM_CYCLE in group else {"lr"}
                self._own.append({name: group[name] for name in scheduled & theirs.keys() & group.keys()})
                group.update({name: theirs[name] for name in self._own[-1]})
        elif self._order.role is Role.RANKS and self._trace.rank == 0:
            Folder(self._order.folder).save(self._settings, "settings", self._trace.updates)

    def measure(self, optimizer: Optimizer) -> None:
        """The gradients are complete."""
        if not self._is_measured:
            self._is_measured = True
            self.before_clipping(own := parameters_of(optimizer))
            wanted = set(map(id, own)) & self._unclipped.keys()
            named = self._weights.named().items()
            self.step.gradients = {name: self._unclipped[id(each)] for name, each in named if id(each) in wanted}

    def measuring(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self.measure(optimizer)
            return loss

        return run

    def end(self, optimizer: Optimizer, is_compared: bool) -> None:
        self.measure(optimizer)
        used = [_settings(each) for each in optimizer.param_groups]
        for group, own in zip(optimizer.param_groups, self._own, strict=False):
            group.update(own)
        step = self.step
        step.loss = sum(self._losses) if self._losses else None
        step.first_loss = next(iter(self._losses), None)
        step.norms = {name: float(each.norm()) for name, each in step.gradients.items()}
        update = Update(step, used, self._first_pass, *self._weights.after_update(optimizer))
        if self._trace.rank:
            step.gradients, update.weights, update.buffers = {}, {}, {}
        if is_compared:
            Folder(self._order.folder).save(update, "update", self._trace.updates, self._trace.rank)
        self._trace.updates += 1
        self._has_updated = True
        self._is_measured = False
        self.step = Measured(unsynced=step.unsynced, epsilon=step.epsilon)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(map(plain, value))
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        return float(value) if is_number and not isinstance(value, bool) else None

    values = {name: plain(value) for name, value in group.items() if name not in ("params", "param_names")}
    return {name: value for name, value in values.items() if value is not None}
