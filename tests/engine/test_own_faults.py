"""When things around the pack go wrong: no hang, the user's error stays visible, and nothing is left behind."""

import copy
import os
import pickle
import random
import resource
import signal
import threading

import pytest
import torch
from torch import nn

from lightning_nanwatch import NanWatch
from lightning_nanwatch.records.internal_errors import STRICT
from lightning_nanwatch.reporting import reporter
from tests.support.faults import corrupt
from tests.support.models import (
    INF,
    NAN,
    Net,
    Validated,
    alarms,
    batches,
    finite,
    fit,
    hooks,
    loader,
    make_trainer,
    samples,
    spoiled,
    the_alarm,
)
from tests.support.ranks import ROOT, launch, run_python, run_ranks
from tests.support.setups import Kinked


@pytest.mark.parametrize("trouble", ["unwritable", "full"])
def test_a_bad_log_disk_costs_only_warnings(tmp_path, trouble):
    def job(rank):
        if trouble == "full":  # no file may grow; what is printed goes to a pipe
            del os.environ[STRICT]  # torch.save calls a full disk a RuntimeError
            read, write = os.pipe()
            os.dup2(write, 2)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        folder = tmp_path if trouble == "full" else "/proc/nowhere"
        own = spoiled(rank, 1)
        own[4][0][0, 0] = NAN
        outcome = fit(folder, Net(), own, [NanWatch("skip", max_consecutive_skips=1)], logger=False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return outcome, os.read(read, 1 << 16).decode() if trouble == "full" and rank == 0 else ""

    exits = launch(job)
    assert all(each.value[0].error.step == 4 and finite(each.value[0].state) for each in exits), exits
    printed = exits[0].output + exits[0].value[1]
    assert "could not write" in printed
    assert "Step skipped." in printed
    assert "Training stopped." in printed


def fail():
    raise KeyError("the user's own")


@pytest.mark.parametrize(
    ("guilty", "hook", "deed", "shows"),
    [
        (1, "on_train_batch_start", fail, "the user's own"),
        (0, "on_validation_epoch_end", fail, "the user's own"),
        (1, "on_validation_epoch_end", fail, "the user's own"),
        (0, "on_train_batch_start", lambda: os.kill(os.getpid(), signal.SIGINT), "SystemExit"),
        (0, "on_train_batch_start", lambda: os.kill(os.getpid(), signal.SIGTERM), ""),  # Lightning picks the error
        (1, "on_validation_epoch_end", lambda: os.kill(os.getpid(), signal.SIGKILL), None),
    ],
)
@pytest.mark.slow
def test_one_rank_ending_hangs_no_other_and_keeps_earlier_incidents(tmp_path, guilty, hook, deed, shows):
    def job(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trouble = hooks(**{hook: lambda trainer, *_: deed() if rank == guilty and trainer.global_step >= 4 else None})
        trainer = make_trainer(tmp_path, [NanWatch("skip"), trouble], max_epochs=2, use_distributed_sampler=False)
        trainer.fit(Validated(), loader(spoiled(rank, 1)), loader(batches(rank)))

    exits = launch(job, timeout=20)
    assert all(each.code != 0 for each in exits)
    assert shows is None or shows in exits[guilty].error.splitlines()[-1]
    assert [each.kind for each in alarms(tmp_path)] == ["nonfinite"] + ["hang"] * (shows is None) + ["exception"] * (
        deed is fail
    )


@pytest.mark.slow
def test_a_fault_at_every_step_stays_within_the_limits(tmp_path):
    def job(rank):
        reporter.MAX_LINES = 30
        watch = NanWatch("skip", max_consecutive_skips=999, max_skip_share=1.0)
        return fit(tmp_path, Net(), spoiled(rank, 1, 0, count=1), [watch], max_epochs=60).steps

    exits = launch(job)
    incidents = alarms(tmp_path)
    assert (exits[0].value, len(incidents), sum(each.count for each in incidents)) == (60, 31, 60)
    assert len(list(tmp_path.rglob("bundle.pt"))) == 3
    assert len(exits[0].output.splitlines()) < 60


class Holder:
    def __init__(self, x, y, inner=None):
        self.x, self.y, self.inner = x, y, inner


@pytest.mark.parametrize("shape", ["cyclic", "deep"])
def test_an_unreadable_batch_draws_one_warning(tmp_path, shape):
    def job(rank):
        data = [Holder(*batch) for batch in spoiled(rank, 1)]
        for batch in data:
            for _ in range(2000 * (shape == "deep")):
                batch.inner = [batch.inner]
            batch.inner = batch.inner or [batch, batch]
        model = Net(lambda self, batch, _: self.loss((batch.x, batch.y)))
        return fit(tmp_path, model, data, [NanWatch("skip")]).steps

    exits = launch(job)
    assert [each.value for each in exits] == [6, 6], exits
    assert sum(each.output.count("NanWatch warning") for each in exits) == 1
    assert the_alarm(tmp_path).ranks == [1]


@pytest.mark.parametrize("policy", ["raise", "rollback"])
def test_nothing_outlives_the_run_and_the_model_can_be_copied(tmp_path, policy):
    def job(rank):
        def footprint():
            files = [os.readlink(fd) for fd in os.scandir("/proc/self/fd") if os.path.isfile(fd)]
            files = [each for each in files if not each.endswith(".ttf")]  # matplotlib caches its fonts.
            methods = {name: id(each) for name, each in vars(torch.distributed.ProcessGroup).items()}
            layers = [
                sorted(k for k, v in vars(m).items() if callable(v) or ("hook" in k and v)) for m in model.modules()
            ]
            tensors = [bool(p._backward_hooks or p._post_accumulate_grad_hooks) for p in model.parameters()]
            return sorted(files), threading.active_count(), methods, layers[1:], tensors

        def duplicate(trainer, module, *_):
            assert b"nanwatch" not in pickle.dumps(module)
            copy.deepcopy(module)(samples(4)[0])

        model = Kinked()
        before = footprint()
        watch = NanWatch(policy, sync_batchnorm=True, watch_layers=True)
        fit(tmp_path, model, spoiled(rank, 1), [watch, hooks(on_train_batch_end=duplicate)], logger=False)
        assert footprint()[-2:] == before[-2:]
        torch.distributed.destroy_process_group()  # The ranks are watched until then.
        assert footprint() == before
        trainer = model.trainer
        for owner in (trainer, trainer.strategy, trainer.precision_plugin, trainer.fit_loop.epoch_loop):
            assert not [name for name, each in vars(owner).items() if "nanwatch" in type(each).__module__]
        duplicate(trainer, model)
        pickle.dumps(watch)

    run_ranks(job)


@pytest.mark.slow
def test_a_script_that_ends_in_a_collective_exits_cleanly(tmp_path):
    done = run_python(ROOT / "tests/support/ends_in_a_collective.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "terminate called" not in done.stderr


@pytest.mark.soak
def test_soak(tmp_path):
    """5,000 steps on 3 ranks, with 50 faults of mixed kinds."""
    chance = random.Random(0)
    kinds = ["nan", "inf", "huge", "root", "transient", "weights"]
    faults = {step: (chance.choice(kinds), chance.randrange(3)) for step in chance.sample(range(20, 4990, 3), 50)}

    def job(rank):
        def train(faulty, watch):
            own, fired = batches(rank, 5000, 16), set()
            mine = {step: kind for step, (kind, guilty) in faults.items() if guilty == rank and faulty}
            for step, kind in mine.items():
                if kind in ("nan", "inf", "huge"):
                    own[step][0][3, 2] = {"nan": NAN, "inf": INF, "huge": 1e22}[kind]
                own[step][0][3] *= kind != "root"

            def glitch(model):
                step = model.global_step
                return mine.get(step) == "transient" and step not in fired and not fired.add(step)

            def tamper(trainer, module, batch, batch_idx):
                if mine.get(batch_idx) == "weights":
                    module.head.bias.data[0] = NAN

            def settle(trainer, module, batch, batch_idx):
                trainer.optimizers[0].param_groups[0]["lr"] = 1e-2 * (1 - batch_idx / 5000)

            model = corrupt(Kinked(norm=nn.BatchNorm1d), "body.2", rank, glitch)
            callbacks = [*watch, hooks(on_train_batch_start=tamper), hooks(on_train_batch_start=settle)]
            assert fit(tmp_path, model, own, callbacks, logger=False).steps == 5000
            x, y = samples(4000, 777777)
            return (model.eval()(x).argmax(1) == y).float().mean().item()

        return train(False, []), train(True, [NanWatch("rollback", snapshot_every_n_steps=20)])

    clean, watched = run_ranks(job, 3, timeout=280)[0]
    assert [(each.kind, each.step, each.ranks) for each in alarms(tmp_path)] == [
        ("nonfinite", step, [rank]) for step, (_, rank) in sorted(faults.items())
    ]
    assert clean > 0.95
    assert abs(clean - watched) < 0.01
