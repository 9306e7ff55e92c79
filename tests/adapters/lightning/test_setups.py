"""In every set-up: a healthy run is bit-identical and quiet, a fault names its rank, and a skip leaves state clean."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch
from tests.support.faults import corrupt, zeroed
from tests.support.marks import IS_OLD_TORCH
from tests.support.models import (
    NAN,
    Net,
    Validated,
    alarms,
    batches,
    dataset,
    finite,
    fit,
    loader,
    make_trainer,
    same,
    samples,
    spoiled,
    state_of,
    the_alarm,
)
from tests.support.ranks import ROOT, free_port, launch, run_python, run_ranks
from tests.support.setups import HEALTHY_ONLY, SCALED, SETUPS, Kinked, TensorParallel, run_setup, three_promises


@pytest.mark.parametrize("name", [*SETUPS, *SCALED])
def test_setup(tmp_path, name):
    def job(rank):
        faulty = spoiled(rank, 1) if name in SCALED else zeroed(rank)
        # An average also counts the skipped step's unchanged weights.
        three_promises(tmp_path, (SETUPS | SCALED)[name], batches(rank), faulty, exact=name != "weight_averaging")

    exits = launch(job)
    assert [each.code for each in exits] == [0, 0], exits[0].error or exits[1].error
    assert ("NanWatch is reduced" in exits[0].output) == (name == "fsdp2")
    assert not alarms(tmp_path / "healthy")
    incident = the_alarm(tmp_path / "faulty")
    assert (incident.ranks, incident.batch_idx, incident.action) == ([1], 3, "skip")
    if name != "fsdp2" or not IS_OLD_TORCH:
        assert incident.cause == ("data" if name in SCALED else "computation")


@pytest.mark.parametrize("name", HEALTHY_ONLY)
def test_setups_that_choose_their_own_batches(tmp_path, name):
    def job(rank):
        bare, watched = (run_setup(HEALTHY_ONLY[name], tmp_path / "ok", batches(rank), w) for w in ([], [NanWatch()]))
        faulty = run_setup(HEALTHY_ONLY[name], tmp_path / "faulty", spoiled(rank, 1, 1), [NanWatch("skip")])
        return same(bare.state, watched.state) and finite(faulty.state)

    (tmp_path / "ok").mkdir()  # A healthy run with no logger makes no folder.
    assert all(run_ranks(job))
    assert not alarms(tmp_path / "ok")
    assert {(each.kind, *each.ranks) for each in alarms(tmp_path / "faulty")} == {("nonfinite", 1)}


def test_tensor_parallel_ranks_share_data_by_design(tmp_path):
    def job(rank):
        def setup(fault=False):
            model = corrupt(TensorParallel(), "body.2", 1, lambda m: fault and m.global_step == 3)
            return model, {"strategy": ModelParallelStrategy(1, 2)}

        three_promises(tmp_path, setup, batches(0), spoiled(0, 0))
        return run_setup(lambda: setup(fault=True), tmp_path / "one", batches(0), [NanWatch("skip")]).state

    assert all(map(finite, run_ranks(job)))
    assert not alarms(tmp_path / "healthy")
    assert (the_alarm(tmp_path / "faulty").ranks, the_alarm(tmp_path / "one").ranks) == ([0, 1], [1])


def test_two_nodes_with_separate_log_folders(tmp_path):
    run_ranks(
        lambda r: three_promises(tmp_path / str(r), lambda: (Kinked(), {"num_nodes": 2}), batches(r), zeroed(r)),
        nodes=2,
    )
    assert (the_alarm(tmp_path / "0").ranks, the_alarm(tmp_path / "0").bundle) == ([1], "step_3")
    assert (tmp_path / "0" / "faulty" / "rank_1").is_dir()
    assert not [path for path in (tmp_path / "1").rglob("*") if path.is_file()]


def test_the_standalone_import_path(tmp_path):
    def job(rank):
        import pytorch_lightning as pl

        class Standalone(pl.LightningModule):
            def __init__(self):
                super().__init__()
                net = Net()
                self.body, self.head = net.body, net.head

            def forward(self, x):
                return self.head(self.body(x))

            def training_step(self, batch, batch_idx):
                return Kinked.loss(self, batch)

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        options = {"trainer_class": pl.Trainer, "logger": False}
        three_promises(tmp_path, lambda: (Standalone(), dict(options)), batches(rank), zeroed(rank))

    assert the_alarm(tmp_path, job).samples == [{"rank": 1, "position": 5, "index": None, "id": None}]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_notebook", "torchrun"])
@pytest.mark.slow
def test_real_launchers(tmp_path, strategy):
    """One launch each: a healthy run is compared within it only where the ranks outlive ``fit``."""
    script = [str(ROOT / "tests/support/launched.py"), str(tmp_path), strategy.replace("torchrun", "ddp")]
    if strategy == "torchrun":
        script = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", *script]
    done = run_python(*script, timeout=200)
    assert done.returncode != 0
    assert "NanWatchError" in done.stderr
    assert [(each.ranks, each.step, each.action) for each in alarms(tmp_path)] == [([1], 3, "skip"), ([1], 4, "raise")]

    def bare(rank):
        return fit(tmp_path / "bare", Kinked(), batches(rank)[:3], []).state

    stopped = torch.load(tmp_path / "nanwatch" / alarms(tmp_path)[1].checkpoint, weights_only=True)["state_dict"]
    expected = run_ranks(bare)[0]
    assert same(stopped, {name: expected[name] for name in stopped})


def test_several_loaders(tmp_path):
    def loss(self, batch, _):
        return self.loss(batch["a"]) + self.loss(batch["b"])

    def job(rank):
        states = []
        for name, watch in [("bare", []), ("healthy", [NanWatch()]), ("faulty", [NanWatch("skip")])]:
            x, y = samples(96, 1)
            x[40, 0] = NAN if name == "faulty" else 0
            loaders = {"a": DataLoader(dataset(48), 4, True), "b": DataLoader(TensorDataset(x, y), 6, True)}
            model, val = Validated(loss), [DataLoader(dataset(16, 2), 4), DataLoader(dataset(24, 3), 4)]
            trainer = make_trainer(tmp_path / name, watch)
            trainer.fit(model, CombinedLoader(loaders, "max_size_cycle"), val)
            states.append(state_of(model, trainer))
        return same(states[0], states[1]) and finite(states[2])

    assert all(run_ranks(job))
    incident = the_alarm(tmp_path)
    assert (incident.path, [each["index"] for each in incident.samples]) == ("batch['b'][0]", [40])
    assert "passes without that sample" in incident.details["Tested"]


def test_every_entry_point_and_fit_twice_with_one_callback(tmp_path):
    def job(rank):
        found = []
        for watch in ([], [NanWatch("skip")]):
            model, data = Validated(), loader(batches(rank))
            trainer = make_trainer(tmp_path, watch, use_distributed_sampler=False)
            results = [trainer.validate(model, data, verbose=False), trainer.test(model, data, verbose=False)]
            results.append(trainer.predict(model, data)[0].tolist())
            trainer.fit(model, data, data)
            trainer.fit_loop.max_epochs = 2
            own = spoiled(rank, 1)
            trainer.fit(model, loader(own if watch else own[:3] + own[4:]), data)
            found.append((results, state_of(model, trainer)))
        return found[0][0] == found[1][0] and same(found[0][1], found[1][1])

    assert all(run_ranks(job))
    assert (the_alarm(tmp_path).ranks, the_alarm(tmp_path).step) == ([1], 9)


def test_the_tuner_may_diverge_on_purpose(tmp_path):
    def job(rank):
        states = []
        for watch in ([], [NanWatch()]):
            model = Net(optimizer=lambda p: torch.optim.SGD(p, 0.1))
            model.lr, trainer = 0.1, make_trainer(tmp_path, watch, use_distributed_sampler=False)
            search = {"max_lr": 1e30, "num_training": 20, "early_stop_threshold": None, "update_attr": False}
            Tuner(trainer).lr_find(model, loader(batches(rank)), **search)
            trainer.fit(model, loader(batches(rank)))
            states.append(state_of(model, trainer))
        return same(*states)

    assert all(run_ranks(job))
    assert not alarms(tmp_path)


def test_compiling_the_whole_module_gains_no_graph_break(tmp_path):
    def job(rank):
        counts = []
        for watch in ([], [NanWatch("skip")]):
            torch._dynamo.reset()
            torch._dynamo.utils.counters.clear()
            fit(tmp_path, torch.compile(Kinked(), backend="eager"), zeroed(rank) if watch else batches(rank), watch)
            counters = torch._dynamo.utils.counters
            counts.append((sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]))
        return counts

    assert all(bare == watched and bare[1] > 0 for bare, watched in run_ranks(job))
    assert the_alarm(tmp_path).ranks == [1]
