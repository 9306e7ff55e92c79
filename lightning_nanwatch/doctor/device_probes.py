"""Run the ops and the memory test on one device, in the calling thread. No random state or backend flag changes."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from lightning_nanwatch.doctor.ops import DTYPES, Op, ops
from lightning_nanwatch.doctor.results import ProbeResult, cannot_run, first_line

Probe = tuple[str, Callable[[], ProbeResult]]

_DEVICE_ERROR = re.compile(r"(CUDA|HIP|cuDNN) error|CU(BLAS|DNN)_STATUS|ECC error")
_BLOCK = 1 << 22  # The memory test works in blocks of this many 32-bit words.
_SHORT_BUDGET = 1.0  # After this many seconds, the short test leaves out the 16-bit dtypes.


def probes(device: torch.device, scale: int, repeats: int, memory_bytes: int, seed: int = 0) -> Iterator[Probe]:
    """Each probe's name, and a function that runs it. One ``seed`` gives every device the same inputs."""
    generator = np.random.default_rng(seed)
    cases = []
    yield "memory", partial(_guarded, "memory", partial(_memory, device, memory_bytes // 4))
    for op in ops(scale):
        arrays = op.draw(generator)
        cases.append((op, arrays, op.reference(*arrays)))
    for dtype in DTYPES:
        for op, arrays, expected in cases:
            name = f"{op.name} in {str(dtype).removeprefix('torch.')}"
            yield name, partial(_guarded, name, partial(_compare, name, op, arrays, expected, dtype, device, repeats))


def short_test(device: torch.device) -> list[ProbeResult]:
    """Run the test that starts a fit. Any exception in a probe becomes a result with ``raised`` set."""
    deadline = time.monotonic() + _SHORT_BUDGET
    readings = []
    for name, run in probes(device, 1, 2, 1 << 18):
        if "16" not in name or time.monotonic() < deadline:
            try:
                readings.append(run())
            except Exception as error:
                readings.append(ProbeResult(name, 1, 1, note=first_line(error), raised=True))
    return readings


def _guarded(name: str, probe: Callable[[], ProbeResult]) -> ProbeResult:
    try:
        return probe()
    except Exception as error:
        if cannot_run(error):
            return ProbeResult(name, note=first_line(error))
        if _DEVICE_ERROR.search(str(error)):
            return ProbeResult(name, 1, 1, note=first_line(error), raised=True)
        raise


def _evaluate(op: Op, arrays: list[np.ndarray], dtype: torch.dtype, device: torch.device) -> list[np.ndarray]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # A NaN must be returned, and not raised.
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        *inputs, up = (torch.from_numpy(each.astype(np.float32)).to(device, dtype) for each in arrays)
        out = op.run(*(each.requires_grad_() for each in inputs))
        gradients = torch.autograd.grad((out * up).sum(), inputs, materialize_grads=True)
        return [each.detach().cpu().float().numpy() for each in (out, *gradients)]


def _compare(
    name: str,
    op: Op,
    arrays: list[np.ndarray],
    expected: list[np.ndarray],
    dtype: torch.dtype,
    device: torch.device,
    repeats: int,
) -> ProbeResult:
    exact = op.exact and dtype == torch.float32
    tolerance = op.tolerance(dtype, device)
    allowed = [tolerance * (np.abs(each) + np.sqrt(np.mean(each**2))) for each in expected]
    failures = 0
    worst = 0.0
    note = ""
    steady = True
    first = None
    for _ in range(repeats):
        results = _evaluate(op, arrays, dtype, device)
        first = first or results
        # Where sums are rounded, atomics and thread counts may change their order from one run to the next.
        steady &= not exact or all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, results, strict=True))
        failed = False
        for index, (got, wanted, limit) in enumerate(zip(results, expected, allowed, strict=True)):
            with np.errstate(all="ignore"):
                errors = np.where(np.isfinite(got), np.abs(got - wanted) / limit, np.inf)
            at = int(errors.argmax())
            failed |= bool(errors.flat[at] > 1)
            if errors.flat[at] > worst:
                worst = float(errors.flat[at])
                note = (
                    f"{np.count_nonzero(errors > (worst > 1))} of {got.size} values wrong in the "
                    f"{'backward' if index else 'forward'} pass, such as {got.flat[at]:.9g} for {wanted.flat[at]:.9g}"
                )
        failures += failed
    return ProbeResult(name, repeats, failures, worst, exact, steady, note)


def _memory(device: torch.device, words: int) -> ProbeResult:
    """Fill all blocks, then read all back. Each word depends on its address, and each bit is both set and cleared."""
    size = min(words, _BLOCK)
    addresses = torch.from_numpy((np.arange(size, dtype=np.uint32) * np.uint32(2654435761)).view(np.int32)).to(device)
    blocks = [torch.empty_like(addresses) for _ in range(words // size)]
    wrong = 0
    for mask in (0, -1, 0x55555555, ~0x55555555):
        for number, block in enumerate(blocks):
            block.copy_(addresses ^ (mask ^ number))
        counts = [torch.count_nonzero(block ^ (mask ^ number) != addresses) for number, block in enumerate(blocks)]
        wrong += int(torch.stack(counts).sum())
    note = f"{wrong} words read back wrong from {len(blocks) * size / 2**18:g} MiB"
    return ProbeResult("memory", 1, int(wrong > 0), note=note if wrong else "")
