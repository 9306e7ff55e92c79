"""Run a function in child processes on this host, under a time limit, and leave none of them behind.

A fresh interpreter pays for the imports once and forks the ranks. So the caller's script is never run again, and its
threads, CUDA state and process group are not inherited. Functions and results travel by cloudpickle. The ranks also
end if the caller is killed.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle

from lightning_nanwatch.records.user_code import short, user_line
from lightning_nanwatch.utils import pickling
from lightning_nanwatch.utils.processes import how_it_died

_STARTUP = 300.0  # The imports get this many seconds, as they can be slow on a network file system.
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_", "PL_GLOBAL_SEED")
_LEFT_OUT = {"NANWATCH", "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
_HOST = (
    "import sys; sys.path[:] = sys.argv[2:]; from lightning_nanwatch.comm.child_ranks import _host; _host(sys.argv[1])"
)


class RankError(RuntimeError):
    """Child ranks did not finish. ``kind`` is ``"error"``, ``"crash"`` or ``"hang"``, and ``ranks`` says which."""

    def __init__(self, message: str, kind: str = "crash", ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.kind, self.ranks = kind, list(ranks)


@dataclass(frozen=True)
class Rank:
    """What a child is told about itself. ``folder`` is shared by the ranks and removed afterwards."""

    index: int
    world_size: int
    folder: Path

    @contextmanager
    def process_group(self, device: Any, name: str = "all", alone: bool = False) -> Iterator[None]:
        """Join the default group, with every rank or ``alone``. Each use in a launch needs a ``name`` of its own."""
        import torch
        import torch.distributed as dist

        index, size = (0, 1) if alone else (self.index, self.world_size)
        os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(size))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store = dist.FileStore(str(self.folder / f"{name}.store"), size)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=index, world_size=size)
        dist.barrier()
        yield  # After an error the group stays open, so that this rank reports before its peers are cut off.
        dist.barrier()
        dist.destroy_process_group()


def run_on_ranks(
    function: Callable[[Rank], Any], world_size: int, timeout: float, preload: Sequence[str] = ("torch",)
) -> list[Any]:
    """Return each rank's ``function(rank)``. The ``timeout``, in seconds, starts once ``preload`` is imported.

    Raises:
        RankError: If a rank throws, dies or is still running at the time limit.
    """
    environment = {k: v for k, v in os.environ.items() if k not in _LEFT_OUT and not k.startswith(_LAUNCHERS)}
    environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // world_size)))
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(prefix="nanwatch-") as name:
        folder = Path(name)
        _write(folder / "function", function)
        _write(folder / "settings", (world_size, timeout, list(preload)))
        command = [sys.executable, "-c", _HOST, name, *map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        with (
            open(folder / "host.out", "wb") as log,
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
            ) as host,
        ):
            try:
                with suppress(subprocess.TimeoutExpired):
                    host.wait(timeout + _STARTUP)
            finally:
                _end_group(host.pid)
                host.kill()
        return _results(folder, timeout)


def _end_group(leader: int) -> None:
    with suppress(OSError, AttributeError):  # The group may be gone, or the system may have no process groups.
        os.killpg(leader, signal.SIGKILL)


def _write(file: Path, value: object) -> None:
    draft = file.with_name(f"{file.name}.part")
    draft.write_bytes(pickling.dumps(value))
    draft.replace(file)


def _read(file: Path) -> Any:
    return cloudpickle.loads(file.read_bytes())


def _text(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""


def _results(folder: Path, timeout: float) -> list[Any]:
    if not (folder / "codes").exists():
        raise RankError(f"the ranks could not be started.\n{_text(folder / 'host.out')[-2000:]}")
    codes = _read(folder / "codes")
    errors = {rank: _read(file) for rank in range(len(codes)) if (file := folder / f"{rank}.error").exists()}
    # One failure makes the other ranks' collectives fail too, so the cause is a crash, or else the earliest error.
    if dead := [r for r, code in enumerate(codes) if not (code is None or r in errors or _done(folder, r))]:
        output = _text(folder / f"{dead[0]}.out")[-2000:]
        raise RankError(f"rank {dead[0]} died {how_it_died(codes[dead[0]])}.\n{output}".rstrip(), "crash", dead)
    if errors:
        first = min(errors, key=errors.__getitem__)
        raise RankError(f"rank {first} raised {errors[first][1]}", "error", [first])
    if stuck := [rank for rank in range(len(codes)) if not _done(folder, rank)]:
        places = "; ".join(f"rank {rank} {_place(_text(folder / f'{rank}.stack'))}" for rank in stuck)
        raise RankError(f"the ranks had not finished after {timeout:g} s: {places}.", "hang", stuck)
    return [_read(folder / f"{rank}.result") for rank in range(len(codes))]


def _done(folder: Path, rank: int) -> bool:
    return (folder / f"{rank}.result").exists()


def _place(stack: str) -> str:
    line = user_line((file, int(number)) for file, number in re.findall(r'File "([^"]+)", line (\d+)', stack))
    return f"was at {short(*line)}" if line and line[0] != "<string>" else "was waiting outside your code"


def _host(name: str) -> None:
    folder = Path(name)
    world_size, timeout, preload = _read(folder / "settings")
    for module in preload:
        import_module(module)
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ranks = [context.Process(target=_rank, args=(Rank(i, world_size, folder), timeout)) for i in range(world_size)]
    for rank in ranks:
        rank.start()
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    deadline = time.monotonic() + timeout + 1  # The extra second lets the ranks write their stacks.
    while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
        if any(rank.exitcode is not None and not _done(folder, index) for index, rank in enumerate(ranks)):
            time.sleep(0.2)  # A peer that died first may not have been reaped yet.
            break
        multiprocessing.connection.wait(running, 0.2)
    _write(folder / "codes", [rank.exitcode for rank in ranks])
    for rank in ranks:
        rank.kill()
        rank.join()
    os._exit(0)


def _exit_with_caller() -> None:
    os.read(0, 1)  # This returns only when the caller's end of the pipe closes.
    _end_group(os.getpid())


def _rank(rank: Rank, timeout: float) -> None:
    stem = rank.folder / str(rank.index)
    with open(stem.with_suffix(".out"), "wb") as output, open(stem.with_suffix(".stack"), "wb") as stack:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        faulthandler.dump_traceback_later(timeout, file=stack)
        try:
            _write(stem.with_suffix(".result"), _read(rank.folder / "function")(rank))
        except BaseException as error:
            when, frames = time.time(), traceback.extract_tb(error.__traceback__)
            line = user_line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
            where = f" at {short(*line)}" if line else ""
            text = f"{type(error).__name__}{where}: {error}\n\n{traceback.format_exc(-4)}".rstrip()
            _write(stem.with_suffix(".error"), (when, text))
            os._exit(1)
        os._exit(0)
