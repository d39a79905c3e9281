"""A Dask worker that stands for one device."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

import distributed
from dask.system import CPU_COUNT

from halograph.storage.errors import InputError, RunError
from halograph.storage.profile import Worker
from halograph.storage.settings.site import TlsSettings
from halograph.tasks.cluster import hardware, supervisor
from halograph.tasks.cluster.gpus import Gpu, Gpus, find_gpus
from halograph.tasks.cluster.processes import end, spawn_python

RESOURCE = "halograph"  # tells our workers from others on the same scheduler
JOIN_SECONDS = 60
ALL_GPUS = "all"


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
    gpus: Gpus | None = None,
) -> None:
    """Work for the scheduler at `address`, and for whichever takes its place, until a signal says to stop.

    `gpus` spares the worker the search, if whoever starts it has made it already.
    """
    gpus = gpus or (Gpus() if device == "cpu" else find_gpus())
    if device == ALL_GPUS:
        return _serve_each_gpu(address, name, host, threads, tls, gpus)
    gpu = choose_gpu(device, gpus)
    description = Worker(
        name=name or default_name(gpu),
        machine=socket.gethostname(),
        processor=gpu.name if gpu else hardware.cpu_name(),
        device=gpu.device if gpu else "cpu",
        threads=threads or CPU_COUNT,
        versions=hardware.versions(),
        gpu=gpu.uuid if gpu else None,
    )
    if gpus.problem:
        print(f"Warning: worker {description.name} cannot use a GPU: {gpus.problem}.", file=sys.stderr, flush=True)
    facts = {"worker": asdict(description), "gpu_bytes": gpu and gpu.memory_bytes, "gpu_problem": gpus.problem}
    asyncio.run(_until_signalled(_keep_serving(address, host, description.name, facts, tls)))


def choose_gpu(device: str | None, gpus: Gpus) -> Gpu | None:
    """What `--device` names. None stands for the CPU."""
    if device == "cpu" or (device is None and not gpus.usable):
        return None
    for gpu in gpus.usable:
        if device in (None, "cuda", gpu.device, gpu.uuid):
            return gpu
    choices = ", ".join(["cpu", *(gpu.device for gpu in gpus.usable)])
    reason = f" A GPU cannot be used: {gpus.problem}." if gpus.problem else ""
    raise InputError(f"--device is {device!r}, but this machine has only: {choices}.{reason}")


def default_name(gpu: Gpu | None) -> str:
    if gpu is None:
        return f"{socket.gethostname()}-cpu"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    # Slurm and others give each process cards of its own, and each process then calls its first one `cuda:0`.
    renumbered = visible != [""] and (len(visible) == 1 or visible != [str(n) for n in range(len(visible))])
    return f"{socket.gethostname()}-{gpu.uuid[:12].lower() if renumbered else gpu.device.replace(':', '')}"


def command_for(address: str, gpus: Gpus, tls: TlsSettings | None = None, **options: Any) -> list[str]:
    """Python's arguments for a process that calls `serve`."""
    return ["-m", "halograph.tasks.cluster.worker", argument_for(address, gpus, tls, **options)]


def argument_for(address: str, gpus: Gpus, tls: TlsSettings | None = None, **options: Any) -> str:
    """The one that `main` takes."""
    return json.dumps({"address": address, "gpus": asdict(gpus), "tls": tls and asdict(tls), **options})


def inspect(workspace_token: str, dask_worker: distributed.Worker) -> dict[str, Any]:
    """Runs on a worker: what it is, and whether it can take part. The token is a file the driver has just written."""
    return {
        **dask_worker.startup_information[RESOURCE](dask_worker),
        "host_id": hardware.host_id(),
        "memory_limits": hardware.memory_limits(),
        "interface": hardware.interface_of(dask_worker.ip),
        "shares_workspace": os.access(workspace_token, os.R_OK)
        and os.access(os.path.dirname(workspace_token), os.W_OK),
    }


def _serve_each_gpu(
    address: str, name: str | None, host: str | None, threads: int | None, tls: TlsSettings | None, gpus: Gpus
) -> None:
    """NCCL uses NVLink only within one container, so a container must be able to hold all of a host's workers."""
    if not gpus.usable:
        raise InputError(f"--device is {ALL_GPUS}, but no GPU can be used: {gpus.problem or 'there is none'}.")
    threads = threads or max(1, CPU_COUNT // len(gpus.usable))

    async def first_to_end(children: dict[str, subprocess.Popen[bytes]]) -> None:
        while not (ended := [device for device, child in children.items() if child.poll() is not None]):
            await asyncio.sleep(0.5)
        raise RunError(f"The worker on {ended[0]} ended with status {children[ended[0]].returncode}.")

    with ExitStack() as stack:
        children = {}
        for gpu in gpus.usable:
            own_name = name and f"{name}-{gpu.device.replace(':', '')}"
            command = command_for(address, gpus, tls, name=own_name, host=host, device=gpu.device, threads=threads)
            children[gpu.device] = spawn_python(command, log=None)
            stack.callback(end, children[gpu.device], grace_seconds=5)
        asyncio.run(_until_signalled(first_to_end(children)))


async def _until_signalled(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.ensure_future(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


async def _keep_serving(
    address: str, host: str | None, name: str, facts: dict[str, Any], tls: TlsSettings | None
) -> None:
    """A Dask worker closes for good when it loses its scheduler, so each connection gets a new one."""

    async def join() -> distributed.Worker:
        return await distributed.Worker(
            address,
            name=name,
            host=host,
            nthreads=1,
            resources={RESOURCE: 1},
            # Tasks hand over files, not results, so Dask has nothing to spill and pausing would only deadlock.
            memory_limit=0,
            dashboard=False,
            dashboard_address="127.0.0.1:0",
            death_timeout=JOIN_SECONDS,
            security=security_for(tls),
            startup_information={RESOURCE: lambda _: facts},
        )

    try:
        worker = await join()
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error)
        cause = "another worker has that name. Give this one a --name" if "name taken" in cause else cause
        raise RunError(f"Worker {name} could not join {address}: {cause}") from error
    while True:
        try:
            await worker.finished()
        finally:
            supervisor.stop_all()  # no driver can reach them any more
            await worker.close(executor_wait=False)
        print(f"Worker {name} has lost the scheduler at {address}, and waits to rejoin.", file=sys.stderr, flush=True)
        worker = await _again_and_again(join)


async def _again_and_again(join: Callable[[], Awaitable[distributed.Worker]]) -> distributed.Worker:
    """The address has worked before, so whatever is wrong with it now may pass."""
    while True:
        await asyncio.sleep(1)
        with suppress(OSError, RuntimeError, ValueError):
            return await join()


def main() -> None:
    logging.basicConfig(level=logging.WARNING)
    given = json.loads(sys.argv[1])
    given["tls"] = TlsSettings(**given["tls"]) if given.get("tls") else None
    given["gpus"] = Gpus.from_json(given["gpus"]) if given.get("gpus") else None
    try:
        serve(**given)
    except (InputError, RunError) as failure:
        sys.exit(f"Error: {failure}")


if __name__ == "__main__":
    main()
