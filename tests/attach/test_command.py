"""``nanwatch run`` as a real command, under each launcher."""

import os
import signal
import subprocess
import sys

import pytest

from lightning_nanwatch.cli import main
from tests.support.models import alarms, the_alarm
from tests.support.ranks import NANWATCH, ROOT, free_port, run_command, torchrun

TRAINING = """
import os, sys, time, torch, torch.distributed as dist
from tests.support.scripts import loader_of, mlp, samples, train, wrapped

def work(rank=None, port=None):
    if rank is not None:
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    train(wrapped(mlp()), loader_of(samples(x={37: torch.nan})))
"""
WAYS = {
    "python": "work()",
    "torchrun": "dist.init_process_group('gloo'); work(); dist.destroy_process_group()",
    "spawn": "torch.multiprocessing.spawn(work, (sys.argv[1],), 2)",
    "fork": "torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method='fork')",
    "srun": "work(int(os.environ['SLURM_PROCID']), sys.argv[1])",
}
#: This starts two tasks as srun does.
SRUN = [
    "sh",
    "-c",
    'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@"; s=$?; wait; exit $s',
    "",
]


def watched(folder, *command, options=(), **environment):
    return run_command(*NANWATCH, "run", *options, "--", *command, cwd=folder, **environment)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_launcher_gets_the_rank_and_the_record(tmp_path, way):
    (tmp_path / "train.py").write_text(f"{TRAINING}\nif __name__ == '__main__':\n    {WAYS[way]}\n")
    launcher = torchrun() if way == "torchrun" else [*SRUN * (way == "srun"), sys.executable]
    done = watched(tmp_path, *launcher, "train.py", str(free_port()))
    incident = the_alarm(tmp_path)
    assert done.returncode == 1 and "attached to nothing" not in done.stderr
    assert (incident.ranks, incident.samples[0]["index"]) == ([int(way != "python")], 37)


@pytest.mark.slow
def test_a_lightning_script_gets_the_callback_with_the_options(tmp_path):
    script = """
from tests.support.models import Net, loader, make_trainer, spoiled
make_trainer(".", [], devices=1, strategy="auto").fit(Net(), loader(spoiled(0, 0)))
"""
    done = watched(tmp_path, sys.executable, "-c", script, options=["--nanwatch.on_nonfinite=skip"])
    assert (done.returncode, the_alarm(tmp_path).action) == (0, "skip") and "NanWatch warning" not in done.stderr


@pytest.mark.slow
def test_a_guard_block_keeps_its_own_options_and_is_watched_once(tmp_path):
    block = """
from lightning_nanwatch import guard
optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
with guard(model, optimizer, "skip", "logs"):
    train(model, loader_of(samples(x={37: torch.nan})), optimizer)
"""
    assert watched(tmp_path, sys.executable, "-c", TRAINING + block).returncode == 0
    assert the_alarm(tmp_path).action == "skip"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_script_that_trains(tmp_path, number):
    script = TRAINING + "train(mlp()); print('ready', flush=True); time.sleep(60)"
    command = [*NANWATCH, "run", "--", sys.executable, "-c", script]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(20) == -number


def test_the_exit_status_and_the_output_pass_through(tmp_path):
    done = watched(tmp_path, "sh", "-c", "echo said; exit 7")
    assert (done.returncode, done.stdout) == (7, "said\n") and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("flags", "reason"), [(["-I"], "python -I"), ([], "has imported torch")])
def test_it_says_why_it_attached_to_nothing(tmp_path, flags, reason):
    done = watched(tmp_path, sys.executable, *flags, "-c", "pass")
    assert done.returncode == 0 and "attached to nothing" in done.stderr and reason in done.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    script = "import sitecustomize, sys; print(sitecustomize.MARK, 'torch' in sys.modules)"
    assert watched(tmp_path, sys.executable, "-c", script, PYTHONPATH=f"{tmp_path}:{ROOT}").stdout == "mine False\n"


@pytest.mark.slow
def test_watching_leaves_the_scripts_logging_as_it_is(tmp_path):
    script = (
        TRAINING + "train(mlp()); import logging; logging.basicConfig(format='mine: %(message)s'); logging.error(1)"
    )
    assert watched(tmp_path, sys.executable, "-c", script).stderr.endswith("mine: 1\n") and not alarms(tmp_path)


def test_a_script_without_python_is_refused_with_a_hint(tmp_path):
    done = watched(tmp_path, "train.py")
    assert done.returncode == 2 and "python train.py" in done.stderr and "attached" not in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "there is no command"),
        (["--nanwatch.hang_timout=5", "--", "true"], "Did you mean --nanwatch.hang_timeout?"),
        (["--nanwatch.on_nonfinite=ignore", "--", "true"], "skip"),
        (["--nanwatch.hang_timeout", "--", "true"], "needs a value"),
    ],
)
def test_misuse_is_named(capsys, words, said):
    assert main(["run", *words]) == 2 and said in capsys.readouterr().err
