"""A Dask worker's side of a rank: it starts the process, keeps its events, and ends it if the driver goes away.

The rank is no Dask task. Dask would rerun a lone task of a dead worker, which could only hang, and a task cannot be
interrupted.
"""

import asyncio
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import distributed

from halograph.tasks.cluster.hardware import interface_of
from halograph.tasks.cluster.processes import end, log_tail, spawn_python

LIFELINE_SECONDS = 20  # without a poll for this long, the driver is taken for dead
SCHEDULER_SECONDS = 120  # for which the driver and the ranks wait out a scheduler that is silent or restarting

_ranks: dict[str, "_Rank"] = {}


class _Rank:
    def __init__(
        self, name: str, request: str, log: Path, env: dict[str, str], pass_fds: list[int], worker: distributed.Worker
    ) -> None:
        self.events: deque[dict[str, Any]] = deque()
        self.unpolled_seconds = 0
        self._name, self._log, self._worker = name, log, worker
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
            # Polls come through the scheduler, so its pauses do not count either.
            if self.unpolled_seconds > 1 and self.process.poll() is None and not self._scheduler_answers():
                break
        stop(self._name)

    def _scheduler_answers(self) -> bool:
        """Waits for it, as long as the driver would."""
        deadline = time.monotonic() + SCHEDULER_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._worker.status == distributed.Status.running:
            with suppress(OSError, RuntimeError, CancelledError):
                echo = self._worker.scheduler.echo(data="there?")
                asyncio.run_coroutine_threadsafe(echo, cast(Any, self._worker.loop).asyncio_loop).result(left)
                return True
            time.sleep(1)
        return False


def launch(name: str, request: str, log: str, env: dict[str, str], host: str, dask_worker: distributed.Worker) -> str:
    """Start a rank, and return the address where its group meets. Rank 0 is given none, and opens it."""
    env = {**defaults_for(interface_of(host), os.environ), **env}
    if "HALOGRAPH_STORE" in env:
        _ranks[name] = _Rank(name, request, Path(log), env, [], dask_worker)
        return env["HALOGRAPH_STORE"]
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        store = f"{host}:{listener.getsockname()[1]}"
        env = {**env, "HALOGRAPH_STORE": store, "HALOGRAPH_STORE_FD": str(listener.fileno())}
        _ranks[name] = _Rank(name, request, Path(log), env, [listener.fileno()], dask_worker)
    return store


def defaults_for(interface: str | None, site: Mapping[str, str]) -> dict[str, str]:
    """What a rank's environment needs, apart from whatever the worker's own environment (`site`) has settled."""
    defaults = {
        # Huge pages for large tensors: faulting a fresh one in 4 KB pages costs more than filling it.
        "THP_MEM_ALLOC_ENABLE": "1",
        # Idle OpenMP threads would spin, and on shared cores keep the thread that they wait for from running.
        "OMP_WAIT_POLICY": "passive",
    }
    if interface:  # without `=`, NCCL takes the name for a prefix, and `eth1` would match `eth10`
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {name: value for name, value in defaults.items() if not site.get(name)}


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


def stop_all() -> None:
    for name in list(_ranks):
        stop(name)
