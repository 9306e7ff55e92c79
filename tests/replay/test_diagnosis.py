"""The verdict on real ranks: which sample, which line, and data, code, precision or hardware."""

import inspect
import os
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics import MeanMetric

from lightning_nanwatch import NanWatch
from lightning_nanwatch.demo.faults import AlteredAllReduce
from lightning_nanwatch.replay.sample_search import search
from tests.support.faults import corrupt, once_at, positions, zeroed
from tests.support.models import (
    INF,
    NAN,
    Net,
    alarms,
    batches,
    finite,
    fit,
    loader,
    make_trainer,
    same,
    samples,
    spoiled,
    the_alarm,
)
from tests.support.ranks import launch, run_ranks
from tests.support.setups import scaler


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    (offset,) = [offset for offset, line in enumerate(lines) if text in line]
    return f"test_diagnosis.py:{start + offset}"


def by_length(items):
    return default_collate(sorted(items, key=lambda item: -item[0][0]))


def stacked(items):
    return default_collate(items)


@pytest.mark.parametrize(
    ("world", "workers", "collate"), [(1, 0, None), (2, 2, None), (3, 0, None), (2, 0, by_length), (2, 0, stacked)]
)
def test_data_names_the_dataset_index_under_shuffling(tmp_path, world, workers, collate):
    def job(rank):
        x, y = samples(96)
        x[61, 4] = INF
        data = DataLoader(TensorDataset(x, y), 8, shuffle=True, num_workers=workers, collate_fn=collate)
        fit(tmp_path, Net(), data, [NanWatch("skip", sync_batchnorm=world == 3)], max_epochs=5)

    run_ranks(job, world)
    incidents = alarms(tmp_path)
    assert [each.epoch for each in incidents] == list(range(5))
    for incident in incidents:
        assert (incident.cause, incident.origin, incident.path) == ("data", "input", "batch[0]")
        assert [(each["rank"], each["index"]) for each in incident.samples] == [(*incident.ranks, 61)]
    assert ["passes without that sample" in each.message for each in incidents] == [True] * 3 + [False] * 2
    assert len(list(tmp_path.rglob("bundle.pt"))) == 3


def test_no_index_is_guessed_after_a_hook_has_changed_the_batch(tmp_path):
    class Mixing(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].flip(0) * 2, batch[1].flip(0)

    def job(rank):
        x, y = samples(32)
        x[9, 0] = NAN
        fit(tmp_path, Mixing(), DataLoader(TensorDataset(x, y), 8))

    assert the_alarm(tmp_path, job, 1).samples == [{"rank": 0, "position": 6, "index": None, "id": None}]


def test_detection_lists_and_masked_targets(tmp_path):
    def loss(self, batch, _):
        error = self(torch.stack([image.mean((0, 1)) for image in batch["images"]]))[:, 0] - batch["depth"].nan_to_num()
        return error.square().mean()

    def job(rank):
        torch.manual_seed(rank)
        depth = torch.tensor([NAN, 1, 2, 3, 4])
        data = [{"depth": depth, "images": [torch.randn(3, 4 + i, 6) for i in range(5)]} for _ in range(4)]
        data[2]["images"][3][0, 0, 0] = NAN if rank else 0
        fit(tmp_path, Net(loss), data)

    incident = the_alarm(tmp_path, job)
    assert (incident.cause, incident.path, positions(incident)) == ("data", "batch['images'][3]", [(1, 3)])


class Root(nn.Module):
    def forward(self, features, x):
        return features * (features[:, :1].square() * x.square().sum(1, keepdim=True)).sqrt()


def test_a_root_at_zero_and_the_shape_of_the_message(tmp_path):
    def job(rank):
        model = Net(lambda self, b, _: F.cross_entropy(self.root(self(b[0]), b[0]), b[1]), dropout=0.2)
        model.root = Root()
        fit(tmp_path, model, zeroed(rank))

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.origin, incident.cause, incident.module) == ("backward", "computation", "root")
    assert (incident.source, positions(incident)) == (line_of(Root, "sqrt()"), [(1, 5)])
    lines = incident.message.splitlines()
    assert lines[0] == "NanWatch: NaN gradient at step 3 (epoch 0, batch 3). Training stopped."
    labels = [line.split()[0] for line in lines[2:] if line[2] != " "]
    assert labels == ["Where", "Origin", "Sample", "Cause", "Tested", "Reached", "State", "Next", "Replay", "Resume"]
    assert "backward of sqrt" in incident.message
    assert "fails again on rank 1; fails on ranks 0, 2; passes without that sample" in incident.message
    assert len(lines) <= 24


def masked_mean(self, batch, _):
    known = ~batch[1].isnan()
    error = (self(batch[0])[:, 0] - batch[1].nan_to_num()).square()
    return (error * known).sum() / known.sum()


def test_an_empty_mask_among_nan_targets(tmp_path):
    def job(rank):
        missing = [8 if (rank, index) == (1, 3) else 2 for index in range(6)]
        data = [
            (x, y.float().masked_fill(torch.arange(8) < n, NAN))
            for (x, y), n in zip(batches(rank), missing, strict=True)
        ]
        fit(tmp_path, Net(masked_mean), data)

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, incident.cause, incident.origin, incident.samples) == ([1], "computation", "loss", [])
    assert incident.source == line_of(masked_mean, "/ known")
    assert "keep the denominator above 0" in incident.message


def with_spread(self, batch, _):
    return self.loss(batch) + self.body(batch[0]).std(0).mean()


def test_the_std_of_a_last_batch_of_one(tmp_path):
    incident = the_alarm(
        tmp_path, lambda r: fit(tmp_path, Net(with_spread, norm=nn.LayerNorm), [*batches(r, 3), samples(4 - 3 * r)])
    )
    assert (incident.ranks, incident.cause, incident.source) == ([1], "computation", line_of(with_spread, ".std"))
    assert "had one sample" in incident.message
    assert "correction=0" in incident.message


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_attention_row(tmp_path, additive):
    def loss(self, batch, _):
        tokens = self.body(batch[0]).view(-1, 4, 4)
        mixed, _ = self.attention(tokens, tokens, tokens, key_padding_mask=batch[2])
        return F.cross_entropy(self.head(mixed.flatten(1)), batch[1])

    def job(rank):
        model = Net(loss)
        model.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        masks = torch.tensor([False, False, True, True]).repeat(6, 8, 1)
        masks[3, 6] |= rank == 1
        masks = torch.zeros(6, 8, 4).masked_fill(masks, -INF) if additive else masks
        fit(tmp_path, model, [(x, y, mask) for (x, y), mask in zip(batches(rank), masks, strict=True)])

    incident = the_alarm(tmp_path, job)
    assert (incident.cause, incident.module, positions(incident)) == ("computation", "attention", [(1, 6)])
    assert "every position is masked" in incident.message


def test_a_sample_that_batchnorm_smears_is_found_in_few_reruns(tmp_path):
    def job(rank):
        calls = []

        def loss(self, batch, _):
            calls.append(1)
            return self.loss((batch[0] / batch[0].abs().sum(1).min(), batch[1]))

        fit(tmp_path, Net(loss), zeroed(rank, size=256, position=201))
        return len(calls) - 4

    assert max(run_ranks(job)) <= 15
    assert positions(the_alarm(tmp_path)) == [(1, 201)]


def test_the_search_never_names_an_innocent_sample_or_exceeds_its_budget():
    generator = random.Random(0)
    for _ in range(300):
        size = generator.randint(2, 256)
        guilty, calls = set(generator.sample(range(size), min(size, generator.choice([1, 1, 2, 5, size])))), []
        hint = generator.sample(range(size), generator.randint(0, 2))
        found = search(size, lambda kept, g=guilty, c=calls: c.append(1) or bool(g & set(kept)), hint)
        assert len(calls) <= 22 + 12 * (len(guilty) - 1) * (len(guilty) < size)  # Each further sample is paid for.
        assert found == sorted(guilty) or (not found and len(guilty) > 1)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_float16_overflow_is_precision(tmp_path, precision):
    def job(rank):
        model = Net(norm=nn.LayerNorm, optimizer=lambda p: torch.optim.SGD(p, 1e-3))
        model.body[0].weight.data.mul_(30)
        options = {"plugins": scaler(4.0)} if precision == "16-mixed" else {"precision": precision}
        fit(tmp_path, model, spoiled(rank, 1, value=6e4), **options)

    incident = the_alarm(tmp_path, job)
    assert (incident.ranks, incident.cause, incident.module) == ([1], "precision", "body.0")
    assert "passes in float32" in incident.message


def test_adams_epsilon_in_float16_is_the_optimizer(tmp_path):
    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Net(), batches(rank), precision="16-true"))
    assert (incident.cause, incident.origin, incident.step) == ("optimizer", "optimizer", 0)


@pytest.mark.parametrize(("name", "origin"), [("head.bias", "parameter"), ("body.1.running_var", "buffer")])
def test_state_that_was_already_broken(tmp_path, name, origin):
    class Tampered(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                self.state_dict()[name][0] = NAN

    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Tampered(), batches(rank)))
    assert (incident.ranks, incident.cause, incident.origin, incident.path) == ([1], "state", origin, name)


def test_a_reduction_that_fails_with_no_hook_is_the_link(tmp_path):
    class Linked(Net):
        def backward(self, loss):
            with AlteredAllReduce(lambda mean: mean.mul_(NAN if self.global_step == 2 else 1)):
                loss.backward()

    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Linked(), batches(rank)))
    assert (incident.cause, incident.origin, incident.step) == ("link", "reduction", 2)


def test_a_reduction_that_fails_under_a_comm_hook_names_the_hook_and_not_the_link(tmp_path):
    class Hooked(Net):
        def on_train_start(self):
            def my_hook(state, bucket):
                future = torch.distributed.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
                return future.then(lambda done: done.value()[0] * (NAN if self.global_step == 2 else 1))

            self.trainer.model.register_comm_hook(None, my_hook)

    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Hooked(), batches(rank)))
    assert (incident.cause, incident.origin, incident.step) == ("unknown", "reduction", 2)
    assert "my_hook" in incident.message


@pytest.mark.parametrize(("world", "guilty", "value"), [(2, 0, NAN), (3, 2, INF)])
def test_a_device_that_fails_where_its_peers_pass(tmp_path, world, guilty, value):
    def job(rank):
        fit(tmp_path, corrupt(Net(dropout=0.2), "body.2", guilty, lambda m: m.global_step >= 2, value), batches(rank))

    incident = the_alarm(tmp_path, job, world)
    assert (incident.ranks, incident.cause, incident.module, incident.samples) == ([guilty], "device", "body.2", [])


class Queued(Net):
    def __init__(self):
        super().__init__(dropout=0.2)
        self.register_buffer("queue", torch.ones(32, 3))

    def training_step(self, batch, batch_idx):
        keys = self(batch[0])
        everyone = self.all_gather(keys, sync_grads=True).flatten(0, 1)
        self.log("keys", keys.mean(), sync_dist=True)
        loss = F.cross_entropy(keys, batch[1]) + 1e-2 * (keys @ torch.cat([everyone, self.queue]).T).square().mean()
        self.queue = torch.cat([everyone.detach(), self.queue])[:32]
        return loss


@pytest.mark.parametrize(("layer", "watch"), [("body.0", False), ("head", True)])
def test_a_transient_nan_behind_a_gather(tmp_path, layer, watch):
    def job(rank):
        model = corrupt(Queued(), layer, 1, once_at(3))
        return fit(tmp_path, model, batches(rank), [NanWatch("skip", watch_layers=watch)], accumulate_grad_batches=1)

    assert all(finite(each.state) and each.steps == 6 for each in run_ranks(job, 3))
    incident = the_alarm(tmp_path)
    assert (incident.ranks, incident.cause, incident.module) == ([1], "transient", layer)


def test_a_bad_device_behind_a_gather(tmp_path):
    def job(rank):
        model = corrupt(Queued(), "head", 2, lambda m: m.trainer.fit_loop.epoch_loop.batch_idx == 3)
        fit(tmp_path, model, batches(rank), [NanWatch(sync_batchnorm=True)], accumulate_grad_batches=2)

    incident = the_alarm(tmp_path, job, 3)
    assert (incident.ranks, incident.cause, incident.batch_idx) == ([2], "device", 3)


def test_a_rerun_that_throws_or_cannot_be_faithful_is_unknown(tmp_path):
    def job(rank):
        seen = set()

        def only_once(self, batch, batch_idx):
            assert batch_idx not in seen, "not twice"
            seen.add(batch_idx)
            return self.loss(batch)

        fit(tmp_path / "a", Net(only_once), spoiled(rank, 1))
        model = corrupt(Net(), "head", 1, once_at(2))
        model.noise = np.random.default_rng(0)
        fit(tmp_path / "b", model, batches(rank))

    run_ranks(job)
    for folder, reason in [("a", "not twice"), ("b", "generator of its own")]:
        incident = the_alarm(tmp_path / folder)
        assert (incident.ranks, incident.cause) == ([1], "unknown")
        assert reason in " ".join(incident.message.split())


def test_the_first_finding_survives_a_crash_in_diagnosis(tmp_path):
    def job(rank):
        calls = iter(range(99))
        model = Net(lambda self, b, _: os._exit(9) if next(calls) == 4 and rank else self.loss(b))
        make_trainer(tmp_path, use_distributed_sampler=False).fit(model, loader(spoiled(rank, 1)))

    assert [each.code for each in launch(job, timeout=30)] == [1, 9]
    assert [(each.kind, each.ranks) for each in alarms(tmp_path)] == [("nonfinite", [1]), ("hang", [1])]


def test_the_time_limit_and_the_switches(tmp_path):
    def job(rank):
        calls = []

        def slow(self, batch, _):
            calls.append(time.sleep(0.3 * (len(calls) > 3)))
            return self.loss(batch)

        fit(tmp_path / "off", Net(slow), spoiled(rank, 1), [NanWatch(diagnose=False, max_bundles=0)])
        count = len(calls)
        calls.clear()
        fit(tmp_path / "slow", Net(slow), spoiled(rank, 1), [NanWatch(diagnosis_timeout=0.1)])
        return count

    assert run_ranks(job) == [4, 4]
    assert not list((tmp_path / "off").rglob("*.pt"))
    assert "time limit" in the_alarm(tmp_path / "slow").message


def test_replays_leave_no_trace(tmp_path):
    class Busy(Net):
        def __init__(self):
            super().__init__(dropout=0.3)
            self.metric, self.outputs, self.calls = MeanMetric(), [], 0
            self.generator = torch.Generator().manual_seed(0)

        def training_step(self, batch, batch_idx):
            noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
            self.metric.update(noise)
            self.log("noise", noise, on_epoch=True, sync_dist=True)
            self.outputs.append(batch_idx)
            self.calls += 1
            return F.cross_entropy(Root()(self(batch[0]) * noise, batch[0]), batch[1])

        def on_train_end(self):
            self.trace = self.metric.compute(), self.metric.update_count, self.trainer.callback_metrics["noise_epoch"]

    def job(rank):
        found = []
        for diagnose in (False, True):
            random.seed(0), np.random.seed(0)
            outcome = fit(
                tmp_path / str(diagnose), model := Busy(), zeroed(rank), [NanWatch("skip", diagnose=diagnose)]
            )
            found.append((outcome, (model.trace, model.outputs, model.calls, random.random(), np.random.rand())))
        return found

    for (plain, plain_trace), (diagnosed, trace) in run_ranks(job):
        assert same(plain.state, diagnosed.state)
        assert torch.equal(plain.random, diagnosed.random)
        assert plain_trace == trace
    assert positions(the_alarm(tmp_path / "True")) == [(1, 5)]


def masked_mse(self, batch, _):
    known = ~batch[1].isnan()
    return F.mse_loss(self(batch[0])[:, 0][known], batch[1][known])


def half_labelled(rank):
    return [[x, y.float().masked_fill(torch.arange(16) % 2 == 0, NAN)] for x, y in batches(rank, size=16)]


def test_nan_for_no_label_is_never_accused(tmp_path):
    def job(rank):
        data = half_labelled(rank)
        fit(tmp_path / "transient", corrupt(Net(masked_mse), "head", 0, once_at(2)), data)
        data[3][1][5] = INF
        fit(tmp_path / "data", Net(masked_mse), data)

    run_ranks(job, 1)
    assert positions(the_alarm(tmp_path / "data")) == [(0, 5)]
    assert (the_alarm(tmp_path / "transient").origin, the_alarm(tmp_path / "transient").path) == ("forward", None)


def test_a_softmax_by_hand_over_a_masked_row_and_a_step_that_returned_none(tmp_path):
    def loss(self, batch, batch_idx):
        scores = self(batch[0]) + batch[2]
        return None if batch_idx == 2 else (scores - scores.amax(1, keepdim=True)).exp().mean()

    masks = torch.tensor([0, 0, -INF]).repeat(6, 8, 1)
    masks[3, 4] = -INF
    data = [(x, y, mask) for (x, y), mask in zip(batches(0), masks, strict=True)]
    incident = the_alarm(tmp_path, lambda _: fit(tmp_path, Net(loss), data, accumulate_grad_batches=2), 1)
    assert (incident.cause, incident.origin, positions(incident)) == ("computation", "loss", [(0, 4)])


def test_the_users_own_gradient_code_is_not_the_link(tmp_path):
    class Normalising(Net):
        def on_after_backward(self):
            self.head.bias.grad.mul_(self.global_step != 2).div_(self.head.bias.grad.norm())

    incident = the_alarm(tmp_path, lambda rank: fit(tmp_path, Normalising(), batches(rank)))
    assert (incident.origin, incident.cause, incident.step) == ("backward", "unknown", 2)
    assert "Normalising.on_after_backward" in incident.message
