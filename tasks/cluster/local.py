"""Workers on this machine. Their imports, and their ranks', are made while the driver is busy with its own."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from halograph.storage.settings.site import Site
from halograph.tasks.cluster.forking import ForkServer
from halograph.tasks.cluster.gpus import Gpus, find_gpus
from halograph.tasks.cluster.rank_server import rank_server, thread_limits

WORKER = "halograph.tasks.cluster.worker"
WORKER_MODULES = (
    WORKER,
    "halograph.tasks.ingest",
    "halograph.tasks.train.model_card",
    "pandas",  # Arrow imports it to convert any column to NumPy
)
# Dask's sampling profiler and its monitors cost a few percent of a core each, for a dashboard that we do not show.
UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


@dataclass(frozen=True)
class LocalMachine:
    """It serves any number of clusters, one after another, each of which gets new workers."""

    gpus: Gpus
    count: int  # of workers
    threads: int  # of each
    workers: ForkServer
    ranks: ForkServer


@contextmanager
def local_machine(site: Site, modules: Sequence[str] = ()) -> Iterator[LocalMachine | None]:
    """None if the site has a cluster of its own. `modules` are those that the caller's own tasks will need.

    Torch is not imported until `ranks` is warmed or used.
    """
    if site.scheduler:
        yield None
        return
    from dask.system import CPU_COUNT

    gpus = find_gpus()
    count = site.workers or len(gpus.usable) or 1
    threads = max(1, CPU_COUNT // count)
    env = thread_limits(threads)
    env |= {f"DASK_{key.upper().replace('.', '__').replace('-', '_')}": str(v) for key, v in UNWATCHED.items()}
    with closing(ForkServer([*WORKER_MODULES, *modules], env)) as workers, closing(rank_server(threads)) as ranks:
        workers.warm()
        yield LocalMachine(gpus, count, threads, workers, ranks)
