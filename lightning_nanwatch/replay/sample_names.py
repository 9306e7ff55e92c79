"""Says which record a sample is: its dataset index, and an id that a person or a script can look up."""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from lightning_nanwatch.capture.dataset_index import loader_path, sources_of, under_subset
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.training import Data
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.sample_search import nonfinite_parts
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.utils.batches import leaves, map_leaves
from lightning_nanwatch.utils.random_state import random_state_kept

MOST_SAMPLES_PER_RANK = 64
_LONGEST_ID = 200
_ID_FIELDS = ("(file)?path|file|filename|fname|url|uri", "name|key", "id|uid|uuid")  # The first that fits is taken.
_NOT_OF_A_RECORD = re.compile(r"label|class|category|target_id|token|input|position|type|task")
_FILE_NAME = re.compile(r"\S*(/\S+|\.\w{2,5})")


@dataclass(frozen=True)
class Sample:
    rank: int
    position: int
    index: int | None
    underlying: int | None = None  # This is the index in the dataset that a Subset wraps.
    id: str | None = None
    is_candidate: bool = False  # It is one of the records that were mixed into this position.
    loader: str | None = None  # If there are several loaders, this is the path or the number of this record's.

    def entry(self) -> dict[str, Any]:
        """The sample as an incident stores it."""
        entry = {"rank": self.rank, "position": self.position, "index": self.index, "id": self.id}
        return entry | {
            name: value for name, value in (("candidate", self.is_candidate), ("loader", self.loader)) if value
        }

    def words(self, usual_rank: int) -> str:
        rank = f" on rank {self.rank}" if self.rank != usual_rank else ""
        index = f", dataset index {self.index}" if self.index is not None else ""
        under = f" ({self.underlying} under the Subset)" if self.underlying is not None else ""
        name = f", id {self.id!r}" if self.id is not None else ""
        loader = f" of loader {self.loader}" if self.loader else ""
        return f"position {self.position} of the batch{rank}{index}{under}{loader}{name}"


def with_samples(incident: Incident, samples: list[Sample], rank: int) -> Incident:
    """Add the samples to the incident's fields and to its message, which is about ``rank``."""
    lines = [each.words(rank) for each in samples[:4]]
    lines += [f"and {len(samples) - 4} more, {len(samples)} in all"] if len(samples) > 4 else []
    if any(each.is_candidate for each in samples):
        lines.insert(0, "these are candidates, because collate_fn mixes samples:")
    return replace(incident, samples=[each.entry() for each in samples]).with_details(Sample="\n".join(lines))


def _fields(record: Any) -> dict[str, object]:
    """The fields of one sample that are a single string or whole number, by path."""
    found: dict[str, object] = {}
    for path, leaf in leaves(record):
        if isinstance(leaf, (Tensor, np.ndarray)) and math.prod(leaf.shape) == 1:
            leaf = leaf.item()
        leaf = leaf[0] if isinstance(leaf, (list, tuple)) and len(leaf) == 1 else leaf
        if isinstance(leaf, (str, int, np.integer, os.PathLike)) and not isinstance(leaf, bool):
            found[path] = leaf
    return found


def find_id(record: Any, others: Iterable[Any] = ()) -> str | None:
    """The record's path, name or id. A field that another record of the batch shares names none of them.

    >>> find_id({"label": 3, "image_id": np.array([17])}), find_id((np.zeros(2), "cats/1.png"))
    ('17', 'cats/1.png')
    """
    rest = [_fields(each) for each in others]
    own = {path: value for path, value in _fields(record).items() if all(each.get(path) != value for each in rest)}
    keys = {path: re.sub(r"\W+", " ", path).strip().rpartition(" ")[2].lower() for path in own}
    for names in _ID_FIELDS:
        for path, key in keys.items():
            if re.fullmatch(rf"(\w*_)?({names})s?", key) and not _NOT_OF_A_RECORD.search(key):
                return str(own[path])
    return next(
        (str(each) for each in own.values() if not isinstance(each, int) and _FILE_NAME.fullmatch(str(each))), None
    )


class SampleNames:
    """Names the samples of this rank. ``describe`` is the user's ``describe_sample``."""

    def __init__(self, group: RankGroup, data: Data, describe: Callable[[Any, int], object] | None) -> None:
        self._group, self._data, self._describe = group, data, describe
        #: These dataset indices have made a training step of this run fail.
        self.known: set[int] = set()

    def at(self, micro: MicroBatch, case: Case, positions: list[int], paths: Sequence[str] = ()) -> list[Sample]:
        """The samples at these positions. ``paths`` are the parts of the batch that hold a non-finite value."""
        positions, path, samples = positions[:MOST_SAMPLES_PER_RANK], next(iter(paths), None), list[Sample]()
        with random_state_kept(self._group.device):
            sources = sources_of(micro, positions, path, self._data.may_reorder) if positions else []
            for position, (indices, is_mixed) in zip(positions, sources, strict=True):
                if indices and is_mixed:
                    named = (self.of_record(micro, position, index, path) for index in indices)
                    samples += [replace(each, is_candidate=True) for each in named]
                    continue
                sample = Sample(self._group.rank, position, None, id=self._id(micro, case, position, path))
                samples.append(self._completed(sample, micro, indices[0], path) if indices else sample)
            if any(each.is_candidate for each in samples):
                samples = self._fewest_candidates(samples, micro.loaders[loader_path(micro, path) or ""].dataset, paths)
        return samples

    def of_record(self, micro: MicroBatch, position: int, index: int, path: str | None = None) -> Sample:
        """The sample with this dataset index. Its id comes from the dataset, because the batch cannot show it."""
        record = micro.loaders[loader_path(micro, path) or ""].dataset[index]
        return self._with_index(
            Sample(self._group.rank, position, None, id=bounded(find_id(record))), micro, index, path
        )

    def _completed(self, sample: Sample, micro: MicroBatch, index: int, path: str | None) -> Sample:
        """Add the index. If the user's ``collate_fn`` has left the id out of the batch, take it from the dataset."""
        if sample.id is None and micro.loaders[loader_path(micro, path) or ""].collate_fn is not default_collate:
            with suppress(Exception):  # The dataset may work only in a loader's worker.
                return self.of_record(micro, sample.position, index, path)
        return self._with_index(sample, micro, index, path)

    def _with_index(self, sample: Sample, micro: MicroBatch, index: int, path: str | None) -> Sample:
        dataset = micro.loaders[loader_path(micro, path) or ""].dataset
        loader = micro.loader_name or (loader_path(micro, path) if len(micro.loaders) > 1 else None)
        return replace(sample, index=index, underlying=under_subset(dataset, index), loader=loader)

    @staticmethod
    def _fewest_candidates(samples: list[Sample], dataset: Any, paths: Sequence[str]) -> list[Sample]:
        """Keep each record once. If the batch held a non-finite value and some records do, keep only those."""
        unique = list({each.index: each for each in samples if each.index is not None}.values())
        return [each for each in unique if paths and nonfinite_parts(dataset[each.index])] or unique

    def _id(self, micro: MicroBatch, case: Case, position: int, path: str | None) -> str | None:
        if micro.batch is None:
            return None
        if self._describe is not None:
            try:
                return bounded(self._describe(micro.batch, position))
            except Exception as error:
                self._group.errors.warn_once("describe", plain(f"describe_sample raised {error!r}."))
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


def bounded(value: object) -> str | None:
    """The user's text, cut in the middle if it is long, since a path's end says as much as its start."""
    if value is None:
        return None
    text = redact(str(value))
    return text if len(text) <= _LONGEST_ID else f"{text[: _LONGEST_ID // 2 - 3]}...{text[-_LONGEST_ID // 2 :]}"
