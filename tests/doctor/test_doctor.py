"""``nanwatch doctor``, as a user runs it. Faults come from a ``sitecustomize`` that the product knows nothing of."""

import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from lightning_nanwatch.cli import main
from lightning_nanwatch.doctor import facts
from lightning_nanwatch.doctor.link_survey import rounds
from tests.support.ranks import free_port

INJECTOR = """
import itertools, os, signal, time
import torch, torch.distributed as dist, torch.nn.functional as F

def spoil(owner, name, rank, change):
    real, calls = getattr(owner, name), itertools.count(1)
    def spoiled(*args, **kwargs):
        result = real(*args, **kwargs)
        if os.environ.get("RANK") == str(rank):
            change((args[0] if owner is dist else result).data, next(calls))
        return result
    setattr(owner, name, spoiled)

wrong = lambda tensor, call: tensor.view(-1)[3].add_(8)
flaky = lambda tensor, call: call == 7 and wrong(tensor, call)
zeros = lambda tensor, call: tensor.zero_()
scrambled = lambda tensor, call: tensor.copy_(tensor.roll(1))
hang = lambda tensor, call: time.sleep(600)
error = lambda tensor, call: 1 / 0
crash = lambda tensor, call: os.kill(os.getpid(), signal.SIGKILL)
"""
DOCTOR = ["-m", "lightning_nanwatch", "doctor"]


def start(folder, arguments, fault="", **variables):
    if fault:
        (folder / "sitecustomize.py").write_text(INJECTOR + fault)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)


def finish(process, seconds=90):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return SimpleNamespace(code=process.returncode, out=out, err=err)


def examine(folder, fault, *options, accelerator="cpu"):
    done = finish(start(folder, [*DOCTOR, "--accelerator", accelerator, "--json", *options], fault))
    assert done.out, done.err
    report = json.loads(done.out, parse_constant=pytest.fail)
    assert done.code == int(not report["ok"])
    return report


def named(report):
    return [(each["kind"], each["symptom"], each["ranks"]) for each in report["findings"]]


@pytest.mark.slow
def test_twenty_sound_runs_in_a_row_pass(tmp_path):
    code = (
        "from lightning_nanwatch.cli import main; exit(sum(main(['doctor', '--accelerator=cpu']) for _ in range(20)))"
    )
    done = finish(start(tmp_path, ["-c", code]), 200)
    assert done.code == 0, done.out + done.err
    assert done.out.count("nothing was found on 2 cpu devices") == 20 and "healthy" not in done.out
    assert "passed/passed" in done.out and "testing collectives" in done.err


def test_each_bad_device_is_named(tmp_path):
    faults = "spoil(F, 'conv2d', 0, wrong); spoil(F, 'batch_norm', 2, flaky);"
    faults += "spoil(torch, 'matmul', 3, hang); spoil(F, 'linear', 4, crash)"
    report = examine(tmp_path, faults, "--devices", "5", "--timeout", "4")
    expected = {"wrong": 0, "flaky": 2, "hang": 3, "crash": 4}
    assert named(report) == [("device_fault", symptom, [rank]) for symptom, rank in expected.items()]
    assert [each["result"] for each in report["devices"]] == ["wrong", "passed", "flaky", "hang", "crash"]
    assert report["links"]["collectives"]["ranks"] == [0, 1, 2]


@pytest.mark.slow
def test_copies_and_collectives_are_judged_apart(tmp_path):
    report = examine(tmp_path, "spoil(dist, 'recv', 0, zeros); spoil(dist, 'all_reduce', 1, scrambled)")
    assert named(report) == [("link_fault", "zeros", [0]), ("link_fault", "scrambled", [1])]
    assert [(each["from"], each["result"]) for each in report["links"]["copies"]] == [(0, "passed"), (1, "zeros")]


@pytest.mark.slow
def test_a_hanging_link_is_traced_to_its_rank(tmp_path):
    report = examine(tmp_path, "spoil(dist, 'all_reduce', 2, hang)", "--devices", "3", "--timeout", "3")
    assert named(report) == [("link_fault", "hang", [2])]


@pytest.mark.parametrize("symptom", ["error", "crash"])
@pytest.mark.slow
def test_the_peer_of_a_failed_rank_is_not_blamed(tmp_path, symptom):
    report = examine(tmp_path, f"spoil(dist, 'all_reduce', 1, {symptom})", "--timeout", "3")
    assert named(report) == [("link_fault", symptom, [1])]


@pytest.mark.slow
def test_a_soak_finds_what_comes_late(tmp_path):
    late = "spoil(dist, 'all_reduce', 0, lambda tensor, call: call == 4 and zeros(tensor, call))"
    report = examine(tmp_path, late, "--soak", "3")
    assert named(report) == [("link_fault", "zeros", [0])] and report["seconds"] >= 3


@pytest.mark.slow
def test_two_nodes_under_torchrun(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(INJECTOR + "spoil(dist, 'broadcast', 1, zeros)")
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start(
            tmp_path,
            [*launcher, f"--node-rank={node}", *DOCTOR, "--accelerator=cpu"],
            NCCL_ALGO=algorithm,
            GLOO_SOCKET_IFNAME="lo",
        )
        for node, algorithm in enumerate(["Ring", "Tree"])
    ]
    first, second = map(finish, nodes)
    assert first.code and second.code and not second.out
    assert "link_fault (zeros), rank 1" in first.out, first.out + first.err
    assert "Ring on node 0, Tree on node 1" in first.out and "passed/zeros" in first.out


@pytest.mark.slow
def test_a_hang_under_torchrun_is_not_taken_for_its_peers_error(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = [*launcher, f"--master-port={free_port()}", *DOCTOR, "--accelerator=cpu", "--json", "--timeout=3"]
    done = finish(start(tmp_path, arguments, "spoil(dist, 'all_reduce', 1, hang)", GLOO_SOCKET_IFNAME="lo"))
    assert named(json.loads(done.out)) == [("link_fault", "hang", [0, 1])]


@pytest.mark.parametrize("options", [["--devices", "0"], ["--soak", "-1"], ["--soak", "nan"], ["--timeout", "0"]])
def test_misuse(options, capsys):
    assert main(["doctor", *options]) == 2
    assert options[0] in capsys.readouterr().err


def test_missing_gpus_are_misuse(tmp_path):
    done = finish(start(tmp_path, [*DOCTOR, "--accelerator=cuda", "--json"], CUDA_VISIBLE_DEVICES=""))
    assert (done.code, done.out) == (2, "") and "--accelerator cpu" in done.err


@pytest.mark.parametrize("count", range(2, 10))
def test_every_pair_meets_once(count):
    schedule = list(rounds(range(count)))
    assert sorted(itertools.chain(*schedule)) == list(itertools.combinations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in schedule)


def test_iommu_state(tmp_path):
    assert facts.iommu(tmp_path).startswith("off")
    (tmp_path / "0").mkdir()
    for kind, mode in [("identity", "passthrough"), ("DMA-FQ", "translating")]:
        (tmp_path / "0" / "type").write_text(f"{kind}\n")
        assert facts.iommu(tmp_path) == f"{mode} ({kind})"


@pytest.mark.gpu
def test_gpus_pass_and_are_described(tmp_path):
    report = examine(tmp_path, "", accelerator="cuda")
    assert report["ok"], report["findings"]
    assert all({"name", "uuid", "bus_id"} <= each["facts"].keys() for each in report["devices"])
    assert {"cuda", "nccl"} <= report["nodes"][0].keys()


@pytest.mark.gpu
def test_nccl_is_retried_without_peer_to_peer(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fault = "spoil(dist, 'all_reduce', 1, lambda tensor, call: os.environ.get('NCCL_P2P_DISABLE') or tensor.zero_())"
    report = examine(tmp_path, fault, "--devices", "2", accelerator="cuda")
    assert named(report) == [("link_fault", "zeros", [1])] and report["links"]["cured_without_peer_to_peer"]
    assert [each["result"] for each in report["links"]["copies"]] == ["passed"] * 2
