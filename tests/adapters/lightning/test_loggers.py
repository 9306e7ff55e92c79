"""Curves and incidents in the user's own loggers, read back through the real clients, which reach no network."""

import csv
import json
import os
import random
import threading
import time

import pytest
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_nanwatch import NanWatch, RankCurves, read_incidents
from lightning_nanwatch.adapters.lightning import loggers
from lightning_nanwatch.reporting import delivery
from tests.support.models import NAN, Net, Validated, batches, curve, events, fit, hooks, spoiled
from tests.support.ranks import launch, run_ranks

KEY = "nanwatch/train_loss/rank_1"


class Logs(Validated):
    def training_step(self, batch, batch_idx):
        self.log("own", float(batch_idx))
        return self.loss(batch)


def train(folder, rank, logger, callbacks=(), model=Logs, **options):
    watches = [NanWatch("skip"), *callbacks]
    return fit(
        folder, model(), spoiled(rank, 1), watches, batches(rank, 2), logger=logger, log_every_n_steps=1, **options
    )


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    data, records, pending, at = next(folder.rglob("*.wandb")).read_bytes(), [], b"", 7
    while at + 7 <= len(data):  # The file has LevelDB's log format, with blocks of 32 KiB.
        at += (left := -at % 32768) * (left < 7)
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            records, pending = [*records, Record.FromString(pending)], b""
    rows = [{i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in r.history.item} for r in records]
    return [row for row in rows if row], [each.alert for each in records if each.HasField("alert")]


@pytest.mark.parametrize("sets_steps", [False, True])
def test_wandb(tmp_path, sets_steps):
    def job(rank):
        os.environ.update({f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")})
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        logger = WandbLogger(save_dir=tmp_path, offline=True)
        direct = hooks(
            on_train_epoch_end=lambda t, _: logger.experiment.log({"own": t.current_epoch}, step=t.current_epoch)
        )
        if sets_steps:
            fit(
                tmp_path,
                Net(),
                spoiled(rank, 1),
                [NanWatch("skip"), direct],
                logger=logger,
                log_every_n_steps=1,
                max_epochs=2,
            )
            logger.experiment.log({"own": 2}, step=2)
        else:
            train(tmp_path, rank, logger)
        logger.experiment.finish()

    run_ranks(job)
    rows, alerts = wandb_records(tmp_path)
    assert [row["own"] for row in rows if "own" in row] == ([0, 1, 2] if sets_steps else [0, 1, 2, 4, 5])
    ours = {row["nanwatch/step"]: row[KEY] for row in rows if KEY in row}
    stored = curve(next(tmp_path.glob("nanwatch/run_*")), "rank_1", "nanwatch/train_loss")
    assert list(ours) == list(stored) and ours[4] == pytest.approx(stored[4])
    steps = [row["trainer/global_step"] for row in rows if "trainer/global_step" in row]
    assert steps == sorted(steps) and "NaN loss" in alerts[0].text
    assert any(
        "dataset" in each.read_text() or "position 2" in each.read_text()
        for each in tmp_path.glob("wandb/**/*.table.json")
    )
    assert not list(tmp_path.glob("wandb/**/bundle.pt"))


def test_mlflow(tmp_path):
    def job(rank):
        os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
        logger = MLFlowLogger(save_dir=str(tmp_path / "store"))
        train(tmp_path, rank, [logger, TensorBoardLogger(tmp_path, name="board", version="")])
        if rank == 0:
            client, run = logger.experiment, logger.run_id
            steps = [sorted(each.step for each in client.get_metric_history(run, key)) for key in (KEY, "own")]
            return steps, client.get_run(run).data.tags, [each.path for each in client.list_artifacts(run, "nanwatch")]

    steps, tags, artifacts = run_ranks(job)[0]
    assert steps == [list(range(6)), [0, 1, 2, 4, 5]] and "NaN loss" in tags["nanwatch.nonfinite"]
    assert artifacts == ["nanwatch/step_3_nonfinite_1.txt"]
    assert not [*tmp_path.glob("store/**/bundle.pt"), *tmp_path.glob("store/rank_*"), *tmp_path.glob("store/nanwatch")]
    assert len(curve(tmp_path / "board", "rank_1", "nanwatch/train_loss")) == 6
    assert "nanwatch/" not in str(events(tmp_path, "board").Tags()["scalars"])


class Own(Logger):
    name = version = "own"

    def __init__(self, on_ours=lambda: None):
        super().__init__()
        self.rows, self.on_ours = [], on_ours

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if any(key.startswith("nanwatch/") for key in metrics):
            self.on_ours()
        self.rows.append((step, metrics))


def test_any_logger_gets_the_curves_and_none_holds_up_training(tmp_path):
    def job(rank):
        sound, broken, free = Own(), Own(lambda: 1 / 0), threading.Event()
        stuck, release = Own(free.wait), hooks(on_train_end=lambda *_: free.set())
        table = CSVLogger(tmp_path, name="table", version="")
        assert train(tmp_path, rank, [sound, broken, stuck, table], [release]).steps == 6
        train(tmp_path, rank, banded := Own(), [RankCurves(max_rank_runs=1)])
        return sound.rows, stuck.rows, banded.rows

    first = launch(job)[0]
    sound, stuck, banded = first.value
    assert [[step for step, row in rows if KEY in row] for rows in (sound, stuck)] == [list(range(6))] * 2
    assert any("nanwatch/val_loss/rank_1" in row for _, row in sound) and "nanwatch/train_loss/band_max" in banded[0][1]
    assert first.output.count("could not write to Own") == 1 and len(list(tmp_path.glob("nanwatch/run_*"))) == 2
    with open(tmp_path / "table" / "metrics.csv") as file:
        assert sum(bool(row[KEY]) for row in csv.DictReader(file)) == 6


def test_a_logger_that_is_too_slow_for_the_runs_end_gets_no_further_points(tmp_path):
    def job(rank):
        delivery._LAST_WAIT = loggers._Any.patience = 0.2
        free = threading.Event()
        train(tmp_path, rank, stuck := Own(free.wait))
        free.set()
        for thread in threading.enumerate():
            if thread.name == "nanwatch-logger":
                thread.join()
        return [step for step, row in stuck.rows if "nanwatch/train_loss/rank_0" in row]

    (only,) = launch(job, 1)
    assert only.value == [0] and only.output.count("Own is slow") == 1


class Slow(Own):
    """It draws random numbers, and notes whether it was ever used by two threads at once."""

    callers = most_callers = 0

    def log_metrics(self, metrics, step=None):
        self.callers += 1
        self.most_callers = max(self.most_callers, self.callers)
        time.sleep(random.uniform(0.06, 0.08))
        super().log_metrics(metrics, step)
        self.callers -= 1


def test_a_slow_logger_takes_turns_with_training_and_its_further_draws_are_undone(tmp_path):
    def job(rank):
        results = []
        for callbacks in ([], [NanWatch()]):
            random.seed(0)
            fit(tmp_path, Logs(), batches(rank), callbacks, logger=(slow := Slow()), log_every_n_steps=1)
            results.append((random.random(), slow.most_callers))
        return results, [step for step, row in slow.rows if "nanwatch/train_loss/rank_0" in row]

    (((bare, watched), steps),) = run_ranks(job, 1)
    assert bare == watched and steps == list(range(6))


def test_without_a_logger_a_healthy_run_leaves_nothing_unless_it_is_asked_to(tmp_path):
    def job(rank):
        for name, callback in {
            "plain": NanWatch(),
            "curves": RankCurves(),
            "given": NanWatch(dirpath=tmp_path / "mine"),
        }.items():
            fit(tmp_path / name, Net(dropout=0.1), batches(rank), [callback], logger=False, log_every_n_steps=1)

    assert "shared_rng" in launch(job)[0].output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["curves", "mine"]
    assert curve(tmp_path / "mine", "rank_1", "nanwatch/train_loss") and list(
        tmp_path.glob("curves/nanwatch/run_*/rank_1")
    )
    assert read_incidents(tmp_path / "nanwatch") == []


def test_on_incident_is_called_on_rank_0_before_the_stop_and_may_fail(tmp_path):
    def job(rank):
        seen, data = [], spoiled(rank, 1)
        data[4][0][0, 0] = NAN
        watch = NanWatch("skip", max_consecutive_skips=1, on_incident=lambda each: seen.append(each.action) or 1 / 0)
        return fit(tmp_path, Net(), data, [watch]).error.step, seen

    exits = launch(job)
    assert [each.value for each in exits] == [(4, ["skip", "raise"]), (4, [])]
    assert exits[0].output.count("on_incident raised") == 1
