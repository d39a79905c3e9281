"""A forked child is as fresh, as well reported and as sure to end as one that was started the slow way."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from halograph.tasks.cluster import forking
from halograph.tasks.cluster.forking import ForkServer
from halograph.tasks.cluster.rank_server import RANK_MODULES, rank_server
from support.cli import wait_until

CHILD = """
import json, os, subprocess, sys, time
from pathlib import Path

IMPORTED_BY, calls = os.getpid(), []

def main():
    calls.append(None)
    exec(sys.argv[1])
"""
TELL = "print(json.dumps({}), flush=True)".format
LINGER = TELL("[os.getpid(), subprocess.Popen(['sleep', '600']).pid, os.getppid()]") + "; time.sleep(600)"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def server(folder):
    with closing(ForkServer(["child"], {})) as server:
        yield server


def told(log):
    return json.loads(wait_until(lambda: log.exists() and log.read_text().endswith("\n") and log.read_text(), 60))


def answer(server, folder, expression, env=None, first="pass"):
    log = folder / "answer.log"
    log.unlink(missing_ok=True)
    assert server.start("child", [f"{first}; {TELL(expression)}"], log, env or {}, {}).wait() == 0, log.read_text()
    return told(log)


def await_the_end_of(*pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(runs, pids)), 30)


def test_children_share_their_imports_and_nothing_else(server, folder, monkeypatch):
    facts = "[IMPORTED_BY, os.getppid(), len(calls), os.environ.get('OWN'), os.getcwd(), __import__('edited').NAME]"
    (folder / "edited.py").write_text("NAME = 'old'")
    importer, parent, *first = answer(server, folder, facts, {"OWN": "1"})
    assert importer == parent and first == [1, "1", os.getcwd(), "old"]
    (folder / "edited.py").write_text("NAME = 'newer'")
    monkeypatch.chdir(folder)
    assert answer(server, folder, facts) == [importer, parent, 1, None, str(folder), "newer"]


def test_a_working_folder_that_cannot_be_entered_stops_no_child(server, folder, monkeypatch):
    monkeypatch.setattr(forking, "_working_folder", lambda: str(folder / "child.py"))
    assert answer(server, folder, "os.getcwd()") == os.getcwd()


def test_a_child_has_its_own_command_line_and_only_its_own_descriptors(server, folder):
    other = server.start("child", [LINGER], folder / "other.log", {}, {})
    reader, writer = os.pipe()
    code = "os.write(int(os.environ['PIPE']), str(len(os.listdir('/proc/self/fd'))).encode()); time.sleep(600)"
    child = server.start("child", [code], folder / "log", {}, {"PIPE": writer})
    os.close(writer)
    assert os.read(reader, 9) == b"5"  # the standard three, the pipe, and the listing's own
    _, _, parent = told(folder / "other.log")
    commands = [[word for word in process.cmdline() if word] for process in psutil.Process(parent).children()]
    assert [sys.executable, "-P", "-m", "child", code] in commands
    child.end()
    assert os.read(reader, 9) == b"" and other.poll() is None
    os.close(reader)


@pytest.mark.parametrize(
    ("code", "status", "logged"),
    [("sys.exit(3)", 3, ""), ("1 / 0", 1, "ZeroDivisionError"), ("os.kill(os.getpid(), 15)", -signal.SIGTERM, "")],
)
def test_the_status_and_log_are_the_childs(server, folder, code, status, logged):
    assert server.start("child", [code], folder / "log", {}, {}).wait() == status
    assert logged in (folder / "log").read_text()


@pytest.mark.parametrize("victim", [None, "child", "server"])
def test_a_child_takes_its_own_children_with_it(server, folder, victim):
    child = server.start("child", [LINGER], folder / "log", {}, {})
    pid, grandchild, parent = told(folder / "log")
    os.kill({"child": pid, "server": parent}[victim], signal.SIGKILL) if victim else child.end()
    assert child.wait() == -signal.SIGKILL
    await_the_end_of(pid, grandchild)
    assert (answer(server, folder, "os.getppid()") == parent) == (victim != "server")


def test_a_shared_server_ends_the_children_of_a_killed_process(server, folder):
    shared = server.share()
    script = (
        "import pathlib, sys; from halograph.tasks.cluster.forking import ForkServer;"
        f"ForkServer(['child'], {{}}, {shared}).start('child', sys.argv[1:], pathlib.Path('log'), {{}}, {{}}).wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script, LINGER], cwd=folder, pass_fds=[shared]) as asker:
        try:
            pid, grandchild, parent = told(folder / "log")
        finally:
            asker.kill()
    await_the_end_of(pid, grandchild)
    assert answer(server, folder, "os.getppid()") == parent


def test_an_idle_server_leaves_and_another_comes_when_needed(server, folder, monkeypatch):
    monkeypatch.setattr(forking, "IDLE_SECONDS", 0.2)
    first = answer(server, folder, "os.getppid()", first="time.sleep(0.5)")
    await_the_end_of(first)
    importer, parent = answer(server, folder, "[IMPORTED_BY, os.getppid()]")
    assert importer == parent != first


@pytest.mark.parametrize(("ending", "status"), [("raise ImportError", 1), ("os._exit(7)", 7)])
def test_an_import_that_fails_or_kills_shows_in_the_childs_log(server, folder, ending, status):
    (folder / "child.py").write_text(f"import os; print('no such library', flush=True); {ending}")
    assert server.start("child", [], folder / "log", {}, {}).wait() == status
    assert "no such library" in (folder / "log").read_text()


def test_nothing_waits_for_imports_that_are_no_longer_wanted(server, folder):
    (folder / "child.py").write_text("import time; time.sleep(600)")
    child = server.start("child", [], folder / "log", {}, {})
    child.end()
    server.close()
    assert child.wait() == -signal.SIGKILL


def test_ranks_find_torch_imported_and_get_threads_and_random_numbers_of_their_own(folder, monkeypatch):
    """If an import asked for a GPU, after which no child could use one, it would end the server here."""
    (folder / "no_gpu.py").write_text(
        "from torch import cuda; cuda.is_available = cuda.device_count = cuda.init = None"
    )
    monkeypatch.setattr("halograph.tasks.cluster.rank_server.RANK_MODULES", ("no_gpu", *RANK_MODULES))
    first = "loaded = 'halograph.trainer.work' in sys.modules; import numpy, torch; ones = torch.ones(600, 600)"
    draws = "[numpy.random.random(), torch.rand((), dtype=torch.float64).item()]"
    facts = f"[loaded, torch.get_num_threads(), (ones @ ones).mean().item(), {draws}]"
    threads = min(2, psutil.cpu_count(logical=False))  # MKL takes no more
    with closing(rank_server(threads)) as server:
        (*one, drawn), (*other, drawn_again) = (answer(server, folder, facts, first=first) for _ in range(2))
    assert one == other == [True, threads, 600] and set(drawn).isdisjoint(drawn_again)
