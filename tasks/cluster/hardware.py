"""What a worker can say of its machine without importing torch."""

import os
import platform
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

CHECK_SECONDS = 0.02


def versions() -> dict[str, str]:
    """What must agree across a cluster. A build tag such as `+cpu` may differ."""
    packages = ("halograph", "torch", "distributed", "numpy", "pyarrow")
    found = {name: metadata.version(name).partition("+")[0] for name in packages}
    return {"python": ".".join(platform.python_version_tuple()[:2]), **found}


def gpu_names() -> list[str]:
    """The GPUs that torch can use. It is asked in another process, so that this one holds no CUDA context."""
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return []
    script = "import torch\nfor i in range(torch.cuda.device_count()): print(torch.cuda.get_device_name(i))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.splitlines()


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def interface_of(host: str) -> str | None:
    """The network interface that has this address, which gloo would otherwise guess from the host name."""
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


def usable_cores(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores that this process may run on, or fewer if its control group or one above has a CPU quota."""
    cores = float(len(os.sched_getaffinity(0)))
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # not mounted, or `max`
                words = " ".join((root / controllers / folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
                cores = min(cores, quota / period) if quota > 0 else cores
    return cores
