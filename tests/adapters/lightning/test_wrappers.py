"""What the pack wraps stays as the user's code and ``torch.compile`` expect it."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, guard
from tests.support.models import Net, batches, dataset, fit, hooks, loader, make_trainer, same
from tests.support.ranks import launch, run_ranks


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def on_after_backward(self):
        self.head.weight.grad.mul_(0.5)


class Gathering(Net):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        total = logits.detach().abs().sum()
        dist.all_reduce(total)
        return F.cross_entropy(logits / total + self.all_gather(logits.detach()).mean(), batch[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Manual, Gathering])
def test_a_compiled_module_gets_the_same_graphs_and_weights(tmp_path, kind):
    def run(rank, callbacks):
        graphs = []

        def backend(graph, _):
            graphs.append([str(node.op) for node in graph.graph.nodes])
            return graph.forward

        torch.compiler.reset()
        return fit(tmp_path, torch.compile(kind(), backend=backend), batches(rank, 14), callbacks).state, graphs

    for each in launch(lambda rank: (run(rank, []), run(rank, [NanWatch()])), timeout=200):
        (bare, bare_graphs), (watched, graphs) = each.value
        assert same(bare, watched) and graphs == bare_graphs and "NanWatch warning" not in each.output


def test_a_wrapped_method_keeps_its_own_attributes(tmp_path):
    def job(_):
        counts = []
        count = hooks(on_train_epoch_end=lambda trainer, _: counts.append(trainer.strategy.backward.call_count))
        trainer = make_trainer(tmp_path, [NanWatch(), count])
        trainer.strategy.backward = spy = mock.Mock(wraps=trainer.strategy.backward)
        trainer.fit(Net(), loader(batches(0)))
        return counts, trainer.strategy.backward is spy

    assert run_ranks(job, 1) == [([6], True)]


def test_a_logger_that_takes_only_keywords_gets_the_curves(tmp_path):
    class Strict(Logger):
        name, version, keys = "strict", 0, set()

        def log_metrics(self, *, metrics, step=None):
            self.keys.update(metrics)

        def log_hyperparams(self, params):
            pass

    def job(_):
        fit(tmp_path, Net(), batches(0), logger=Strict(), log_every_n_steps=1)
        return Strict.keys

    assert "nanwatch/train_loss/rank_0" in run_ranks(job, 1)[0]


def test_guard_keeps_neither_a_loader_nor_after_its_block_the_model():
    def job(_):
        model = torch.nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with guard(model, optimizer) as watch:
            data = DataLoader(dataset(16), 8, num_workers=1, persistent_workers=True)
            for batch in data:
                watch.step(lambda model, batch: model(batch[0]).mean(), batch)
                if watch.ok():
                    optimizer.step()
            data = weakref.ref(data)
            loader_is_freed = data() is None
        model, optimizer = weakref.ref(model), None
        gc.collect()
        return loader_is_freed, model() is None, watch.ok()

    assert run_ranks(job, 1) == [(True, True, True)]


def test_ddps_wrapper_is_freed_when_it_would_be_without_the_pack(tmp_path):
    def is_freed(rank, callbacks):
        wrappers = []
        note = hooks(on_train_start=lambda trainer, _: wrappers.append(weakref.ref(trainer.strategy.model)))
        fit(tmp_path, Net(), batches(rank, 12), [*callbacks, note])
        return wrappers[0]() is None

    def job(rank):
        gc.disable()
        return is_freed(rank, []), is_freed(rank, [NanWatch()])

    assert run_ranks(job) == [(True, True)] * 2
