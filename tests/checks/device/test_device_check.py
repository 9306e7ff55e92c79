"""The test at the start of a fit."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanwatch.callbacks.device_check import DeviceCheck
from lightning_nanwatch.doctor.device_probes import probes, short_test
from lightning_nanwatch.doctor.verdicts import judge_devices
from tests.support.models import Net, alarms, batches, fit, same, the_alarm
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class OneWrongElement(TorchDispatchMode):
    def __init__(self, op, change, dtype=None):
        super().__init__()
        self.op, self.change, self.dtype = op, change, dtype

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        out = result[0] if isinstance(result, tuple) else result
        if self.op in str(func) and self.dtype in (None, out.dtype):
            out[(0,) * out.ndim] = self.change(out[(0,) * out.ndim])
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_sound_devices_stay_well_inside_the_tolerances(device, precision):
    torch.set_float32_matmul_precision(precision)
    try:
        cases = [(1, seed) for seed in range(10)] + [(8, 0)]
        readings = [run() for scale, seed in cases for _, run in probes(torch.device(device), scale, 2, 4096, seed)]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not judge_devices({0: readings})
    worst = max(readings, key=lambda each: each.error)
    assert worst.error < 0.5, worst


def test_the_callers_modes_do_not_matter():
    plain, state = short_test(CPU), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            start = time.monotonic()
            assert short_test(CPU) == plain
            assert time.monotonic() - start < 2
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(each.runs for each in plain) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "op", [".mm.", "addmm", "convolution.", "convolution_backward", "batch_norm", "attention", "sum.dim"]
)
def test_one_wrong_element_fails(op, dtype):
    with OneWrongElement(op, lambda value: value + 8, dtype):
        (finding,) = judge_devices({0: short_test(CPU)})
    assert finding.symptom == "wrong" and finding.probe.endswith(f" {str(dtype)[6:]}")


def test_a_peer_shows_up_an_error_in_the_last_bit():
    with OneWrongElement(".mm.", lambda value: value.nextafter(value + 1), torch.float32):
        readings = short_test(CPU)
    assert not judge_devices({0: readings})
    assert [each.ranks for each in judge_devices({0: readings, 1: short_test(CPU)})] == [[0]]


def test_bad_memory_fails():
    with OneWrongElement("copy_", lambda value: value | 4, torch.int32):
        assert [each.probe for each in judge_devices({0: short_test(CPU)})] == ["memory"]


def test_an_unsupported_op_is_skipped(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("\"conv\" not implemented for 'Half'")

    monkeypatch.setattr(F, "conv2d", refuse)
    readings = short_test(CPU)
    assert sum(not each.runs for each in readings) == 3 and not judge_devices({0: readings})


def test_a_sound_run_is_unchanged(tmp_path):
    def work(rank):
        return [fit(tmp_path, Net(dropout=0.2), batches(rank), each) for each in ([], [DeviceCheck()])]

    for without, checked in run_ranks(work):
        assert same(without.state, checked.state) and torch.equal(without.random, checked.random)
    assert not alarms(tmp_path)


@pytest.mark.parametrize(("world", "guilty", "value"), [(1, 0, float("inf")), (2, 0, float("nan")), (3, 2, 0.5)])
def test_a_wrong_device_stops_the_run(tmp_path, world, guilty, value):
    def work(rank):
        with OneWrongElement("addmm" if rank == guilty else "no op", lambda old: old + value):
            outcome = fit(tmp_path, Net(), batches(rank), [DeviceCheck()])
        assert outcome.steps == 0 and outcome.error.kind == "device_fault"

    found = the_alarm(tmp_path, work, world)
    assert (found.ranks, found.cause, found.stage, found.action) == ([guilty], "device", "setup", "raise")


@pytest.mark.parametrize(("world", "guilty", "end"), [(2, 1, "receiver"), (3, 1, "sender")])
def test_a_wrong_link_stops_the_run(tmp_path, world, guilty, end):
    def work(rank):
        real = dist.all_reduce

        def all_reduce(tensor, *args, **kwargs):
            real(tensor.zero_() if end == "sender" else tensor, *args, **kwargs)
            if end == "receiver":
                tensor.copy_(tensor.roll(1))

        if rank == guilty:
            dist.all_reduce = all_reduce
        outcome = fit(tmp_path, Net(), batches(rank), [DeviceCheck()])
        assert outcome.steps == 0 and outcome.error.kind == "link_fault"

    found = the_alarm(tmp_path, work, world)
    assert (found.ranks, found.cause, found.stage) == ([guilty], "link", "setup")
