"""The run's record, while the run goes and after each kind of end."""

import json
import os
import shutil
import signal
import socket
import time
from datetime import datetime, timedelta, timezone
from unittest import mock

import fsspec
import psutil
import pytest
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanwatch import NanWatch
from lightning_nanwatch.cli import main
from lightning_nanwatch.records import run_record
from lightning_nanwatch.records.incident import utc_now
from lightning_nanwatch.records.run_record import RankRow
from lightning_nanwatch.utils import host_memory
from tests.support.models import (
    OWN,
    Net,
    Ready,
    Validated,
    batches,
    curve,
    fit,
    hooks,
    loader,
    make_trainer,
    spoiled,
    status,
    the_alarm,
)
from tests.support.ranks import ROOT, launch, run_python, run_ranks
from tests.support.records import OnRecords, in_order, marked, number_of, records

STORED = ROOT / "tests" / "fixtures" / "run_record_1"


def test_it_is_running_in_each_call_and_finished_between_them(tmp_path):
    def job(rank):
        states = []

        def look(*_):
            dist.barrier()
            states.append(status(tmp_path)["state"])
            dist.barrier()

        trainer = make_trainer(tmp_path, [NanWatch(), hooks(on_train_start=look, on_test_start=look)], **OWN)
        trainer.fit(model := Validated(), loader(batches(rank)))
        look()
        trainer.test(model, loader(batches(rank)))
        look()
        return states, os.getpid()

    seen = run_ranks(job)
    assert seen[0][0] == ["running", "finished", "running", "finished"]
    rows = status(tmp_path)["ranks"]
    assert [(row["host"], row["pid"], row["step"]) for row in rows] == [
        (socket.gethostname(), pid, 6) for _, pid in seen
    ]
    assert all(
        row["memory"]["process"] > 0 and 0 < row["memory"]["host_used"] < row["memory"]["host_limit"] for row in rows
    )


@pytest.mark.parametrize("world", [1, 2])
def test_a_stop_and_an_exception(tmp_path, world):
    def job(rank):
        fit(tmp_path / "stop", Net(), spoiled(rank, 0))
        fit(tmp_path / "error", Net(lambda *_: 1 / 0), batches(rank))

    launch(job, world)
    stop, error = status(tmp_path / "stop"), status(tmp_path / "error")
    assert (stop["state"], error["state"]) == ("stopped", "failed")
    assert "NaN" in stop["reason"] and "ZeroDivisionError" in error["reason"]
    incident = the_alarm(tmp_path / "stop")
    assert abs(datetime.now(timezone.utc) - datetime.fromisoformat(incident.time)) < timedelta(minutes=2)
    assert incident.devices[0]["pid"] == stop["ranks"][0]["pid"]


@pytest.mark.slow
def test_a_stuck_run_shows_its_line_and_is_lost_after_sigkill_with_its_curves_whole(tmp_path):
    class Blocking(Ready):
        def __getitem__(self, index):
            if index == 12 and os.environ["RANK"] == "1":
                time.sleep(7.5)  # the mount
                (tmp_path / "live.json").write_text(json.dumps(live := status(tmp_path)))
                for row in live["ranks"]:
                    os.kill(row["pid"], signal.SIGKILL)
            return self.items[index]

    def job(rank):
        data = loader(batches(rank, 20))
        data = type(data)(Blocking(data.dataset.items), batch_size=None)
        make_trainer(tmp_path, log_every_n_steps=5, **OWN).fit(Net(), data)

    launch(job, timeout=30)
    live = json.loads((tmp_path / "live.json").read_text())
    stuck = live["ranks"][1]
    assert (live["state"], stuck["phase"], number_of(stuck["source"])) == (
        "running",
        "loading",
        marked("the mount", __file__),
    )
    assert stuck["idle_seconds"] > 2
    after = status(tmp_path)
    assert (after["state"], [row["step"] for row in after["ranks"]]) == ("lost", [12, 11])
    assert list(curve(tmp_path, "rank_1", "nanwatch/train_loss")) == [4, 9]


@pytest.mark.slow
def test_curves_in_a_remote_folder_show_while_the_run_goes(tmp_path):
    def job(_):
        uploaded = []
        upload = mock.patch("fsspec.implementations.memory.MemoryFileSystem.pipe_file", autospec=True)
        upload.start().side_effect = lambda _, path, content: uploaded.append((path, content))

        def wait(*_):
            time.sleep(6.5)
            (tmp_path / "rank_0").mkdir()
            for path, content in uploaded:
                if "rank_0" in path:
                    (tmp_path / "rank_0" / os.path.basename(path)).write_bytes(content)

        fsspec.filesystem("memory").makedirs("/bucket", exist_ok=True)
        logger = TensorBoardLogger("memory://bucket")
        fit(tmp_path, Net(), batches(0), [NanWatch(), hooks(on_train_end=wait)], logger=logger, log_every_n_steps=2)

    run_ranks(job, 1)
    assert list(curve(tmp_path, "rank_0", "nanwatch/train_loss")) == [1, 3, 5]


def test_a_dead_ranks_report_has_its_last_batch_and_memory(tmp_path):
    def job(rank):
        def start(trainer, module, batch, batch_idx):
            time.sleep(2.5 * (batch_idx == 1))

        class Dying(OnRecords):
            def training_step(self, batch, batch_idx):
                if (rank, batch_idx) == (1, 3):
                    os.abort()  # NCCL's watchdog does this after a failed kernel.
                return self.loss(batch)

        fit(tmp_path, Dying(), in_order(records(), rank), [NanWatch(), hooks(on_train_batch_start=start)])

    launch(job, timeout=30)
    incident = the_alarm(tmp_path)
    assert (incident.summary, incident.ranks, incident.step) == ("A rank has died", [1], 3)
    assert [each["index"] for each in incident.samples] == list(range(49, 64, 2))
    assert "GiB on the host" in incident.details["Memory"] and "memory" not in incident.details["Next"]
    assert (status(tmp_path)["state"], status(tmp_path)["ranks"][1]["state"]) == ("failed", "gone")


@pytest.mark.slow
def test_one_rank_writes_one_file_every_few_seconds_and_nothing_after_the_run(tmp_path):
    def job(rank):
        writes = mock.patch.object(run_record, "write", wraps=run_record.write).start()
        slow = hooks(on_train_batch_end=lambda *_: time.sleep(0.05))
        began = time.monotonic()
        fit(tmp_path / "run", Net(), batches(rank, 60), [NanWatch(), slow])
        during, seconds = writes.call_count, time.monotonic() - began
        dist.barrier()
        if rank == 0:
            shutil.rmtree(tmp_path / "run")
        time.sleep(2.5)
        return during, seconds

    (writes, seconds), *others = run_ranks(job, 3)
    assert 2 < writes <= 3 + seconds / 2
    assert [each[0] for each in others] == [0, 0] and not (tmp_path / "run").exists()


def test_with_no_logger_and_no_folder_a_healthy_run_writes_none(tmp_path):
    run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank), logger=False))
    assert not list(tmp_path.iterdir())


def write(folder, state="running", age=0, ranks=2, **row):
    then = (datetime.now(timezone.utc) - timedelta(seconds=age)).isoformat()
    rows = [RankRow(rank, "elsewhere", 7, time=then, phase="forward", **row).to_json() for rank in range(ranks)]
    with mock.patch.object(run_record, "utc_now", return_value=then):
        run_record.write(folder / run_record.FILE_NAME, state, None, rows)


@pytest.mark.parametrize(
    ("state", "age", "shown"), [("running", 5, "running"), ("running", 99, "lost"), ("finished", 99, "finished")]
)
def test_a_run_on_another_host_is_judged_by_its_age(tmp_path, state, age, shown):
    write(tmp_path, state, age)
    assert status(tmp_path)["state"] == shown


def test_of_many_ranks_the_odd_one_is_shown_first_and_names_stay_text(tmp_path, capsys):
    rows = [RankRow(rank, "n", 7, time=utc_now(), phase="backward", source="a.py:1") for rank in range(1024)]
    rows[700] = RankRow(700, "n", 7, time=utc_now(), phase="loading", source="<b>\x1b[2J.py:2")
    run_record.write(tmp_path / run_record.FILE_NAME, "running", None, [each.to_json() for each in rows])
    assert main(["status", str(tmp_path)]) == main(["report", str(tmp_path), "--html", str(tmp_path / "a.html")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[4].split()[0] == "700" and "\x1b" not in lines[4] and len(lines) < 24
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;" in page and page.index("The run is going") < page.index("No incidents")


def test_a_shorter_record_replaces_a_longer_one(tmp_path):
    write(tmp_path, ranks=8)
    write(tmp_path, "finished")
    assert len(status(tmp_path)["ranks"]) == 2


def test_the_commands_open_version_1_and_import_no_torch():
    program = (
        "import sys; from lightning_nanwatch.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    shown = run_python("-c", program, "status", str(STORED), "--json")
    assert (shown.returncode, json.loads(shown.stdout)["state"]) == (0, "lost")
    assert json.loads(shown.stdout)["ranks"][1]["source"] == "data.py:88"
    reported = run_python("-c", program, "report", str(STORED))
    assert reported.returncode == 0 and reported.stdout.startswith("The run is lost")


@pytest.mark.parametrize("content", [None, "", "[]", '{"state": "running", "time": 3, "reason": null, "ranks": []}'])
def test_no_record_or_a_damaged_one_gets_a_clear_error(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / run_record.FILE_NAME).write_text(content)
    assert main(["status", str(tmp_path)]) == 2
    assert ("there is no record" if content is None else "cannot be read") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "1000", "job/memory.current": "700", "job/memory.stat": "inactive_file 100"},
        ),
        (
            "4:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/job/memory.usage_in_bytes": "700",
                "memory/job/memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_the_limit_of_a_control_group_counts(tmp_path, monkeypatch, line, files):
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.used_and_limit()[1] == psutil.virtual_memory().total
    for name, text in (files | {"membership": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.used_and_limit() == (600, 1000)


@pytest.mark.gpu
def test_the_record_has_the_devices_memory(tmp_path):
    run_ranks(lambda rank: fit(tmp_path, Net(), batches(rank), accelerator="cuda").steps, 1)
    memory = status(tmp_path)["ranks"][0]["memory"]
    assert 0 < memory["device_used"] < memory["device_limit"]
