"""Compares the seeds of the ranks' loader workers, and notes a sampler that was replaced. It loads no record."""

from lightning_nanwatch.capture.events import BatchStarted, on_event
from lightning_nanwatch.capture.loop import Data
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.checks.data_split import judge_datasets, sampler_facts
from lightning_nanwatch.engine.capabilities import Epochs
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.incident import Incident


class LoaderCheck(Check):
    """Reports ``shared_rng`` for workers, and ``sampler_replaced``, at the first batch."""

    requires = (View, Data, Epochs)
    needs_peers = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._epochs = self.loop.get(Epochs)
        self._has_begun = False
        self._post_seeds = self.responder.topic("the workers' seeds", self._judge_seeds, lambda _: "workers")
        self._post_sampler = self.responder.topic("the sampler", lambda seen: seen.get(0))

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._post_sampler(
                lambda: self._replaced_sampler(event.step.micro_batches[-1]) if self.group.rank == 0 else None
            )
            self._post_seeds(self._seeds)

    def _replaced_sampler(self, micro: MicroBatch) -> Incident | None:
        for path, loader in self.loop.get(Data).loaders.items():
            if (name := self._epochs.reordered_sampler(loader)) is not None:
                asked = self._epochs.inner_indices(sampler_facts.distributed_sampler(loader)) or []
                return judge_datasets.sampler_replaced(name, asked, micro.drawn.get(path, []), self.group.world_size)
        return None

    def _seeds(self) -> set[int]:
        loaders = filter(sampler_facts.may_draw_from_worker_seed, self.loop.get(Data).loaders.values())
        return {seed for loader in loaders if (seed := self._epochs.worker_seed(loader)) is not None}

    def _judge_seeds(self, seen: dict[int, set[int]]) -> Incident | None:
        shard_ranks = self.group.shard_ranks()
        return judge_datasets.shared_worker_seed({rank: seen[rank] for rank in shard_ranks if rank in seen})
