"""Ranks with synchronized BatchNorm against one device that sees the whole batch."""

import copy
import inspect
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_nanwatch
from lightning_nanwatch.batchnorm.layers import running_statistics, synchronize, unsynced_layers
from lightning_nanwatch.utils.patches import Patches
from tests.support.accelerators import device_of
from tests.support.ranks import run_ranks

CHANNELS = 4
SHARES = {  # samples on each rank, step by step: equal, unequal, single and empty shares
    2: [(4, 4), (7, 1), (0, 6), (5, 0)],
    3: [(3, 3, 3), (1, 6, 2), (0, 0, 6), (4, 0, 1)],
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Activated(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input).relu_()


class ActivatedSync(nn.SyncBatchNorm):
    def forward(self, input):
        return super().forward(input).relu_()


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.Tanh()), reentrant

    def forward(self, input):
        return checkpoint(self.block, input, use_reentrant=self.reentrant)


def after_convolution():
    return nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False), nn.BatchNorm2d(CHANNELS), nn.Tanh())


@dataclass(frozen=True)
class Case:
    build: Callable = lambda: nn.BatchNorm2d(CHANNELS)
    reference: Callable | None = None  # where one device cannot run the same layer
    extent: tuple = (3, 2)
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format
    autocast: bool = False
    compiled: bool = False
    tolerance: float = 1e-5


CASES = {
    "1d": Case(partial(nn.BatchNorm1d, CHANNELS), extent=()),
    "1d sequence": Case(partial(nn.BatchNorm1d, CHANNELS), extent=(5,)),
    "2d": Case(),
    "3d": Case(partial(nn.BatchNorm3d, CHANNELS), extent=(2, 3, 2)),
    "cumulative average": Case(partial(nn.BatchNorm2d, CHANNELS, momentum=None)),
    "no affine": Case(partial(nn.BatchNorm2d, CHANNELS, affine=False)),
    "no bias": Case(partial(nn.BatchNorm2d, CHANNELS, bias=False)),
    "no running statistics": Case(partial(nn.BatchNorm2d, CHANNELS, track_running_stats=False)),
    "frozen statistics": Case(lambda: nn.BatchNorm2d(CHANNELS).eval()),
    "frozen parameters": Case(lambda: nn.BatchNorm2d(CHANNELS).requires_grad_(False)),
    "subclass": Case(partial(Activated, CHANNELS)),
    "torch's layer": Case(partial(nn.SyncBatchNorm, CHANNELS), partial(nn.BatchNorm2d, CHANNELS)),
    "subclass of torch's layer": Case(partial(ActivatedSync, CHANNELS), partial(Activated, CHANNELS)),
    "channels last": Case(layout=torch.channels_last),
    "channels last 3d": Case(partial(nn.BatchNorm3d, CHANNELS), extent=(2, 3, 2), layout=torch.channels_last_3d),
    "float64": Case(dtype=torch.float64, tolerance=1e-12),
    "float16": Case(dtype=torch.float16, tolerance=1e-2),
    "bfloat16": Case(dtype=torch.bfloat16, tolerance=6e-2),
    "autocast": Case(after_convolution, autocast=True, tolerance=6e-2),
    "compiled": Case(after_convolution, compiled=True),
    "checkpointed": Case(partial(Checkpointed, reentrant=False)),
    "checkpointed, reentrant": Case(partial(Checkpointed, reentrant=True)),
}
if "bias" not in inspect.signature(nn.BatchNorm2d).parameters:  # older torch
    del CASES["no bias"]


def built(build, device, dtype=torch.float32):
    model = build()
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return model.to(device, dtype)


def own_rows(shares):
    start = sum(shares[: dist.get_rank()])
    return slice(start, start + shares[dist.get_rank()])


def matches_one_device(case, device, patches):
    close = partial(assert_close, atol=case.tolerance, rtol=case.tolerance)
    model, reference = (built(build, device, case.dtype) for build in (case.build, case.reference or case.build))
    assert synchronize(model, patches) == 1
    forward = torch.compile(model, backend="eager") if case.compiled else model

    def step(function, batch, upstream):
        batch = batch.clone(memory_format=case.layout).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=case.autocast):
            output = function(batch)
        output.backward(upstream.to(output.dtype))
        return output, batch.grad

    for shares in SHARES[dist.get_world_size()]:
        batch, upstream = torch.randn(2, sum(shares), CHANNELS, *case.extent).to(device, case.dtype)
        batch, rows = batch * 2 + 1, own_rows(shares)
        output, grad = step(forward, batch[rows], upstream[rows])
        whole_output, whole_grad = step(reference, batch, upstream)
        close(output, whole_output[rows])
        close(grad, whole_grad[rows])
        assert output.is_contiguous(memory_format=case.layout)
        close(model.state_dict(), reference.state_dict())
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            if ours.requires_grad:
                dist.all_reduce(ours.grad)
                close(ours.grad, theirs.grad)
            ours.grad = theirs.grad = None


def synced(patches, device, build=nn.BatchNorm1d, **options):
    layer = build(CHANNELS, **options).to(device)
    synchronize(layer, patches)
    return layer


def watched(name, sent):
    """Record what this rank passes to a collective."""
    original = getattr(dist, name)

    def collective(*args, **kwargs):
        sent.append((name, args[-1].clone()))
        return original(*args, **kwargs)

    return mock.patch.object(dist, name, collective)


def ddp_averages_to_the_whole_batch_gradient(device, patches):
    model, reference = built(after_convolution, device), built(after_convolution, device)
    wrapped = DistributedDataParallel(model)
    synchronize(model, patches)
    for shares in SHARES[dist.get_world_size()]:
        batch = torch.randn(sum(shares), CHANNELS, 3, 2).to(device)
        model.zero_grad()
        reference.zero_grad()
        (wrapped(batch[own_rows(shares)]).square().sum() * len(shares) / len(batch)).backward()
        (reference(batch).square().sum() / len(batch)).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def large_mean_stays_accurate(device, patches):
    layer, shares = synced(patches, device, momentum=1.0), SHARES[dist.get_world_size()][1]
    batch = torch.randn(sum(shares), CHANNELS, 50).to(device) + 1e4
    output = layer(batch[own_rows(shares)])
    exact = nn.BatchNorm1d(CHANNELS, momentum=1.0).to(device, torch.float64)
    expected = exact(batch.double())[own_rows(shares)]
    assert_close(output.double(), expected, atol=5e-3, rtol=0)  # float32 values near 1e4 are 1e-3 apart
    assert_close(layer.running_var.double(), exact.running_var, atol=0, rtol=1e-6 if batch.is_cpu else 1e-3)


def lazy_layer_is_synchronized(device, patches):
    layer, shares = nn.LazyBatchNorm1d(device=device), SHARES[dist.get_world_size()][1]
    synchronize(layer, patches)
    for batch in torch.randn(2, sum(shares), CHANNELS).to(device):
        rows = own_rows(shares)
        assert_close(layer(batch[rows]), nn.BatchNorm1d(CHANNELS, device=device)(batch)[rows])


def second_derivative_matches(device, patches):
    layer, reference = synced(patches, device).double(), nn.BatchNorm1d(CHANNELS).to(device, torch.float64)

    def penalty_gradient(function, batch):
        batch = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(batch).sin().sum(), batch, create_graph=True)
        slope.square().sum().backward()
        return batch.grad

    for shares in SHARES[dist.get_world_size()]:
        batch, rows = torch.randn(sum(shares), CHANNELS).to(device, torch.float64), own_rows(shares)
        assert_close(penalty_gradient(layer, batch[rows]), penalty_gradient(reference, batch)[rows])
    dist.all_reduce(layer.weight.grad)
    assert_close(layer.weight.grad, reference.weight.grad)


def process_group_of_a_layer_is_honoured(device, patches):
    world, rank = dist.get_world_size(), dist.get_rank()
    members = [list(range(world - 1)), [world - 1]]
    group, _ = dist.new_subgroups_by_enumeration(members)
    peers, batch = members[rank == world - 1], torch.randn(world, 3, CHANNELS).to(device)
    expected = nn.BatchNorm1d(CHANNELS, device=device)(batch[peers].flatten(0, 1)).split(3)[peers.index(rank)]
    assert_close(synced(patches, device, nn.SyncBatchNorm, process_group=group)(batch[rank]), expected)


def only_the_guilty_rank_sends_a_bad_value(device, patches):
    for guilty in range(dist.get_world_size()):
        for bad, samples in [(torch.nan, 3), (torch.inf, 3), (-torch.inf, 1), (1e30, 3), (1e30, 1)]:
            batch, sent = torch.randn(samples, CHANNELS).to(device), []
            if dist.get_rank() == guilty:
                batch[0, 1] = bad
            with watched("all_gather", sent):
                synced(patches, device)(batch)
            assert [row.isfinite().all().item() for _, row in sent] == [dist.get_rank() != guilty]


def one_collective_each_way_and_none_in_eval(device, patches):
    layer, batch, sent = synced(patches, device, track_running_stats=False), torch.randn(3, CHANNELS).to(device), []
    synchronize(layer, patches)  # a second call adds nothing
    with watched("all_gather", sent), watched("all_reduce", sent):
        layer(batch).sum().backward()
        layer.eval()(batch).sum().backward()
    assert [name for name, _ in sent] == ["all_gather", "all_reduce"]


def no_value_is_read_on_the_host(device, patches):
    layer, batch = synced(patches, device), torch.randn(3, CHANNELS).to(device).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(batch).sum().backward()
    assert not {event.name for event in profile.events()} & {"aten::item", "aten::nonzero"}


def batch_without_a_variance_leaves_the_statistics(device, patches):
    layer = synced(patches, device)
    for samples in (0, int(dist.get_rank() == 0)):
        layer(torch.randn(samples, CHANNELS).to(device)).sum().backward()
        assert layer.weight.grad.isfinite().all()
        assert (layer.running_mean == 0).all() and (layer.running_var == 1).all()


def wrong_channel_count_is_refused(device, patches):
    with pytest.raises(ValueError, match=r"has 4 channels, but got an input of shape \(3, 1\)"):
        synced(patches, device)(torch.randn(3, 1).to(device))


def copies_are_plain(device, patches):
    layer, sent = synced(patches, device), []
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with watched("all_gather", sent):
            twin(torch.randn(3, CHANNELS).to(device))
        assert (twin.num_batches_tracked, layer.num_batches_tracked, sent) == (1, 0, [])
        assert unsynced_layers(twin) == [""]
    assert b"nanwatch" not in pickle.dumps(layer)


CHECKS = {name: partial(matches_one_device, case) for name, case in CASES.items()} | {
    check.__name__: check
    for check in (
        ddp_averages_to_the_whole_batch_gradient,
        large_mean_stays_accurate,
        lazy_layer_is_synchronized,
        second_derivative_matches,
        process_group_of_a_layer_is_honoured,
        only_the_guilty_rank_sends_a_bad_value,
        one_collective_each_way_and_none_in_eval,
        no_value_is_read_on_the_host,
        batch_without_a_variance_leaves_the_statistics,
        wrong_channel_count_is_refused,
        copies_are_plain,
    )
}


NOT_ON_THE_STAND_IN = [name for name in CHECKS if "copies" in name or "compil" in name]


def run_checks(kind, world, rank):
    """Each check's traceback or None, up to the first failure, after which the ranks are out of step."""
    device = device_of(kind, rank)
    own_gpu = kind == "cuda" and torch.cuda.device_count() >= world
    if kind == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("nccl" if own_gpu else "gloo")  # NCCL refuses ranks that share a GPU
    outcomes = {}
    for name, check in CHECKS.items():
        if kind == "standin" and name in NOT_ON_THE_STAND_IN:
            continue
        torch.manual_seed(0)
        try:
            with Patches() as patches:
                check(device, patches)
            dist.barrier()
        except (Exception, pytest.fail.Exception):
            return outcomes | {name: traceback.format_exc()}
        outcomes[name] = None
    return outcomes


@cache
def outcomes(kind, world):
    return run_ranks(partial(run_checks, kind, world), world)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [*DEVICES, "standin"])
def test_on_ranks(kind, world, name):
    if kind == "standin" and name in NOT_ON_THE_STAND_IN:
        pytest.skip("the stand-in's tensors cannot be copied or compiled")
    ranks = outcomes(kind, world)
    failures = [f"rank {rank}: {each[name]}" for rank, each in enumerate(ranks) if each.get(name)]
    assert not failures, "\n".join(failures)
    if any(name not in each for each in ranks):
        pytest.skip("an earlier check failed")


class Classifier(pl.LightningModule):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv2d(1, CHANNELS, 2, bias=False), norm(CHANNELS), nn.Flatten(), nn.Linear(16, 3))

    def training_step(self, batch, batch_idx):
        assert b"nanwatch" not in pickle.dumps(copy.deepcopy(self.net))
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def samples():
    generator = torch.Generator().manual_seed(1)
    return [(image, index % 3) for index, image in enumerate(torch.randn(36, 1, 3, 3, generator=generator))]


def trained_on_one_device():
    model = Classifier(Activated)
    optimizer = model.configure_optimizers()
    for batch in DataLoader(samples(), batch_size=12):
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        optimizer.step()
    return model.state_dict()


def fit_every_way(kind, world, rank):
    torch.backends.cudnn.allow_tf32 = False
    expected, alone = trained_on_one_device(), lightning_nanwatch.SyncBatchNorm
    for norm, callback, flag in [
        (Activated, alone(), False),
        (Activated, alone(), True),
        (ActivatedSync, alone(), False),
        (Activated, lightning_nanwatch.NanWatch(sync_batchnorm=True), True),
    ]:
        model = Classifier(norm)
        layer = model.net[1]
        trainer = pl.Trainer(
            accelerator=kind,
            devices=world,
            strategy="ddp",
            sync_batchnorm=flag,
            callbacks=[callback],
            max_epochs=1,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, DataLoader(samples()[rank::world], batch_size=12 // world))
        assert_close(model.cpu().state_dict(), expected, atol=1e-5, rtol=1e-5)
        assert model.net[1] is layer and type(layer) is norm and "forward" not in vars(layer)
        assert (trainer.strategy._layer_sync is not None) == flag
        assert "configure_ddp" not in vars(trainer.strategy)
        trainer.save_checkpoint("last.ckpt")
        assert_close(torch.load("last.ckpt")["state_dict"], expected, atol=1e-5, rtol=1e-5)
        trainer.strategy.barrier()


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("kind", DEVICES)
def test_fit_matches_one_device_and_leaves_a_plain_model(kind, world):
    if kind == "cuda" and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    run_ranks(partial(fit_every_way, kind, world), world)


def mixed_model():
    return nn.ModuleDict(
        {
            "block": nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(2)),
            "frozen": nn.BatchNorm2d(2).eval(),
            "untracked": nn.BatchNorm3d(2, track_running_stats=False),
            "torch": nn.SyncBatchNorm(2),
            "instance": nn.InstanceNorm1d(2, track_running_stats=True),
        }
    )


def test_unsynced_layers_follow_the_patches():
    model = mixed_model()
    with Patches() as patches:
        assert synchronize(model, patches) == 4
        assert unsynced_layers(model) == []
    assert unsynced_layers(model) == ["block.0", "untracked"]


def test_running_statistics_name_their_layers():
    layers = ["block.0", "frozen", "torch", "instance"]
    expected = {f"{layer}.running_{moment}": layer for layer in layers for moment in ("mean", "var")}
    assert running_statistics(mixed_model()) == expected
    assert running_statistics(nn.BatchNorm1d(2)) == {"running_mean": "", "running_var": ""}


def test_torchs_sync_layer_is_as_before_afterwards_and_a_copy_made_meanwhile_can_be_pickled():
    forward = nn.SyncBatchNorm.forward
    layer = nn.SyncBatchNorm(2)
    with Patches() as patches:
        synchronize(layer, patches)
        twin = copy.deepcopy(layer)
    assert nn.SyncBatchNorm.forward is forward
    assert "forward" not in vars(layer)
    assert pickle.loads(pickle.dumps(twin)).eval()(torch.ones(3, 2)).shape == (3, 2)
