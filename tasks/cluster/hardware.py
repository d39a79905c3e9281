"""What a worker can say of its machine without importing torch."""

import importlib.util
import mmap
import os
import platform
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

CHECK_SECONDS = 0.02
GROUPS, GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def versions() -> dict[str, str]:
    """What must agree across a cluster. A build tag such as `+cpu` may differ."""
    packages = ("halograph", "torch", "distributed", "numpy", "pyarrow")
    found = {name: metadata.version(name).partition("+")[0] for name in packages}
    return {"python": ".".join(platform.python_version_tuple()[:2]), **found}


def host_id() -> str:
    """The same for every container on a host, as its name is not."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def dgl_problem(device: str) -> str | None:
    """Why DGL's operators cannot run on this device, if that shows without importing it."""
    package = importlib.util.find_spec("dgl")
    if package is None or package.origin is None:
        return "has no DGL"
    library = Path(package.origin).with_name("libdgl.so")
    if device == "cpu" or not library.exists():
        return None
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return None if content.find(b"cudaMalloc") >= 0 else f"trains on {device}, and its DGL is built without CUDA"


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def interface_of(host: str) -> str | None:
    """The network interface that has this address, which a rank would otherwise guess from the host name."""
    addresses = {entry[4][0] for entry in socket.getaddrinfo(host, None)}
    owners = (name for name, entries in psutil.net_if_addrs().items() if any(e.address in addresses for e in entries))
    return next(owners, "lo" if host.startswith("127.") else None)


def quick_check() -> float:
    """Seconds for a fixed piece of work with all the CPU that this process may have.

    It goes by CPU time and the quota, not the clock: what else happens to run for a moment, the start of this very
    run included, says nothing of the worker.
    """
    values = np.random.default_rng(0).random(1 << 14)
    start, rounds = time.thread_time(), 0
    while time.thread_time() - start < CHECK_SECONDS:
        np.sort(values)
        rounds += 1
    return (time.thread_time() - start) / rounds / usable_cores()


def usable_cores(groups: Path = GROUPS, root: Path = GROUPS_ROOT) -> float:
    """The cores that this process may run on, or fewer if its control group or one above has a CPU quota."""
    cores = float(len(os.sched_getaffinity(0)))
    for folder, version in _control_groups("cpu", groups, root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # not mounted, or `max`
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def memory_limits(groups: Path = GROUPS, root: Path = GROUPS_ROOT) -> dict[str, int]:
    """Each limit in bytes that this process lives under: its host's, its container's, its Slurm job's.

    Processes that share a limit have it under the same key.
    """
    host, total = host_id(), psutil.virtual_memory().total
    limits = {host: total}
    for folder, version in _control_groups("memory", groups, root):
        for file in ("memory.limit_in_bytes",) if version == 1 else ("memory.max", "memory.high"):
            with suppress(OSError, ValueError):
                if (limit := int((folder / file).read_text())) < total:
                    # By inode, as every container sees its own group at the same path.
                    limits[f"{host}/{folder.stat().st_ino}/{file}"] = limit
    return limits


def memory_shares(limits: Sequence[Mapping[str, int]]) -> list[int]:
    """Bytes for each of some workers, from their `memory_limits`. What one cannot use goes to those beside it."""
    left = {key: size for worker in limits for key, size in worker.items()}
    shares: dict[int, int] = {}
    while waiting := [number for number in range(len(limits)) if number not in shares]:
        users = Counter(key for number in waiting for key in limits[number])
        share, tightest = min((left[key] // count, key) for key, count in users.items())
        for number in (number for number in waiting if tightest in limits[number]):
            shares[number] = share
            for key in limits[number]:
                left[key] -= share
    return [shares[number] for number in range(len(limits))]


def _control_groups(controller: str, groups: Path, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder of this process's control group and of each one above it, with the version of their interface."""
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from ((root / controllers / folder, 1 if controllers else 2) for folder in (group, *group.parents))
