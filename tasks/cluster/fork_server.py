"""A process that imports some modules once, and then forks a child on request. `forking.py` is its other side.

It runs nothing but imports itself, so each child starts as fresh as a new interpreter that had made them.

A message on the control socket names the modules to import. To ask for a child, it also carries descriptors: a socket
of the child's own, a file with the order, the log, and those that the child is to inherit. The child's socket is told
its pid and later its exit status, a line each. When the other end closes, the child is killed.
"""

import ctypes
import importlib
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from halograph.tasks.cluster.collector import uncollected
from halograph.tasks.cluster.tether import die_with

MESSAGE_BYTES, MOST_DESCRIPTORS = 1 << 14, 16


def serve(control: socket.socket, idle_seconds: float) -> list[int] | None:
    """Returns in each child, with its descriptors. Returns None in the server, once it has been idle for so long."""
    children: dict[int, socket.socket] = {}  # by pid
    killed: set[int] = set()
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    while True:
        watched = [control, woken, *(line for pid, line in children.items() if pid not in killed)]
        ready = _readable(watched, None if children else idle_seconds)
        if not ready:
            return None
        if woken in ready:
            woken.recv(MESSAGE_BYTES)
        for pid, line in list(children.items()):
            if line in ready:
                _kill(pid)
                killed.add(pid)
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _kill(pid)  # what it started; its pid is not free for reuse until it has been waited for
                _tell(line, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                children.pop(pid).close()
                killed.discard(pid)
        if control not in ready:
            continue
        message, descriptors, *_ = socket.recv_fds(control, MESSAGE_BYTES, MOST_DESCRIPTORS)
        if not message:
            return None
        _import(json.loads(message))
        if not descriptors:
            continue
        line, server = socket.socket(fileno=descriptors.pop(0)), os.getpid()
        if (pid := os.fork()) == 0:
            die_with(server)
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (control, woken, waker, line, *children.values()):
                inherited.close()
            return descriptors
        children[pid] = line
        _tell(line, pid)
        for descriptor in descriptors:
            os.close(descriptor)


def _readable(sockets: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    poller = select.poll()  # `select` refuses the high descriptor that a busy parent may have handed down
    for each in sockets:
        poller.register(each, select.POLLIN)
    ready = dict(poller.poll(None if seconds is None else 1000 * seconds))
    return [each for each in sockets if each.fileno() in ready]


def _import(modules: list[str]) -> None:
    """An error ends the server. Children then start the slow way, and meet it where they have a log."""
    with uncollected():
        for module in modules:
            importlib.import_module(module)
    sys.stdout.flush()


def _tell(line: socket.socket, number: int) -> None:
    with suppress(OSError):
        line.sendall(b"%d\n" % number)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # it may not have made its group yet
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _become(order_file: int, log: int, *inherited: int) -> None:
    """Carry on as `python -m MODULE ARGUMENTS` would, for a module whose `main` is all that it runs."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    with open(order_file, "rb") as file:
        order = json.load(file)
    with suppress(OSError):  # a process can inherit a folder that it may not enter, as under `sudo -u`
        os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["env"] | dict(zip(order["descriptors"], map(str, inherited), strict=True)))
    _show_as([sys.executable, "-P", "-m", order["module"], *order["arguments"]])
    importlib.invalidate_caches()
    _seed_anew()
    sys.argv = [order["module"], *order["arguments"]]
    importlib.import_module(order["module"]).main()


def _seed_anew() -> None:
    """A fork does that only for Python's own generator. Every rank would draw the same in a user's class."""
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _show_as(command: list[str]) -> None:
    """Write over the command line that `ps` shows, as far as there is room."""
    with suppress(OSError, ValueError):
        room = len(Path("/proc/self/cmdline").read_bytes())
        if start := ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value:
            ctypes.memmove(start, b"\0".join(map(os.fsencode, command))[: room - 1].ljust(room, b"\0"), room)


if __name__ == "__main__":
    if descriptors := serve(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2])):
        _become(*descriptors)
    else:
        os._exit(0)  # unloading torch takes longer than anything else that is left to do
