"""An emulated cluster with its Dask workers and one group of ranks, which takes orders."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.clusters.emulation import Emulation, emulate
from halograph.storage.files import read_json, write_json
from halograph.storage.site import Site
from halograph.tasks.cluster import Cluster, open_cluster
from halograph.tasks.gang import Launcher

WORKERS = 4


class Session:
    def __init__(self, emulation: Emulation, cluster: Cluster, folder: Path, thread: ThreadPoolExecutor) -> None:
        self.emulation, self.members = emulation, cluster.members
        self._folder, self._numbers = folder, count()
        launcher = Launcher(cluster, cluster.workspace / "logs", 120, (str(Path(__file__).parents[2]),))
        request = {"function": "benchmarks.clusters.ranks:serve", "orders": str(folder)}
        self._gang = thread.submit(launcher.run, "benchmark", request)

    def order(self, action: str, **arguments: Any) -> list[Any]:
        """Each rank's answer."""
        number = next(self._numbers)
        write_json(self._folder / f"{number}.json", [action, arguments])
        answers = [self._folder / f"{number}-{rank}.json" for rank in range(WORKERS)]
        while not all(answer.exists() for answer in answers):
            if self._gang.done():
                return self._gang.result()
            time.sleep(0.02)
        return [read_json(answer) for answer in answers]

    def stop(self) -> None:
        write_json(self._folder / f"{next(self._numbers)}.json", ["stop", {}])


@contextmanager
def open_session(workspace: Path) -> Iterator[Session]:
    logs = workspace / "logs"
    with emulate(WORKERS) as emulation:
        site = Site(workspace=str(workspace), scheduler=emulation.start_dask(logs), workers=WORKERS)
        with (
            open_cluster(site, logs) as cluster,
            tempfile.TemporaryDirectory(dir=workspace) as folder,
            ThreadPoolExecutor(1) as thread,
        ):
            cluster.check()
            session = Session(emulation, cluster, Path(folder), thread)
            try:
                session.order("ready")
                yield session
            finally:
                session.stop()
