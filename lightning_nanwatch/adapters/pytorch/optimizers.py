"""The optimizers of a script. None of them is kept alive."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.capture.optimizers import find_optimizers
from lightning_nanwatch.capture.weights import parameters_of


@dataclass
class _Known:
    born: int
    stepped: int | None = None
    size: int = -1
    held: set[int] = field(default_factory=set)
    inner: set[int] = field(default_factory=set)  # It steps these other optimizers.
    series: int | None = None
    scaler: GradScaler | None = None


class Optimizers:
    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Optimizer, _Known] = WeakKeyDictionary()
        self._clock = count()
        self._changes = 0

    def add(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            self._known[optimizer] = _Known(next(self._clock))
            self._changes += 1

    def all(self) -> list[Optimizer]:
        return list(self._known)

    def note_step(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> None:
        self.add(optimizer)
        known = self._known[optimizer]
        self._changes += known.stepped is not None and any(known.stepped < each.born for each in self._known.values())
        known.stepped = next(self._clock)
        known.scaler = scaler or known.scaler

    def look_again(self) -> int:
        """Take in new optimizers and parameters. Return a number that changes whenever ``holding`` may."""
        for optimizer, known in list(self._known.items()):
            size = sum([len(group["params"]) for group in optimizer.param_groups])
            if size != known.size:
                known.size = size
                known.held = set(map(id, parameters_of(optimizer)))
                known.inner = set(map(id, find_optimizers([optimizer], (), lambda each: each)[1:]))
                self._changes += 1
        return self._changes

    def holding(self, parameters: set[int]) -> list[Optimizer]:
        """Those that would step on the gradients of these parameters, as of the last ``look_again``.

        One that a newer one has replaced is left out, since the ranks may free it at different times.
        """
        found = {each: known for each, known in list(self._known.items()) if not known.held.isdisjoint(parameters)}
        inner = set().union(*(known.inner for known in found.values()))

        def is_replaced(known: _Known) -> bool:
            newer = (each for each in found.values() if known.stepped is not None and each.born > known.stepped)
            return any(known.held & parameters <= each.held for each in newer)

        return [each for each, known in found.items() if id(each) not in inner and not is_replaced(known)]

    def held_by(self, optimizers: Iterable[Optimizer]) -> set[int]:
        return set().union(*(self._known[each].held for each in optimizers))

    def steps_others(self, optimizer: Optimizer) -> bool:
        return bool(self._known[optimizer].inner)

    def scaler_of(self, optimizers: Iterable[Optimizer]) -> GradScaler | None:
        return next(filter(None, (self._known[each].scaler for each in optimizers)), None)

    def series_of(self, optimizer: Optimizer) -> tuple[int, int]:
        """A new optimizer takes over the curve of one that has been freed, or that it has replaced."""
        known = self._known[optimizer]
        if known.series is None:
            current = self.holding(known.held)
            for other, each in list(self._known.items()):
                if other not in current and each.held & known.held:
                    each.series = None
            taken = {each.series for each in self._known.values()}
            known.series = next(number for number in count() if number not in taken)
        return known.series, known.born
