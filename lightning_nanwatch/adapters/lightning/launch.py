"""Reads from a ``Trainer`` how its ranks are launched, and stops a job that cannot start."""

import os
import socket
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_nanwatch.job import verdict
from lightning_nanwatch.job.launch import Launch, is_batch_script, judge_launch, looking_for_company
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.records import run_record
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.incident import NanWatchError, utc_now
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.run_record import RankRow
from lightning_nanwatch.reporting.message import completed_alone, outcome
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.utils.patches import Patches

_LAUNCHERS = {"SLURMEnvironment": "slurm", "TorchElasticEnvironment": "torchrun", "LightningEnvironment": "variables"}


def cluster_of(trainer: Trainer) -> Any:
    return getattr(trainer.strategy, "cluster_environment", None)


def is_spawned(trainer: Trainer) -> bool:
    """Whether the ranks are children of ``multiprocessing``, which end with the call."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def check_launch(trainer: Trainer, plan: JobPlan, folders: Folders, patches: Patches) -> None:
    """Call this before the launcher starts any rank, and close ``patches`` after the call.

    Raises:
        NanWatchError: If the job cannot start. Where Lightning refuses it too, Lightning's own error is left to come.
    """
    if dist.is_initialized() or not _meets_as_usual(trainer) or "launch_mismatch" in plan.options.silence:
        return
    incident = None
    with InternalErrors().tolerated("check how this job was launched"):
        launch = _launch_of(trainer)
        is_refused = _lightning_refuses(trainer)
        if is_batch_script(launch) and not is_refused:
            cluster = cluster_of(trainer)
            has_company = patches.enter_context(looking_for_company(cluster.main_address, cluster.main_port))
            launch = replace(launch, has_company=has_company)
        incident = judge_launch(launch)
    if incident is None:
        return
    if is_refused or "launch_mismatch" in plan.options.fatal:
        incident = replace(incident, severity="error", action="raise")
    device = trainer.strategy.parallel_devices[0].type  # type: ignore[attr-defined]
    incident = completed_alone(incident, launch.rank, launch.world_size, device)
    reporter = Reporter(folders.incidents, on_incident=plan.options.on_incident)
    # Where Lightning refuses the job or lets it start, every rank has found the same.
    is_everywhere = is_refused or incident.action != "raise" or len(incident.ranks) > 1
    if launch.rank == 0 or not is_everywhere:
        reporter.record(incident)
        if incident.action == "raise":
            row = RankRow(
                launch.rank, socket.gethostname(), os.getpid(), time=utc_now(), state="stopped", phase="start-up"
            )
            with InternalErrors().tolerated("write the run's record"):
                run_record.write(
                    folders.incidents / run_record.FILE_NAME, "stopped", outcome(incident), [row.to_json()]
                )
            verdict.remember(incident, reporter.path)
    if incident.action == "raise" and not is_refused:
        raise NanWatchError(incident)


def _meets_as_usual(trainer: Trainer) -> bool:
    """A strategy or an environment of the user's own, such as Ray's, may number its ranks and meet in any way."""
    kind = type(trainer.strategy)
    methods = [getattr(kind, name, None) for name in ("setup_environment", "setup_distributed", "set_world_ranks")]
    places = [*filter(None, methods), getattr(kind.root_device, "fget", kind), type(cluster_of(trainer))]
    is_lightnings = all(
        each.__module__.startswith(("lightning.", "lightning_fabric.", "pytorch_lightning.")) for each in places
    )
    return hasattr(kind, "process_group_backend") and is_lightnings


def _launch_of(trainer: Trainer) -> Launch:
    strategy: Any = trainer.strategy
    cluster = cluster_of(trainer)
    launcher = _LAUNCHERS.get(type(cluster).__name__, "other")
    variables = dict(os.environ)
    if getattr(cluster, "_main_port", -1) != -1:  # The program has asked for the port, and may have passed it on.
        variables.setdefault("MASTER_PORT", "")
    devices = [str(each) for each in strategy.parallel_devices if each.type == "cuda"]
    local_rank = 0 if is_spawned(trainer) else cluster.local_rank()  # That launcher sets LOCAL_RANK anew.
    return Launch(
        launcher,
        variables,
        trainer.num_devices,
        trainer.num_nodes,
        cluster.global_rank() - cluster.local_rank() + local_rank,
        local_rank,
        cluster.node_rank(),
        cluster.world_size(),
        starts_ranks=is_spawned(trainer) or not cluster.creates_processes_externally,
        nccl_devices=tuple(devices) if strategy.process_group_backend in (None, "nccl") else (),
    )


def _lightning_refuses(trainer: Trainer) -> bool:
    try:
        cluster_of(trainer).validate_settings(num_devices=trainer.num_devices, num_nodes=trainer.num_nodes)
    except ValueError:
        return not is_spawned(trainer)
    return False
