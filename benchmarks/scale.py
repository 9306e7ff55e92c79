"""Rank 0's work for one step at many ranks: ``python -m benchmarks.scale``.

One real rank trains a tiny model, in a run that is told of N members and is handed an N-row table in place of each
exchange. Timed is all that follows the exchange: the checksums, all judging, and the curves.
"""

import logging
import tempfile
import time
import warnings
from dataclasses import replace
from statistics import fmean, median
from typing import Any
from unittest import mock

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from benchmarks.models import Classifier, batches, network
from lightning_nanwatch import NanWatch
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.records.table import checksum_weights


def simulate(world: int, folder: str, steps: int = 400, bad_rank: int | None = None) -> tuple[list[float], int]:
    """Seconds for each step, and the table's bytes. ``bad_rank``'s loss is ten times too high in the second half."""
    noise, seconds, size = np.random.default_rng(0), [], 0
    columns: dict[str, int] = {}
    open_session, decide = Session.open, Session.decide

    def open_with_many(session: Session, *arguments: Any) -> None:
        group = session.group
        group.members = [replace(group.members[0], rank=rank, shard=rank) for rank in range(world)]
        group.world_size = world
        open_session(session, *arguments)
        columns.update(session._engine.rows._shared._columns)

    def all_reduce(words: torch.Tensor, **_: Any) -> None:
        nonlocal size
        table = words.numpy()
        weights = checksum_weights(table.shape[1] - 1)[:-1]
        first_tag = table[:1, -1] - table[:1, :-1] @ weights
        table[:] = table[0]
        values = table[:, :-1].view(np.float32)
        for name in ("loss", "grad_norm", "step_time"):
            values[:, columns[name]] *= noise.lognormal(0, 0.1, world)
        values[:, columns["data"]] = noise.permutation(world)
        if bad_rank is not None and len(seconds) >= steps // 2:
            values[bad_rank, columns["loss"]] *= 10
        table[:, -1] = table[:, :-1] @ weights + first_tag + np.arange(world, dtype=np.int32)
        size = table.nbytes

    def timed(session: Session, *arguments: Any) -> object:
        began = time.perf_counter()
        decision = decide(session, *arguments)
        seconds.append(time.perf_counter() - began)
        return decision

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with (
        mock.patch.object(Session, "open", open_with_many),
        mock.patch.object(Session, "decide", timed),
        mock.patch.object(RankGroup, "agree", lambda group, label, look, decide: decide({0: look()})),
        mock.patch("lightning_nanwatch.comm.shutdown.leave"),
        mock.patch.object(Session, "finish"),
        mock.patch("lightning_nanwatch.checks.device.start_up.StartUpTest.applies", return_value=False),
        mock.patch("torch.distributed.all_reduce", all_reduce),
        mock.patch("lightning_nanwatch.comm.exchange._ALL_REDUCES", steps),
    ):
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=TensorBoardLogger(folder, name="", version=""),
            callbacks=[NanWatch(diagnose=False)],
            log_every_n_steps=5,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Classifier(network("mlp")), DataLoader(batches("mlp", steps), batch_size=None))
    return seconds, size


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for world in (2, 64, 1024):
        with tempfile.TemporaryDirectory() as folder:
            seconds, size = simulate(world, folder, steps=2000)
        rows.append(f"| {world} | {size} | {median(seconds) * 1e3:.2f} | {fmean(seconds) * 1e3:.2f} |")
    print("\n| Ranks | Bytes in the table | Median ms a step | Mean ms a step |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
