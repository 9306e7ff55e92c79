"""Step time over a bare Trainer, on two real ranks: ``python -m benchmarks.step_time``.

Whole runs differ by more than the cost being measured. So each rank keeps one Trainer for each variant, in a thread
of its own, and they take turns at one step each in shuffled order. The median of the paired ratios is the usual step;
the ratio of the totals includes periodic work. A second bare Trainer shows the noise.
"""

import argparse
import gc
import logging
import os
import random
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import SpikeDetection
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models import USUAL, build
from benchmarks.peers import AllReduceAlone, IsFiniteLoop, MinimalGuard
from lightning_nanwatch import NanWatch

RANKS, WARM_UP = 2, 10
OURS = ("bare", "bare again", "our all-reduce alone", "NanWatch()")
VARIANTS: dict[str, Callable[[], list[Callback]]] = {
    "bare": list,
    "bare again": list,
    "detect_anomaly": list,
    "isfinite loop and a vote": lambda: [IsFiniteLoop()],
    "SpikeDetection": lambda: [SpikeDetection(atol=1e9)],
    "minimal guard": lambda: [MinimalGuard()],
    "our all-reduce alone": lambda: [AllReduceAlone()],
    "NanWatch()": lambda: [NanWatch()],
}


class Turns(Callback):
    """Runs a Trainer in a thread that stops after each step."""

    def __init__(self, variant: str, name: str, steps: int, options: argparse.Namespace, folder: str) -> None:
        self.anomaly = variant == "detect_anomaly"
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.seconds: list[float] = []
        model, data, batch = build(name, options.scale, options.small)
        self.parameters = sum(each.numel() for each in model.parameters())
        samples = batch * RANKS * (steps + WARM_UP + 2)  # one long epoch
        dataset = torch.utils.data.Subset(TensorDataset(*data), torch.arange(samples).remainder(512).tolist())
        gpus = torch.cuda.device_count() if options.accelerator != "cpu" else 0
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
        devices = [torch.device("cuda", rank % gpus) if gpus else self.device for rank in range(RANKS)]
        self.trainer = Trainer(
            accelerator=self.device.type,
            strategy=DDPStrategy(parallel_devices=devices, process_group_backend="nccl" if gpus > 1 else "gloo"),
            devices=RANKS if gpus != 1 else 1,
            max_steps=steps + WARM_UP + 1,
            callbacks=[*VARIANTS[variant](), self],
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        self.thread = threading.Thread(target=self.fit, args=(model, DataLoader(dataset, batch)), daemon=True)
        self.thread.start()
        self.done.acquire()

    def fit(self, model: Any, loader: Any) -> None:
        try:
            torch.set_num_threads(1)
            self.trainer.fit(model, loader)
        except BaseException:
            logging.exception("a variant failed")
            os._exit(1)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.done.release()
        self.go.acquire()

    def step(self) -> None:
        dist.barrier()
        with torch.autograd.set_detect_anomaly(self.anomaly):  # the switch is global
            start = time.perf_counter()
            self.go.release()
            self.done.acquire()
            self.seconds.append(time.perf_counter() - start)

    def finish(self) -> None:
        self.go.release()
        self.thread.join()


def measure(name: str, options: argparse.Namespace, folder: str) -> dict[str, str]:
    factor = 10 if name == "mlp" else 1
    steps = {each: (options.steps if each in OURS else options.peer_steps) * factor for each in VARIANTS}
    turns = {each: Turns(each, name, count, options, folder) for each, count in steps.items() if count}
    gc.freeze()  # or one full collection of all the Trainers' objects lands in some variant's total
    order = random.Random(0)
    for number in range(WARM_UP + max(steps.values())):
        for each in order.sample(list(turns), len(turns)):
            if number < WARM_UP + steps[each]:
                turns[each].step()
    for each in turns.values():
        each.finish()
    gc.unfreeze()
    bare = turns.pop("bare")
    base = bare.seconds[WARM_UP:]
    column = {"": f"{name}, {median(base) * 1e3:.3g} ms, {bare.parameters / 1e6:.2g}M parameters"}
    for variant, each in turns.items():
        own = each.seconds[WARM_UP:]
        typical = median(a / b for a, b in zip(own, base, strict=False))
        column[variant] = f"{typical:.3f} ({sum(own) / sum(base[: len(own)]):.3f})"
    return column


def rank_main(rank: int, port: int, options: argparse.Namespace) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        columns = [measure(name, options, folder) for name in options.models]
    if rank == 0:
        print("\nMedian of paired ratios (ratio of totals)\n")
        for row in columns[0]:
            print(f"| {row} | {' | '.join(column[row] for column in columns)} |")
            print("" if row else "|---" * (len(columns) + 1) + "|\n", end="")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(USUAL), choices=list(USUAL))
    parser.add_argument("--steps", type=int, default=400, help="timed steps; ten times as many for the MLP")
    parser.add_argument("--peer-steps", type=int, default=20, help="the same for the peers; 0 leaves them out")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of parameters")
    parser.add_argument("--small", action="store_true", help="steps of about half the length")
    parser.add_argument("--accelerator", default="auto", choices=["auto", "cpu"])
    options = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # glibc gives each thread an arena and hands freed pages back, which alone moves a variant by 2%.
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_MMAP_MAX_="0")
    torch.multiprocessing.spawn(rank_main, (port, options), RANKS)


if __name__ == "__main__":
    main()
