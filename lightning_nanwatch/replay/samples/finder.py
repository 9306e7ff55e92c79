"""The one search for the samples behind a failure that comes again. Its caller says what a failure looks like."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from torch.utils.data import default_collate

from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.replay import sample_search
from lightning_nanwatch.replay.replayer import Case, Replayer, Result
from lightning_nanwatch.replay.samples.names import MOST_SAMPLES_PER_RANK, Sample, SampleNames, describe_records
from lightning_nanwatch.replay.samples.reloading import Records, reloading
from lightning_nanwatch.utils.batches import tensors_of


@dataclass(frozen=True)
class Symptom:
    """The failure to look for."""

    #: This gives True for a rerun that fails in the same way, False for one that passes, and None for any other.
    shows_in: Callable[[Result], bool | None]
    paths: Sequence[str] = ()  # These parts of the batch hold the non-finite values that cause it.
    rows: Sequence[int] = ()  # These positions are likely, and are tried first.

    @classmethod
    def nonfinite(cls, failure: Result) -> "Symptom":
        first = failure.nonfinite[0]

        def shows_in(result: Result) -> bool | None:
            if result.status == "passed":
                return False
            is_same = (each.place == first.place or each.kind == first.kind == "input" for each in result.nonfinite)
            return any(is_same) or None

        return cls(shows_in, [each.name for each in failure.nonfinite if each.kind == "input"], first.rows)


class SampleFinder:
    """Searches one case, on this rank alone."""

    def __init__(self, replayer: Replayer, names: SampleNames, micro: MicroBatch, case: Case, symptom: Symptom) -> None:
        self._replayer = replayer
        self._names = names
        self._symptom = symptom
        self._paths = symptom.paths
        paired = len(set(map(len, micro.drawn.values()))) == 1  # The step may pair the loaders' samples up.
        for prefix, drawn in micro.drawn.items():
            if prefix and self._paths and self._paths[0].startswith(prefix):  # Each loader has its own batch size.
                case = replace(case, size=len(drawn), part="" if paired else prefix)
                micro = replace(micro, size=len(drawn))
        self._case = case
        self._micro = micro
        self._trials = 0
        self._threw = False
        self._has_collated = False
        self._is_packed = len(micro.drawn.get("", ())) > case.size
        self._has_own_collate = getattr(micro.loaders.get(""), "collate_fn", default_collate) is not default_collate

    def samples(self, thorough: bool = True) -> list[Sample]:
        """The batch's only sample, or else those that ``find`` gives."""
        return [lone] if (lone := self.lone_sample()) else self.find(thorough)[0]

    def find(self, thorough: bool = True) -> tuple[list[Sample], bool]:
        """Return the samples, and whether the batch passed without them.

        A search that is not ``thorough`` makes one rerun at most, without the positions that are likely.
        """
        samples, confirmed = self._in_batch(thorough)
        is_mixed = any(each.is_candidate for each in samples) or self._is_packed
        is_unclear = is_mixed and (len(samples) > 1 or not self._paths)
        is_vague = not samples or samples[0].index is None or is_unclear
        if thorough and is_vague and self._has_own_collate and (records := self._by_collating()):
            return [replace(each, is_candidate=is_mixed) for each in records], True
        return samples, confirmed

    def _in_batch(self, thorough: bool) -> tuple[list[Sample], bool]:
        found: list[int] = []
        hint: list[int] = []
        if (case := self._with_sample_axis()) is not None:
            hint = self._hint(case)
            if thorough and case.size > 1:
                found = self._search(case.only, hint)
            elif 0 < len(hint) < case.size and not self._paths:
                rest = [position for position in range(case.size) if position not in hint]
                found = hint if self._fails(case.only(rest)) is False else []
        if not (found or (self._paths and hint)) and thorough and self._threw:
            if records := self._by_collating():
                return records, True
            self._trials = 0
            found = self._search(self._case.with_copies, hint)
        positions = found or (hint if self._paths else [])
        return self._names.at(self._micro, case or self._case, positions, self._paths), bool(found)

    def lone_sample(self) -> Sample | None:
        """The batch's only sample, if it has just one."""
        if self._case.size != 1 or self._is_packed:
            return None
        return self._names.at(self._micro, self._case, [0], self._paths)[0]

    def _hint(self, case: Case) -> list[int]:
        if self._paths:
            return sample_search.nonfinite_positions(case, self._paths)
        drawn = self._micro.drawn.get("", [])[: case.size]
        failed_before = [position for position, index in enumerate(drawn) if index in self._names.known]
        return failed_before or list(self._symptom.rows)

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
        self._trials += 1
        return self._replayer.run(case)

    def _fails(self, case: Case) -> bool | None:
        verdict = self._symptom.shows_in(result := self._rerun(case))
        self._threw |= verdict is None and result.status == "threw"
        return verdict

    def _search(self, only: Callable[[list[int]], Case], hint: list[int]) -> list[int]:
        budget = sample_search.BUDGET - self._trials
        return sample_search.search(self._case.size, lambda kept: self._fails(only(kept)), hint, budget)

    def _by_collating(self) -> list[Sample]:
        """Collate smaller batches from the dataset, for a batch that cannot be cut, such as joined graphs."""
        loader = self._micro.loaders.get("")
        drawn = self._micro.drawn.get("")
        seconds = self._names.load_seconds
        if self._has_collated or seconds is None or not drawn or loader is None or loader.batch_sampler is None:
            return []
        whole = self._case
        self._has_collated = True
        self._trials = 0
        self._case = replace(whole, size=len(drawn))
        with suppress(Exception), reloading(loader, drawn, seconds) as again:

            def only(kept: list[int]) -> Case:
                return self._case.only(kept, lambda places: again.run(partial(Records.collated, positions=places)))

            if self._fails(only(list(range(len(drawn))))):
                records = again.run(describe_records)
                hint = [place for place, each in enumerate(records) if each.is_nonfinite]
                if found := self._search(only, hint)[:MOST_SAMPLES_PER_RANK]:
                    return [self._names.of_record(self._micro, place, records[place].id) for place in found]
        self._case = whole
        return []
