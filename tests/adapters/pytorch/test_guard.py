"""``guard`` around a loop of the user's own."""

import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch import NanWatchError, guard, replay_bundle
from lightning_nanwatch.adapters.pytorch.loop import device_of
from lightning_nanwatch.compat import fsdp
from tests.support.marks import IS_OLD_TORCH
from tests.support.models import NAN, alarms, curve, events, finite, same, state_of, the_alarm
from tests.support.ranks import launch, run_python, run_ranks
from tests.support.records import in_order, line_of, named, records

ZERO = torch.zeros(6)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))


def compute_loss(model, batch):
    x = batch["x"] / batch["x"].abs().sum(1, keepdim=True)  # the division
    return F.cross_entropy(model(x), batch["y"])


class Unguarded:
    def __init__(self, model, backward):
        self.model, self.backward = model, backward

    def step(self, function, batch):
        self.backward(function(self.model, batch))

    def ok(self):
        return True


def train(style, data, folder=None, asks=True, **options):
    """Train in one of the usual ways, and without the guard if there is no folder."""
    model, scaler, window = (
        network(),
        torch.amp.GradScaler("cpu", enabled=style == "scaler"),
        1 + (style == "accumulation"),
    )
    backward = lambda loss: scaler.scale(loss).backward()  # noqa: E731
    if style.startswith("fabric"):
        plugin = (
            MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0)) if "16" in style else None
        )
        fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=plugin)
        fabric.launch()
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
        backward = fabric.backward
    else:
        if style != "one device" and not dist.is_initialized():
            dist.init_process_group("gloo")
        if style == "fsdp2":
            for part in (model[0], model):
                fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        elif style != "one device":
            model = DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    guarded = folder and guard(model, optimizer, dirpath=folder, scaler=scaler, **options)
    with guarded or nullcontext(Unguarded(model, backward)) as watch:
        for index, batch in enumerate(data):
            is_due = (index + 1) % window == 0
            with nullcontext() if is_due else model.no_sync():
                watch.step(compute_loss, batch)
            if is_due:
                if style == "scaler":
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                if not asks or watch.ok():
                    scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return state_of(model)


STYLES = ["one device", "ddp", "accumulation", "scaler", "fsdp2", "fabric", "fabric 16"]


@dataclass
class Runs:
    """The final state of each run in one style, on each rank. A run's incidents are in the folder of its name."""

    style: str
    folder: Path
    states: list[dict]
    failed_step: int

    def end_alike(self, first, second):
        return all(same(each[first], each[second]) for each in self.states)


@pytest.fixture(scope="module", params=STYLES)
def runs(request, tmp_path_factory):
    style = request.param
    folder = tmp_path_factory.mktemp("guard")
    world = 1 if style == "one device" else 2
    window = 2 if style == "accumulation" else 1
    bad = 37 // world // 8

    def job(rank):
        healthy = in_order(records(), rank, world)
        faulty = in_order(records(x={37: ZERO}), rank, world)
        states = {
            "bare": train(style, healthy),
            "healthy": train(style, healthy, folder / "healthy"),
            "never": train(style, [batch for at, batch in enumerate(healthy) if not bad <= at < bad + window]),
            "skip": train(style, faulty, folder / "skip", on_nonfinite="skip"),
            "unasked": train(style, faulty, folder / "unasked", asks=False, on_nonfinite="skip"),
        }
        with suppress(NanWatchError):
            states["raise"] = train(style, faulty, folder / "raise", asks=False)
        return states

    return Runs(style, folder, run_ranks(job, world), bad // window)


def test_a_healthy_run_is_untouched(runs):
    assert runs.end_alike("bare", "healthy") and not alarms(runs.folder / "healthy")


def test_the_last_rank_has_a_curve(runs):
    assert curve(runs.folder / "healthy", f"rank_{len(runs.states) - 1}", "nanwatch/train_loss")


@pytest.mark.parametrize("name", ["skip", "unasked"])
def test_a_skip_is_exact_whether_or_not_the_loop_asks(runs, name):
    assert runs.end_alike("never", name)


def test_a_stop_raises_on_every_rank(runs):
    assert not any("raise" in each for each in runs.states)


@pytest.mark.parametrize("name", ["skip", "unasked", "raise"])
def test_a_bad_step_gets_its_rank_sample_and_line(runs, name):
    incident = the_alarm(runs.folder / name)
    assert (incident.ranks, incident.step) == ([len(runs.states) - 1], runs.failed_step)
    if runs.style == "fsdp2" and IS_OLD_TORCH:
        pytest.skip("older releases of FSDP2 cannot be rerun")
    assert (named(incident), incident.cause) == ([(37, "scan_37.npy")], "computation")
    assert incident.source == line_of("the division", __file__)


def test_a_bundle_replays(tmp_path):
    run_ranks(lambda rank: train("ddp", in_order(records(x={37: ZERO}), rank), tmp_path, on_nonfinite="skip"))
    bundle = tmp_path / the_alarm(tmp_path).bundle
    (report,) = run_ranks(lambda _: replay_bundle(bundle, network(), compute_loss=compute_loss), 1)
    assert report.outcome == "reproduced"


def test_accumulating_without_no_sync_gives_one_point_for_each_update(tmp_path):
    def job(rank):
        dist.init_process_group("gloo")
        model = DistributedDataParallel(network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses = []
        with guard(model, optimizer, dirpath=tmp_path) as watch:
            for index, batch in enumerate(in_order(records(), rank)):
                losses.append(watch.step(compute_loss, batch).item())
                if index % 2 and watch.ok():
                    optimizer.step()
                    optimizer.zero_grad()
        return losses

    losses = run_ranks(job)[1]
    means = [(first + second) / 2 for first, second in zip(losses[::2], losses[1::2], strict=True)]
    assert list(curve(tmp_path, "rank_1", "nanwatch/train_loss").values()) == pytest.approx(means)


@pytest.mark.slow
def test_it_imports_no_lightning(tmp_path):
    script = """
import sys, torch
from lightning_nanwatch import guard
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with guard(model, optimizer, "skip", "logs") as watch:
    watch.step(lambda model, batch: model(batch).mean(), torch.full((4, 2), torch.nan))
    print(watch.ok(), {"lightning", "pytorch_lightning", "lightning_fabric"} & sys.modules.keys())
"""
    assert run_python("-c", script, cwd=tmp_path).stdout == "False set()\n"


def stalling(rank):
    for index, batch in enumerate(in_order(records(), rank)):
        time.sleep(60 * ((rank, index) == (1, 3)))  # the wait
        yield batch


def test_a_hang_names_the_rank_and_its_line(tmp_path):
    def job(rank):
        train("ddp", stalling(rank), tmp_path, hang_timeout=2)

    assert all(each.code for each in launch(job, timeout=30))
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).source) == ([1], line_of("the wait", __file__))


def test_a_loader_that_is_read_ahead_gives_no_wrong_index(tmp_path):
    def ahead(loader):
        copies = ({**each, "x": each["x"].clone(), "y": each["y"].clone()} for each in loader)
        yield from (first for first, _ in pairwise(copies))

    def job(_):
        return train("one device", ahead(in_order(records(x={37: ZERO}), 0, 1)), tmp_path, on_nonfinite="skip")

    assert finite(run_ranks(job, 1)[0]) and named(the_alarm(tmp_path)) == [(None, "scan_37.npy")]


def test_a_backward_pass_of_the_users_own_is_guarded_too(tmp_path):
    def job(_):
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        with pytest.raises(NanWatchError), guard(model, optimizer, dirpath=tmp_path):
            (model(torch.randn(4, 6)).sum() * NAN).backward()
            optimizer.step()
        return finite(state_of(model))

    assert run_ranks(job, 1) == [True]


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """A model and its optimizer, in a folder that must stay empty."""
    monkeypatch.chdir(tmp_path)
    model = network()
    yield model, torch.optim.SGD(model.parameters(), 0.1)
    assert not list(tmp_path.iterdir())


def test_several_optimizers_are_refused(pair):
    with pytest.raises(ValueError, match="one torch optimizer"), guard(pair[0], [pair[1]]):
        pass


def test_an_option_that_needs_a_trainer_is_refused(pair):
    with pytest.raises(ValueError, match="needs a Trainer"), guard(*pair, sync_batchnorm=True):
        pass


def test_a_function_that_returns_no_loss_is_refused(pair):
    with guard(*pair) as watch, pytest.raises(TypeError, match="must return the loss"):
        watch.step(lambda *_: None, torch.ones(2, 6))


def test_a_step_after_the_block_is_refused(pair):
    with guard(*pair) as watch:
        pass
    with pytest.raises(RuntimeError, match="has been closed"):
        watch.step(compute_loss, {})


def test_a_process_group_that_meets_in_a_file(tmp_path):
    def job(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        return finite(train("ddp", in_order(records(x={37: ZERO}), rank), tmp_path, on_nonfinite="skip"))

    assert all(run_ranks(job, timeout=30)) and named(the_alarm(tmp_path)) == [(37, "scan_37.npy")]


def test_fabric_may_clip_before_the_loop_asks(tmp_path):
    def job(_):
        fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path))
        model, optimizer = fabric.setup(model := network(), torch.optim.SGD(model.parameters(), 0.1))
        with guard(model, optimizer, "skip", fabric=fabric, log_every_n_steps=1) as watch:
            for batch in in_order(records(x={37: ZERO}), 0, 1):
                optimizer.zero_grad()
                watch.step(compute_loss, batch)
                fabric.clip_gradients(model, optimizer, max_norm=1.0)
                if watch.ok():
                    optimizer.step()
        return finite(state_of(model))

    (done,) = launch(job, 1)
    assert done.value and "not empty" not in done.output
    assert (named(the_alarm(tmp_path)), the_alarm(tmp_path).action) == ([(37, "scan_37.npy")], "skip")


def test_an_update_by_hand_is_stopped_before_it_is_made(tmp_path):
    def job(rank):
        dist.init_process_group("gloo")
        model = DistributedDataParallel(network())
        unused = torch.optim.SGD(model.parameters(), 0.1)
        with pytest.raises(NanWatchError), guard(model, unused, "skip", tmp_path) as watch:
            for batch in in_order(records(128, x={117: ZERO}), rank):
                model.zero_grad()
                watch.step(compute_loss, batch)
                for each in model.parameters():
                    each.data -= 0.1 * each.grad
        return finite(state_of(model))

    assert all(run_ranks(job)) and named(the_alarm(tmp_path)) == [(117, "scan_117.npy")]


def test_uneven_inputs_under_join(tmp_path):
    def job(rank):
        dist.init_process_group("gloo")
        model = DistributedDataParallel(network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with guard(model, optimizer, "skip", tmp_path) as watch, model.join():
            for batch in list(in_order(records(x={37: ZERO}), rank))[: 4 + 2 * rank]:
                optimizer.zero_grad()
                watch.step(compute_loss, batch)
                if watch.ok():
                    optimizer.step()
        return state_of(model.module[0])

    first, second = run_ranks(job)
    assert finite(first) and same(first, second) and the_alarm(tmp_path).ranks == [1]


@pytest.mark.parametrize("mode", ["raise", "skip"])
@pytest.mark.parametrize("in_place", [True, False])
def test_gradients_that_are_spoiled_after_ok_never_reach_the_weights(tmp_path, mode, in_place):
    model = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with suppress(NanWatchError), guard(model, optimizer, mode, tmp_path) as watch:
        for step in range(6):
            optimizer.zero_grad()
            watch.step(lambda model, batch: model(batch).square().mean(), torch.randn(8, 4) * (step != 3))
            if watch.ok():
                gradient = model.weight.grad
                model.weight.grad = (gradient.div_ if in_place else gradient.div)(gradient.norm())
                optimizer.step()
    incident = the_alarm(tmp_path)
    assert (incident.step, incident.action) == (3, mode)
    assert model.weight.isfinite().all()


@pytest.mark.parametrize("left_out", [0, 1, 17])
def test_a_loop_that_never_asks_may_leave_out_a_step_on_one_rank(tmp_path, left_out):
    def job(rank):
        dist.init_process_group("gloo")
        torch.manual_seed(rank)
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with guard(model, optimizer, dirpath=tmp_path) as watch:
            for step in range(24):
                optimizer.zero_grad()
                watch.step(lambda model, batch: model(batch).square().mean(), torch.randn(8, 4))
                if (rank, step) != (1, left_out):
                    optimizer.step()
        return step

    assert run_ranks(job) == [23, 23]
    assert {each.kind for each in alarms(tmp_path)} <= {"replica_drift"}


@pytest.mark.parametrize("asks", [True, False])
def test_an_accumulating_loop_has_one_point_for_each_update(tmp_path, asks):
    def job(rank):
        dist.init_process_group("gloo")
        torch.manual_seed(rank)
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with guard(model, optimizer, dirpath=tmp_path) as watch:
            for _ in range(4):
                optimizer.zero_grad()
                for batch in torch.randn(3, 8, 4):
                    watch.step(lambda model, batch: model(batch).square().mean(), batch)
                if not asks or watch.ok():
                    optimizer.step()

    run_ranks(job)
    assert [each.step for each in events(tmp_path, "rank_1").Scalars("nanwatch/train_loss")] == [0, 1, 2, 3]
    assert not alarms(tmp_path)


def test_under_fsdps_cpu_offload_the_compute_device_is_used():
    def job(_):
        dist.init_process_group("gloo")
        model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        for unit in fsdp._units(model):
            unit.device = torch.device("cuda", 1)  # The parameters stay on the host, as under offload.
        return device_of(model), device_of(nn.Linear(2, 2))

    assert run_ranks(job) == [(torch.device("cuda", 1), torch.device("cpu"))] * 2
