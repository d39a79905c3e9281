"""A run watches its own state in Prefect, and stops once that is no longer Running.

Prefect itself stops a process only for Cancel, and only if a runner started it. Pause waits for the next task, which
may be hours away, and Delete or a state set by hand never arrives.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateDetails
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Scheduled, State, Suspended

POLL_SECONDS = 2.0
RUNNER_SECONDS = 15.0  # what a runner is given to carry out a Cancel itself
WAKE = signal.SIGRTMIN  # SIGUSR1 and SIGUSR2 are taken, by batch systems for instance


class Stopped(Abort):
    """Somebody ended or paused the run in Prefect. After an `Abort`, Prefect's engine leaves the state alone."""

    def __init__(self, state: State[Any] | None) -> None:
        self.state = state  # None if the run was deleted
        super().__init__(f"The run was {_deed(state)} in Prefect.")


def why_stopped(error: BaseException) -> str:
    """For what is no `Exception`: Ctrl-C, a signal, or one of Prefect's."""
    if isinstance(error, Pause):
        return str(Stopped(error.state or Suspended()))
    if isinstance(error, Stopped):
        return str(error)
    return f"The run was stopped by {'Ctrl-C' if isinstance(error, KeyboardInterrupt) else 'Cancel or a signal'}."


class Watch:
    """Of the current flow run."""

    def __init__(self) -> None:
        self._id, self._served = UUID(flow_run.id), deployment.id is not None
        self._news: Stopped | None = None
        self._raised = False
        self._done = threading.Event()

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Raises `Stopped` in the block: at once in the main thread, and at the next `check` in any other."""
        main = threading.current_thread() is threading.main_thread()
        before = signal.signal(WAKE, lambda *_: self.check()) if main else None
        waking = threading.Lock()  # so that no signal is sent once its handler has gone

        def follow() -> None:
            self._follow()
            with waking:
                if main and not self._done.is_set():
                    signal.pthread_kill(threading.main_thread().ident or 0, WAKE)

        try:
            threading.Thread(target=copy_context().run, args=(follow,), name="prefect-watch", daemon=True).start()
            yield
            with get_client(sync_client=True) as client:  # a last look, as the champion may move next
                self._news = self._news or self._look(client)
            self.check()
        finally:
            with waking:
                self._done.set()
            if main:
                signal.signal(WAKE, before)

    def check(self) -> None:
        if self._news and not self._raised and not self._done.is_set():
            self._raised = True
            if self._served and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, lambda *_: None)  # a Cancel after a Pause must not cut the ending short
            raise self._news

    @contextmanager
    def settling(self) -> Iterator[None]:
        """When a stopped run has closed everything else, leaves it in a state that is true of it."""
        try:
            yield
        except Stopped as stop:
            with suppress(Exception), get_client(sync_client=True) as client:  # it may be deleted, or out of reach
                stop.state = client.read_flow_run(self._id).state
                if state := self._settled(stop):
                    stop.state = client.set_flow_run_state(self._id, state, force=True).state
            raise

    def _settled(self, stop: Stopped) -> State[Any] | None:
        state = stop.state
        if state is None or state.is_final():
            return None
        if state.is_cancelling() or not self._served:  # without a runner, nobody could carry out a Resume
            return Cancelled(message=str(stop))
        if state.is_running():  # resumed already
            return Scheduled(name="Resuming")
        if state.is_paused() and not state.state_details.pause_reschedule:  # Resume would expect this process to wait
            details = StateDetails(pause_reschedule=True, pause_timeout=state.state_details.pause_timeout)
            return State(type=state.type, name="Suspended", state_details=details)
        return None

    def _follow(self) -> None:
        """Until there is news, or the block has ended."""
        runners_turn_ends = None
        with get_client(sync_client=True) as client:
            while not self._done.wait(POLL_SECONDS):
                news = self._look(client)
                if news and self._served and news.state and news.state.is_cancelling():
                    runners_turn_ends = runners_turn_ends or time.monotonic() + RUNNER_SECONDS
                    if time.monotonic() < runners_turn_ends:
                        continue
                if news:
                    self._news = news
                    return

    def _look(self, client: SyncPrefectClient) -> Stopped | None:
        """An outage stops nothing."""
        try:
            state = client.read_flow_run(self._id).state
        except ObjectNotFound:  # a proxy may say the same of a server that is restarting
            with suppress(Exception):
                client.hello().raise_for_status()
                return Stopped(None)
            return None
        except Exception:
            return None
        return Stopped(state) if state and not state.is_running() else None


def _deed(state: State[Any] | None) -> str:
    if state is None:
        return "deleted"
    if state.is_cancelling() or state.is_cancelled():
        return "cancelled"
    return "paused" if state.is_paused() or state.name == "Resuming" else f"marked {state.name}"
