"""The hardware and versions that a benchmark ran on."""

import os
import platform
from importlib import metadata
from pathlib import Path


def _field(path: str, name: str) -> str | None:
    lines = Path(path).read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def describe(*packages: str) -> dict[str, str | int]:
    return {
        "cpu": _field("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "python": platform.python_version(),
        **{package: _version(package) for package in packages},
    }


def summary(*packages: str) -> str:
    facts = describe(*packages)
    versions = ", ".join(f"{name} {facts[name]}" for name in ("python", *packages))
    return f"{facts['cores']} cores of {facts['cpu']}, {facts['memory_gb']} GB; {versions}"
