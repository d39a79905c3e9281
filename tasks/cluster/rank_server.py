"""The server that ranks are forked from, and the environment that they run in."""

import os
from collections.abc import Mapping

from halograph.tasks.cluster.forking import ForkServer

RANK = "halograph.trainer.rank"
SHARED_SERVER = "HALOGRAPH_RANK_SERVER_FD"  # tells a local worker of the one server that they all use

# Importing these must touch no GPU and run no parallel loop, as neither CUDA nor OpenMP's threads survive a fork.
RANK_MODULES = (
    RANK,
    "halograph.trainer.requests",
    "halograph.trainer.work",
    "halograph.trainer.trial",
    "halograph.trainer.measure.compute_probe",
    "halograph.trainer.measure.link_probe",
    "pandas",  # Arrow imports it to convert any column to NumPy
)


def rank_server(threads: int, shared: int | None = None) -> ForkServer:
    return ForkServer(RANK_MODULES, defaults_for(None, os.environ) | thread_limits(threads), shared)


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def defaults_for(interface: str | None, site: Mapping[str, str]) -> dict[str, str]:
    """What a rank's environment needs, apart from whatever the worker's own environment (`site`) has settled."""
    defaults = {
        # Huge pages for large tensors: faulting a fresh one in 4 KB pages costs more than filling it.
        "THP_MEM_ALLOC_ENABLE": "1",
        # Idle OpenMP threads would spin, and on shared cores keep the thread that they wait for from running.
        "OMP_WAIT_POLICY": "passive",
    }
    if interface:  # without `=`, NCCL takes the name for a prefix, and `eth1` would match `eth10`
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {name: value for name, value in defaults.items() if not site.get(name)}
