"""Which samples of a batch make it fail. A sample is named only if the batch passes without it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from lightning_nanwatch.diagnosis.replay import Case
from lightning_nanwatch.runtime.batches import map_tensors, select, tensors_of
from lightning_nanwatch.runtime.tensors import flaw

#: Reruns the batch with only these positions: True if it fails as before, False if it passes, else None.
Trial = Callable[[list[int]], bool | None]

BUDGET = 22


def cleaned(case: Case, paths: Sequence[str]) -> Case:
    """With each non-finite value in these tensors replaced by a typical one."""

    def clean(path: str, tensor: Tensor) -> Tensor:
        if path not in paths or tensor.is_sparse:
            return tensor
        finite = tensor.isfinite()
        return tensor.where(finite, tensor[finite].median() if finite.any() else 1.0)

    return replace(case, batch=map_tensors(case.batch, clean))


def holders(case: Case, paths: Sequence[str]) -> list[int]:
    """The positions whose own part of these tensors is not finite."""
    batch = cleaned(case, [path for path, tensor in tensors_of(case.batch) if path not in paths and flaw(tensor)]).batch

    def spoiled(positions: list[int]) -> bool:
        return any(flaw(tensor) for _, tensor in tensors_of(select(batch, positions, case.size)))

    return [] if spoiled([]) else [position for position in range(case.size) if spoiled([position])]


class _Spent(Exception):
    pass


def search(size: int, trial: Trial, hint: Sequence[int] = (), budget: int = BUDGET) -> list[int]:
    """The guilty positions, or none if the failure is not tied to a few samples. Tries ``hint`` first.

    >>> search(256, lambda kept: bool({17, 200} & set(kept)))
    [17, 200]
    """
    remaining = iter(range(budget))

    def fails(kept: list[int]) -> bool | None:
        if next(remaining, None) is None:
            raise _Spent
        return trial(kept)

    def without(guilty: Sequence[int]) -> list[int]:
        return sorted(set(range(size)) - set(guilty))

    try:
        if 0 < len(hint) < size and fails(without(hint)) is False:
            return _narrow(sorted(hint), lambda some: trial(sorted([*without(hint), *some])), budget - 1)
        guilty: list[int] = []
        while len(rest := without(guilty)) > 1 and (found := _bisect(rest, fails)) is not None:
            guilty.append(found)
            if (verdict := fails(rest := without(guilty))) is False:
                return sorted(guilty)
            if verdict is None or (len(guilty) == 1 and fails(rest[-1:]) and fails([rest[len(rest) // 2]])):
                break  # it seems that any sample will do
    except _Spent:
        pass
    return []


def _narrow(suspects: list[int], trial: Trial, budget: int) -> list[int]:
    """The batch passes without all of these. Some may be harmless, such as rows with NaN for "no label"."""
    if len(suspects) <= 6:
        return [each for each in suspects if len(suspects) > 1 and trial([each])] or suspects
    found = search(len(suspects), lambda kept: trial([suspects[index] for index in kept]), budget=budget)
    return [suspects[index] for index in found] or suspects


def _bisect(positions: list[int], fails: Trial) -> int | None:
    shown = False
    while len(positions) > 1:
        half = len(positions) // 2
        shown = bool(fails(positions[:half]))
        positions = positions[:half] if shown else positions[half:]
    return positions[0] if shown or fails(positions) else None
