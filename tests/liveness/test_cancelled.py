"""SIGTERM on a job that is stuck, and on one that is not."""

import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from lightning_nanwatch import NanWatch, read_incidents
from lightning_nanwatch.liveness import stalled_sigterm
from lightning_nanwatch.liveness.sigterm_trap import SigtermTrap
from tests.support.models import OWN, Net, alarms, batches, fit, hooks, loader, make_trainer, spoiled, status, the_alarm
from tests.support.own_loop import guarded
from tests.support.ranks import launch, run_ranks
from tests.support.records import line_of


def cancel_in(seconds):
    stalled_sigterm._STALLED = 2
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM)).start()


def stick(rank, seconds=60):
    cancel_in(3)
    time.sleep(seconds * rank)  # stuck


@pytest.mark.parametrize("place", ["own loop", "setup"])
def test_the_report_is_written_and_then_the_signal_ends_each_rank(tmp_path, place):
    def job(rank):
        if place == "setup":
            fit(tmp_path, Net(), batches(rank), [NanWatch(), hooks(setup=lambda *_, **__: stick(rank))])
        with guarded(tmp_path) as (_, train):
            train(batches(rank)[0])
            stick(rank)
            train(batches(rank)[1])

    exits = launch(job, timeout=30)
    assert exits[1].code == -signal.SIGTERM and exits[0].code
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.ranks, incident.source) == ("hang", [1], line_of("stuck", __file__))
    assert status(tmp_path)["state"] == "failed"
    assert "SIGTERM came after" in exits[1].output.splitlines()[-1]


def test_a_rank_that_sees_the_report_done_before_it_has_heard_it_still_ends_with_the_verdict(tmp_path):
    def job(rank):
        hold_back = stalled_sigterm.StalledSigterm._hold_back

        def late(self):
            stalled_sigterm.StalledSigterm._hold_back = hold_back
            heartbeat = self._group.heartbeat
            deadline = time.monotonic() + 2
            while not heartbeat.channel.store.check([stalled_sigterm._REPORTED]) and time.monotonic() < deadline:
                heartbeat.beat()
                self._collector.answer()
                time.sleep(0.01)
            hold_back(self)

        if rank == 1:
            stalled_sigterm.StalledSigterm._hold_back = late
        with guarded(tmp_path) as (_, train):
            train(batches(rank)[0])
            stick(rank)
            train(batches(rank)[1])

    assert "SIGTERM came after" in launch(job, timeout=30)[1].output


@pytest.mark.slow
def test_the_programs_own_handler_still_gets_it_and_a_run_that_goes_on_leaves_a_note(tmp_path):
    def job(rank):
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(True))
        with guarded(tmp_path) as (_, train):
            train(batches(rank)[0])
            stick(rank, 6)
            train(batches(rank)[1])
        return got

    assert run_ranks(job) == [[True]] * 2
    assert [each.severity for each in read_incidents(tmp_path) if each.kind == "hang"] == ["note"]


def test_a_run_that_moves_gets_no_report(tmp_path):
    def job(rank):
        with guarded(tmp_path) as (_, train):
            cancel_in(1.5)
            for batch in batches(rank, 200):
                train(batch)
                time.sleep(0.05)

    assert -signal.SIGTERM in [each.code for each in launch(job)]
    assert not any("SIGTERM" in each.summary for each in alarms(tmp_path))


def test_a_rank_that_is_slow_to_exit_after_a_stop_takes_its_launchers_sigterm_quietly(tmp_path):
    def linger():
        deadline = time.monotonic() + 20
        while not (tmp_path / "got").exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    def delay_exit(trainer, _):
        if trainer.is_global_zero:
            multiprocessing.util.Finalize(None, linger, exitpriority=0)

    def job(_):
        for name in ("MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK", "NODE_RANK"):
            del os.environ[name]
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "got").touch())
        callbacks = [NanWatch(), hooks(on_train_start=delay_exit)]
        fit(tmp_path, Net(), spoiled(0, 0), callbacks, devices=2, strategy="ddp_fork")

    (launcher,) = launch(job, 1)
    assert "NanWatchError" in launcher.error
    assert "Traceback" not in launcher.output
    assert (tmp_path / "got").exists()
    assert status(tmp_path)["state"] == "stopped"


@pytest.mark.parametrize("error", ["NanWatchError", "ZeroDivisionError"])
def test_sigterm_does_not_replace_the_error_of_a_run_that_has_failed(tmp_path, error):
    def job(rank):
        def cancel(trainer, *_):
            if rank == 0:
                signal.raise_signal(signal.SIGTERM)
                print("noted", trainer.received_sigterm, flush=True)

        def loss(net, batch, index):
            return net.loss(batch) * (1 / (3 - index) if error == "ZeroDivisionError" else 1)

        callbacks = [NanWatch(), hooks(on_exception=cancel)]
        try:
            make_trainer(tmp_path, callbacks, **OWN).fit(Net(loss), loader(spoiled(rank, 1)))
        except Exception as raised:
            return type(raised).__name__, signal.getsignal(signal.SIGTERM)

    exits = launch(job, timeout=40)
    assert [each.value for each in exits] == [(error, signal.SIG_DFL)] * 2
    assert "noted True" in exits[0].output


def test_sigterm_while_a_stop_is_reported_makes_no_rank_wait(tmp_path):
    def job(rank):
        watch = NanWatch(on_incident=lambda _: signal.raise_signal(signal.SIGTERM))
        return fit(tmp_path, Net(), spoiled(rank, 1), [watch]).error.kind

    assert run_ranks(job, timeout=25) == ["nonfinite"] * 2


def test_sigterm_on_one_rank_during_a_stops_diagnosis_leaves_the_verdict_whole(tmp_path):
    def job(rank):
        calls = []

        def loss(net, batch, index):
            calls.append(index)
            if rank == 0 and calls.count(3) == 2:
                signal.raise_signal(signal.SIGTERM)
            return net.loss(batch)

        return fit(tmp_path, Net(loss), spoiled(rank, 0)).error.cause

    assert run_ranks(job, timeout=25) == ["data"] * 2


def test_a_handler_that_exits_while_a_stop_is_reported_leaves_the_stop_as_the_reason(tmp_path):
    def job(rank):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        with guarded(tmp_path, on_incident=lambda _: signal.raise_signal(signal.SIGTERM)) as (_, train):
            list(map(train, spoiled(rank, 1)))

    assert "SystemExit: 143" in launch(job, timeout=30)[0].error
    assert status(tmp_path)["state"] == "stopped" and "NaN" in status(tmp_path)["reason"]


def test_the_trap_keeps_a_handler_that_was_set_meanwhile_and_is_not_inherited():
    def job(_):
        got = []
        trap = SigtermTrap()
        trap.set()
        child = multiprocessing.Process(target=time.sleep, args=(30,))
        child.start()
        child.terminate()
        child.join(5)
        trap.set()
        signal.signal(signal.SIGTERM, lambda *_: got.append(True))
        trap.release()
        signal.raise_signal(signal.SIGTERM)
        return child.exitcode, got

    assert run_ranks(job, 1) == [(-signal.SIGTERM, [True])]


@pytest.mark.slow
def test_a_trapped_process_that_holds_the_gil_still_ends():
    def job(_):
        SigtermTrap().set()
        subprocess.Popen(["sh", "-c", f"sleep 1; kill {os.getpid()}"])
        for _ in range(2):  # The signal interrupts the first call.
            ctypes.PyDLL(None).sleep(60)

    assert launch(job, 1, timeout=25)[0].code == -signal.SIGALRM


def test_the_programs_own_alarm_and_handlers_are_not_taken_for_sigterm():
    def job(_):
        trap = SigtermTrap()
        trap.set()
        signal.alarm(10)
        after_alarm = trap.has_caught
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        after_handlers = trap.has_caught
        trap.release()
        return after_alarm, after_handlers, signal.alarm(0)

    assert run_ranks(job, 1) == [(False, False, 10)]


def test_sigterm_ends_a_trapped_process_that_has_set_an_alarm_handler_since():
    def job(_):
        trap = SigtermTrap()
        trap.set()
        signal.signal(signal.SIGALRM, print)
        signal.raise_signal(signal.SIGTERM)
        print("held back", trap.has_caught, flush=True)
        trap.release()

    (ended,) = launch(job, 1)
    assert (ended.code, ended.output) == (-signal.SIGTERM, "held back True\n")
