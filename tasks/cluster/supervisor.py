"""A Dask worker's side of a rank: it starts the process, keeps its events, and ends it if the driver goes away.

The rank is no Dask task. Dask would rerun a lone task of a dead worker, which could only hang, and a task cannot be
interrupted.
"""

import json
import os
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from halograph.tasks.cluster.processes import end, log_tail, spawn_python

LIFELINE_SECONDS = 20  # without a poll for this long, the driver is taken for dead

_ranks: dict[str, "_Rank"] = {}


class _Rank:
    def __init__(self, name: str, request: str, log: Path, env: dict[str, str], pass_fds: list[int]) -> None:
        self.events: deque[dict[str, Any]] = deque()
        self.unpolled_seconds = 0
        self._name, self._log = name, log
        reader, writer = os.pipe()
        try:
            env = {**env, "HALOGRAPH_EVENTS_FD": str(writer)}
            self.process = spawn_python(["-m", "halograph.trainer.rank", request], log, env, [writer, *pass_fds])
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self._listener = threading.Thread(target=self._listen, args=(reader,), daemon=True)
        self._listener.start()
        threading.Thread(target=self._report_exit, daemon=True).start()
        threading.Thread(target=self._hold_lifeline, daemon=True).start()

    def _listen(self, reader: int) -> None:
        with os.fdopen(reader) as lines:
            self.events.extend(json.loads(line) for line in lines if line.endswith("\n"))

    def _report_exit(self) -> None:
        status = self.process.wait()
        end(self.process)  # its children, which may hold the pipe open
        self._listener.join(5)
        self.events.append({"kind": "exit", "status": status, "log": log_tail(self._log) if status else ""})

    def _hold_lifeline(self) -> None:
        # Ticks rather than the clock, so that time for which this worker was itself held up does not count.
        while self.unpolled_seconds < LIFELINE_SECONDS:
            time.sleep(1)
            self.unpolled_seconds += 1
        stop(self._name)


def launch(name: str, request: str, log: str, env: dict[str, str], host: str) -> str:
    """Start a rank, and return the address where its group meets. Rank 0 is given none, and opens it."""
    if "HALOGRAPH_STORE" in env:
        _ranks[name] = _Rank(name, request, Path(log), env, [])
        return env["HALOGRAPH_STORE"]
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        store = f"{host}:{listener.getsockname()[1]}"
        env = {**env, "HALOGRAPH_STORE": store, "HALOGRAPH_STORE_FD": str(listener.fileno())}
        _ranks[name] = _Rank(name, request, Path(log), env, [listener.fileno()])
    return store


def poll(name: str) -> list[dict[str, Any]]:
    """The events since the last poll."""
    rank = _ranks.get(name)
    if rank is None:
        return [{"kind": "lost", "reason": f"heard nothing from the driver for {LIFELINE_SECONDS} s"}]
    rank.unpolled_seconds = 0
    return [rank.events.popleft() for _ in range(len(rank.events))]


def stop(name: str) -> None:
    rank = _ranks.pop(name, None)
    if rank is not None and rank.process.poll() is None:
        end(rank.process)
