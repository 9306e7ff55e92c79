"""SIGTERM on a job that is stuck, and on one that is not."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import threading
import time

import pytest

from lightning_nanwatch import NanWatch, read_incidents
from lightning_nanwatch.liveness import stalled_sigterm
from lightning_nanwatch.liveness.sigterm_trap import SigtermTrap
from tests.support.models import Net, alarms, batches, fit, hooks, status, the_alarm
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
