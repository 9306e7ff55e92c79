"""Compares the ranks' datasets and the seeds of their loader workers, once, without holding up the training."""

from functools import partial

from typing_extensions import override

from lightning_nanwatch.capture.step import MicroBatch, Step
from lightning_nanwatch.checks.data_split import judge_datasets, sampler_facts
from lightning_nanwatch.checks.data_split.probe import Probe, start_probe
from lightning_nanwatch.engine.check import Check, Context
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.utils.forked import Forked

_LAST_WAIT = 2.0


class DatasetCheck(Check):
    """Reports ``split_mismatch`` for a dataset's records, ``shared_rng`` for workers, and ``sampler_replaced``."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._child: Forked[dict[str, Probe]] | None = None
        self._probes: dict[str, Probe] = {}
        self._has_begun = False
        self._post_records = self.responder.topic("the datasets", self.judge_records)
        self._post_seeds = self.responder.topic("the workers' seeds", self._judge_seeds, lambda _: "workers")
        self._post_sampler = self.responder.topic("the sampler", lambda seen: seen.get(0))

    @override
    def batch_start(self, step: Step) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin(step.micro_batches[-1])
        elif self._child is not None and self._child.is_done():
            self._finish(0)

    def _begin(self, micro: MicroBatch) -> None:
        data = self.loop.data
        self._post_sampler(lambda: self._replaced_sampler(micro) if self.group.rank == 0 else None)
        seeds = {path: data.worker_seed(loader) for path, loader in data.loaders.items()}
        wanted = {p: each for p, each in data.loaders.items() if sampler_facts.distributed_sampler(each) or seeds[p]}
        self._child = start_probe(wanted, seeds)

    def _replaced_sampler(self, micro: MicroBatch) -> Incident | None:
        for path, loader in self.loop.data.loaders.items():
            if (name := self.loop.data.reordered_sampler(loader)) is not None:
                asked = self.loop.data.inner_indices(sampler_facts.distributed_sampler(loader)) or []
                return judge_datasets.sampler_replaced(name, asked, micro.drawn.get(path, []), self.group.world_size)
        return None

    def records(self, seconds: float) -> dict[str, Probe]:
        """What this rank's probe has found in the datasets that the ranks share out by index."""
        if self._child is not None and not self._probes:
            self._probes = self._child.result(seconds) or {}
        loaders = self.loop.data.loaders
        return {
            path: each for path, each in self._probes.items() if sampler_facts.distributed_sampler(loaders.get(path))
        }

    def judge_records(self, seen: dict[int, dict[str, Probe]]) -> Incident | None:
        paths = dict.fromkeys(path for each in seen.values() for path in each)
        by_loader = ({rank: each[path] for rank, each in seen.items() if path in each} for path in paths)
        return next(filter(None, map(judge_datasets.different_records, by_loader)), None)

    def _draws(self) -> tuple[set[int], bool]:
        loaders = [self.loop.data.loaders.get(path) for path, each in self._probes.items() if each.draws]
        has_function = any(getattr(each, "worker_init_fn", None) for each in loaders)
        return {draw for each in self._probes.values() for draw in each.draws}, has_function

    def _judge_seeds(self, seen: dict[int, tuple[set[int], bool]]) -> Incident | None:
        return judge_datasets.shared_worker_seed(
            {rank: seen[rank] for rank in self.group.shard_ranks() if rank in seen}
        )

    def _finish(self, seconds: float) -> None:
        self._post_records(partial(self.records, seconds))
        self._post_seeds(self._draws)
        self.close(None)

    @override
    def loop_end(self, deadline: float) -> None:
        if self._child is not None:
            self._finish(_LAST_WAIT)

    @override
    def close(self, error: BaseException | None) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None
