"""An emulated cluster with its Dask workers and one group of ranks, which takes orders."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.clusters.emulation import Emulation, emulate
from benchmarks.clusters.orders import Orders
from halograph.storage.settings.site import Site
from halograph.tasks.cluster.connection import Cluster, open_cluster
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.profile import processors, rivals_for_cores
from halograph.trainer.cost.probes import for_timing_speeds
from halograph.trainer.cost.workload import Workload
from halograph.trainer.requests import CallFunction

WORKERS = 4


class Session(Orders):
    def __init__(self, emulation: Emulation, cluster: Cluster, folder: Path, function: str, thread: Executor) -> None:
        self.emulation, self.members, self._cluster = emulation, cluster.members, cluster
        for member in self.members:  # its imports, which in a run the earlier stages have made
            cluster.call(member.address, processors)
        launcher = Launcher(cluster, cluster.workspace / "logs", 120, (str(Path(__file__).parents[2]),))
        group = thread.submit(launcher.run, "benchmark", CallFunction(function, {"orders": str(folder)}))

        def check() -> None:
            if group.done():
                raise group.exception() or RuntimeError("the ranks have ended")

        super().__init__(folder, WORKERS, check)

    def speeds(self, workload: Workload, on_blocks: bool = False) -> list[dict[str, Any]]:
        """Each worker's, timed as the profile stage would under the quotas that hold now."""
        labels = rivals_for_cores(self.members, [self._cluster.call(each.address, processors) for each in self.members])
        timed = for_timing_speeds(workload, min(member.memory_bytes for member in self.members), False, on_blocks)
        return self.order("speeds", workload=asdict(timed), labels=labels)


@contextmanager
def open_session(workspace: Path, function: str = "benchmarks.clusters.ranks:serve") -> Iterator[Session]:
    """Each rank runs `function`."""
    logs = workspace / "logs"
    with emulate(WORKERS) as emulation:
        site = Site(workspace=str(workspace), scheduler=emulation.start_dask(logs), workers=WORKERS)
        with (
            open_cluster(site, logs) as cluster,
            tempfile.TemporaryDirectory(dir=workspace) as folder,
            ThreadPoolExecutor(1) as thread,
        ):
            cluster.check()
            session = Session(emulation, cluster, Path(folder), function, thread)
            try:
                session.order("ready")
                yield session
            finally:
                session.stop()
