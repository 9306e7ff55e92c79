"""Launchers that disagree with the Trainer, and ranks that disagree with each other."""

import os
import random
import string
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, read_incidents
from lightning_nanwatch.job.launch import Launch, judge_launch
from lightning_nanwatch.job.settings import Settings, different_settings, own_settings, shared_gpu
from tests.support.models import Net, alarms, batches, dataset, fit, make_trainer, status, the_alarm
from tests.support.ranks import launch, run_ranks

OF_LAUNCHER = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def slurm(tasks, task=0, **more):
    variables = {"SLURM_JOB_ID": os.getppid(), "SLURM_JOB_NAME": "train", "SLURM_NTASKS": tasks, "SLURM_NODEID": 0}
    return variables | {"SLURM_NTASKS_PER_NODE": tasks, "SLURM_PROCID": task, "SLURM_LOCALID": task} | more


def started_with(folder, variables, kept=(), **options):
    for name in set(OF_LAUNCHER) - set(kept):
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    data = batches(int(variables.get("SLURM_PROCID", 0)))
    return fit(folder, Net(), data, [NanWatch(dirpath=folder)], **{"devices": 2, "strategy": "ddp"} | options)


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ({"NODE_RANK": 1}, {}, "unset NODE_RANK"),
        ({"LOCAL_RANK": 0}, {}, "unset LOCAL_RANK"),
        ({}, {"num_nodes": 2}, "MASTER_PORT is not set"),
        (slurm(2), {}, "put srun before"),
    ],
)
def test_a_job_that_cannot_start_is_stopped(tmp_path, variables, options, words):
    def job(_):
        mock.patch("lightning_nanwatch.job.launch._LOOK", 1).start()
        return started_with(tmp_path, variables, **options)

    (outcome,) = run_ranks(job, 1, timeout=30)
    assert outcome.error == the_alarm(tmp_path)
    assert (outcome.error.kind, outcome.error.severity) == ("launch_mismatch", "error")
    assert words in " ".join(outcome.error.details.values())
    assert status(tmp_path)["state"] == "stopped"


def test_lightnings_own_refusal_still_comes(tmp_path):
    (ended,) = launch(lambda _: started_with(tmp_path, slurm(1, SLURM_STEP_ID=0)), 1)
    assert "ValueError: You set `devices=2`" in ended.error
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).severity) == ("launch_mismatch", "error")


def test_one_task_for_two_devices_trains_and_draws_a_warning(tmp_path):
    variables = slurm(1, SLURM_STEP_ID=0)
    del variables["SLURM_NTASKS_PER_NODE"]
    (outcome,) = run_ranks(lambda _: started_with(tmp_path, variables, ("MASTER_ADDR", "MASTER_PORT")), 1)
    assert (outcome.steps, the_alarm(tmp_path).severity) == (6, "warning")
    assert "a part of it is never used" in the_alarm(tmp_path).details["Found"]


@pytest.mark.parametrize("step", [{"SLURM_STEP_ID": 0}, {}])
def test_tasks_from_srun_or_numbered_by_hand_are_quiet(tmp_path, step):
    run_ranks(lambda rank: started_with(tmp_path, slurm(2, rank, **step), ("MASTER_ADDR", "MASTER_PORT")))
    assert not alarms(tmp_path)


SOUND = Launch("variables", {}, 2, 1, 0, 0, 0, 2, starts_ranks=True, nccl_devices=("cuda:0", "cuda:1"))


def test_two_nccl_ranks_on_one_gpu():
    assert judge_launch(SOUND) is None
    incident = judge_launch(replace(SOUND, nccl_devices=("cuda:0", "cuda:0")))
    assert (incident.ranks, incident.action) == ([0, 1], "raise")
    ranks = {rank: Settings("node", rank + 10, 1, gpu) for rank, gpu in enumerate("aba")}
    assert shared_gpu(ranks).ranks == [0, 2]
    assert shared_gpu(ranks | {2: replace(ranks[2], host="other")}) is None


def test_only_what_differs_is_shown_and_no_secret(tmp_path):
    def job(rank):
        os.environ["NCCL_IB_DISABLE"] = "1"
        sys.argv = ["train.py", f"--local_rank={rank}", "--size", "3", "--lr", "0.1", "--api-key", "hunter"]
        if rank == 2:
            os.environ["NCCL_P2P_DISABLE"] = "1"
            sys.argv[-3:] = ["0.5", "--api-key", "gatherer"]
            torch.__version__ = "2.9.1"
        fit(tmp_path, Net(), batches(rank))

    exits = launch(job, 3)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.severity, incident.ranks) == ("launch_mismatch", "warning", [2])
    assert sorted(incident.details["Found"].splitlines()) == [
        "--api-key: hidden value 1 on ranks 0, 1; hidden value 2 on rank 2",
        "--lr: 0.1 on ranks 0, 1; 0.5 on rank 2",
        "NCCL_P2P_DISABLE: not set on ranks 0, 1; 1 on rank 2",
        f"torch: {torch.__version__} on ranks 0, 1; 2.9.1 on rank 2",
    ]
    assert not any("hunter" in text or "gatherer" in text for text in (exits[0].output, incident.to_json()))


def test_arguments_that_hold_the_ranks_number_are_quiet_and_logging_is_a_note(tmp_path):
    def job(rank):
        sys.argv = ["train.py", "--device", f"cuda:{rank}", f"log=rank{rank}.txt", "--world", "2"]
        os.environ["NCCL_DEBUG"] = "WARN" if rank else "INFO"
        fit(tmp_path, Net(), batches(rank))

    run_ranks(job)
    (note,) = [each for each in read_incidents(tmp_path) if each.kind == "launch_mismatch"]
    assert (note.severity, note.details["Found"]) == ("note", "NCCL_DEBUG: INFO on rank 0; WARN on rank 1")


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "--hub={}",
        "--db=postgres://ann:{}@host/db",
        "-p{}",
        "--auth bob {}==",
        "{}=",
        "--{}",
        "--db admin:{}",
        "--url=https://a.b/c?s={}",
    ],
)
def test_a_random_token_is_never_shown(monkeypatch, seed, form):
    draw = random.Random(seed)
    tokens = ["".join(draw.choices(string.ascii_letters + string.digits, k=draw.randint(20, 40))) for _ in range(2)]
    ranks = {}
    for rank, token in enumerate(tokens):
        monkeypatch.setattr(sys, "argv", ["train.py", *form.format(token).split()])
        ranks[rank] = replace(own_settings("node", torch.device("cpu"), (rank,), {}), pid=rank, parent=-1)
    shown = repr(ranks) + different_settings(ranks).to_json()
    assert not any(token in shown for token in tokens)


def test_a_strategy_with_a_rendezvous_of_its_own_is_not_judged(tmp_path):
    class InAFile(DDPStrategy):
        def setup_distributed(self):
            torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=self.local_rank, world_size=2)

    def job(rank):
        del os.environ["MASTER_PORT"]
        return fit(tmp_path, Net(), batches(rank), strategy=InAFile()).steps

    assert (run_ranks(job), alarms(tmp_path)) == ([6, 6], [])


def test_a_stray_local_rank_does_not_stop_a_launcher_that_sets_its_own(tmp_path):
    def job(_):
        os.environ["LOCAL_RANK"] = "-1"
        trainer = make_trainer(tmp_path, devices=2, strategy="ddp_fork")
        trainer.fit(Net(), DataLoader(dataset(), 8))

    run_ranks(job, 1)
    assert (alarms(tmp_path), status(tmp_path)["state"]) == ([], "finished")
