"""A Dask worker's side of a rank: it starts the process, keeps its events, and ends it if the driver goes away.

The rank is no Dask task. Dask would rerun a lone task of a dead worker, which could only hang, and a task cannot be
interrupted.
"""

import asyncio
import functools
import json
import os
import socket
import threading
import time
from collections import deque
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import distributed

from halograph.tasks.cluster.forking import Child, ForkServer
from halograph.tasks.cluster.hardware import interface_of
from halograph.tasks.cluster.processes import log_tail
from halograph.tasks.cluster.rank_server import RANK, SHARED_SERVER, defaults_for, rank_server

LIFELINE_SECONDS = 20  # without a poll for this long, the driver is taken for dead
SCHEDULER_SECONDS = 120  # for which the driver and the ranks wait out a scheduler that is silent or restarting

_ranks: dict[str, "_Rank"] = {}


class _Rank:
    def __init__(self, name: str, process: Child, reader: int, log: Path, worker: distributed.Worker) -> None:
        self.events: deque[dict[str, Any]] = deque()
        self.unpolled_seconds = 0
        self.process = process
        self.exited, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self._name, self._log, self._worker = name, log, worker
        self._listener = threading.Thread(target=self._listen, args=(reader,), daemon=True)
        self._listener.start()
        threading.Thread(target=self._report_exit, daemon=True).start()
        threading.Thread(target=self._hold_lifeline, daemon=True).start()

    def _listen(self, reader: int) -> None:
        with os.fdopen(reader) as lines:
            self.events.extend(json.loads(line) for line in lines if line.endswith("\n"))

    def _report_exit(self) -> None:
        status = self.process.wait()
        self._listener.join(5)
        self.events.append({"kind": "exit", "status": status, "log": log_tail(self._log) if status else ""})
        with suppress(RuntimeError):  # the worker is closing
            self._loop.call_soon_threadsafe(self.exited.set)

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
                asyncio.run_coroutine_threadsafe(echo, self._loop).result(left)
                return True
            time.sleep(1)
        return False


@functools.cache
def _server(threads: int) -> ForkServer:
    shared = os.environ.pop(SHARED_SERVER, None)
    return rank_server(threads, int(shared) if shared else None)


def prepare(threads: int) -> None:
    """Import torch for the ranks to come, beside whatever this worker does meanwhile."""
    _server(threads).warm()


def launch(
    name: str, request: str, log: str, env: dict[str, str], threads: int, host: str, dask_worker: distributed.Worker
) -> str:
    """Start a rank, and return the address where its group meets. Rank 0 is given none, and opens it."""
    env = {**defaults_for(interface_of(host), os.environ), **env}
    reader, writer = os.pipe()
    with ExitStack() as handed_over:
        handed_over.callback(os.close, writer)
        descriptors = {"HALOGRAPH_EVENTS_FD": writer}
        try:
            if "HALOGRAPH_STORE" not in env:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = handed_over.enter_context(socket.create_server((host, 0), family=family))
                env["HALOGRAPH_STORE"] = f"{host}:{listener.getsockname()[1]}"
                descriptors["HALOGRAPH_STORE_FD"] = listener.fileno()
            process = _server(threads).start(RANK, [request], Path(log), env, descriptors)
        except BaseException:
            os.close(reader)
            raise
    _ranks[name] = _Rank(name, process, reader, Path(log), dask_worker)
    return env["HALOGRAPH_STORE"]


async def poll(name: str, seconds: float) -> list[dict[str, Any]]:
    """The events since the last poll, after so many seconds, or as soon as the rank has exited."""
    rank = _ranks.get(name)
    if rank is None:
        return [{"kind": "lost", "reason": f"heard nothing from the driver for {LIFELINE_SECONDS} s"}]
    rank.unpolled_seconds = 0
    with suppress(TimeoutError):
        await asyncio.wait_for(rank.exited.wait(), seconds)
    return [rank.events.popleft() for _ in range(len(rank.events))]


def stop(name: str) -> None:
    rank = _ranks.pop(name, None)
    if rank is not None:
        rank.process.end()


def stop_all() -> None:
    for name in list(_ranks):
        stop(name)
