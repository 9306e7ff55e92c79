"""The headline is the last thing that a job prints."""

import json
import os

import pytest

from tests.support.models import Net, batches, fit, loader, make_trainer, spoiled, the_alarm
from tests.support.ranks import ROOT, as_script, free_port, launch, run_python

SCRIPT = str(ROOT / "tests" / "support" / "launched.py")


def verdict_of(folder):
    return f"{the_alarm(folder).message.splitlines()[0]} The report is in {folder / 'nanwatch' / 'incidents.jsonl'}"


def test_each_rank_ends_with_it_and_adds_it_to_torchruns_file(tmp_path):
    def job(rank):
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(file := tmp_path / f"error{rank}.json")
        if rank == 1:
            file.write_text(json.dumps({"message": {"extraInfo": {"py_callstack": "Traceback\n"}}}))
        make_trainer(tmp_path, use_distributed_sampler=False).fit(Net(), loader(spoiled(rank, 1)))

    exits = launch(as_script(job))
    assert [each.output.splitlines()[-1] for each in exits] == [verdict_of(tmp_path)] * 2
    stacks = [json.loads((tmp_path / f"error{rank}.json").read_text())["message"]["extraInfo"] for rank in range(2)]
    assert [each["py_callstack"] for each in stacks] == [verdict_of(tmp_path), f"Traceback\n{verdict_of(tmp_path)}"]


def test_it_is_not_repeated_once_another_run_has_finished(tmp_path):
    def job(rank):
        fit(tmp_path / "bad", Net(), spoiled(rank, 1))
        fit(tmp_path / "good", Net(), batches(rank))

    assert not any("The report is in" in each.output for each in launch(as_script(job)))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_it_follows_the_launchers_own_output(tmp_path, launcher):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [*torchrun, SCRIPT, str(tmp_path), "ddp"] if launcher == "torchrun" else [SCRIPT, str(tmp_path), launcher]
    last = [line for line in run_python(*command).stderr.splitlines() if line.strip("= ")][-1]
    assert "Training stopped. The report is in" in last
