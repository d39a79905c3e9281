"""The clock and the operating system's byte counter, read the same way for both systems."""

import time
from pathlib import Path


def reading() -> tuple[float, int]:
    """Seconds, and the bytes that this host has sent, headers and acknowledgements included."""
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in line)
    return time.perf_counter(), int(line.partition(":")[2].split()[8])
