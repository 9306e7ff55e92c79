"""The layer at which a divergence began, on real ranks, with every step run once."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch import DivergenceMonitor, NanWatch, guard, replay_bundle
from lightning_nanwatch.doctor import device_probes
from tests.support.models import Net, alarms, batches, curve, events, fit, hooks, same, the_alarm
from tests.support.ranks import run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.linear(x.tanh())


class Deep(Net):
    def __init__(self, **options):
        super().__init__(norm=nn.Identity, **options)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.calls = 0

    def forward(self, x):
        return self.head(self.blocks(self.body(x)))

    def loss(self, batch):
        self.calls += 1
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.2)

    def configure_optimizers(self):
        return (self.custom_optimizer or (lambda p: torch.optim.Adam(p, 2e-3)))(self.parameters())


def drift(model, since=40):
    """One layer's output grows from this step on."""
    factor = torch.ones(())
    model.blocks[2].linear.register_forward_hook(lambda _, __, output: output * factor)
    return hooks(on_train_batch_start=lambda t, *_: factor.fill_(min(1.3 ** max(t.global_step - since, 0), 30)) is None)


def test_a_drifting_layer_is_named_charted_and_replayed_and_the_run_is_unchanged(tmp_path):
    def job(rank):
        outcomes = []
        for name, watch in [("bare", []), ("watched", [NanWatch()])]:
            model = Deep(dropout=0.1)
            fault = [drift(model)] if rank else []
            outcomes.append(fit(tmp_path / name, model, batches(rank, 70, 32), [*watch, *fault], log_every_n_steps=10))
            assert model.calls == 70
        return outcomes

    for bare, watched in run_ranks(job):
        assert same(bare.state, watched.state) and torch.equal(bare.random, watched.random)
    folder = tmp_path / "watched"
    (alarm,) = (each for each in alarms(folder) if each.kind == "rank_outlier")
    assert (alarm.ranks, alarm.module) == ([1], "blocks.2.linear")
    assert 38 <= alarm.onset <= 45 < alarm.step
    assert "passes a short test" in alarm.details["Tested"]
    own, peer = (curve(folder, f"rank_{rank}", "nanwatch_lead_up/output/blocks.2.linear") for rank in (1, 0))
    assert own[alarm.step] > 3 * peer[alarm.step] and own[32] < 1.5 * peer[32]
    assert events(folder, "all_ranks").Images("nanwatch/layer_heat_map/rank_1")

    def replay(_):
        model, runs = Deep(dropout=0.1), []
        bundle = folder / "nanwatch" / alarm.bundle
        reports = [replay_bundle(bundle, model), replay_bundle(bundle, model, ["cpu", "cpu"])]
        model.register_forward_pre_hook(lambda *_: runs.append(1))
        model.blocks[2].linear.register_forward_hook(lambda _, __, output: output * (1.5 if len(runs) == 2 else 1.0))
        return [*reports, replay_bundle(bundle, model, ["cpu", "cpu", "cpu:0"])]

    ((alone, alike, apart),) = run_ranks(replay, 1)
    assert (alone.outcome, alike.outcome, apart.outcome) == ("not reproduced here", "not reproduced here", "reproduced")
    assert "agree" in alike.message and apart.module == "blocks.2.linear"
    assert "mul" in apart.message and "the odd one out is cpu\n" in apart.message


def hot(parameters):
    """The rate of ``blocks.1`` doubles at each step from step 30 on."""
    parameters = list(parameters)
    optimizer = torch.optim.Adam([{"params": parameters[:6] + parameters[8:]}, {"params": parameters[6:8]}], 1e-3)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda step: 2 ** min(max(step - 30, 0), 20)])
    return [optimizer], [{"scheduler": rates, "interval": "step"}]


@pytest.mark.parametrize("action", ["warn", pytest.param("raise", marks=pytest.mark.slow)])
def test_the_layer_with_too_high_a_rate_is_named_and_no_data_is_blamed(tmp_path, action):
    run_ranks(lambda rank: fit(tmp_path, Deep(optimizer=hot), batches(rank, 70, 32), [NanWatch(on_spike=action)]))
    found = alarms(tmp_path)
    assert [each.step for each in found] == sorted(each.step for each in found)
    assert not any(each.samples or each.cause == "data" for each in found)
    first = next(each for each in found if each.module)
    assert (first.kind, first.module) == ("loss_spike", "blocks.1.linear") and 30 < first.onset <= first.step


def test_each_rank_has_its_layers_its_rate_and_its_memory_and_other_loggers_get_a_few(tmp_path):
    def job(rank):
        own, twin = batches(rank, 6), Deep()
        logger = CSVLogger(tmp_path, name="", version="")
        fit(tmp_path, Deep(optimizer=lambda p: torch.optim.SGD(p, 1e-9)), own, logger=logger, log_every_n_steps=3)
        gradients = torch.autograd.grad(twin.loss(own[5]), twin.blocks[2].parameters())
        return torch.nn.utils.get_total_norm(gradients).item()

    for rank, norm in enumerate(run_ranks(job)):
        run = f"nanwatch/rank_{rank}"
        assert curve(tmp_path, run, "nanwatch_layers/grad_norm/blocks.2.linear")[5] == pytest.approx(norm, rel=1e-4)
        assert curve(tmp_path, run, "nanwatch/learning_rate") == pytest.approx({2: 1e-9, 5: 1e-9})
        assert min(curve(tmp_path, run, "nanwatch/memory").values()) > 10
        assert "loss" in min(events(tmp_path, run).Tags()["scalars"])
        keys = [key for key in (tmp_path / "metrics.csv").read_text().split()[0].split(",") if key.endswith(str(rank))]
        assert sum("layers" in key for key in keys) == 4 and f"nanwatch/memory/rank_{rank}" in keys


def test_a_float16_overflow_shows_the_layer_that_grew_and_how_close_it_came(tmp_path):
    def job(rank):
        model = Deep(optimizer=lambda p: torch.optim.SGD(p, 0.0))
        model.head = nn.Sequential(nn.LayerNorm(16), model.head)
        grow = hooks(on_train_batch_start=lambda *_: model.blocks[1].linear.weight.data.mul_(1.15) is None)
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
        fit(tmp_path, model, batches(rank, 120), [NanWatch(), grow], plugins=[precision])

    run_ranks(job, 1)
    alarm = alarms(tmp_path)[-1]
    assert alarm.kind == "nonfinite" and alarm.onset < alarm.step
    assert "output of blocks.1.linear" in alarm.details["Before"] and "65,504" in alarm.details["Float16"]


@pytest.mark.parametrize("watch", [NanWatch, DivergenceMonitor])
def test_a_resumed_run_knows_the_losses_before_it(tmp_path, watch):
    def run(folder, scale, epochs, ckpt_path=None):
        model = Deep(loss=lambda self, batch, _: self.loss(batch) * scale)
        save = hooks(on_train_end=lambda trainer, _: trainer.save_checkpoint(tmp_path / "last.ckpt"))
        fit(
            tmp_path / folder,
            model,
            batches(0, 30),
            [watch(on_spike="raise"), save],
            None,
            ckpt_path,
            max_epochs=epochs,
        )

    run("first", 0.01, 1)
    json.dumps(torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"], allow_nan=True)
    run("healthy", 0.01, 2, tmp_path / "last.ckpt")
    run("spike", 1.0, 3, tmp_path / "last.ckpt")
    assert alarms(tmp_path / "healthy") == [] and the_alarm(tmp_path / "spike").step == 60


def test_a_look_leaves_nothing_on_the_model_or_on_torch(tmp_path):
    def job(_):
        original, wrapped = nn.Module._call_impl, []

        def loss(self, batch, _):
            wrapped.append(nn.Module._call_impl is not original)
            assert vars(self.head).keys() == vars(nn.Linear(1, 1)).keys()
            return self.loss(batch) * 0

        fit(tmp_path, Deep(loss=loss), batches(0, 40))
        return wrapped, nn.Module._call_impl is original

    ((wrapped, is_restored),) = run_ranks(job, 1)
    assert is_restored and [step for step, each in enumerate(wrapped) if each] == [1, 2, 4, 8, 16, 32]


@pytest.mark.slow
@pytest.mark.parametrize("first_compiled", [0, 4])
def test_nothing_recompiles_and_the_gradients_name_the_layer(tmp_path, first_compiled):
    def job(rank):
        graphs, model = [], Deep()
        fault = [drift(model)] if rank else []
        compiled = torch.compile(model.blocks, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        model.forward = lambda x: model.head(
            (compiled if model.calls > first_compiled else model.blocks)(model.body(x))
        )
        fit(tmp_path, model, batches(rank, 70, 32), [NanWatch(), *fault])
        return len(graphs)

    assert run_ranks(job) == [1, 1]
    (alarm,) = (each for each in alarms(tmp_path) if each.kind == "rank_outlier")
    assert (alarm.ranks, alarm.module) == ([1], "blocks.2.linear") and "gradient of" in alarm.details["Layer"]


@pytest.mark.slow
def test_under_fsdp2_the_gradients_name_the_layer(tmp_path):
    class Sharded(Deep):
        def configure_model(self):
            for unit in (*self.blocks, self.head, self.body):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def job(rank):
        model = Sharded()
        fault = [drift(model)] if rank else []
        fit(tmp_path, model, batches(rank, 70, 32), [NanWatch(), *fault], strategy=ModelParallelStrategy(2, 1))

    run_ranks(job)
    (alarm,) = (each for each in alarms(tmp_path) if each.kind == "rank_outlier")
    assert (alarm.ranks, alarm.module) == ([1], "blocks.2.linear")


@pytest.mark.slow
def test_in_a_loop_of_ones_own_with_a_device_that_fails_its_test(tmp_path):
    def job(rank):
        torch.distributed.init_process_group("gloo")
        model, step, test = Deep(), 0, device_probes.short_test
        model.blocks[2].linear.register_forward_hook(lambda _, __, output: output * (20 if rank and step > 30 else 1))
        wrapped, optimizer = DistributedDataParallel(model), model.configure_optimizers()
        with guard(wrapped, optimizer, dirpath=tmp_path):
            device_probes.short_test = lambda device: [
                replace(each, failures=each.runs, error=100.0) for each in test(device)
            ]
            for step, (x, y) in enumerate(batches(rank, 50, 32)):  # noqa: B007
                optimizer.zero_grad()
                F.cross_entropy(wrapped(x), y, label_smoothing=0.2).backward()
                optimizer.step()

    run_ranks(job)
    (alarm,) = (each for each in alarms(tmp_path) if each.kind == "rank_outlier")
    assert (alarm.ranks, alarm.module, alarm.cause) == ([1], "blocks.2.linear", "device")
