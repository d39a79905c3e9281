"""Times the map stage for 64 declared workers: four sites of sixteen, at four speeds.

python -m benchmarks.clusters.planning EDGES
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import machine
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings, EdgeSettings
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import Job, ModelSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest
from halograph.tasks.map.stage import place
from halograph.trainer.cost.workload import Workload

WIDTH, CLASSES = 128, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("edges", type=Path)
    data = DataSettings(edges=EdgeSettings(path=str(parser.parse_args().edges.resolve())))
    job = Job(name="benchmark", data=data, model=ModelSettings(type="sage", layers=3, hidden=WIDTH))
    workers = {
        site: {"count": 16, "site": site, "dense": 30 * speed, "sparse": 2.5 * speed, "memory": "1GB"}
        for speed, site in enumerate("abcd", start=1)
    }
    links = {"default": {"rate": "1Gbit", "latency": "2ms"}, **{site: {"rate": "10Gbit"} for site in workers}}
    cluster = DeclaredProfile(workers=workers, links=links).cluster()
    with tempfile.TemporaryDirectory() as folder, StageStore(Path(folder)) as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest(data, store, pool).folder)
        start = time.perf_counter()
        placement = place(job, graph, Workload.of(job, WIDTH, CLASSES), cluster, store, pool, keep_all=False)
        seconds = time.perf_counter() - start
    forecast = placement.forecast
    rivals = ", ".join(f"{name} {rival.epoch_seconds:.3g} s" for name, rival in forecast.rivals.items())
    print(f"Planned {graph.num_edges:,} edges in {seconds:.1f} s on {machine.summary()}.")
    print(f"Predicted epoch: {forecast.epoch_seconds:.3g} s on {len(placement.ranks)} workers; {rivals}.")


if __name__ == "__main__":
    main()
