"""What a worker can say of its machine without importing torch."""

import platform
import socket
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

CHECK_SECONDS = 0.05  # several periods of a CPU quota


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
    """Seconds for a fixed piece of single-threaded work: enough to notice a new quota or a busy neighbour."""
    values = np.random.default_rng(0).random(1 << 14)
    start, rounds = time.perf_counter(), 0
    while time.perf_counter() - start < CHECK_SECONDS:
        np.sort(values)
        rounds += 1
    return (time.perf_counter() - start) / rounds
