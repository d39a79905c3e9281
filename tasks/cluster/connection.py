"""The Dask cluster of a run: local or joined, checked before use, and watched so that nothing waits for ever."""

import ipaddress
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import distributed
from distributed.comm import get_address_host

from halograph.storage.errors import InputError, RunError
from halograph.storage.profile import Worker
from halograph.storage.settings.site import Site
from halograph.tasks.cluster import hardware, supervisor
from halograph.tasks.cluster.forking import Child
from halograph.tasks.cluster.local import UNWATCHED, WORKER, LocalMachine, local_machine
from halograph.tasks.cluster.processes import log_tail
from halograph.tasks.cluster.rank_server import SHARED_SERVER
from halograph.tasks.cluster.scheduler import RanksLost, Scheduler
from halograph.tasks.cluster.supervisor import SCHEDULER_SECONDS
from halograph.tasks.cluster.worker import ALL_GPUS, JOIN_SECONDS, argument_for, inspect


@dataclass(frozen=True)
class Member:
    """A worker, as found in this run."""

    worker: Worker
    address: str
    memory_bytes: int  # its share of the memory of its host, container or job; not of its GPU
    interface: str | None
    shares_workspace: bool
    host_id: str = ""  # the same for all containers on a host
    gpu_bytes: int | None = None
    gpu_problem: str | None = None  # why its machine has a GPU that cannot be used

    @property
    def name(self) -> str:
        return self.worker.name

    @property
    def host(self) -> str:
        return str(get_address_host(self.address))


class Cluster:
    def __init__(self, connect: Callable[[], Scheduler], workspace: Path) -> None:
        self.scheduler = connect()
        self.workspace = workspace
        self.members: tuple[Member, ...] = ()  # in rank order
        self._connect = connect
        self._dropped: set[str] = set()

    @property
    def pool(self) -> Executor:
        return self.scheduler.pool

    def addresses(self) -> list[str]:
        """Our workers that the scheduler knows now."""
        return [address for address in self.scheduler.ask_for_workers() if address not in self._dropped]

    def call(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a quick function on one worker, beside whatever task it is busy with."""
        try:
            return self.scheduler.run_on(address, function, *arguments)
        except OSError as error:
            name = next((member.name for member in self.members if member.address == address), address)
            raise RanksLost(f"Worker {name} failed to answer: {str(error) or type(error).__name__}") from error

    def drop(self, member: Member) -> None:
        """Stop using a worker. The scheduler may list a frozen one for minutes, and give it work."""
        self._dropped.add(member.address)
        self.scheduler.remove(member.address)

    def survey(self) -> None:
        """Find out who is there now, after waiting for the scheduler and its workers if it has restarted."""
        try:
            addresses = self.addresses()
        except RanksLost:
            addresses = self._reconnect()
        answers = {}
        with tempfile.NamedTemporaryFile(dir=self.workspace, prefix=".token-") as token:
            for address in addresses:
                with suppress(RanksLost):  # it left, or froze, since the scheduler last heard of it
                    answers[address] = self.call(address, inspect, token.name)
        self.scheduler.check()
        if not answers:
            raise RunError("No worker is left. Start one with `halograph worker ADDRESS`, and run the job again.")
        shares = hardware.memory_shares([answer.pop("memory_limits") for answer in answers.values()])
        members = (
            Member(Worker(**answer.pop("worker")), address, share, **answer)
            for (address, answer), share in zip(answers.items(), shares, strict=True)
        )
        self.members = tuple(sorted(members, key=lambda member: _natural(member.name)))

    def expect_ranks(self) -> None:
        """Have the workers import torch while the stages before the first rank run."""
        for member in self.members:
            with suppress(RanksLost):  # whatever needs that worker will say so
                self.call(member.address, supervisor.prepare, member.worker.threads)

    def problems(self, member: Member) -> dict[str, str | None]:
        """The cheap checks of one worker: what is wrong, or None, by subject."""
        ours, theirs = hardware.versions(), member.worker.versions
        unlike = [f"{name} {theirs.get(name)}, not {ours[name]}" for name in ours if theirs.get(name) != ours[name]]
        hidden = _is_loopback(member.host) and not all(_is_loopback(other.host) for other in self.members)
        gpu = member.worker.gpu
        sharing = [other.name for other in self.members if gpu and other.worker.gpu == gpu and other != member]
        found = {
            "versions": unlike and f"has {'; '.join(unlike)} as here. Install the same versions everywhere",
            "interface": (hidden and f"listens on {member.host}, which other machines cannot reach. Give it --host")
            or (member.interface is None and f"has no network interface with address {member.host}. Give it --host"),
            "device": sharing and f"shares {gpu} with {sharing[0]}. Give each its own --device",
            "workspace": not member.shares_workspace
            and f"cannot read and write {self.workspace}. Mount the workspace at that path on every machine",
        }
        return {subject: problem or None for subject, problem in found.items()}

    def check(self) -> None:
        found = [
            f"Worker {m.name} {problem}." for m in self.members for problem in self.problems(m).values() if problem
        ]
        if found:
            raise InputError("\n".join(found))

    def waste(self, member: Member) -> str | None:
        """What keeps a worker's GPUs idle or slow. It stops no run, but whoever paid for them must hear of it."""
        if member.gpu_problem and member.worker.device == "cpu":
            return (
                f"runs on the CPU, as it cannot use its machine's GPU: {member.gpu_problem}. "
                "If the CPU is meant, set CUDA_VISIBLE_DEVICES to nothing"
            )
        if member.gpu_problem:
            return f"has a GPU beside its own that cannot be used: {member.gpu_problem}"
        beside = [other for other in self.members if other.host_id == member.host_id and other.worker.gpu]
        if member.worker.gpu and (first := beside[0]).worker.machine != member.worker.machine:
            return (
                f"is on the same host as {first.name} but in another container, so NCCL will send between their GPUs "
                f"over the network. Start one container with `halograph worker --device {ALL_GPUS}` for both"
            )
        return None

    def warnings(self) -> list[str]:
        return [f"Worker {member.name} {waste}." for member in self.members if (waste := self.waste(member))]

    def _reconnect(self) -> list[str]:
        self.scheduler.close()
        deadline = time.monotonic() + SCHEDULER_SECONDS
        while self.scheduler.failure:
            try:
                self.scheduler = self._connect()
            except RunError as error:
                if time.monotonic() > deadline:
                    raise RunError(f"It was not back within {SCHEDULER_SECONDS} s. {error}") from error
                time.sleep(1)
        deadline = time.monotonic() + JOIN_SECONDS
        while len(addresses := self.addresses()) < len(self.members) and time.monotonic() < deadline:
            time.sleep(0.2)
        return addresses


@contextmanager
def open_cluster(site: Site, logs: Path, machine: LocalMachine | None = None) -> Iterator[Cluster]:
    """The site's cluster, surveyed but not yet checked. `machine` is for a caller that has readied it ahead."""
    with ExitStack() as stack:
        machine = machine or stack.enter_context(local_machine(site))
        stack.enter_context(_logging_to(logs / "dask.log"))
        stack.enter_context(dask.config.set(UNWATCHED))
        address = site.scheduler or stack.enter_context(_local_scheduler())
        children = _start_workers(address, machine, logs, stack) if machine else {}
        cluster = Cluster(partial(Scheduler, address, site.tls), Path(site.workspace))
        stack.callback(lambda: cluster.scheduler.close())
        _await_workers(cluster, len(children) or site.workers or 1, children)
        cluster.survey()
        yield cluster


@contextmanager
def _local_scheduler() -> Iterator[str]:
    # Its workers are started below, as `halograph worker` starts them: each with its own device, and without
    # `multiprocessing`, which would run a caller's unguarded script again.
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
    ) as local:
        yield local.scheduler_address


def _start_workers(address: str, machine: LocalMachine, logs: Path, stack: ExitStack) -> dict[Path, Child]:
    gpus, count = machine.gpus, machine.count
    devices = [gpu.device for gpu in gpus.usable]
    if 0 < len(devices) < count:
        raise InputError(
            f"--workers is {count}, but this machine has {len(devices)} GPU(s) and each worker needs its own. "
            "Ask for fewer, or hide the GPUs with CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    children, inherited = {}, {SHARED_SERVER: machine.ranks.share()}
    for rank, device in enumerate(devices[:count] or ["cpu"] * count):
        told = gpus if rank == 0 else replace(gpus, problem=None)  # one warning is enough for one machine
        given = argument_for(address, told, name=f"w{rank}", host="127.0.0.1", device=device, threads=machine.threads)
        log = logs / f"worker-w{rank}.log"
        children[log] = machine.workers.start(WORKER, [given], log, {}, inherited)
        stack.callback(children[log].end)
    return children


def _await_workers(cluster: Cluster, count: int, children: dict[Path, Child]) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while (joined := len(cluster.addresses())) < count:
        for log, child in children.items():
            if child.poll() is not None:
                raise RunError(f"A local worker ended as it started:\n{log_tail(log)}")
        if time.monotonic() > deadline:
            raise RunError(
                f"{joined} of {count} workers joined within {JOIN_SECONDS} s. "
                f"Start them with `halograph worker {cluster.scheduler.address}`."
            )
        time.sleep(0.05)


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Keep Dask's messages for whoever needs them, and off the terminal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))
    loggers = [logging.getLogger(name) for name in ("distributed", "tornado", "asyncio")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        with suppress(OSError):
            handler.close()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _natural(name: str) -> list[str]:
    """Sorts w2 before w10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
