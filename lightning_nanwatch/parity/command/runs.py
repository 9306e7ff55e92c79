"""Starts the command in a sandbox, waits until its ranks have recorded enough, and ends all its processes."""

import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from lightning_nanwatch.parity.differences import ParityError
from lightning_nanwatch.parity.probe.launchers import RANK_VARIABLES, SIZE_VARIABLES
from lightning_nanwatch.parity.probe.order import VARIABLE, Order
from lightning_nanwatch.parity.sandbox import landlock
from lightning_nanwatch.parity.sandbox.trackers import offline_variables
from lightning_nanwatch.utils.processes import how_it_died

_OF_OUTER_JOB = {*RANK_VARIABLES, *SIZE_VARIABLES, "NODE_RANK", "GROUP_RANK", "NANWATCH_RUN", "WANDB_SERVICE"}
_CACHES = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
_CLEANERS = ("resource_tracker", "torch_shm_manager")  # These free the shared memory of processes that are killed.


@dataclass(frozen=True)
class Ending:
    order: Order
    notes: dict[str, str]
    failure: str | None  # This says what has gone wrong, as the rest of a sentence.


class Runs:
    """Runs one command several times, each in a new folder under ``root``.

    Args:
        timeout: A run fails after this many seconds without progress.
        say: This shows progress.
    """

    def __init__(
        self, command: list[str], environment: dict[str, str], root: str, timeout: float, say: Callable[[str], None]
    ) -> None:
        self._command = command
        self._environment = {name: value for name, value in environment.items() if name not in _OF_OUTER_JOB}
        self._root = Path(root).resolve()
        self._timeout = timeout
        self._say = say
        self._count = 0

    def run(self, order: Order, title: str) -> Ending:
        self._count += 1
        folder = self._root / str(self._count)
        for name in ("notes", "files", "tmp"):
            (folder / name).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            order = order._replace(folder=str(folder), port=probe.getsockname()[1])
        self._say(f"Run {self._count}: {title}")
        process = self._start(order)
        try:
            failure = self._wait(process, order)
        finally:
            _end_all(process, order)
        return Ending(order, order.notes(), failure and f"{failure}{_last_words(order)}")

    def _start(self, order: Order) -> "subprocess.Popen[bytes]":
        own = {VARIABLE: order.encode(), "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        own |= dict.fromkeys(_CACHES, f"{order.folder}/tmp") | offline_variables(
            order.folder, bool(order.allowed_hosts)
        )
        own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(order.port)}
        rules = landlock.make_rules(order.folder, not order.allowed_hosts) if order.uses_landlock else None
        try:
            with Path(order.folder, "output").open("ab") as output:
                return subprocess.Popen(
                    self._command,
                    env={"PYTHONHASHSEED": "0"} | self._environment | own,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    preexec_fn=None if rules is None else partial(landlock.submit_to, rules),
                )
        except OSError as error:
            hint = " Start a script with python." * self._command[0].endswith(".py")
            raise ParityError(f"{self._command[0]!r} cannot be started: {error.strerror}.{hint}") from error
        finally:
            if rules is not None:
                os.close(rules)

    def _wait(self, process: "subprocess.Popen[bytes]", order: Order) -> str | None:
        shown = None
        moved_at = time.monotonic()
        files = 0
        while True:
            code = process.poll()
            notes = order.notes()
            sizes = [int(text) for name, text in notes.items() if name.startswith("done.")]
            if code == 0 or "cannot" in notes or (sizes and len(sizes) >= max(sizes)):
                return None
            if code is not None:
                return f"the command has ended {how_it_died(code)}."
            if notes.get("progress") != shown:
                self._say(f"  {(shown := notes['progress'])}")
            if files != (files := len(os.listdir(order.folder))):
                moved_at = time.monotonic()
            if time.monotonic() - moved_at > self._timeout:
                return (
                    f"the command has come no further in {self._timeout:g} s. Raise --timeout if it is just slow, or "
                    "let `nanwatch run` find the hang."
                )
            time.sleep(0.05)


def _end_all(process: "subprocess.Popen[bytes]", order: Order) -> None:
    """A rank may have left both its parent and its session, but it still has the run's order in its variables."""
    for _ in range(2):  # One of them may just have started another.
        ours = []
        for each in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_ours = os.getsid(each.pid) == process.pid or each.environ().get(VARIABLE) == order.encode()
                if is_ours and not any(name in word for word in each.cmdline() for name in _CLEANERS):
                    ours.append(each)
        for each in ours:
            with suppress(psutil.Error):
                each.kill()
    process.wait()


def _last_words(order: Order) -> str:
    notes = order.notes()
    errors = [text for name, text in notes.items() if name.startswith("error.")]
    lines = (errors[0] if errors else Path(order.folder, "output").read_text(errors="replace")).splitlines()
    words = "".join(f"\n    {line[-300:]}" for line in lines[-25:])
    if "refused" in notes:
        words += f"\nIt was kept from reaching {notes['refused']}. If that is no tracker, name it with --allow-host."
    return words
