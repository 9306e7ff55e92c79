"""Watches a ``Trainer`` from when it is built, and each of its calls from before the launch until it returns.

Lightning calls no callback before ``setup``, which is after the rendezvous and ``prepare_data``. So two functions of
its modules are wrapped for the whole process. A trainer without the pack only lifts an earlier ``hang_timeout``.
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import psutil
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_nanwatch.adapters.lightning.launch import check_launch, cluster_of, is_spawned
from lightning_nanwatch.adapters.lightning.logs import choose_folders
from lightning_nanwatch.adapters.lightning.loop import placement_of
from lightning_nanwatch.adapters.lightning.step_style import overrides
from lightning_nanwatch.adapters.pytorch.turns import taking_over
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.job import verdict
from lightning_nanwatch.job.life import Call, job
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.records.folders import Folders, is_run_folder, new_run
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.utils.patches import Patches

#: This gives the plan of a trainer's callbacks, or None if it has none of the pack's. It must be picklable.
PlanOf = Callable[[Trainer], JobPlan | None]

_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision", "num_nodes")
_SKEW = 15.0  # Ranks that a launcher has started together may come to the rendezvous this many seconds apart.


def install(plan_of: PlanOf) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with InternalErrors().tolerated("watch a trainer outside its loop"):
            Patches().wrap(import_module(f"{package}.trainer.setup"), "_init_debugging_flags", partial(_built, plan_of))
            Patches().wrap(
                import_module(f"{package}.trainer.call"), "_call_and_handle_interrupt", partial(_launch, plan_of)
            )


def _early_folders(trainer: Trainer, plan: JobPlan) -> tuple[JobPlan, Folders]:
    """Before the rendezvous no folder may be made unasked, or a rank that starts later would take the next version."""
    folders = new_run(str(trainer.default_root_dir)).given(plan.options.dirpath, False)
    options = replace(plan.options, dirpath=None)
    return replace(plan, options=options, asks_for_curves=False), replace(folders, is_asked_for=False)


def _built(plan_of: PlanOf, original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if can_reach_ranks() and trainer.world_size == dist.get_world_size() and not is_spawned(trainer):
        with suppress(ValueError, IndexError):  # The call will refuse such callbacks or devices, as it always has.
            if (plan := plan_of(trainer)) is not None:
                job.watch_before_call(placement_of(trainer, True), *_early_folders(trainer, plan))


def _launch(
    plan_of: PlanOf, original: Callable[..., Any], trainer: Trainer, run: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    plan = plan_of(trainer)
    model = args[0] if args and args[0] is not None else trainer.lightning_module
    if plan is None and not (model is not None and overrides(model, "configure_callbacks")):
        job.stand_back()
        return original(trainer, run, *args, **kwargs)
    with Patches() as patches, taking_over(is_shared=trainer.world_size > 1):
        if plan is not None and plan.watchdog is not None:
            check_launch(trainer, *_early_folders(trainer, plan), patches)
        verdict_file = None
        if is_spawned(trainer):
            verdict.forget()
            verdict_file = patches.enter_context(tempfile.NamedTemporaryFile(prefix="nanwatch-")).name  # noqa: SIM115
            patches.callback(verdict.take_from_ranks, verdict_file)
        return original(trainer, partial(_in_rank, plan_of, trainer, run, verdict_file), *args, **kwargs)


def _in_rank(
    plan_of: PlanOf, trainer: Trainer, run: Callable[..., Any], verdict_file: str | None, *args: Any, **kwargs: Any
) -> Any:
    """Run ``fit``, ``validate``, ``test`` or ``predict`` in one rank. A launcher may have pickled the arguments."""
    calls: list[Call] = []
    if verdict_file is not None:
        verdict.pass_to_launcher(verdict_file)
    try:
        with Patches() as patches, taking_over(is_shared=trainer.world_size > 1):
            patches.wrap(trainer.strategy, "setup_environment", partial(_meet, plan_of, trainer, calls))
            result = run(*args, **kwargs)
    except BaseException as error:
        if calls and _is_a_good_end(error):
            job.finish(calls[0])
        elif calls and (stop := job.fail(calls[0], error)) is not None:
            raise stop from None
        raise
    if calls:
        job.finish(calls[0])
    return result


def _is_a_good_end(error: BaseException) -> bool:
    is_exit = type(error) is SystemExit and not error.code
    return is_exit or type(error).__name__ == "_TunerExitException"


def _meet(plan_of: PlanOf, trainer: Trainer, calls: list[Call], rendezvous: Callable[[], None]) -> None:
    """The module's own callbacks have been added by now."""
    plan = None if calls else plan_of(trainer)
    if plan is None:
        job.stand_back()
        return rendezvous()
    call = None
    with InternalErrors().tolerated("watch the start of this run"):
        call = _begin(trainer, plan)
    if call is None:
        return rendezvous()
    calls.append(call)
    monitor = call.monitor
    monitor.enter("rendezvous")
    if not can_reach_ranks():
        monitor.group.progress.allowance = _time_to_arrive(trainer)
    rendezvous()
    monitor.enter("setup")
    with monitor.group.errors.tolerated("watch the start of this run"):
        _after_meeting(trainer, plan, call)


def _begin(trainer: Trainer, plan: JobPlan) -> Call | None:
    cluster = cluster_of(trainer)
    if is_spawned(trainer):
        trainer.strategy.set_world_ranks()  # type: ignore[attr-defined]  # The rank still has its launcher's number.
    has_peers = cluster is not None and trainer.world_size > 1 and hasattr(trainer.strategy, "process_group_backend")
    placement = placement_of(trainer, has_peers)
    if has_peers and not can_reach_ranks():
        placement = replace(placement, address=(cluster.main_address, cluster.main_port))
    return job.begin(placement, *_early_folders(trainer, plan), may_last=not is_spawned(trainer))


def _time_to_arrive(trainer: Trainer) -> float:
    """The ranks that this one has launched must first run the script up to here, which is no hang."""
    age = time.time() - psutil.Process().create_time()
    has_launched = bool(getattr(trainer.strategy.launcher, "procs", None))
    return 2 * age + 5 if has_launched else min(2 * age, _SKEW)


def _after_meeting(trainer: Trainer, plan: JobPlan, call: Call) -> None:
    monitor = call.monitor
    monitor.connect()
    if trainer.is_global_zero:
        folders = choose_folders(trainer)
        if not is_run_folder(folders.incidents):  # No other job may take the version that the logger has picked.
            with suppress(OSError):
                os.makedirs(folders.incidents.parent, exist_ok=True)
        monitor.use_folders(folders.given(plan.options.dirpath, plan.asks_for_curves))
    job.compare_settings(monitor, {f"Trainer({name})": getattr(trainer, name) for name in _SETTINGS})
