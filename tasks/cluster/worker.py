"""A Dask worker that stands for one device."""

import asyncio
import json
import logging
import os
import re
import signal
import socket
import sys
from dataclasses import asdict
from typing import Any

import distributed
from dask.system import CPU_COUNT

from halograph.storage.errors import InputError, RunError
from halograph.storage.profile import Worker
from halograph.storage.settings.site import TlsSettings
from halograph.tasks.cluster import hardware

RESOURCE = "halograph"  # tells our workers from others on the same scheduler
JOIN_SECONDS = 60


def security_for(tls: TlsSettings | None) -> distributed.Security | None:
    if tls is None:
        return None
    roles = {f"tls_{role}_{kind}": getattr(tls, kind) for role in ("client", "worker") for kind in ("cert", "key")}
    return distributed.Security(require_encryption=True, tls_ca_file=tls.ca, **roles)


def serve(
    address: str,
    name: str | None = None,
    host: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    tls: TlsSettings | None = None,
) -> None:
    """Work for the scheduler at `address` until it, or a signal, says to stop."""
    gpus = hardware.gpu_names() if device != "cpu" else []
    device = {None: "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(device, device) or "cpu"
    index = re.fullmatch(r"cuda:(\d+)", device)
    if device != "cpu" and (index is None or int(index[1]) >= len(gpus)):
        choices = ", ".join(["cpu", *(f"cuda:{number}" for number in range(len(gpus)))])
        raise InputError(f"--device is {device!r}, but this machine has only: {choices}.")
    description = Worker(
        name=name or f"{socket.gethostname()}-{device.replace(':', '')}",
        machine=socket.gethostname(),
        processor=gpus[int(index[1])] if index else hardware.cpu_name(),
        device=device,
        threads=threads or CPU_COUNT,
        versions=hardware.versions(),
    )
    asyncio.run(_serve(address, host, description, tls))


async def _serve(address: str, host: str | None, description: Worker, tls: TlsSettings | None) -> None:
    try:
        worker = distributed.Worker(
            address,
            name=description.name,
            host=host,
            nthreads=1,
            resources={RESOURCE: 1},
            # Tasks hand over files, not results, so Dask has nothing to spill and pausing would only deadlock.
            memory_limit=0,
            dashboard=False,
            dashboard_address="127.0.0.1:0",
            death_timeout=JOIN_SECONDS,
            security=security_for(tls),
            startup_information={RESOURCE: lambda _: asdict(description)},
        )
        await worker
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(f"Worker {description.name} could not join {address}: {error.__cause__ or error}") from error
    closing = []
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: closing.append(asyncio.ensure_future(worker.close()))
        )
    await worker.finished()


def inspect(workspace_token: str, dask_worker: distributed.Worker) -> dict[str, Any]:
    """Runs on a worker: what it is, and whether it can take part. The token is a file the driver has just written."""
    from distributed.system import MEMORY_LIMIT

    return {
        "worker": dask_worker.startup_information[RESOURCE](dask_worker),
        "memory_bytes": MEMORY_LIMIT,
        "interface": hardware.interface_of(dask_worker.ip),
        "shares_workspace": os.access(workspace_token, os.R_OK)
        and os.access(os.path.dirname(workspace_token), os.W_OK),
    }


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    serve(**json.loads(sys.argv[1]))
