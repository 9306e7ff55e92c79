"""The launcher of child ranks. Its hosts import no torch here, so each starts in a moment."""

import os
import signal
import subprocess
import sys
import time

import cloudpickle
import pytest

from lightning_nanwatch.comm.launcher import LaunchError, Outcome, launch, to_blame
from lightning_nanwatch.utils.processes import is_running

KILLED_CALLER = """
import os, subprocess, sys, time
from lightning_nanwatch.comm.launcher import launch

def job():
    print(os.getppid(), os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
    yield time.sleep(60)

launch(lambda launcher: launcher.run({0: job}, 60))
"""


@pytest.fixture(autouse=True)
def jobs_travel_by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def run(jobs, limit, **options):
    return launch(lambda launcher: launcher.run(jobs, limit, **options))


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
    sound, failed = run({0: job_that(int), 1: job_that(act)}, 1).values()
    assert sound.failure is None
    assert (failed.failure, failed.step) == (failure, "acting")
    assert failed.detail.startswith(detail)
    assert not is_running(*sound.results)
    assert not is_running(*failed.results)


def test_a_hang_names_its_line():
    def sleep():
        time.sleep(60)

    assert run({0: job_that(sleep)}, 0.5)[0].line == f"test_launcher.py:{sleep.__code__.co_firstlineno + 1}"


def test_the_limit_is_for_each_step():
    outcome = run({0: lambda: (time.sleep(0.4) for _ in range(5))}, 1)[0]
    assert outcome == Outcome([None] * 5)


def test_a_crash_is_seen_while_a_grandchild_holds_the_pipe():
    def fork_and_die():
        if os.fork():
            os._exit(3)
        time.sleep(60)

    assert run({0: job_that(fork_and_die)}, 30)[0].failure == "crash"


def test_a_failure_can_stop_the_wait_for_the_others():
    jobs = {0: job_that(lambda: time.sleep(60)), 1: job_that(lambda: 1 / 0)}
    outcomes = run(jobs, 30, stop_on_failure=True)
    assert [each.failure for each in outcomes.values()] == [None, "error"]


def test_a_failed_child_stays_until_the_next_run():
    def watch(launcher):
        (pid,) = launcher.run({0: job_that(lambda: 1 / 0)}, 30)[0].results
        before = is_running(pid)
        launcher.run({}, 30)
        return before, is_running(pid)

    assert launch(watch) == (True, False)


@pytest.mark.parametrize(
    ("failures", "blamed"),
    [([None, None], []), (["error", "crash"], [1]), (["hang", "error", "error"], [1, 2]), (["hang", None], [0])],
)
def test_the_most_direct_failure_is_blamed(failures, blamed):
    assert to_blame({rank: Outcome(failure=each) for rank, each in enumerate(failures)}) == blamed


def test_a_host_that_throws_says_why(capfd):
    with pytest.raises(LaunchError, match="exit code 1"):
        launch(lambda launcher: 1 / 0)
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_host_that_dies_is_no_failure_of_the_job():
    with pytest.raises(LaunchError, match="signal 9"):
        run({0: job_that(lambda: os.kill(os.getppid(), signal.SIGKILL))}, 30)


def test_children_keep_off_standard_output(capfd):
    run({0: job_that(lambda: print("a library's log"))}, 30)
    assert capfd.readouterr() == ("", "a library's log\n")


def test_nothing_outlives_a_killed_caller(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", KILLED_CALLER], stderr=subprocess.PIPE, env=environment) as caller:
        pids = [int(pid) for pid in caller.stderr.readline().split()]
        caller.kill()
    assert len(pids) == 3
    assert ends_soon(pids)
