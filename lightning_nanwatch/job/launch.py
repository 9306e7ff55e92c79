"""Holds the launcher's variables against the devices and nodes that the program asks for, before the rendezvous."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta

import torch.distributed as dist

from lightning_nanwatch.job.settings import one_gpu
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident

_LOOK = 15.0  # In seconds.


@dataclass(frozen=True)
class Launch:
    """How this process was started, and what it expects."""

    launcher: str  # This is "slurm", "torchrun", "variables" (which the user sets) or "other".
    variables: Mapping[str, str]
    devices: int
    nodes: int
    rank: int
    local_rank: int
    node_rank: int
    world_size: int  # The launcher says this, where there is one.
    starts_ranks: bool  # This process starts the other ranks of its node.
    nccl_devices: tuple[str, ...] = ()
    has_company: bool = False  # Another rank has come to the rendezvous.


@contextmanager
def looking_for_company(host: str, port: int) -> Iterator[bool]:
    """On rank 0, open the rendezvous early, and yield whether another rank comes to it within a few seconds.

    A script may number its tasks by hand, so Slurm's variables alone are no proof. torch's own store shares this one.
    """
    try:
        store = dist.TCPStore(host, port, None, True, timedelta(seconds=_LOOK), False, multi_tenant=True)
    except RuntimeError:  # The rendezvous will fail in the same way, and say why.
        store = None
    deadline = time.monotonic() + _LOOK
    keys = 0 if store is None else store.num_keys()
    while store is not None and store.num_keys() == keys and time.monotonic() < deadline:
        time.sleep(0.05)
    yield time.monotonic() < deadline


def is_batch_script(launch: Launch) -> bool:
    """Whether Slurm's variables are those of a script for several tasks. srun would have added those of a step."""
    has_step = any(name.startswith(("SLURM_STEP", "SLURM_SRUN")) for name in launch.variables)
    return launch.launcher == "slurm" and launch.world_size > 1 and launch.rank == 0 and not has_step


def judge_launch(launch: Launch) -> Incident | None:
    """Return an incident that stops the run if the job cannot start, and a warning if it starts as another job."""
    return _without_srun(launch) or _stray_rank(launch) or _no_port(launch) or _tasks(launch) or _one_gpu(launch)


def _incident(launch: Launch, summary: str, found: str, remedy: str, can_start: bool = False) -> Incident:
    evidence = Evidence(found=found, remedy=remedy)
    incident = Incident("launch_mismatch", summary, [launch.rank], "warning", evidence=evidence)
    return incident if can_start else replace(incident, severity="error", action="raise")


def _without_srun(launch: Launch) -> Incident | None:
    if not is_batch_script(launch) or launch.has_company:
        return None
    found = (
        f"SLURM_NTASKS={launch.world_size}, so Lightning leaves it to Slurm to start {launch.world_size} ranks. But "
        "SLURM_STEP_ID is not set, so sbatch has started this process alone, and no other rank has come"
    )
    remedy = "put srun before the command in the job's script, as in `srun python train.py`"
    return _incident(launch, "The job was started without srun", found, remedy)


def _stray_rank(launch: Launch) -> Incident | None:
    if launch.launcher != "variables":
        return None
    if not 0 <= launch.node_rank < launch.nodes:
        name = "NODE_RANK" if "NODE_RANK" in launch.variables else "GROUP_RANK"
        found = (
            f"{name}={launch.node_rank} and num_nodes={launch.nodes}. Nodes are numbered from 0, so this process "
            f"would be rank {launch.rank} of {launch.world_size}, and would wait for ever"
        )
        remedy = (
            f"run `unset {name}` if it is left over from another job. Otherwise set num_nodes to the number of nodes"
        )
        return _incident(launch, f"{name} does not fit num_nodes", found, remedy)
    if not 0 <= launch.local_rank < launch.devices:
        found = f"LOCAL_RANK={launch.local_rank} and devices={launch.devices}. A node's ranks are numbered from 0"
        remedy = "run `unset LOCAL_RANK` if it is left over. Otherwise set devices to the number of ranks on each node"
        return _incident(launch, "LOCAL_RANK does not fit devices", found, remedy)
    return None


def _no_port(launch: Launch) -> Incident | None:
    """Without ``MASTER_PORT`` each process picks a free port, and tells it only to the ranks that it starts itself."""
    if launch.launcher != "variables" or launch.world_size == 1 or "MASTER_PORT" in launch.variables:
        return None
    if launch.nodes > 1:
        found = f"num_nodes={launch.nodes}, and MASTER_PORT is not set, so each node would wait at a port of its own"
        remedy = "set MASTER_ADDR, MASTER_PORT and NODE_RANK on every node, or start the job with torchrun or srun"
        return _incident(launch, "MASTER_PORT is missing", found, remedy)
    if not launch.starts_ranks:
        found = (
            f"LOCAL_RANK={launch.local_rank}, so Lightning leaves it to a launcher to start the other ranks. But "
            "MASTER_PORT is not set, so none of them could find this one"
        )
        remedy = "run `unset LOCAL_RANK` if it is left over from another job. Otherwise set MASTER_ADDR and MASTER_PORT"
        return _incident(launch, "LOCAL_RANK is set without a launcher", found, remedy)
    return None


def _tasks(launch: Launch) -> Incident | None:
    expected = launch.devices * launch.nodes
    if launch.world_size == expected or launch.launcher == "other":
        return None
    name = "SLURM_NTASKS" if launch.launcher == "slurm" else "WORLD_SIZE"
    found = (
        f"{name}={launch.world_size}, but devices={launch.devices} and num_nodes={launch.nodes} make {expected} ranks. "
        f"The samplers split the data {expected} ways"
    )
    found += ", so a part of it is never used" if launch.world_size < expected else ""
    option = "--ntasks-per-node" if launch.launcher == "slurm" else "--nproc-per-node"
    remedy = f"start one task for each device, with {option}={launch.devices}, or change devices and num_nodes"
    can_start = launch.local_rank < launch.devices
    return _incident(launch, "The launcher's tasks are not as many as the devices", found, remedy, can_start)


def _one_gpu(launch: Launch) -> Incident | None:
    devices = launch.nccl_devices
    twice = next((each for each in devices if devices.count(each) > 1), None)
    if twice is None or "NCCL_MULTI_RANK_GPU_ENABLE" in launch.variables:
        return None
    first = launch.rank - launch.local_rank
    ranks = [first + local_rank for local_rank, each in enumerate(devices) if each == twice]
    return replace(one_gpu(ranks, twice), severity="error", action="raise")
