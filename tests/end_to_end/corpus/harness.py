"""Runs a program bare and then watched, in the same processes, and records all that a user could tell apart."""

import contextlib
import io
import random
import shutil
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from torch.utils._pytree import tree_leaves

from lightning_nanwatch import NanWatch, read_incidents
from tests.end_to_end.corpus.census import alive, counting_calls
from tests.support.models import hooks, loader, make_trainer
from tests.support.ranks import free_ports, run_ranks
from tests.support.scripts import attached

PROGRAMS = {}


def program(function=None, *, ranks=2, warns=()):
    """Register ``function(job)``, which trains and returns its model. It must warn of just the kinds in ``warns``."""
    if function is None:
        return lambda function: program(function, ranks=ranks, warns=warns)
    function.ranks, function.warns = ranks, set(warns)
    assert PROGRAMS.setdefault(function.__name__, function) is function
    return function


def script(function=None, **options):
    """The same for a plain script, which is watched as by ``nanwatch run``. The harness makes its process group."""
    if function is None:
        return lambda function: script(function, **options)
    function.is_script = True
    return program(function, **options)


@dataclass
class Job:
    """What a program is given. It keeps its own files in ``folder``."""

    rank: int
    folder: Path
    logs: Path
    watched: bool
    port: int
    alive_at_train_end: Counter = field(default_factory=Counter)

    def trainer(self, callbacks=(), **options):
        ours = [NanWatch(dirpath=self.logs / "incidents")] if self.watched else []
        census = hooks(on_train_end=lambda *_: setattr(self, "alive_at_train_end", alive()))
        return make_trainer(self.logs, [*callbacks, *ours, census], **options)

    def fit(self, model, data, val=None, callbacks=(), **options):
        """A list as ``data`` or ``val`` is this rank's own batches."""
        if isinstance(data, list):
            data, options = loader(data), {"use_distributed_sampler": False} | options
        self.trainer(callbacks, **options).fit(model, data, loader(val) if isinstance(val, list) else val)
        return model

    def run_script(self, function):
        with attached(self.logs / "incidents") if self.watched else contextlib.nullcontext():
            if function.ranks > 1:
                address = f"tcp://127.0.0.1:{self.port}"
                dist.init_process_group("gloo", address, rank=self.rank, world_size=function.ranks)
            try:
                weights = weights_of(function(self))
                self.alive_at_train_end = alive()
            finally:
                if dist.is_initialized():
                    dist.barrier()
                    dist.destroy_process_group()
        return weights


def bits(tensor):
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "stored", tensor)
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def contents(path):
    if path.suffix not in (".ckpt", ".pt"):
        return path.read_bytes()
    stored = torch.load(path, weights_only=False)
    kept = (
        [stored.get(key) for key in ("state_dict", "optimizer_states", "global_step")] if "epoch" in stored else stored
    )
    return [bits(leaf) if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(kept)]


def weights_of(model):
    return {name: bits(each) for name, each in [*model.named_parameters(), *model.named_buffers()]}


def observe(function, job):
    job.folder.mkdir(parents=True, exist_ok=True)
    seed_everything(0, verbose=False)
    seen, printed = {"error": None}, io.StringIO()
    before = alive()
    with contextlib.redirect_stderr(printed), counting_calls(job.folder.parent / f"calls.{job.rank}") as calls:
        try:
            seen["weights"] = job.run_script(function) if hasattr(function, "is_script") else weights_of(function(job))
        except Exception:
            seen["error"] = traceback.format_exc(-3)
    seen["calls"] = calls
    seen["objects at the end of training"] = job.alive_at_train_end - before
    seen["objects after the run"] = alive() - before
    seen["random state"] = bits(torch.get_rng_state()), random.getstate(), np.random.get_state()[1].tobytes()
    if dist.is_initialized():
        dist.barrier()
    files = sorted(path for path in job.folder.rglob("*") if path.is_file())
    seen["files"] = {str(path.relative_to(job.folder)): contents(path) for path in files}
    return seen, printed.getvalue()


def differences(function, rank, root, ports):
    """What is wrong with the watched run on this rank, in sentences."""
    runs = {}
    for name in ("bare", "watched"):
        job = Job(rank, root / name / "files", root / name / "logs", name == "watched", next(ports))
        runs[name] = observe(function, job)
    (bare, _), (watched, printed) = runs.values()
    found = [f"The {name} run failed:\n{seen['error']}" for name, (seen, _) in runs.items() if seen["error"]]
    found += [
        f"The runs differ in their {key}."
        for key in ("weights", "random state", "files")
        if bare.get(key) != watched.get(key)
    ]
    for key in ("calls", "objects at the end of training", "objects after the run"):
        more, fewer = watched[key] - bare[key], bare[key] - watched[key]
        if more or (fewer and key == "calls"):  # A library may cache an object of the first run that it sees.
            found.append(f"The runs differ in their {key}: {dict(more)} more, and {dict(fewer)} fewer.")
    warnings = [line for line in printed.splitlines() if line.startswith("NanWatch warning")]
    found += [line for line in warnings if not function.warns or "could not" in line]
    if rank == 0 and not watched["error"]:
        alarms = [each for each in read_incidents(job.logs / "incidents") if each.severity != "note"]
        found += [each.message for each in alarms if each.kind not in function.warns or each.action != "warn"]
        found += [f"There was no {kind}." for kind in function.warns - {each.kind for each in alarms}]
    return found


def compare(functions, root, timeout=200):
    """Run programs that need the same number of ranks. Returns the differences for each, by name."""
    shutil.rmtree(root, ignore_errors=True)

    ports = iter(free_ports(2 * len(functions)))

    def job(rank):
        found = {}
        for function in functions:
            print("running", function.__name__, flush=True)
            found[function.__name__] = differences(function, rank, root / function.__name__, ports)
        return found

    by_rank = run_ranks(job, functions[0].ranks, timeout=timeout)
    return {name: [f"Rank {r}: {line}" for r, each in enumerate(by_rank) for line in each[name]] for name in by_rank[0]}
