"""The launcher of child ranks. Its hosts import no torch here, so each starts in a moment."""

import os
import signal
import subprocess
import sys
import time

import cloudpickle
import pytest

from lightning_nanwatch.comm.launcher import LaunchError, Outcome, open_launcher, to_blame
from lightning_nanwatch.utils.processes import is_running

KILLED_CALLER = """
import os, subprocess, sys, time
from lightning_nanwatch.comm.launcher import open_launcher

def job():
    print(os.getppid(), os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
    yield time.sleep(60)

with open_launcher([], output=1) as launcher:
    launcher.run({0: job}, 60)
"""


@pytest.fixture(autouse=True)
def jobs_travel_by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def launcher():
    with open_launcher([], output=2) as opened:
        yield opened


def job_that(act):
    def job():
        yield os.getpid()
        yield "acting"
        act()

    return job


def ends_soon(pids):
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("act", "failure", "detail"),
    [
        (lambda: 1 / 0, "error", "ZeroDivisionError at test_launcher.py"),
        (lambda: sys.exit(0), "error", "SystemExit at test_launcher.py"),
        (lambda: os._exit(3), "crash", "died with exit code 3"),
        (lambda: os._exit(0), "crash", "died with exit code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crash", "died from signal 9"),
        (lambda: time.sleep(60), "hang", "no answer within 1 s"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "hang", "no answer within 1 s"),
    ],
)
def test_a_failure_keeps_earlier_results_spares_other_jobs_and_leaves_no_process(act, failure, detail):
    with open_launcher([], output=2) as launcher:
        sound, failed = launcher.run({0: job_that(int), 1: job_that(act)}, 1).values()
    assert sound.failure is None
    assert (failed.failure, failed.step) == (failure, "acting")
    assert failed.detail.startswith(detail)
    assert not is_running(*sound.results)
    assert not is_running(*failed.results)


def test_a_hang_names_its_line(launcher):
    def sleep():
        time.sleep(60)

    assert launcher.run({0: job_that(sleep)}, 0.5)[0].line == f"test_launcher.py:{sleep.__code__.co_firstlineno + 1}"


def test_the_limit_is_for_each_step(launcher):
    outcome = launcher.run({0: lambda: (time.sleep(0.4) for _ in range(5))}, 1)[0]
    assert outcome == Outcome([None] * 5)


def test_a_crash_is_seen_while_a_grandchild_holds_the_pipe(launcher):
    def fork_and_die():
        if os.fork():
            os._exit(3)
        time.sleep(60)

    assert launcher.run({0: job_that(fork_and_die)}, 30)[0].failure == "crash"


def test_a_failure_can_stop_the_wait_for_the_others(launcher):
    jobs = {0: job_that(lambda: time.sleep(60)), 1: job_that(lambda: 1 / 0)}
    outcomes = launcher.run(jobs, 30, stop_on_failure=True)
    assert [each.failure for each in outcomes.values()] == [None, "error"]


def test_a_failed_child_stays_until_the_next_run(launcher):
    (pid,) = launcher.run({0: job_that(lambda: 1 / 0)}, 30)[0].results
    assert is_running(pid)
    launcher.run({}, 30)
    assert not is_running(pid)


@pytest.mark.parametrize(
    ("failures", "blamed"),
    [([None, None], []), (["error", "crash"], [1]), (["hang", "error", "error"], [1, 2]), (["hang", None], [0])],
)
def test_the_most_direct_failure_is_blamed(failures, blamed):
    assert to_blame({rank: Outcome(failure=each) for rank, each in enumerate(failures)}) == blamed


def test_a_host_that_cannot_start_says_why(capfd):
    with open_launcher(["no_such_module"], output=2) as launcher, pytest.raises(LaunchError, match="exit code 1"):
        launcher.run({}, 30)
    assert "no_such_module" in capfd.readouterr().err


def test_a_host_that_dies_is_no_failure_of_the_job(launcher):
    with pytest.raises(LaunchError, match="signal 9"):
        launcher.run({0: job_that(lambda: os.kill(os.getppid(), signal.SIGKILL))}, 30)


def test_nothing_outlives_a_killed_caller(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", KILLED_CALLER], stdout=subprocess.PIPE, env=environment) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        caller.kill()
    assert len(pids) == 3
    assert ends_soon(pids)
