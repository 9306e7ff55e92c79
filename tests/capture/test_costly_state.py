"""Weights, large buffers, sparse embeddings and long lists are guarded, although a healthy step does not read them."""

import random

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_nanwatch import NanWatch, NanWatchError, guard
from lightning_nanwatch.capture.large_buffers import LargeBuffer
from lightning_nanwatch.checks.collectives.check import crossed_calls, packed
from lightning_nanwatch.liveness.calls import Call
from lightning_nanwatch.liveness.history import Noted
from lightning_nanwatch.utils import batches as batch_tools
from lightning_nanwatch.utils.fingerprint import tensor_hash, tensor_hashes
from tests.support.marks import on_recent_torch
from tests.support.models import NAN, Net, alarms, batches, fit, hooks, same, spoiled, the_alarm
from tests.support.ranks import run_ranks


class Reads(TorchDispatchMode):
    """Notes the steps in which any op but a view, a lookup or DDP's broadcast is given a tensor of this size."""

    def __init__(self, size):
        super().__init__()
        self.size, self.step, self.steps = size, None, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_whole = any(torch.is_tensor(t) and t.shape == self.size and not t.is_sparse for t in tree_leaves(args))
        if is_whole and any(word in func.__name__ for word in ("norm", "copy", "ne.", "clone")):
            self.steps.add(self.step)
        return func(*args, **(kwargs or {}))

    def callback(self):
        def start(trainer, *_):
            self.step = trainer.global_step
            self.__enter__()

        return hooks(on_train_batch_start=start, on_train_batch_end=lambda *_: self.__exit__(None, None, None))


def test_an_idle_buffer_is_read_only_now_and_then_and_a_sparse_embedding_never_whole(tmp_path):
    model = Net(lambda self, batch, _: self.loss(batch) + self.rows(batch[1]).sum(), lambda p: torch.optim.SGD(p, 0.01))
    model.register_buffer("table", torch.randn(600, 128))
    model.rows = nn.Embedding(5000, 2, sparse=True)
    table, rows = Reads(model.table.shape), Reads(model.rows.weight.shape)
    fit(tmp_path / "a", model, batches(0, 40), [NanWatch(), table.callback()])
    fit(tmp_path / "b", model, batches(0, 40), [NanWatch(), rows.callback()])
    assert (table.steps, rows.steps) == ({0, 2, 6, 14, 30}, set())


@on_recent_torch
def test_ddps_broadcast_does_not_count_as_a_write(tmp_path):
    def job(rank):
        model, copies = Net(), []
        model.register_buffer("table", torch.randn(600, 128))
        save = LargeBuffer.save
        LargeBuffer.save = lambda self, tensor: save(self, tensor) or copies.append(self.is_copy_new)
        fit(tmp_path, model, batches(rank, 10))
        return copies

    assert [each[2:] for each in run_ranks(job)] == [[False] * 9] * 2


WRITES = {
    "in_place": lambda self, value: self.table.add_(value),
    "through_data": lambda self, value: self.table.data.add_(value),
    "rebound": lambda self, value: setattr(self, "table", self.table + value),
    "in_inference_mode": torch.inference_mode()(lambda self, value: setattr(self, "table", self.table + value)),
}


@pytest.mark.parametrize(
    ("how", "since"),
    [("in_place", 19), ("through_data", 0), ("through_data", 9), ("rebound", 19), ("in_inference_mode", 9)],
)
def test_a_skipped_step_leaves_a_large_buffer_as_it_was_however_it_is_written(tmp_path, how, since):
    def loss(self, batch, _):
        if self.global_step >= since:
            WRITES[how](self, batch[0].sum())
        return self.loss(batch)

    def job(rank):
        data, outcomes = spoiled(rank, 0, 20, count=22), []
        for own, callbacks in [(data[:20] + data[21:], []), (data, [NanWatch("skip")])]:
            model = Net(loss)
            model.register_buffer("table", torch.zeros(600, 128))
            strategy = DDPStrategy(broadcast_buffers=how != "in_inference_mode")  # DDP refuses an inference tensor.
            outcomes.append(fit(tmp_path, model, own, callbacks, strategy=strategy).state)
        return same(*outcomes)

    assert all(run_ranks(job))


def with_unused_row():
    model = Net(lambda self, batch, _: self.loss(batch) + self.rows(batch[1]).sum() * 0)
    model.rows = nn.Embedding(8, 2)
    return model


def test_damage_that_no_loss_depends_on_is_found_within_32_steps_and_blamed_on_no_optimizer(tmp_path):
    spoil = hooks(
        on_train_batch_end=lambda t, m, *_: m.rows.weight.data[7].mul_(NAN if t.global_step == 40 else 1) is None
    )
    outcome = fit(tmp_path, with_unused_row(), batches(0, 90), [NanWatch(), spoil])
    assert 40 <= outcome.steps <= 64 and (outcome.error.cause, outcome.error.path) == ("state", "rows.weight")


@pytest.mark.parametrize("saves", [True, False])
def test_damaged_weights_are_found_before_torch_save_and_at_the_end(tmp_path, saves):
    def job(_):
        model = with_unused_row()
        optimizer = model.configure_optimizers()
        with pytest.raises(NanWatchError), guard(model, optimizer, dirpath=tmp_path):
            for step, batch in enumerate(batches(0, 42)):
                optimizer.zero_grad()
                (F.cross_entropy(model(batch[0]), batch[1]) + model.rows(batch[1]).sum() * 0).backward()
                optimizer.step()
                model.rows.weight.data[7] *= NAN if step == 40 else 1
                if saves and step >= 39:
                    torch.save(model.state_dict(), tmp_path / "last.pt")

    run_ranks(job, 1)
    assert the_alarm(tmp_path).path == "rows.weight"
    assert not saves or torch.load(tmp_path / "last.pt")["rows.weight"].isfinite().all()


def test_the_work_on_a_batch_does_not_grow_with_its_lists(tmp_path, monkeypatch):
    class Model(Net):
        def transfer_batch_to_device(self, batch, *_):
            return batch

    def visits(length):
        seen, children = [], batch_tools.children
        extras = {"records": [{"id": 1, "words": ["a"]}] * length, "ids": dict.fromkeys(range(length), "a")}
        with monkeypatch.context() as patch:
            patch.setattr(batch_tools, "children", lambda *args, **kwargs: seen.append(1) or children(*args, **kwargs))
            fit(tmp_path, Model(), [[*each, extras] for each in batches(0)])
        return len(seen)

    assert visits(100) == visits(10_000) and not alarms(tmp_path)


def test_tensors_that_are_hashed_together_get_the_hashes_that_they_get_alone():
    chance = random.Random(0)
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.bool, torch.int64]
    shapes = [(), (0,), (3,), (2, 3), (3000,)]
    tensors = [torch.randn(chance.choice(shapes)).to(chance.choice(dtypes)) for _ in range(200)]
    assert tensor_hashes(tensors, torch.device("cpu")) == [int(tensor_hash(each)) for each in tensors]


def test_one_rank_with_crossed_calls_is_found_among_many_that_each_hold_their_own_device():
    def posted(rank):
        keys = [2, 1] if rank == 77 else [1, 2]
        calls = [Call("all_reduce", lines=(("train.py", 3),), strings={"device": rank, "key": key}) for key in keys]
        return packed([Noted(turn, 0, call) for turn, call in enumerate(calls)])

    posts = {rank: posted(rank) for rank in range(300)}
    assert crossed_calls(posts).ranks == [77]
    assert len(set(posts.values())) == 2 and crossed_calls(posts | {77: posts[0]}) is None


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_minus_infinity_with_which_a_step_fails_is_no_mask(tmp_path, hook):
    def write(trainer, module):
        if trainer.global_step:
            module.scale.data[0] = -torch.inf

    model = Net(lambda self, batch, _: self.loss(batch) * self.scale.sum())
    model.scale = nn.Parameter(torch.ones(2))
    assert fit(tmp_path, model, batches(0), [NanWatch("skip"), hooks(**{hook: write})], max_epochs=2).error
    assert (the_alarm(tmp_path).cause, the_alarm(tmp_path).path) == ("state", "scale")


def test_minus_infinity_beside_huge_weights_is_no_mask(tmp_path):
    model = Net()
    model.unused = nn.Parameter(torch.ones(3))
    overflow = hooks(on_train_batch_end=lambda *_: model.unused.data.copy_(torch.tensor([-torch.inf, -1e38, 2e37])))
    assert fit(tmp_path, model, batches(0), [NanWatch(), overflow]).error
    assert the_alarm(tmp_path).path == "unused"
