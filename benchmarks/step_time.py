"""Step time over a run without the pack, on two real ranks: ``python -m benchmarks.step_time``.

Whole runs differ by more than the cost being measured. So each variant has two processes of its own, with the allocator
and the garbage collector as users have them, and the variants take short turns in shuffled order. The median of the
paired ratios is the usual step, and the ratio of the totals includes periodic work. A second bare run shows the noise.
"""

import argparse
import logging
import multiprocessing
import os
import random
import socket
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from statistics import median

import torch

from benchmarks.models import SHAPES
from benchmarks.variants import RANKS, VARIANTS, Job

WARM_UP = 10  # This many turns are not timed.
STEPS_IN_A_TURN = {"cnn": 1, "transformer": 1, "mlp": 20, "tensors": 1}
USUAL = ["bare again", "minimal guard", "SpikeDetection", "NanWatch", "guard", "nanwatch run", "NanWatch under FSDP2"]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["benchmarks.variants", "torch._dynamo", "torch.utils.tensorboard"])


def rank_main(variant: str, workload: str, turns: int, gpus: int, folder: str, environment: dict, pipe: Connection):
    os.environ.update(environment)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    steps, began = 0, time.perf_counter()

    def after_step() -> None:
        nonlocal steps, began
        steps += 1
        if steps % STEPS_IN_A_TURN[workload] == 0:
            if gpus:
                torch.cuda.synchronize(int(environment["RANK"]) % gpus)
            pipe.send(time.perf_counter() - began)
            pipe.recv()
            began = time.perf_counter()

    VARIANTS[variant][0](Job(workload, turns * STEPS_IN_A_TURN[workload], gpus, folder, after_step))
    torch.distributed.destroy_process_group()


class Run:
    """The two ranks of one variant. They stop after each turn."""

    def __init__(self, variant: str, workload: str, turns: int, gpus: int, folder: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(RANKS)}
        self._pipes, self._processes = [], []
        for rank in range(RANKS):
            ours, theirs = PROCESSES.Pipe()
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            arguments = (variant, workload, turns, gpus, folder, environment, theirs)
            self._processes.append(PROCESSES.Process(target=rank_main, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self.seconds = [self._wait()]

    def _wait(self) -> float:
        return max([pipe.recv() for pipe in self._pipes])

    def _go(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)

    def take_turn(self) -> None:
        self._go()
        self.seconds.append(self._wait())

    def finish(self) -> None:
        self._go()
        for process in self._processes:
            process.join()


def take_turns(workload: str, names: list[str], turns: int, gpus: int) -> dict[str, list[float]]:
    """Start each variant afresh, and return the seconds of its timed turns."""
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: Run(name, workload, WARM_UP + turns, gpus, f"{folder}/{name}") for name in names}
        order = random.Random(0)
        for _ in range(WARM_UP + turns - 1):
            for name in order.sample(names, len(names)):
                runs[name].take_turn()
        for run in runs.values():
            run.finish()
    return {name: run.seconds[WARM_UP:] for name, run in runs.items()}


def measure(workload: str, variants: list[str], turns: int, gpus: int, rounds: int = 1) -> dict[str, str]:
    """Return one column of the table. FSDP2 is measured on the transformer, and it cannot share one GPU."""
    variants = [each for each in variants if "FSDP2" not in each or (workload == "transformer" and gpus != 1)]
    names = list(dict.fromkeys(name for each in variants for name in (VARIANTS[each][1], each) if name))
    timed = [take_turns(workload, names, turns, gpus) for _ in range(rounds)]
    seconds = {name: [turn for each in timed for turn in each[name]] for name in names}
    column = {}
    for name, own in seconds.items():
        if (baseline := VARIANTS[name][1]) is None:
            column[name] = f"{median(own) / STEPS_IN_A_TURN[workload] * 1e3:.3g} ms"
        else:
            base = seconds[baseline]
            pairs = list(zip(own, base, strict=True))
            added = median(a - b for a, b in pairs) / STEPS_IN_A_TURN[workload] * 1e3
            column[name] = f"{median(a / b for a, b in pairs):.3f} ({sum(own) / sum(base):.3f}), {added:+.1f} ms"
    return column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--variants", nargs="+", default=USUAL, choices=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=100, help="timed steps in a round; 20 times as many for the MLP")
    parser.add_argument("--rounds", type=int, default=2, help="how often the processes are started afresh")
    parser.add_argument("--accelerator", default="auto", choices=["auto", "cpu"])
    options = parser.parse_args()
    gpus = torch.cuda.device_count() if options.accelerator != "cpu" else 0
    columns = {name: measure(name, options.variants, options.steps, gpus, options.rounds) for name in options.models}
    print("\nMedian of paired ratios (ratio of totals), and of paired differences\n")
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for variant in VARIANTS:
        if any(cells := [column.get(variant, "") for column in columns.values()]):
            print(f"| {variant} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
