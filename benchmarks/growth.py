"""Jobs in which the pack's cost could grow faster than the job: ``python -m benchmarks.growth [NAME ...]``.

Each runs on one rank unless it says otherwise. A ratio is that of the median step with the pack to the one without.
"""

import logging
import pickle
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.models import Classifier, batches, network
from lightning_nanwatch import NanWatch, NanWatchError
from lightning_nanwatch.checks.collectives.check import crossed_calls, packed
from lightning_nanwatch.liveness.calls import Call
from lightning_nanwatch.liveness.history import Noted


def batch_ends(model: Classifier, data: list[Any], **options: Any) -> list[float]:
    """The times at which the run began, each batch ended and the run ended. Any ``options`` turn on the pack."""
    times = [time.perf_counter()]
    clock = LambdaCallback(on_train_batch_end=lambda *_: times.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder, suppress(NanWatchError):
        Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=[*([NanWatch(**options)] if options else []), clock],
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, DataLoader(data, batch_size=None, collate_fn=lambda each: each))
    return [*times, time.perf_counter()]


def added_ms(build: Callable[[], Classifier], data: list[Any]) -> str:
    bare, watched = (batch_ends(build(), data, **options)[1:-1] for options in ({}, {"diagnose": True}))
    steps = [median(b - a for a, b in zip(each, each[1:], strict=False)) * 1e3 for each in (bare, watched)]  # noqa: RUF007
    return f"{steps[1] - steps[0]:.2f} ms added to {steps[0]:.2f}"


def idle_buffer() -> str:
    def build(rows: int) -> Classifier:
        model = Classifier(network("mlp"))
        model.register_buffer("table", torch.randn(rows, 128))
        return model

    return "; ".join(f"{rows // 2048} MiB: {added_ms(lambda: build(rows), batches('mlp', 200))}" for rows in (1, 65536))  # noqa: B023


class Sparse(Classifier):
    def __init__(self, rows: int) -> None:
        super().__init__(nn.Sequential(nn.EmbeddingBag(rows, 16, sparse=True), nn.Linear(16, 10)))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def sparse_embedding() -> str:
    data = [[torch.randint(1000, (32, 4)), torch.randint(10, (32,))] for _ in range(60)]
    return "; ".join(f"{rows:,} rows: {added_ms(lambda: Sparse(rows), data)}" for rows in (1000, 10**7))  # noqa: B023


class KeepsItsBatch(Classifier):
    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch  # Lightning's own walk through the lists would hide the pack's.


def long_lists() -> str:
    def data(length: int) -> list[Any]:
        extras = {
            "records": [{"id": each, "words": ["a"] * 8} for each in range(length)],
            "tokens": [list(range(length))] * 32,
            "vocabulary": {str(each): each for each in range(length)},
        }
        return [[*batch, extras] for batch in batches("mlp", 100)]

    return "; ".join(f"{n:,} items: {added_ms(lambda: KeepsItsBatch(network('mlp')), data(n))}" for n in (100, 10**5))


def collectives() -> str:
    def posted(rank: int) -> bytes:
        strings = ({"device": rank, "key": turn % 8} for turn in range(256))
        calls = [Call("all_reduce", "float32[1]", lines=(("train.py", 10),), strings=each) for each in strings]
        return pickle.dumps(packed([Noted(turn, turn // 2, call) for turn, call in enumerate(calls)]))

    posts = [posted(rank) for rank in range(1024)]
    began = time.perf_counter()
    assert crossed_calls(dict(enumerate(map(pickle.loads, posts)))) is None
    return f"{(time.perf_counter() - began) * 1e3:.0f} ms"


def diagnosis() -> str:
    data = batches("tensors", 3)
    data[2] = [data[2][0].index_fill(0, torch.tensor(5), torch.nan), data[2][1]]
    *_, last_batch, end = batch_ends(Classifier(network("tensors")), data, diagnose=True)
    return f"{end - last_batch:.1f} s"


class Logging(Classifier):
    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = super().training_step(batch, batch_idx)
        self.log_dict(dict.fromkeys(self.names[::40], loss.detach()))
        return loss


def track() -> str:
    def added(count: int) -> float:
        model = Logging(network("mlp"))
        model.names = [f"value_{each}" for each in range(count)]
        without, tracked = (batch_ends(model, batches("mlp", 4), track=each) for each in ([], model.names))
        return (tracked[-1] - tracked[0]) - (without[-1] - without[0])

    return "; ".join(f"{count:,} names: {added(count):.1f} s" for count in (1000, 4000))


JOBS = {
    "idle_buffer": ("a buffer that no step writes", idle_buffer),
    "sparse_embedding": ("a sparse embedding", sparse_embedding),
    "long_lists": ("a batch with long lists and dicts", long_lists),
    "collectives": ("rank 0 compares 256 collectives of 1,024 simulated ranks that agree", collectives),
    "diagnosis": ("a step with a NaN sample and its diagnosis, with 5,000 tensors", diagnosis),
    "track": ("what `track` adds to a run of 4 steps, which logs one name in 40", track),
}


def main() -> None:
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    batch_ends(Classifier(network("mlp")), batches("mlp", 2), diagnose=True)  # The first run pays for imports.
    print("\n| Job | Result |\n|---|---|")
    for name in sys.argv[1:] or JOBS:
        title, measure = JOBS[name]
        print(f"| {title} | {measure()} |", flush=True)


if __name__ == "__main__":
    main()
