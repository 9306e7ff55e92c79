"""A command under ``nanwatch parity`` sees its own writes, and nobody else does."""

import select
import socket
import subprocess
import sys
import textwrap
from functools import partial

import pytest

from lightning_nanwatch.attach.command import attaching_environment
from lightning_nanwatch.parity.probe.order import VARIABLE, Order
from lightning_nanwatch.parity.sandbox import landlock
from lightning_nanwatch.parity.sandbox.trackers import offline_variables

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Landlock")


def contents(folder):
    return {each: each.is_file() and (each.read_bytes(), each.stat().st_mode) for each in folder.rglob("*")}


def sandboxed(tmp_path, code, uses_landlock=False, **options):
    """Run this in a folder that has ``logs/old.txt`` and a link ``latest`` to that. It must change nothing there."""
    home, run = tmp_path / "home", tmp_path / "run"
    for folder in (home / "logs", run / "notes", run / "files", run / "tmp"):
        folder.mkdir(parents=True)
    (home / "logs" / "old.txt").write_text("old")
    (home / "latest").symlink_to("logs/old.txt")
    before = contents(home)
    order = Order(folder=str(run), uses_landlock=uses_landlock, **options)
    own = {VARIABLE: order.encode(), "TMPDIR": str(run / "tmp"), **offline_variables(str(run), False)}
    head = "import glob, os, shutil, sqlite3, subprocess, sys, tempfile\nfrom pathlib import Path\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    start = partial(subprocess.run, cwd=home, capture_output=True, text=True, timeout=100)
    done = start(command, env=attaching_environment() | own)
    assert done.returncode == 0, done.stderr
    assert contents(home) == before
    return order


WRITERS = {
    "overwrite": "Path('logs/old.txt').write_text('new'); assert open('latest').read() == 'new'",
    "append through a link": """
        print(file=open('latest', 'a'), flush=True)
        assert open('logs/old.txt').read() == 'old\\n'
    """,
    "truncate": "os.truncate('logs/old.txt', 1); os.chmod('latest', 0o400); assert os.path.getsize('latest') == 1",
    "remove": """
        os.remove('logs/old.txt')
        assert os.listdir('logs') == []
        os.rmdir('logs')
        assert not glob.glob('lo*')
    """,
    "start afresh": "shutil.rmtree('logs'); os.makedirs('logs/a'); assert os.listdir('logs') == ['a']",
    "rename a folder": """
        os.rename('logs', 'past')
        assert open('past/old.txt').read() == 'old' and not Path('logs').exists()
    """,
    "replace": """
        with tempfile.NamedTemporaryFile("w", dir="logs", delete=False) as draft:
            draft.write("new")
        os.replace(draft.name, "logs/old.txt")
        assert [each.read_text() for each in Path("logs").iterdir()] == ["new"]
    """,
    "move in": """
        Path(name := tempfile.mktemp()).write_text('new')
        shutil.move(name, 'logs/old.txt')
        shutil.copy2('latest', 'b')
    """,
    "link anew": "os.remove('latest'); os.symlink('logs', 'latest'); assert os.listdir('latest') == ['old.txt']",
    "work in a new folder": """
        home = os.getcwd()
        os.makedirs("outputs/1")
        os.chdir("outputs/1")
        Path("own").touch()
        assert os.getcwd() == home + "/outputs/1" and open("../../logs/old.txt").read() == "old"
        assert ["own"] in [files for _, _, files in os.walk(home)]
    """,
    "create only": """
        import pytest
        pytest.raises(FileExistsError, open, 'latest', 'x')
        pytest.raises(OSError, open, 'a/b', 'w')
    """,
    "a child": """
        subprocess.run([sys.executable, '-c', 'open("new", "w")'], check=True)
        assert os.path.isfile('new')
    """,
    "sqlite": "sqlite3.connect('logs/runs.db').execute('create table a (b)'); assert os.path.getsize('logs/runs.db')",
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_sees_what_it_has_done(tmp_path, name):
    sandboxed(tmp_path, WRITERS[name])


@needs_landlock
def test_landlock_stops_what_python_does_not_see(tmp_path):
    code = """
        import ctypes
        assert ctypes.CDLL(None).unlink(b"logs/old.txt") == -1
        assert subprocess.run("echo lost > latest || rm -r logs", shell=True).returncode
    """
    sandboxed(tmp_path, code, uses_landlock=True)


@pytest.mark.parametrize("allowed", [(), ("localhost",)])
def test_a_server_is_reached_only_if_it_is_allowed(tmp_path, allowed):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        code = f"import socket\ntry: socket.create_connection(('localhost', {port}))\nexcept PermissionError: pass"
        order = sandboxed(tmp_path, code, allowed_hosts=allowed)
        assert bool(select.select([server], [], [], 0)[0]) == bool(allowed)
    assert order.notes().get("refused") == (None if allowed else f"localhost:{port}")


@pytest.mark.parity
def test_trackers_that_are_told_to_go_online_stay_offline(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
            address = "http://127.0.0.1:{server.getsockname()[1]}"
            os.environ["WANDB_BASE_URL"] = address
            import mlflow, wandb
            wandb.init(mode="online").log({{"loss": 1}})
            mlflow.set_tracking_uri(address)
            mlflow.log_metric("loss", 1)
            mlflow.MlflowClient(address).create_experiment("trial")
        """
        order = sandboxed(tmp_path, code)
        assert not select.select([server], [], [], 0)[0] and "refused" not in order.notes()
