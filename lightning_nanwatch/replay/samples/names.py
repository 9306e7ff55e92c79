"""Says which record a sample is: its dataset index and its id."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from lightning_nanwatch.capture.drawn_indices import has_own_iteration
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.sample_search import nonfinite_parts
from lightning_nanwatch.replay.samples.dataset_index import (
    Sources,
    is_in_order,
    loader_path,
    rows_of,
    trace_rows,
    under_subset,
)
from lightning_nanwatch.replay.samples.ids import bounded, find_id
from lightning_nanwatch.replay.samples.reloading import Records, reloading
from lightning_nanwatch.utils.batches import map_leaves

MOST_SAMPLES_PER_RANK = 64


@dataclass(frozen=True)
class Sample:
    rank: int
    position: int
    index: int | None
    source_index: int | None = None  # If the dataset is a Subset, this is the index under it.
    id: str | None = None
    is_candidate: bool = False  # It is one of several records that may be at fault.
    loader: str | None = None  # If there are several loaders, this is the path or the number of this record's.

    def entry(self) -> dict[str, Any]:
        """The sample as an incident stores it."""
        entry = {"rank": self.rank, "position": self.position, "index": self.index, "id": self.id}
        if self.source_index is not None:
            entry["source_index"] = self.source_index
        if self.is_candidate:
            entry["candidate"] = True
        if self.loader:
            entry["loader"] = self.loader
        return entry

    def words(self, usual_rank: int) -> str:
        rank = f" on rank {self.rank}" if self.rank != usual_rank else ""
        index = f", dataset index {self.index}" if self.index is not None else ""
        under = f" ({self.source_index} under the Subset)" if self.source_index is not None else ""
        name = f", id {self.id!r}" if self.id is not None else ""
        loader = f" of loader {self.loader}" if self.loader else ""
        return f"position {self.position} of the batch{rank}{index}{under}{loader}{name}"


def with_samples(incident: Incident, samples: list[Sample], rank: int) -> Incident:
    """Add the samples to the incident's fields and to its message, which is about ``rank``."""
    lines = [each.words(rank) for each in samples[:4]]
    lines += [f"and {len(samples) - 4} more, {len(samples)} in all"] if len(samples) > 4 else []
    if any(each.is_candidate for each in samples):
        lines.insert(0, "these are candidates:")
    return replace(incident, samples=[each.entry() for each in samples]).with_evidence(sample="\n".join(lines))


class _Record(NamedTuple):
    """What loading a record again has shown."""

    id: str | None
    is_nonfinite: bool


def describe_records(records: Records) -> list[_Record]:
    return list(map(_describe, records.items))


def _describe(item: Any) -> _Record:
    return _Record(bounded(find_id(item)), bool(nonfinite_parts(item)))


def _trace(records: Records, **batch: Any) -> tuple[list[Sources], list[_Record]]:
    sources, items = trace_rows(records, **batch)
    return sources, list(map(_describe, items))


class SampleNames:
    """Names the samples of one rank.

    Args:
        may_reorder: The user's code handles a batch between the loader and the step.
        describe: The user's ``describe_sample``.
        load_seconds: How long a worker may take to load a batch's records again. With None, none is ever loaded.
        known: These dataset indices have made a training step of this run fail.
    """

    def __init__(
        self,
        rank: int,
        may_reorder: bool = False,
        describe: Callable[[Any, int], str | None] = lambda batch, position: None,
        load_seconds: float | None = None,
        known: Container[int] = (),
    ) -> None:
        self._rank = rank
        self._may_reorder = may_reorder
        self._describe = describe
        self.load_seconds = load_seconds
        self.known = known

    def at(self, micro: MicroBatch, case: Case, positions: list[int], paths: Sequence[str] = ()) -> list[Sample]:
        """The samples at these positions. ``paths`` are the parts of the batch that hold a non-finite value."""
        path = next(iter(paths), None)
        prefix = loader_path(micro, path)
        samples = [
            Sample(self._rank, position, None, id=self._id(micro, case, position, path))
            for position in positions[:MOST_SAMPLES_PER_RANK]
        ]
        if prefix is None or not samples:
            return samples
        if is_in_order(micro, prefix, self._may_reorder):
            return [self.with_index(each, micro, each.position, prefix) for each in samples]
        if self.load_seconds is not None:
            with suppress(Exception):  # The records may no longer load, and the batch may not be one that can be cut.
                return self._matched(samples, micro, prefix, bool(paths), self.load_seconds)
        return samples

    def candidates(self, micro: MicroBatch, case: Case) -> list[Sample]:
        """Every sample of the batch, with what is known of it without loading a record."""
        prefix = loader_path(micro, None)
        if prefix is None or is_in_order(micro, prefix, self._may_reorder):
            samples = self.at(micro, case, list(range(micro.size)))
        else:  # Each of these records is in the batch, wherever it may be.
            places = range(min(len(micro.drawn[prefix]), MOST_SAMPLES_PER_RANK))
            samples = [self.with_index(Sample(self._rank, place, None), micro, place, prefix) for place in places]
        return [replace(each, is_candidate=True) for each in samples]

    def _matched(
        self, samples: list[Sample], micro: MicroBatch, prefix: str, is_nonfinite: bool, seconds: float
    ) -> list[Sample]:
        """Find the samples' records by loading the batch again."""
        loader = micro.loaders[prefix]
        rows = rows_of(micro, prefix, [each.position for each in samples])
        may_reorder = self._may_reorder or has_own_iteration(loader)
        with reloading(loader, micro.drawn[prefix], seconds) as again:
            sources, records = again.run(partial(_trace, rows=rows, size=micro.size, may_reorder=may_reorder))
        if any(each.is_mixed and each.places for each in sources):
            positions = {
                place: sample.position for sample, each in zip(samples, sources, strict=True) for place in each.places
            }
            places = [place for place in positions if is_nonfinite and records[place].is_nonfinite] or list(positions)
            mixed = [Sample(self._rank, positions[at], None, id=records[at].id, is_candidate=True) for at in places]
            return [self.with_index(each, micro, place, prefix) for each, place in zip(mixed, places, strict=True)]
        named = []
        for sample, (places, _) in zip(samples, sources, strict=True):
            if places:  # The user's `collate_fn` may have left the id out of the batch.
                sample = replace(sample, id=sample.id or records[places[0]].id)
                sample = self.with_index(sample, micro, places[0], prefix)
            named.append(sample)
        return named

    def with_index(self, sample: Sample, micro: MicroBatch, place: int, prefix: str = "") -> Sample:
        """Add the index that the loader with this path drew at this place."""
        index = micro.drawn[prefix][place]
        loader = micro.loader_name or (prefix if len(micro.loaders) > 1 else None)
        source_index = under_subset(micro.loaders[prefix].dataset, index)
        return replace(sample, index=index, source_index=source_index, loader=loader)

    def of_record(self, micro: MicroBatch, place: int, name: str | None) -> Sample:
        return self.with_index(Sample(self._rank, place, None, id=name), micro, place)

    def _id(self, micro: MicroBatch, case: Case, position: int, path: str | None) -> str | None:
        if micro.batch is None:
            return None
        if (described := self._describe(micro.batch, position)) is not None:
            return described
        case = replace(case, batch=micro.batch)
        others = [each for each in range(min(case.size, 9)) if each != position]
        path = path or next(iter(micro.loaders), "") if len(micro.loaders) == 1 else path
        if (part := next((each for each in micro.loaders or [""] if (path or "").startswith(each)), None)) is None:
            return None  # The batch comes from several loaders, and any of them may hold the record.

        def record(at: int) -> Any:
            return map_leaves(case.cut([at]), lambda where, leaf: leaf if where.startswith(part) else None)

        with suppress(Exception):  # A batch may be of a class that cannot be cut.
            return bounded(find_id(record(position), map(record, others)))
        return None
