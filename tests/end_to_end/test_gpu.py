"""The promises on an accelerator. Each test runs on the stand-in, and on CUDA where there is a GPU."""

import gc
import os
import weakref
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn

from lightning_nanwatch import NanWatch, NanWatchError, read_incidents, replay_bundle
from tests.support.accelerators import counting_host_syncs, device_of, on, on_each_accelerator
from tests.support.faults import corrupt, once_at, positions, zeroed
from tests.support.marks import slow
from tests.support.models import Net, alarms, batches, fit, hooks, spoiled, the_alarm
from tests.support.ranks import ROOT, launch, run_ranks
from tests.support.setups import Kinked, three_promises

pytestmark = on_each_accelerator


def skipping(folder, kind, model, data, world=2, **options):
    """Run with ``on_nonfinite="skip"``, see that the run finishes, and return its one incident."""

    def job(rank):
        settings = on(kind, options.pop("precision", "32-true")) | options
        return fit(folder, model(), data(rank), [NanWatch("skip")], **settings).error

    assert run_ranks(job, world) == [None] * world
    return the_alarm(folder)


@pytest.mark.parametrize(
    ("world", "precision"), [(1, "32-true"), *slow((2, "32-true"), (2, "bf16-mixed")), (2, "16-mixed")]
)
def test_the_three_promises(tmp_path, kind, world, precision):
    def job(rank):
        faulty = spoiled(rank, world - 1) if precision == "16-mixed" else zeroed(rank, world - 1)
        three_promises(tmp_path, lambda: (Kinked(), on(kind, precision)), batches(rank), faulty)

    run_ranks(job, world)
    assert not alarms(tmp_path / "healthy")
    incident = the_alarm(tmp_path / "faulty")
    assert (incident.ranks, incident.devices[0]["device"].partition(":")[0]) == ([world - 1], kind)
    assert len(incident.samples) == 1


@pytest.mark.parametrize(
    ("world", "watch", "options"),
    [
        (1, {}, {}),
        (2, {}, {}),
        *slow(
            (
                2,
                {"sync_batchnorm": True, "on_nonfinite": "rollback", "watch_layers": True},
                {"accumulate_grad_batches": 2},
            ),
            (2, {}, {"precision": "16-mixed", "gradient_as_bucket_view": True}),
        ),
    ],
)
def test_one_host_sync_a_step(tmp_path, kind, world, watch, options):
    def job(rank):
        accumulate, added = options.pop("accumulate_grad_batches", 1), 0
        for sign, callbacks in ((-1, []), (1, [NanWatch(**watch)])):
            settings, counts = on(kind, **options), {}
            with counting_host_syncs(kind) as count:
                note = hooks(on_train_batch_end=lambda t, *_, seen=counts: seen.update({t.global_step: count()}))
                data = batches(rank, 24 * accumulate)
                fit(
                    tmp_path, Net(dropout=0.2), data, [*callbacks, note], accumulate_grad_batches=accumulate, **settings
                )
            added += sign * (counts[22] - counts[12])
        return added

    assert run_ranks(job, world) == [10] * world


def test_a_bad_device_under_dropout(tmp_path, kind):
    def job(rank):
        fit(tmp_path, corrupt(Net(dropout=0.5), "head", 1, lambda m: m.global_step >= 2), batches(rank), **on(kind))

    assert the_alarm(tmp_path, job).cause == "device"


LOOKUPS = {
    "index": lambda scores, rows: scores[rows],
    "index_select": lambda scores, rows: scores.index_select(0, rows),
    "gather": lambda scores, rows: scores.gather(0, rows[:, None].expand(-1, 3)),
    "embedding": lambda scores, rows: F.embedding(rows, scores),
    "index_add": lambda scores, rows: scores.index_add(0, rows, scores.new_ones(11, 3)).mean(0).expand(11, 3),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.slow
def test_targets_that_index_into_the_batch_do_not_break_the_device(tmp_path, kind, lookup):
    class Detector(Kinked):
        def loss(self, batch):
            boxes = batch[2]  # Each row has an image's position in the batch, and a class.
            return super().loss(batch[:2]) + F.cross_entropy(LOOKUPS[lookup](self(batch[0]), boxes[:, 0]), boxes[:, 1])

    boxes = torch.stack([torch.arange(11) % 8, torch.arange(11) % 3], 1)
    incident = skipping(tmp_path, kind, Detector, lambda rank: [[*each, boxes] for each in zeroed(rank, 0)], world=1)
    assert (incident.cause, incident.action, incident.source[:9]) == ("computation", "skip", "setups.py")


@pytest.mark.parametrize("broken_rank", [0, 1])
def test_after_a_device_error_in_a_rerun_the_first_finding_stops_the_run(tmp_path, kind, broken_rank):
    class Breaks(Kinked):
        def loss(self, batch):
            if self.global_rank == broken_rank and torch._C._len_torch_dispatch_stack():
                with torch.utils._python_dispatch._disable_current_modes():  # It stands for a kernel of the user's.
                    batch[0][batch[1] + 100].sum().item()
            return super().loss(batch)

    def job(rank):
        seen = []

        def note(trainer, module, error):
            from tests.support.standin.device import state

            seen.append((type(error).__name__, len(state.ops_since_broken)))

        with pytest.raises(RuntimeError) if rank == broken_rank else nullcontext():  # Lightning's teardown fails too.
            callback = hooks(on_exception=note if kind == "standin" else lambda *_: None)
            fit(tmp_path, Breaks(), zeroed(rank), [NanWatch("skip"), callback], **on(kind))
        return seen

    seen = [each.value for each in launch(job)]
    assert kind == "cuda" or seen == [[("NanWatchError", rank == broken_rank)] for rank in range(2)]
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.step, incident.action) == ("nonfinite", [1], 3, "raise")
    assert f"device of rank {broken_rank}" in incident.details["Cause"]


class KeepsLengthsOnHost(Kinked):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [batch[0].to(device), batch[1].to(device), batch[2]]

    def loss(self, batch):
        assert batch[2].is_cpu and not batch[0].is_cpu
        return super().loss(batch[:2])


def test_a_tensor_that_was_kept_on_the_host_stays_there_on_peers_and_in_the_bundle(tmp_path, kind):
    def data(rank):
        return [[*each, torch.ones(8, dtype=torch.long)] for each in zeroed(rank)]

    incident = skipping(tmp_path, kind, KeepsLengthsOnHost, data)
    assert (incident.cause, positions(incident)) == ("computation", [(1, 5)])
    assert "fails on rank 0" in incident.details["Tested"]
    bundle = tmp_path / "nanwatch" / incident.bundle
    outcomes = run_ranks(lambda rank: replay_bundle(bundle, KeepsLengthsOnHost(), device_of(kind, 0)).outcome, 1)
    assert outcomes == ["reproduced"]


def test_the_padding_of_fused_attention_is_not_blamed(tmp_path, kind):
    class Attending(Kinked):
        def forward(self, x):
            tokens = self.body(x)[:, None, None].expand(-1, 1, 33, -1).contiguous()
            return self.head(torch._scaled_dot_product_efficient_attention(*[tokens] * 3, None, True)[0].mean((1, 2)))

    incident = skipping(tmp_path, kind, Attending, lambda rank: zeroed(rank, 0), world=1)
    assert (incident.details["Origin"].partition(",")[0], positions(incident)) == ("backward of sqrt", [(0, 5)])


@pytest.mark.parametrize("runs_out", [True, False])
def test_a_rerun_leaves_none_of_its_copies_alive(tmp_path, kind, runs_out):
    def job(rank):
        copies, alive = [], []

        class Large(Kinked):
            def loss(self, batch):
                loss = super().loss(batch)
                if torch._C._len_torch_dispatch_stack():
                    copies.extend(map(weakref.ref, (self.head.weight, loss, batch[0])))
                    if runs_out:
                        raise torch.OutOfMemoryError("CUDA out of memory")
                return loss

        gc.disable()
        note = hooks(on_train_batch_start=lambda *_: alive.append(sum(each() is not None for each in copies)))
        fit(tmp_path, Large(), zeroed(rank, 0), [NanWatch("skip"), note], **on(kind))
        return len(copies) > 0, alive

    assert run_ranks(job, 1) == [(True, [0] * 6)]


def test_an_overflow_in_torchs_own_sync_batchnorm_gets_its_line_and_sample(tmp_path, kind):
    incident = skipping(tmp_path, kind, Net, lambda rank: spoiled(rank, 1, value=1e30), sync_batchnorm=True)
    assert (incident.ranks, incident.module, positions(incident)) == ([1], "body.1", [(1, 2)])
    assert incident.source.startswith("models.py:")


@pytest.mark.parametrize(("dropout", "cause"), [(0.0, "transient"), (0.1, "unknown")])
def test_a_pass_proves_nothing_where_an_rnn_draws_other_masks(tmp_path, kind, dropout, cause):
    def model():
        net = corrupt(Net(), "head", 0, once_at(3))
        net.body.insert(0, Recurrent(6, 6, num_layers=2, dropout=dropout))
        return net

    class Recurrent(nn.RNN):
        def forward(self, x):
            return super().forward(x[None])[0][0]

    incident = skipping(tmp_path, kind, model, batches, world=1)
    assert (incident.cause, "dropout masks" in incident.details["Cause"]) == (cause, bool(dropout))


@pytest.mark.parametrize(("dropout", "cause"), [(0.0, "precision"), (0.1, "unknown")])
@pytest.mark.slow
def test_a_pass_in_float32_proves_nothing_under_dropout(tmp_path, kind, dropout, cause):
    def loss(self, batch, batch_idx):
        logits = self(batch[0])
        gap = (logits.new_ones(()) + (1e-3 if batch_idx == 3 else 1.0)) - 1  # bfloat16 rounds it to 0.
        return F.cross_entropy(logits / gap, batch[1])

    incident = skipping(tmp_path, kind, lambda: Net(loss, dropout=dropout), batches, world=1, precision="bf16-mixed")
    assert (incident.cause, "dropout masks" in incident.details["Cause"]) == (cause, bool(dropout))


@pytest.mark.parametrize("draw", [lambda: torch.randn(6), lambda: torch.tensor(np.random.rand(6)).float()])
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.slow
def test_noise_that_is_drawn_on_the_host_is_compared_too(tmp_path, kind, draw, is_shared):
    def job(rank):
        def seed(*_):
            torch.manual_seed(rank)
            torch.default_generator.manual_seed(0 if is_shared else rank)
            np.random.seed(0 if is_shared else rank)

        model = Net(lambda self, batch, _: self.loss([batch[0] + draw().to(self.device), batch[1]]), dropout=0.2)
        fit(tmp_path, model, batches(rank), [NanWatch(), hooks(on_train_start=seed)], **on(kind))

    run_ranks(job)
    assert [each.kind for each in read_incidents(tmp_path)] == ["shared_rng"] * is_shared


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("bad-device", ("nonfinite", "device")),
        ("broken-link", ("link_fault", "link")),
        ("detection-scatter", None),
        ("drifting-layer", ("rank_outlier", "unknown")),
        ("exploding-loss", ("loss_spike", "unknown")),
        ("transient", ("nonfinite", "transient")),
        ("validation-only", ("nonfinite", "unknown")),
    ],
)
@pytest.mark.slow
def test_scenarios(tmp_path, kind, name, found):
    def job(rank):
        from lightning_nanwatch.cli.experiment import load_experiment

        options = on(kind) | {"default_root_dir": tmp_path, "enable_checkpointing": False}
        experiment = load_experiment(["--config", os.fspath(ROOT / "configs" / "scenarios" / f"{name}.yaml")])
        with suppress(NanWatchError):
            Trainer(**experiment.trainer_settings | options).fit(experiment.model, experiment.datamodule)

    run_ranks(job)
    assert next(((each.kind, each.cause) for each in alarms(tmp_path)), None) == found
