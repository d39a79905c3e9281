"""Runs one rank on each of some workers, as a group that finishes or fails as a whole."""

import queue
import signal
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError, RunError
from halograph.storage.files import write_json
from halograph.tasks.cluster import supervisor
from halograph.tasks.cluster.connection import Cluster, Member
from halograph.tasks.cluster.scheduler import RanksLost
from halograph.trainer.requests import Launch, RankRequest

Event = dict[str, Any]

POLL_SECONDS = 0.2
CAUSE_SECONDS = 3.0  # how long a broken collective waits for the failure that explains it
START_SECONDS = 120.0  # the least allowed for importing torch, whatever the job's timeout
SILENT_SECONDS = 5.0  # several heartbeats
PAUSE_SECONDS = 10.0  # of the scheduler's silence, before the user hears of it
STOP_SECONDS = 10.0


@dataclass(frozen=True)
class Launcher:
    """What every group of ranks in a run has in common."""

    cluster: Cluster
    logs: Path
    timeout: float  # seconds without progress on any rank
    code_paths: tuple[str, ...] = ()  # where a user's model may be imported from
    on_event: Callable[[Event], None] = lambda event: None
    check: Callable[[], None] = lambda: None  # called several times a second; it may raise to stop the ranks

    def run(self, purpose: str, request: RankRequest, members: Sequence[Member] | None = None) -> list[Any]:
        """Each rank's result. No rank is left when this returns or raises."""
        group = _RankGroup(self, purpose, tuple(members or self.cluster.members))
        try:
            group.start(request)
            return group.follow()
        finally:
            group.stop()


@dataclass
class _Rank:
    member: Member
    name: str
    log: Path
    heard_at: float  # by the scheduler's clock, like every time here
    progress: int = 0
    waiting: bool = False
    answered: bool = False  # with a result or an error
    lost: bool = False
    result: Any = None


class _RankGroup:
    def __init__(self, launcher: Launcher, purpose: str, members: tuple[Member, ...]) -> None:
        self._launcher, self._cluster, self._scheduler = launcher, launcher.cluster, launcher.cluster.scheduler
        token = uuid.uuid4().hex
        self._request = launcher.logs / f"{purpose}-{token[:8]}.json"
        self._ranks = [
            _Rank(member, f"{token}-{rank}", launcher.logs / f"{purpose}-rank{rank}.log", self._scheduler.seconds)
            for rank, member in enumerate(members)
        ]
        self._events: queue.Queue[tuple[int, Event]] = queue.Queue()
        self._stopping = threading.Event()
        self._told_of_pause = False

    def start(self, request: RankRequest) -> None:
        all_gpus = all(rank.member.worker.device != "cpu" for rank in self._ranks)
        launch = Launch(request, self._launcher.timeout, self._launcher.code_paths, "nccl" if all_gpus else "gloo")
        write_json(self._request, launch.to_json())
        meeting: dict[str, str] = {}
        for number, rank in enumerate(self._ranks):
            member = rank.member
            env = {
                "RANK": str(number),
                "WORLD_SIZE": str(len(self._ranks)),
                "HALOGRAPH_DEVICE": member.worker.device,
                **meeting,
            }
            arguments = rank.name, str(self._request), str(rank.log), env, member.worker.threads, member.host
            meeting["HALOGRAPH_STORE"] = self._cluster.call(member.address, supervisor.launch, *arguments)
            threading.Thread(target=self._poll, args=(number,), name=f"poll-{number}", daemon=True).start()
        threading.Thread(target=self._watch_members, name="members", daemon=True).start()

    def follow(self) -> list[Any]:
        finished, echo, echo_at = 0, None, 0.0
        progress_at = self._scheduler.seconds
        while finished < len(self._ranks):
            with suppress(queue.Empty):
                number, event = self._events.get(timeout=POLL_SECONDS)
                rank = self._ranks[number]
                rank.heard_at = self._scheduler.seconds
                match event["kind"]:
                    case "beat":
                        progress_at = rank.heard_at if event["progress"] != rank.progress else progress_at
                        rank.progress, rank.waiting = event["progress"], event["waiting"]
                    case "result":
                        rank.answered, rank.result = True, event["result"]
                        finished += 1
                    case "error" if event["type"] == "PeerLost":
                        rank.answered = True
                        if echo is None:
                            echo, echo_at = f"{self._who(number)} lost its peers: {event['message']}", rank.heard_at
                    case "exit" if rank.answered:
                        pass
                    case "error" | "exit" | "lost":
                        raise self._failure(number, event)
                    case _:
                        self._launcher.on_event(event)
            self._launcher.check()
            if self._events.empty():
                self._check_scheduler()
                if echo and self._scheduler.seconds - echo_at > CAUSE_SECONDS:
                    raise RanksLost(echo)
                self._check_progress(self._scheduler.seconds - progress_at)
        return [rank.result for rank in self._ranks]

    def stop(self) -> None:
        self._stopping.set()

        def stop_one(rank: _Rank) -> None:
            with suppress(Exception):  # a worker that cannot be told ends its rank when the polls stop
                self._cluster.call(rank.member.address, supervisor.stop, rank.name)

        threads = ThreadPoolExecutor(len(self._ranks))
        wait([threads.submit(stop_one, rank) for rank in self._ranks if not rank.lost], STOP_SECONDS)
        threads.shutdown(wait=False)

    def _poll(self, number: int) -> None:
        rank = self._ranks[number]
        while not self._stopping.is_set():
            try:
                events = self._cluster.call(rank.member.address, supervisor.poll, rank.name, POLL_SECONDS)
            except Exception:
                self._stopping.wait(CAUSE_SECONDS / 3)  # if it has died, the scheduler may not know just yet
                with suppress(RunError):  # `follow` reports a lost scheduler
                    listed = rank.member.address in self._cluster.addresses()
                    self._lose(number, "stopped answering" if listed else "died")
                return
            for event in events:
                self._events.put((number, event))
                if event["kind"] in ("exit", "lost"):
                    return

    def _watch_members(self) -> None:
        """The scheduler knows at once that a worker has died, while a poll would go on trying to connect."""
        while not self._stopping.wait(CAUSE_SECONDS / 3):
            with suppress(RunError):  # `follow` reports a lost scheduler
                alive = self._cluster.addresses()
                for number, rank in enumerate(self._ranks):
                    if rank.member.address not in alive and not rank.lost:
                        self._lose(number, "died")

    def _lose(self, number: int, reason: str) -> None:
        self._ranks[number].lost = True
        self._events.put((number, {"kind": "lost", "reason": reason}))

    def _check_scheduler(self) -> None:
        self._scheduler.check()
        if self._scheduler.silent_seconds > PAUSE_SECONDS and not self._told_of_pause:
            self._told_of_pause = True
            message = (
                f"The Dask scheduler at {self._scheduler.address} stopped answering. "
                f"The ranks carry on, and the run waits up to {supervisor.SCHEDULER_SECONDS} s for it."
            )
            self._launcher.on_event({"kind": "warning", "message": message})

    def _check_progress(self, still_seconds: float) -> None:
        started = all(rank.progress for rank in self._ranks)
        if still_seconds <= (self._launcher.timeout if started else max(self._launcher.timeout, START_SECONDS)):
            return
        now = self._scheduler.seconds
        silent = [
            n for n, rank in enumerate(self._ranks) if now - rank.heard_at > min(SILENT_SECONDS, still_seconds / 2)
        ]
        busy = [n for n, rank in enumerate(self._ranks) if not rank.waiting]
        culprits = ", ".join(map(self._who, silent or busy)) or "The network"
        raise RanksLost(
            f"{culprits} made no progress for {still_seconds:.0f} s. If a step takes so long, raise train.timeout."
        )

    def _failure(self, number: int, event: Event) -> Exception:
        rank, who = self._ranks[number], self._who(number)
        if event["kind"] == "lost" or event.get("status") == -signal.SIGKILL:
            self._scheduler.ask_for_workers()  # raises if it has gone: its workers then leave, and end their ranks
        if event["kind"] == "lost":
            if rank.lost:
                self._cluster.drop(rank.member)
            return RanksLost(f"Worker {rank.member.name} {event['reason']}.")
        if event["kind"] == "error":
            if event["type"] == "InputError":
                return InputError(event["message"])
            return RunError(f"{who} failed: {event['type']}: {event['message']}\nIts traceback is in {rank.log}")
        if event["status"] >= 0:
            return RunError(f"{who} exited with status {event['status']}:\n{event['log']}")
        hint = ", as the system does when memory runs out" if -event["status"] == signal.SIGKILL else ""
        return RanksLost(f"{who} was killed by {signal.Signals(-event['status']).name}{hint}. Its log is {rank.log}")

    def _who(self, number: int) -> str:
        return f"Rank {number} on worker {self._ranks[number].member.name}"
