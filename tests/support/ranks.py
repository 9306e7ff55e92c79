"""Run a function on real gloo ranks. Ranks fork from a server that has already paid for the imports."""

import atexit
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).parents[2]
NANWATCH = [sys.executable, "-m", "lightning_nanwatch"]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Exit:
    """How one rank ended: its exit code, what it printed, and what the function returned or the traceback."""

    code: int
    output: str
    value: object = None
    error: str | None = None


def free_port():
    return free_ports(1)[0]


def free_ports(count):
    with ExitStack() as probes:
        return [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _rank_main(payload, rank, environment, folder):
    os.environ.update(environment)
    os.chdir(folder)
    with open(f"{rank}.out", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    from lightning.fabric.utilities.rank_zero import rank_zero_only

    rank_zero_only.rank = rank
    multiprocessing.set_start_method("fork", force=True)  # as in a user's script, for loader workers
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning.pytorch")
    try:
        result = (cloudpickle.loads(payload)(rank), None)
    except BaseException:
        result = (None, traceback.format_exc())
    Path(folder, f"{rank}.pkl").write_bytes(cloudpickle.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(result[1] is not None)


def launch(function, world=2, timeout=90, nodes=1):
    """Call ``function(rank)`` in ``world`` processes set up as by an external launcher, and return each ``Exit``."""
    port, per_node = free_port(), world // nodes
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for rank in range(world):
            environment = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "WORLD_SIZE": str(world),
                "TEST_WORLD_SIZE": str(world),
                "RANK": str(rank),
                "LOCAL_RANK": str(rank % per_node),
                "NODE_RANK": str(rank // per_node),
            }
            arguments = (cloudpickle.dumps(function), rank, environment, folder)
            processes.append(_CONTEXT.Process(target=_rank_main, args=arguments))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        stuck = [rank for rank, process in enumerate(processes) if process.is_alive()]
        exits = []
        for rank, process in enumerate(processes):
            process.kill()
            process.join()
            saved = Path(folder, f"{rank}.pkl")
            value, error = cloudpickle.loads(saved.read_bytes()) if saved.exists() else (None, None)
            exits.append(Exit(process.exitcode, Path(folder, f"{rank}.out").read_text(), value, error))
    assert not stuck, f"ranks {stuck} still ran after {timeout} s\n{_describe(exits)}"
    return exits


def as_script(function):
    """Have a rank end as an interpreter does, with the hook for an uncaught exception and the exit handlers."""

    def script(rank):
        try:
            return function(rank)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            raise
        finally:
            atexit._run_exitfuncs()

    return script


def run_ranks(function, world=2, **options):
    """Like ``launch``, for ranks that must all succeed: returns each rank's value."""
    exits = launch(function, world, **options)
    assert not any(each.code for each in exits), _describe(exits)
    return [each.value for each in exits]


def run_command(*command, cwd=None, timeout=120, **variables):
    """Run a command as a user does. Its Pythons can import ``tests``."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def run_python(*arguments, **options):
    return run_command(sys.executable, *arguments, **options)


def torchrun(ranks=2):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]


def _describe(exits):
    return "\n".join(f"--- rank {r}: exit {e.code}\n{e.output}{e.error or ''}" for r, e in enumerate(exits))
