"""Child processes that start at once, as a server has made their imports beforehand. See `fork_server.py`."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from halograph.tasks.cluster.processes import NO_TELEMETRY, end, spawn_python

IDLE_SECONDS = 60  # without a child, after which a server leaves and frees its memory
END_SECONDS = 10  # for a killed child to go
COMMAND_BYTES = 400  # a child can show its own command line only in the room that the server's took


class ForkServer:
    """`env` has what libraries read as they are imported, such as thread limits. It is the same for all children.

    `shared` is a descriptor from another process's `share`. If that server leaves, this process starts its own.
    """

    def __init__(self, modules: Sequence[str], env: Mapping[str, str], shared: int | None = None) -> None:
        self._modules, self._env = json.dumps(list(modules)).encode(), dict(env)
        self._control = None if shared is None else socket.socket(fileno=shared)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def warm(self) -> None:
        """Have the imports made now. This does not wait for them."""
        self._send(self._modules)

    def share(self) -> int:
        """A descriptor for another process, whose children then run where this server does."""
        return self._send(b"[]").fileno()

    def start(
        self, module: str, arguments: Sequence[str], log: Path, env: Mapping[str, str], descriptors: Mapping[str, int]
    ) -> "Child":
        """As `spawn_python` would run `-m module`, which must have a `main`. This does not wait for the imports.

        The child inherits `descriptors`, and finds the number of each in the variable of that name.
        """
        env = {**os.environ, **NO_TELEMETRY, **self._env, **env}
        order = {"module": module, "arguments": arguments, "env": env, "descriptors": [*descriptors]}
        log.parent.mkdir(parents=True, exist_ok=True)
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output, tempfile.TemporaryFile() as file:
            file.write(json.dumps(order | {"folder": _working_folder()}).encode())
            file.seek(0)
            self._send(self._modules, [theirs.fileno(), file.fileno(), output.fileno(), *descriptors.values()])
        return Child(ours, ["-m", module, *arguments], log, env, descriptors)

    def close(self) -> None:
        """End a server that this process started, and so its children."""
        if self._control:
            self._control.close()
        if self._process and self._process.poll() is None:
            end(self._process)
        self._control = self._process = None

    def _send(self, message: bytes, descriptors: Sequence[int] = ()) -> socket.socket:
        with self._lock:
            if self._control:
                with suppress(ConnectionError):  # it has left
                    socket.send_fds(self._control, [message], descriptors)
                    return self._control
            self.close()
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                socket.send_fds(self._control, [message], descriptors)
                server = ["-m", "halograph.tasks.cluster.fork_server", str(theirs.fileno()), str(IDLE_SECONDS)]
                command = [*server, " " * COMMAND_BYTES]
                self._process = spawn_python(command, Path(os.devnull), self._env, [theirs.fileno()])
            return self._control


class Child:
    """It ends with this process, with its server, and with all that it has started itself.

    If the server leaves before it has forked, the child is started the slow way. So whatever killed the server in
    its imports shows in the child's own log and status.
    """

    def __init__(
        self, line: socket.socket, command: list[str], log: Path, env: dict[str, str], descriptors: Mapping[str, int]
    ) -> None:
        self._line, self._command, self._log, self._env = line, command, log, env
        self._descriptors = {name: os.dup(descriptor) for name, descriptor in descriptors.items()}
        self._pid: int | None = None
        self._status = -int(signal.SIGKILL)  # unless we hear otherwise: that is what a server's death does to it
        self._unwanted = False
        self._starting, self._ended = threading.Lock(), threading.Event()
        threading.Thread(target=self._follow, name="child", daemon=True).start()

    def poll(self) -> int | None:
        return self._status if self._ended.is_set() else None

    def wait(self) -> int:
        self._ended.wait()
        return self._status

    def end(self) -> None:
        """One that has not been forked yet is not waited for. The server will kill it as soon as it is."""
        with self._starting, suppress(OSError):
            self._unwanted = True
            self._line.shutdown(socket.SHUT_WR)
        if self._pid and not self._ended.is_set():
            _kill_group(self._pid)
            self._ended.wait(END_SECONDS)

    def _follow(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._ended.set)
            lines = stack.enter_context(stack.enter_context(self._line).makefile("rb"))
            pid, process = lines.readline(), None
            with self._starting:
                try:
                    process = None if pid or self._unwanted else self._spawn()
                    self._pid = process.pid if process else int(pid) if pid else None
                finally:
                    for descriptor in self._descriptors.values():
                        os.close(descriptor)
            if process:
                self._status = process.wait()
                end(process)
            elif status := lines.readline():
                self._status = int(status)
            elif self._pid:
                _kill_group(self._pid)

    def _spawn(self) -> subprocess.Popen[bytes]:
        numbers = {name: str(descriptor) for name, descriptor in self._descriptors.items()}
        return spawn_python(self._command, self._log, self._env | numbers, list(self._descriptors.values()))


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was deleted under a long-lived worker
        return "/"
