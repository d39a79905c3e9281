"""The driver's connection to a Dask scheduler, which tells the scheduler's silence from a worker's.

Every message to a worker passes through the scheduler. So time counts against a worker only while the scheduler
answers, and a scheduler that pauses costs a run nothing but the wait.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

import distributed

from halograph.storage.errors import RunError
from halograph.storage.settings.site import TlsSettings
from halograph.tasks.cluster.supervisor import SCHEDULER_SECONDS
from halograph.tasks.cluster.worker import RESOURCE, security_for

P = ParamSpec("P")
T = TypeVar("T")

CONNECT_SECONDS = 10
ANSWER_SECONDS = 30  # a worker that is silent for this long counts as lost
TICK_SECONDS = 0.5
REJOIN_SECONDS = 10  # for which tasks wait when there is no worker left to take them


class RanksLost(RunError):
    """A rank, worker or scheduler died or stuck. Unlike an error in the job, it need not happen again."""


class Scheduler:
    def __init__(self, address: str, tls: TlsSettings | None) -> None:
        try:
            security = security_for(tls)
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False, security=security)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise RunError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        self.address = address
        self.pool = _Pool(self._client.get_executor(resources={RESOURCE: 1}, pure=False), self._disconnected)
        self.seconds = 0.0  # a clock that stands still while the scheduler is silent
        self.silent_seconds = 0.0  # since its last answer
        self.failure: RunError | None = None  # once this is set, the connection is of no more use
        self._rpc = self._client.scheduler
        self._id: str | None = None  # a scheduler that has restarted has another
        self._checked_at = time.monotonic()
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="scheduler-watch", daemon=True).start()

    def check(self) -> None:
        """Raise if the scheduler has gone, or has been silent for too long."""
        last, self._checked_at = self._checked_at, time.monotonic()
        self.silent_seconds += min(self._checked_at - last, 2 * TICK_SECONDS)  # a longer gap was our own pause
        if self.failure is None and self._client.status != "running":
            self._disconnected()
        if self.failure is None and self.silent_seconds > SCHEDULER_SECONDS:
            self.failure = RunError(
                f"The Dask scheduler at {self.address} has not answered for {SCHEDULER_SECONDS} s. Once it is back, "
                "the workers rejoin it by themselves, and running the job again continues from its last checkpoint."
            )
        if self.failure:
            raise type(self.failure)(str(self.failure))

    def ask_for_workers(self) -> list[str]:
        """The addresses of our workers, from an answer that is given after this call."""
        found = None
        while found is None:
            try:
                found = self._answer(self._rpc.identity(n_workers=-1))
            except (OSError, RuntimeError, CancelledError):
                self.check()  # if that passes, only one of several connections broke
                time.sleep(TICK_SECONDS)
        self._id = self._id or found["id"]
        if found["id"] != self._id:
            raise self._disconnected()
        self.silent_seconds = 0.0
        return [address for address, info in found["workers"].items() if RESOURCE in info["resources"]]

    def run_on(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises OSError for the worker's failure to answer, and RunError for the scheduler's."""
        started, clock = time.monotonic(), self.seconds
        try:
            call = self._client.run(function, *arguments, workers=[worker], asynchronous=True)
            return self._answer(call, until=clock + ANSWER_SECONDS)[worker]
        except Exception as error:
            self.ask_for_workers()  # raises, if the scheduler has gone
            paused = time.monotonic() - started > 2 * (self.seconds - clock) + 2
            if not (paused and "Timed out" in str(error)):
                raise
        return self.run_on(worker, function, *arguments)  # it was never sent: connecting ran out of time in the pause

    def remove(self, worker: str) -> None:
        with suppress(OSError):
            self._answer(self._rpc.unregister(address=worker, stimulus_id="lost"))

    def close(self) -> None:
        self._closing.set()
        self.failure = self.failure or RunError("The run has closed its cluster.")
        with suppress(OSError):  # a scheduler that is silent cannot be told
            self._client.close(timeout=5)

    def _answer(self, question: Coroutine[Any, Any, T], until: float = float("inf")) -> T:
        try:
            self.check()
        except RunError:
            question.close()
            raise
        answer = asyncio.run_coroutine_threadsafe(question, cast(Any, self._client.loop).asyncio_loop)
        try:
            while not wait([answer], TICK_SECONDS).done:
                self.check()
                if self.seconds > until:
                    raise TimeoutError(f"silent for {ANSWER_SECONDS} s")
            return answer.result()
        finally:
            answer.cancel()

    def _disconnected(self) -> RunError:
        self.failure = self.failure or RanksLost(
            f"The Dask scheduler at {self.address} has stopped or restarted, or the connection to it broke."
        )
        return type(self.failure)(str(self.failure))

    def _watch(self) -> None:
        staffed_at = 0.0
        while not self._closing.wait(TICK_SECONDS):
            try:
                staffed_at = self.seconds if self.ask_for_workers() else staffed_at
            except RunError as error:
                self.pool.fail_pending(error)
                continue
            self.seconds += TICK_SECONDS
            if self.seconds - staffed_at > REJOIN_SECONDS:  # Dask would keep the tasks pending for ever
                self.pool.fail_pending(RanksLost(f"Every worker has left the Dask scheduler at {self.address}."))


class _Pool(Executor):
    """Dask's executor, except that a task which cannot finish says why, where Dask would cancel it or wait."""

    def __init__(self, executor: Executor, disconnected: Callable[[], RunError]) -> None:
        self._executor, self._disconnected = executor, disconnected
        # Ours, and Dask's. Nothing else may keep Dask's: it runs a finished task again if the worker dies meanwhile.
        self._pending: dict[Future[Any], Future[Any]] = {}

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        try:
            theirs = self._executor.submit(function, *arguments, **options)
        except distributed.client.ClosedClientError as error:
            raise self._disconnected() from error
        ours: Future[T] = Future()

        def pass_on(theirs: Future[T]) -> None:
            if ours.done():
                return
            with suppress(InvalidStateError):
                error = self._disconnected() if theirs.cancelled() else theirs.exception()
                ours.set_exception(error) if error else ours.set_result(theirs.result())

        self._pending[ours] = theirs
        ours.add_done_callback(lambda done: self._pending.pop(done).cancel())
        theirs.add_done_callback(pass_on)
        return ours

    def fail_pending(self, error: RunError) -> None:
        for future in self._pending.copy():
            with suppress(InvalidStateError):
                future.set_exception(error)
