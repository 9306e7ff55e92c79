"""Finds the samples behind a reproducible failure, and their dataset indices. This rank works alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from lightning_nanwatch.capture.dataset_index import dataset_indices, reloaded, under_subset
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.training import Data
from lightning_nanwatch.replay import sample_search
from lightning_nanwatch.replay.replayer import Case, Replayer, Result
from lightning_nanwatch.replay.verdict import Sample
from lightning_nanwatch.utils.batches import tensors_of

MOST_SAMPLES_PER_RANK = 64


class SampleFinder:
    """Searches one case. ``failure`` is the result of rerunning it, and must have a ``first_nonfinite``."""

    def __init__(
        self, rank: int, replayer: Replayer, data: Data, micro: MicroBatch, case: Case, failure: Result
    ) -> None:
        self._rank, self._replayer, self._data, self._failure = rank, replayer, data, failure
        self._paths = [first.name for first in failure.nonfinite if first.kind == "input"]
        paired = len(set(map(len, micro.drawn.values()))) == 1  # The step may pair the loaders' samples up.
        for prefix, drawn in micro.drawn.items():
            if prefix and self._paths and self._paths[0].startswith(prefix):  # Each loader has its own batch size.
                case = replace(case, size=len(drawn), part="" if paired else prefix)
                micro = replace(micro, size=len(drawn))
        self._case, self._micro = case, micro
        self._trials = 0
        self._threw = False

    def find(self, thorough: bool) -> tuple[list[Sample], bool]:
        """Return the samples, and whether the batch passed without them. Only a ``thorough`` search reruns it."""
        found: list[int] = []
        hint: list[int] = []
        if (case := self._with_sample_axis()) is not None:
            hint = (
                sample_search.nonfinite_positions(case, self._paths)
                if self._paths
                else list(self._failure.nonfinite[0].rows)
            )
            found = self._search(case.only, hint) if thorough and case.size > 1 else []
        if not (found or (self._paths and hint)) and thorough and self._threw and (named := self._by_collating()):
            return named, True
        return self.at((found or (hint if self._paths else []))[:MOST_SAMPLES_PER_RANK]), bool(found)

    def at(self, positions: list[int]) -> list[Sample]:
        return samples_at(self._rank, self._data, self._replayer.device, self._micro, positions, self._paths)

    def _with_sample_axis(self) -> Case | None:
        """Choose the sample axis. If the second axis also has the batch's length, try a cut along each."""
        case = self._case
        shapes = [each.shape for path, each in tensors_of(case.batch) if path in self._paths and not each.is_nested]
        if case.size < 3 or not any(shape[1:2] == (case.size,) for shape in shapes):
            return case
        for candidate in (case, replace(case, time_first=True)):
            if self._rerun(candidate.only(list(range(1, case.size)))).status != "threw":
                return candidate
        return None

    def _rerun(self, case: Case) -> Result:
        result = self._replayer.run(case)
        self._trials += 1
        self._threw |= result.status == "threw"
        return result

    def _fails_alike(self, case: Case) -> bool | None:
        result, first = self._rerun(case), self._failure.nonfinite[0]
        if result.status == "passed":
            return False
        return any(each.place == first.place or each.kind == first.kind == "input" for each in result.nonfinite) or None

    def _search(self, only: Callable[[list[int]], Case], hint: list[int]) -> list[int]:
        budget = sample_search.BUDGET - self._trials
        return sample_search.search(self._case.size, lambda kept: self._fails_alike(only(kept)), hint, budget)

    def _by_collating(self) -> list[Sample]:
        """Search by collating smaller batches from the dataset, for a batch that cannot be cut (joined graphs)."""
        with suppress(Exception), reloaded(self._data, self._replayer.device, self._micro) as (loader, drawn, items):
            self._case = replace(self._case, size=len(items))

            def only(kept: list[int]) -> Case:
                return self._case.only(kept, lambda positions: loader.collate_fn([items[each] for each in positions]))

            if self._fails_alike(only(list(range(len(items))))):
                hint = [position for position, item in enumerate(items) if sample_search.nonfinite_parts(item)]
                return [
                    Sample(self._rank, position, drawn[position], under_subset(loader.dataset, drawn[position]))
                    for position in self._search(only, hint)[:MOST_SAMPLES_PER_RANK]
                ]
        return []


def samples_at(
    rank: int, data: Data, device: torch.device, micro: MicroBatch, positions: list[int], paths: list[str]
) -> list[Sample]:
    """The samples at these positions, with their dataset indices. ``paths`` are the parts of the batch concerned."""
    indices = dataset_indices(data, device, micro, positions, next(iter(paths), None)) if positions else []
    return [Sample(rank, position, *index) for position, index in zip(positions, indices, strict=True)]
