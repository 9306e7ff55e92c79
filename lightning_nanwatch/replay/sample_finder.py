"""Naming the samples behind a failure that comes again, with their dataset indices. This rank works alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from lightning_nanwatch.capture.dataset_index import dataset_indices, reloaded, under_subset
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.training import Data
from lightning_nanwatch.replay import sample_search as samples
from lightning_nanwatch.replay.replayer import Case, Replayer, Result
from lightning_nanwatch.replay.verdict import Sample
from lightning_nanwatch.utils.batches import tensors_of

MOST_OF_A_RANK = 64  # named for one rank


class SampleFinder:
    """Args:
    failure: The result of rerunning ``case``, which has a birth.
    """

    def __init__(
        self, rank: int, replayer: Replayer, data: Data, micro: MicroBatch, case: Case, failure: Result
    ) -> None:
        self._rank, self._replayer, self._data, self._failure = rank, replayer, data, failure
        self._paths = [birth.name for birth in failure.births if birth.kind == "input"]
        paired = len(set(map(len, micro.drawn.values()))) == 1  # the step may match their samples one to one
        for prefix, drawn in micro.drawn.items():
            if prefix and self._paths and self._paths[0].startswith(prefix):  # each loader has its own batch size
                case = replace(case, size=len(drawn), part="" if paired else prefix)
                micro = replace(micro, size=len(drawn))
        self._case, self._micro = case, micro
        self._trials = 0
        self._threw = False

    def find(self, thorough: bool) -> tuple[list[Sample], bool]:
        """The samples, and whether the batch was seen to pass without them. Only a ``thorough`` search looks."""
        found: list[int] = []
        hint: list[int] = []
        if (case := self._with_sample_axis()) is not None:
            hint = samples.holders(case, self._paths) if self._paths else list(self._failure.births[0].rows)
            found = self._search(case.only, hint) if thorough and case.size > 1 else []
        if not (found or (self._paths and hint)) and thorough and self._threw and (named := self._by_collating()):
            return named, True
        return self.at((found or (hint if self._paths else []))[:MOST_OF_A_RANK]), bool(found)

    def at(self, positions: list[int]) -> list[Sample]:
        return samples_at(self._rank, self._data, self._replayer.device, self._micro, positions, self._paths)

    def _with_sample_axis(self) -> Case | None:
        """A second axis may be as long as the batch by chance. Then the step must accept a cut along the axis."""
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
        result, birth = self._rerun(case), self._failure.births[0]
        if result.status == "passed":
            return False
        return any(each.place == birth.place or each.kind == birth.kind == "input" for each in result.births) or None

    def _search(self, only: Callable[[list[int]], Case], hint: list[int]) -> list[int]:
        budget = samples.BUDGET - self._trials
        return samples.search(self._case.size, lambda kept: self._fails_alike(only(kept)), hint, budget)

    def _by_collating(self) -> list[Sample]:
        """For a batch that cannot be cut, such as joined graphs: make smaller ones from the dataset."""
        with suppress(Exception), reloaded(self._data, self._replayer.device, self._micro) as (loader, drawn, items):
            self._case = replace(self._case, size=len(items))

            def only(kept: list[int]) -> Case:
                return self._case.only(kept, lambda positions: loader.collate_fn([items[each] for each in positions]))

            if self._fails_alike(only(list(range(len(items))))):
                hint = [position for position, item in enumerate(items) if samples.nonfinite_parts(item)]
                return [
                    Sample(self._rank, position, drawn[position], under_subset(loader.dataset, drawn[position]))
                    for position in self._search(only, hint)[:MOST_OF_A_RANK]
                ]
        return []


def samples_at(
    rank: int, data: Data, device: torch.device, micro: MicroBatch, positions: list[int], paths: list[str]
) -> list[Sample]:
    """The samples at these positions, with their dataset indices. ``paths`` are the parts of the batch concerned."""
    indices = dataset_indices(data, device, micro, positions, next(iter(paths), None)) if positions else []
    return [Sample(rank, position, *index) for position, index in zip(positions, indices, strict=True)]
