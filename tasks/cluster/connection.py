"""The Dask cluster of a run: local or joined, checked before use, and watched so that nothing waits for ever."""

import ipaddress
import json
import logging
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import distributed
from dask.system import CPU_COUNT
from distributed.comm import get_address_host

from halograph.storage.errors import InputError, RunError
from halograph.storage.profile import Worker
from halograph.storage.settings.site import Site
from halograph.tasks.cluster import hardware
from halograph.tasks.cluster.processes import end, log_tail, spawn_python
from halograph.tasks.cluster.worker import JOIN_SECONDS, RESOURCE, inspect, security_for

ANSWER_SECONDS = 30  # a worker or scheduler that is silent for this long counts as lost


class RanksLost(RunError):
    """A rank or worker died or stuck. Unlike an error in the job, it need not happen again."""


@dataclass(frozen=True)
class Member:
    """A worker, as found in this run."""

    worker: Worker
    address: str
    memory_bytes: int  # of its machine or container
    interface: str | None
    shares_workspace: bool

    @property
    def name(self) -> str:
        return self.worker.name

    @property
    def host(self) -> str:
        return str(get_address_host(self.address))


class Cluster:
    def __init__(self, client: distributed.Client, workspace: Path) -> None:
        self.client = client
        self.workspace = workspace
        self.members: tuple[Member, ...] = ()  # in rank order
        self.pool: Executor = client.get_executor(resources={RESOURCE: 1}, pure=False)
        self._dropped: set[str] = set()

    def addresses(self) -> list[str]:
        """Our workers that the scheduler knows now."""
        found = self.client.sync(self.client.scheduler.identity, n_workers=-1, callback_timeout=ANSWER_SECONDS)
        ours = [address for address, info in found["workers"].items() if RESOURCE in info["resources"]]
        return [address for address in ours if address not in self._dropped]

    def call(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a quick function on one worker, beside whatever task it is busy with."""
        try:
            return self.client.run(function, *arguments, workers=[address], callback_timeout=ANSWER_SECONDS)[address]
        except OSError as error:
            name = next((member.name for member in self.members if member.address == address), address)
            raise RanksLost(f"Worker {name} failed to answer: {str(error) or type(error).__name__}") from error

    def drop(self, member: Member) -> None:
        """Stop using a worker. The scheduler may list a frozen one for minutes, and give it work."""
        self._dropped.add(member.address)
        with suppress(OSError):
            remove = self.client.scheduler.unregister
            self.client.sync(remove, address=member.address, stimulus_id="lost", callback_timeout=ANSWER_SECONDS)

    def survey(self) -> None:
        """Find out who is there now."""
        members = []
        with tempfile.NamedTemporaryFile(dir=self.workspace, prefix=".token-") as token:
            for address in self.addresses():
                with suppress(RanksLost):  # it left, or froze, since the scheduler last heard of it
                    found = self.call(address, inspect, token.name)
                    members.append(Member(Worker(**found.pop("worker")), address, **found))
        if not members:
            raise RunError("No worker is left. Start one with `halograph worker ADDRESS`, and run the job again.")
        self.members = tuple(sorted(members, key=lambda member: _natural(member.name)))

    def problems(self, member: Member) -> dict[str, str | None]:
        """The cheap checks of one worker: what is wrong, or None, by subject."""
        ours, theirs = hardware.versions(), member.worker.versions
        unlike = [f"{name} {theirs.get(name)}, not {ours[name]}" for name in ours if theirs.get(name) != ours[name]]
        hidden = _is_loopback(member.host) and not all(_is_loopback(other.host) for other in self.members)
        gpu = member.worker.machine, member.worker.device
        sharing = [m.name for m in self.members if (m.worker.machine, m.worker.device) == gpu and m != member]
        found = {
            "versions": unlike and f"has {'; '.join(unlike)} as here. Install the same versions everywhere",
            "interface": (hidden and f"listens on {member.host}, which other machines cannot reach. Give it --host")
            or (member.interface is None and f"has no network interface with address {member.host}. Give it --host"),
            "device": gpu[1] != "cpu" and sharing and f"shares {gpu[1]} with {sharing[0]}. Give each its own --device",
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


@contextmanager
def open_cluster(site: Site, logs: Path) -> Iterator[Cluster]:
    """The site's cluster, surveyed but not yet checked."""
    with ExitStack() as stack:
        stack.enter_context(_logging_to(logs / "dask.log"))
        # Dask's sampling profiler and its monitor of the event loop cost a few percent of a core each.
        stack.enter_context(dask.config.set({"distributed.worker.profile.enabled": False}))
        address = site.scheduler or stack.enter_context(_local_scheduler())
        children = {} if site.scheduler else _start_workers(address, site.workers, logs, stack)
        try:
            client = distributed.Client(address, timeout=10, set_as_default=False, security=security_for(site.tls))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise RunError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        stack.callback(client.close, timeout=5)
        cluster = Cluster(client, Path(site.workspace))
        _await_workers(cluster, len(children) or site.workers or 1, children)
        cluster.survey()
        closing = threading.Event()
        stack.callback(closing.set)
        threading.Thread(target=_watch, args=(cluster, closing), name="cluster-watch", daemon=True).start()
        yield cluster


@contextmanager
def _local_scheduler() -> Iterator[str]:
    # Its workers are started below, as `halograph worker` starts them: each with its own device, and without
    # `multiprocessing`, which would run a caller's unguarded script again.
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
    ) as local:
        yield local.scheduler_address


def _start_workers(
    address: str, count: int | None, logs: Path, stack: ExitStack
) -> dict[Path, subprocess.Popen[bytes]]:
    gpus = len(hardware.gpu_names())
    count = count or gpus or 1
    if 0 < gpus < count:
        raise InputError(
            f"--workers is {count}, but this machine has {gpus} GPU(s) and each worker needs its own. "
            "Ask for fewer, or hide the GPUs with CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    threads = max(1, CPU_COUNT // count)
    env = {**thread_limits(threads), "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
    children = {}
    for rank in range(count):
        device = f"cuda:{rank}" if gpus else "cpu"
        options = {"address": address, "name": f"w{rank}", "host": "127.0.0.1", "device": device, "threads": threads}
        log = logs / f"worker-w{rank}.log"
        children[log] = spawn_python(["-m", "halograph.tasks.cluster.worker", json.dumps(options)], log, env)
        stack.callback(end, children[log])
    return children


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _await_workers(cluster: Cluster, count: int, children: dict[Path, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while (joined := len(cluster.addresses())) < count:
        for log, child in children.items():
            if child.poll() is not None:
                raise RunError(f"A local worker ended as it started:\n{log_tail(log)}")
        if time.monotonic() > deadline:
            raise RunError(
                f"{joined} of {count} workers joined within {JOIN_SECONDS} s. "
                f"Start them with `halograph worker {cluster.client.scheduler.address}`."
            )
        time.sleep(0.05)


def _watch(cluster: Cluster, closing: threading.Event) -> None:
    """Dask keeps a task pending for as long as no worker can take it, so cancel them all once none is left."""
    while not closing.wait(2):
        with suppress(Exception):  # a lost scheduler is the same as no workers
            if cluster.addresses():
                continue
        with suppress(Exception):
            cluster.pool.shutdown(wait=False)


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
