"""What a GPU would feel, by counting; what is kept in memory; and many ranks."""

import gc
import sys
from collections import Counter
from statistics import median

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.scale import simulate
from lightning_nanwatch import NanWatch
from tests.support.models import Net, alarms, batches, curve, events, fit, hooks, same, spoiled, the_alarm
from tests.support.ranks import run_ranks


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts["collectives" if func.namespace == "c10d" else "ops"] += 1
        self.counts["syncs"] += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))

    def profile(self, frame, event, function):
        on_tensor = isinstance(getattr(function, "__self__", None), torch.Tensor)
        self.counts["syncs"] += event == "c_call" and on_tensor and function.__name__ in ("tolist", "cpu")

    def start(self):
        self.counts = Counter()
        self.__enter__()
        sys.setprofile(self.profile)

    def stop(self):
        sys.setprofile(None)
        self.__exit__(None, None, None)


def deepened(model, layers):
    model.body.extend(layer for _ in range(layers) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16)))
    return model


def counts_by_batch(folder, rank, layers, watch):
    """What each of batches 20 to 23 does, from the end of the batch before it. Every second one is a step."""
    model, mode, found = deepened(Net(optimizer=lambda p: torch.optim.SGD(p, 0.01)), layers), Counting(), []

    def batch_end(trainer, module, outputs, batch, batch_idx):
        if 20 <= batch_idx <= 23:
            mode.stop()
            found.append(mode.counts)
        if 19 <= batch_idx < 23:
            mode.start()

    fit(folder, model, batches(rank, 26), [*watch, hooks(on_train_batch_end=batch_end)], accumulate_grad_batches=2)
    return found


def test_a_step_adds_one_collective_one_sync_and_a_fixed_number_of_ops(tmp_path):
    def job(rank):
        def added(layers):
            bare, watched = (counts_by_batch(tmp_path, rank, layers, watch) for watch in ([], [NanWatch()]))
            return [{key: w[key] - b[key] for key in w} for b, w in zip(bare, watched, strict=True)]

        return added(1), added(20)

    for shallow, deep in run_ranks(job):
        assert [(each["collectives"], each["syncs"]) for each in shallow] == [(0, 0), (1, 1)] * 2
        assert shallow == deep


def test_a_healthy_step_runs_none_of_our_python_for_each_parameter(tmp_path):
    def job(rank):
        def lines(count):
            model, seen = Net(lambda self, batch, _: self.loss(batch) + sum(self.spare).sum() * 0), []
            model.spare = nn.ParameterList(torch.zeros(3) for _ in range(count))

            def trace(frame, event, _):
                if frame.f_globals.get("__name__", "").startswith("lightning_nanwatch.capture"):
                    seen.append(event)
                    return trace

            tracer = hooks(on_train_batch_start=lambda t, *_: sys.settrace(trace if t.global_step == 14 else None))
            fit(tmp_path, model, batches(rank, 16), [NanWatch(), tracer])
            return len(seen)

        return lines(10), lines(200)

    assert all(0 < few == many for few, many in run_ranks(job))


def test_the_syncs_at_an_epochs_end_do_not_grow_with_the_model(tmp_path):
    def job(rank):
        def syncs(layers):
            model, mode = deepened(Net(optimizer=torch.optim.Adam), layers), Counting()

            def batch_end(trainer, module, outputs, batch, batch_idx):
                if trainer.is_last_batch:
                    mode.start()

            counter = hooks(on_train_batch_end=batch_end, on_train_end=lambda *_: mode.stop())
            fit(tmp_path, model, batches(rank), [NanWatch(), counter])
            return mode.counts["syncs"]

        return syncs(1), syncs(20)

    for shallow, deep in run_ranks(job):
        assert 0 < shallow == deep


@pytest.mark.parametrize(("policy", "copies"), [("skip", 0), ("rollback", 1)])
@pytest.mark.slow
def test_no_copy_of_the_weights_unless_rollback_is_on_and_no_growth(tmp_path, policy, copies):
    def job(rank):
        found = []

        def census(trainer, module, outputs, batch, batch_idx):
            if batch_idx in (150, 450):
                gc.collect()
                everything = gc.get_objects()
                large = {t.data_ptr() for t in everything if isinstance(t, torch.Tensor) and t.numel() == 12_345 * 3}
                found.append((len(large - {module.spare.data_ptr()}), len(everything)))

        model = Net(lambda self, b, _: self.loss(b) + self.spare.mean() * 0, lambda p: torch.optim.SGD(p, 0.01))
        model.spare = nn.Parameter(torch.zeros(12_345, 3))
        callbacks = [NanWatch(policy), hooks(on_train_batch_end=census)]
        fit(tmp_path, model, batches(rank, 460), callbacks)
        return found

    for (early_large, early_objects), (late_large, late_objects) in run_ranks(job):
        assert early_large == late_large == 1 + copies  # the gradient itself
        assert late_objects - early_objects < 100


def test_eight_real_ranks(tmp_path):
    def job(rank):
        own = spoiled(rank, 5)
        return same(
            fit(tmp_path, Net(), own, [NanWatch("skip")]).state, fit(tmp_path / "b", Net(), own[:3] + own[4:], []).state
        )

    assert all(run_ranks(job, 8, timeout=200))
    assert the_alarm(tmp_path).ranks == [5]
    assert len(list(tmp_path.glob("rank_*"))) == 8
    assert events(tmp_path, "all_ranks").Images("nanwatch/heat_map")[-1].width == 900


@pytest.mark.parametrize("world", [64, 1024])
@pytest.mark.slow
def test_many_ranks_get_a_band_and_the_run_of_the_bad_one(tmp_path, world):
    ((seconds, size),) = run_ranks(lambda _: simulate(world, str(tmp_path), steps=160, bad_rank=41), 1)
    assert [(each.kind, each.ranks) for each in alarms(tmp_path)] == [("rank_outlier", [41])]
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {
        *("nanwatch", "all_ranks", "band_min", "band_median", "band_max", "rank_41")
    }
    own, middle = (curve(tmp_path, run, "nanwatch/train_loss") for run in ("rank_41", "band_median"))
    assert own[79] < 2 * middle[79]
    assert own[80] > 5 * middle[80]
    assert "custom_scalars__config__" in events(tmp_path, "all_ranks").Tags()["tensors"]
    assert size <= 128 * world
    assert median(seconds[:80]) < 3e-3  # the benchmark holds it to 1 ms, on a quiet machine
