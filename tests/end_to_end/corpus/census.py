"""Counts the calls of a program's own functions, and which of its objects and processes are alive."""

import gc
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_nanwatch.adapters.pytorch.models import Models
from tests.support.ranks import ROOT

_PROGRAMS = (str(ROOT / "tests" / "end_to_end"), str(ROOT / "tests" / "support" / "models.py"))
_HARNESS = (__file__, str(Path(__file__).with_name("harness.py")))
#: The pack asks a dataset or a sampler for its length, and reads a tensor subclass as it reads any tensor.
_MAY_BE_READ = {"__len__", "__torch_dispatch__", "__torch_function__"}


def _is_counted(frame):
    """A future's callback is left out, since it runs on this thread at times and on one of gloo's at others."""
    return not {frame.f_code.co_name, frame.f_back.f_code.co_name} & {*_MAY_BE_READ, "on_completion"}


@contextmanager
def counting_calls(log):
    """Yields a counter of the calls in the block. Loader workers inherit the profiler, and add to a file."""
    counts, is_users, pid = Counter(), {}, os.getpid()

    def note(frame, event, _):
        if event == "call":
            file = frame.f_code.co_filename
            if file not in is_users:
                is_users[file] = file.startswith(_PROGRAMS) and file not in _HARNESS
            if is_users[file] and _is_counted(frame):
                name = f"{Path(file).name}:{frame.f_code.co_firstlineno} {frame.f_code.co_name}"
                if os.getpid() == pid:
                    counts[name] += 1
                else:
                    os.write(descriptor, f"{name}, in a worker\n".encode())

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    sys.setprofile(note)
    try:
        yield counts
    finally:
        sys.setprofile(None)
        os.close(descriptor)
        counts.update(log.read_text().splitlines())


def alive():
    gc.collect()
    kinds = {Dataset, DataLoader, Optimizer, nn.Module}
    found = Counter(type(each).__name__ for each in gc.get_objects() if _is(each, kinds))
    multiprocessing.active_children()  # This collects the workers that have ended.
    return found + Counter({"child process": len(psutil.Process().children())})


def _is(value, kinds):
    return not kinds.isdisjoint(type(value).__mro__) and type(value) is not Models
