"""Runs one global batch on one device and split over several, in child processes, and compares the results."""

import io
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_nanwatch.adapters.lightning.bare_trainer import lightning_of
from lightning_nanwatch.comm.child_ranks import Rank, RankError, run_on_ranks
from lightning_nanwatch.parity.measured_step import Measured, measure_step
from lightning_nanwatch.parity.report import ParityError, ParityReport, compare
from lightning_nanwatch.parity.shared_noise import SharedNoise
from lightning_nanwatch.utils import pickling
from lightning_nanwatch.utils.batches import batch_size, select


@dataclass(frozen=True)
class Case:
    module: LightningModule
    batch: Any
    sync_batchnorm: bool = False
    samples: int | None = None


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
    jobs = [(_packed(case), rows, case.sync_batchnorm) for case, rows in zip(cases, splits, strict=True)]
    work = partial(_measure_all, jobs, device_type, torch.get_default_dtype())
    try:
        results = run_on_ranks(work, devices, timeout, [__name__, lightning_of(cases[0].module).__name__])
    except RankError as error:
        advice = " Look for a collective that only some ranks enter, or raise `timeout`." * (error.kind == "hang")
        raise ParityError(f"The step could not be compared: {error}{advice}") from None
    reports = []
    for number, (case, rows) in enumerate(zip(cases, splits, strict=True)):
        shares = [select(case.batch, list(each), rows[-1].stop) for each in rows]
        ranks = [result[number][1] for result in results]
        reports.append(compare(results[0][number][0], ranks, shares, [len(each) for each in rows]))
    return reports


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


def _measure_all(
    jobs: list[tuple[bytes, list[range], bool]], device_type: str, dtype: torch.dtype, rank: Rank
) -> list[tuple[Measured | None, Measured]]:
    torch.set_default_dtype(dtype)
    device = torch.device("cuda", rank.index) if device_type == "cuda" else torch.device("cpu")
    return [_measure(*job, device, rank, str(number)) for number, job in enumerate(jobs)]


def _measure(
    packed: bytes, split: list[range], sync_batchnorm: bool, device: torch.device, rank: Rank, name: str
) -> tuple[Measured | None, Measured]:
    """Measure the whole batch on one device (on rank 0 only), and then this rank's share of it."""
    size, noise_file = split[-1].stop, rank.folder / f"{name}.noise"

    def run(rows: range | None, draws: dict[int, torch.Tensor]) -> Measured:
        module, batch = torch.load(io.BytesIO(packed), "cpu", weights_only=False)
        batch = batch if rows is None else select(batch, list(rows), size)
        return measure_step(module, batch, device, SharedNoise(size, rows, draws), sync_batchnorm, str(rank.folder))

    whole = None
    if rank.index == 0:
        draws: dict[int, torch.Tensor] = {}
        with rank.process_group(device, f"{name}.alone", alone=True):
            whole = run(None, draws)
        torch.save(draws, noise_file)
    with rank.process_group(device, name):
        share = run(split[rank.index], torch.load(noise_file))
    if rank.index:
        share.gradients = {}  # They are the same as rank 0's.
    return whole, share
