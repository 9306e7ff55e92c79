"""Runs one global batch on one device and split over several, in child processes, and compares the results."""

import io
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate, pairwise
from typing import IO, Any

import cloudpickle
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_nanwatch.adapters.lightning.bare_trainer import lightning_of
from lightning_nanwatch.comm.launcher import Launcher, LaunchError, Outcome, launch, to_blame
from lightning_nanwatch.comm.rendezvous import Rendezvous, become_rank
from lightning_nanwatch.compat.modules import BatchNorm
from lightning_nanwatch.parity.differences import ParityError
from lightning_nanwatch.parity.measured_step import measure_step
from lightning_nanwatch.parity.report import ParityReport, compare
from lightning_nanwatch.parity.shared_noise import Shape, SharedNoise
from lightning_nanwatch.utils import pickling
from lightning_nanwatch.utils.batches import batch_size, select

# The children are no part of the job that the caller may belong to, so they do not get these variables.
_JOB_PREFIXES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_", "PL_GLOBAL_SEED", "GLOO_SOCKET")
_JOB_VARIABLES = {"NANWATCH", "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}


@dataclass(frozen=True)
class Case:
    module: LightningModule
    batch: Any
    sync_batchnorm: bool = False
    samples: int | None = None


@dataclass(frozen=True)
class _Plan:
    """What the children need to know. Each task is a packed case, its split, and whether to sync BatchNorm."""

    tasks: list[tuple[bytes, list[range], bool]]
    device_type: str
    dtype: torch.dtype
    lightning: str


def check_parity(
    module: LightningModule,
    batch: Any,
    devices: int = 2,
    accelerator: str = "auto",
    sync_batchnorm: bool = False,
    *,
    samples: int | None = None,
    timeout: float = 120.0,
) -> ParityReport:
    """Compare ``training_step`` on one device with the same batch split over real ranks.

    Copies of the module run in child processes. The module, the random state and any process group stay as they are.

    Args:
        module: A ``LightningModule`` that cloudpickle can copy.
        batch: The global batch, as a loader would yield it.
        devices: How many ranks share the batch.
        accelerator: ``"cpu"``, ``"cuda"`` (or ``"gpu"``), or ``"auto"`` for CUDA if there are enough GPUs.
        sync_batchnorm: Share BatchNorm statistics, as the ``SyncBatchNorm`` callback does.
        samples: How many samples the batch holds. Needed only if it is time-first.
        timeout: Seconds that the two runs may take together.

    Raises:
        ValueError: If an argument is wrong, or the batch cannot be split.
        ParityError: If the step throws, hangs, or gives no finite gradient.
    """
    return check_cases([Case(module, batch, sync_batchnorm, samples)], devices, accelerator, timeout)[0]


def check_cases(cases: Sequence[Case], devices: int, accelerator: str, timeout: float) -> list[ParityReport]:
    """Run several comparisons with one launch of the ranks."""
    if isinstance(devices, bool) or not isinstance(devices, int) or devices < 2:
        raise ValueError(f"`devices` must be a whole number of at least 2, got {devices!r}.")
    if not (isinstance(timeout, (int, float)) and 0 < timeout < 1e6):
        raise ValueError(f"`timeout` must be a positive number of seconds, got {timeout!r}.")
    device_type = _device_type(accelerator, devices)
    splits = [_split(case, devices) for case in cases]
    tasks = [(_packed(case), split, case.sync_batchnorm) for case, split in zip(cases, splits, strict=True)]
    twins = [at for at, case in enumerate(cases) if not case.sync_batchnorm and _has_batchnorm(case.module)]
    tasks += [(tasks[at][0], splits[at], True) for at in twins]
    plan = _Plan(tasks, device_type, torch.get_default_dtype(), lightning_of(cases[0].module).__name__)
    with tempfile.TemporaryFile() as log:
        try:
            runs = launch(partial(_run_both, plan, devices, timeout), timeout, _environment(devices), log)
        except LaunchError as error:
            raise ParityError(f"The step could not be compared: {error}\n{_tail(log)}") from None
        if to_blame(runs[-1]):
            raise ParityError(f"The step could not be compared: {_reason(runs[-1], timeout, log)}".rstrip())
    measured = list(zip(*(outcome.results[0] for run in runs for outcome in run.values()), strict=True))
    synced = {at: list(steps[:-1]) for at, steps in zip(twins, measured[len(cases) :], strict=True)}
    reports = []
    for at, (case, split, (*ranks, whole)) in enumerate(zip(cases, splits, measured, strict=False)):
        shares = [select(case.batch, list(rows), split[-1].stop) for rows in split]
        reports.append(compare(whole, ranks, shares, [len(rows) for rows in split], synced.get(at)))
    return reports


def _has_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(each, BatchNorm) for each in module.modules())


def _environment(devices: int) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if k not in _JOB_VARIABLES and not k.startswith(_JOB_PREFIXES)}
    return {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // devices))} | kept


def _reason(outcomes: dict[int, Outcome], timeout: float, log: IO[bytes]) -> str:
    blamed = {rank: outcomes[rank] for rank in to_blame(outcomes)}
    rank, first = next(iter(blamed.items()))
    if first.failure == "crash":
        return f"rank {rank} {first.detail}.\n{_tail(log)}"
    if first.failure == "error":
        return f"rank {rank} raised {first.detail}\n\n{first.traceback}"
    places = "; ".join(
        f"rank {rank} was at {each.line}" if each.line else f"rank {rank} was waiting outside your code"
        for rank, each in blamed.items()
    )
    advice = "Look for a collective that only some ranks enter, or raise `timeout`."
    return f"the ranks had not finished after {timeout:g} s: {places}. {advice}"


def _tail(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read()[-2000:].decode(errors="replace")


def _device_type(accelerator: str, devices: int) -> str:
    if accelerator not in ("auto", "cpu", "cuda", "gpu"):
        raise ValueError(f"`accelerator` must be one of 'auto', 'cpu', 'cuda', 'gpu', got {accelerator!r}.")
    present = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if accelerator in ("cuda", "gpu") and present < devices:
        raise ValueError(f"{devices} GPUs are needed, but this machine has {present}. Use the accelerator 'cpu'.")
    return "cuda" if present >= devices else "cpu"


def _split(case: Case, devices: int) -> list[range]:
    if not (isinstance(case.module, nn.Module) and hasattr(case.module, "training_step")):
        raise ValueError(f"`module` must be a LightningModule, got {type(case.module).__name__}.")
    size = batch_size(case.batch, case.samples)
    if case.samples not in (None, size):
        raise ValueError(f"`samples` is {case.samples!r}, but no part of the batch has that length.")
    if size < devices:
        raise ValueError(f"A batch of {size} cannot be split over {devices} devices: each needs at least one sample.")
    sizes = [size // devices + (rank < size % devices) for rank in range(devices)]
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def _packed(case: Case) -> bytes:
    buffer = io.BytesIO()
    with ExitStack() as undo:
        # A child cannot import a file that was loaded by its path, so that file's code is pickled too.
        homes = {kind.__module__ for layer in case.module.modules() for kind in type(layer).__mro__}
        for name in homes - {"__main__", "builtins"} - cloudpickle.list_registry_pickle_by_value():
            if name in sys.modules and not _importable(name.partition(".")[0]):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        try:
            torch.save((case.module, case.batch), buffer, pickle_module=pickling)
        except Exception as error:
            raise ValueError(f"The module and the batch must be picklable to reach the ranks: {error}") from error
    return buffer.getvalue()


def _importable(name: str) -> bool:
    return any(finder.find_spec(name, None) for finder in sys.meta_path)


def _run_both(plan: _Plan, devices: int, timeout: float, launcher: Launcher) -> list[dict[int, Outcome]]:
    """Run on all devices and then, unless that failed, on one."""
    import_module(plan.lightning)
    deadline = time.monotonic() + timeout

    def run(world_size: int, shapes: list[set[Shape] | None]) -> dict[int, Outcome]:
        group = Rendezvous(f"parity-{world_size}", range(world_size), timeout, launcher.folder)
        jobs = {rank: partial(_measure, plan, shapes, group, rank) for rank in group.members}
        return launcher.run(jobs, max(deadline - time.monotonic(), 0.001), stop_on_failure=True)

    ranks = run(devices, [None] * len(plan.tasks))
    if to_blame(ranks):
        return [ranks]
    steps = zip(*(each.results[0] for each in ranks.values()), strict=True)
    return [ranks, run(1, [{shape for each in step for shape in each.noise_shapes} for step in steps])]


def _measure(plan: _Plan, shapes: list[set[Shape] | None], group: Rendezvous, rank: int) -> Iterator[object]:
    """Measure this rank's share of each batch, or the whole batch if the rank is alone."""
    torch.set_default_dtype(plan.dtype)
    device = torch.device("cuda", rank) if plan.device_type == "cuda" else torch.device("cpu")
    become_rank(rank, rank, len(group.members), device)
    group.join(rank, device)
    steps = []
    for (packed, split, sync_batchnorm), drawn in zip(plan.tasks, shapes, strict=True):
        module, batch = torch.load(io.BytesIO(packed), "cpu", weights_only=False)
        size = split[-1].stop
        rows = split[rank] if len(group.members) > 1 else None
        if rows is not None:
            batch = select(batch, list(rows), size)
        noise = SharedNoise(drawn)
        noise.note_batch([len(each) for each in (split if rows is None else [rows])])
        step = measure_step(module, batch, device, noise, sync_batchnorm, str(group.folder))
        if rank:
            step.gradients = {}  # They are the same as rank 0's.
        steps.append(step)
    yield steps  # One result for all, since each would restart the time limit.
