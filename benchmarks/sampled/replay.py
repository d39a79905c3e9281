"""Replays the same sampled batches through every cache policy, and prices the rows that each one fetches.

    python -m benchmarks.sampled.replay [FOLDER...]

Four equal METIS parts; two sites of two workers, with 1 Gbit/s inside a site and 100 Mbit/s between. No row moves:
transfers take the time that those rates give. A graph without labels gets a tenth of its nodes as seeds.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from benchmarks.sampled.optimum import least_cost
from halograph.storage.assignment import Assignment
from halograph.storage.cache_plan import CachePlan
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import CacheSettings, Job, ModelSettings, TrainSettings
from halograph.storage.stages import StageStore
from halograph.tasks.cache import Room, plan_cache
from halograph.tasks.ingest import ingest
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.tasks.train.model_card import draft_card
from halograph.trainer.cost.workload import Workload
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.objectives.node_classification import NodeClassification
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.sampled.cache.policy import CachePolicy
from halograph.trainer.sampled.cache.tuning import Stall
from halograph.trainer.sampled.prefetch import window_for

POLICIES = ("none", "lru", "degree", "affinity", "lookahead", "auto")
SIZES = ("5%", "10%", "20%")
WIDTH = 128  # every figure is a ratio, in which the width of a row cancels
TRAIN = TrainSettings(mode="sampled", batch_size=512, fanouts=(15, 10, 5))
Steps = Sequence[NDArray[np.int32]]


def missed_rows(plan: CachePlan, rank: int, bounds: NDArray[np.int64], steps: Steps, window: int) -> NDArray[np.int64]:
    """[steps, owners]: what the trainer's cache fetches, told of transfers and stalls at the planned rates."""
    cache = plan.ranks[rank]
    policy, missed = CachePolicy(plan.policy, cache, plan.value(rank), bounds), []
    for rows in steps[:window]:
        policy.announce(rows)
    for number, rows in enumerate(steps):
        if number + window < len(steps):
            policy.announce(steps[number + window])
        rule = policy.rule
        missed.append(np.diff(np.searchsorted(rows[policy.step(rows).missed], bounds)))
        seconds = missed[-1] * cache.row_seconds() + cache.latency_seconds
        arrivals = {int(owner): seconds[owner] for owner in np.flatnonzero(missed[-1])}
        policy.transferred(missed[-1].tolist(), arrivals, len(steps) - number - 1)
        policy.stalled(Stall(rule, seconds.max(), 0.0, seconds.max()))
    return np.array(missed)


def tables_of(folder: Path, scratch: Path) -> DataSettings:
    """The graph's edges and splits, without its features."""
    if (folder / "nodes.parquet").exists():
        nodes = pq.read_table(folder / "nodes.parquet", columns=["id", "label", "split"])
    else:
        ids = np.union1d(
            *(column.to_numpy() for column in pq.read_table(folder / "edges.parquet", columns=["src", "dst"]))
        )
        split = np.where(np.random.default_rng(0).random(len(ids)) < 0.1, "train", "test")
        nodes = pa.table({"id": ids, "label": np.arange(len(ids)) % 2, "split": split})
    pq.write_table(nodes, scratch / "nodes.parquet")
    edges = EdgeSettings(path=str(folder / "edges.parquet"))
    return DataSettings(edges=edges, nodes=NodeSettings(path=str(scratch / "nodes.parquet")))


def trace(assignment: Assignment, ranks: int, rank: int, count: int) -> tuple[Steps, int]:
    """A rank's remote rows in each step, and how far it would look ahead."""
    transport = Transport(torch.device("cpu"), Events())
    transport.rank, transport.size = rank, ranks  # sampling involves no other rank
    batches = Batches(Part(assignment, transport), TRAIN, 3)
    return [batches.sample(step).remote_nodes for step in range(count)], window_for(batches.sample(0))


def replay(folder: Path, count: int, cluster: ClusterProfile, scratch: Path) -> None:
    job = Job(name="replay", data=tables_of(folder, scratch), model=ModelSettings(layers=3), train=TRAIN)
    with StageStore(scratch) as store, ThreadPoolExecutor(2) as pool:
        graph = StoredGraph.open(ingest(job.data, store, pool).folder)
        mapping = map_nodes(graph, dict.fromkeys(cluster.names, 1.0), "equal", store, pool, balance=NodeClassification)
        stage = partition(graph, mapping, reorder(graph, ["none"], store, pool), "none", store, pool)
        parts = PartitionedGraph.open(stage.folder)
        draft_card(job, graph, pool).save(scratch / "model")
        assignment = Assignment(graph=graph.folder, partition=stage.folder, model=scratch / "model", scores=scratch)
        bounds, traces = np.asarray(parts.bounds), [trace(assignment, 4, rank, count) for rank in range(4)]
        workload = Workload.of(job, WIDTH, WIDTH)
        for size in SIZES:
            costs, late_rows = {}, {}
            for policy in POLICIES:
                sized = replace(job, cache=CacheSettings(policy=policy, size=size))  # type: ignore[arg-type]
                plan = CachePlan.open(
                    plan_cache(sized, graph, workload, stage, cluster, [Room(1 << 40)] * 4, store, pool).folder
                )
                missed = [missed_rows(plan, rank, bounds, *traces[rank]) for rank in range(4)]
                costs[policy] = sum(
                    (rows @ cache.row_seconds()).sum() for rows, cache in zip(missed, plan.ranks, strict=True)
                )
                late_rows[policy] = np.sum(missed, axis=(0, 2))[count // 2 :].sum()
            capacity = sized.cache.rows(graph.num_nodes, 4 * WIDTH)
            optimum = sum(
                least_cost(steps, np.repeat(cache.row_seconds(), np.diff(bounds)), capacity)
                for (steps, _), cache in zip(traces, plan.ranks, strict=True)
            )
            shares = " | ".join(f"{costs[policy] / costs['none']:.3f}" for policy in POLICIES[1:])
            fewer = f"{late_rows['none'] / late_rows['auto']:.1f}x" if late_rows["auto"] else "all"
            rates = f"{plan.predicted_hit_rate:.0%} | {1 - late_rows['auto'] / late_rows['none']:.0%}"
            print(
                f"| {folder.name} | {size} | {shares} | {costs['auto'] / optimum - 1:+.1%} | {fewer} | {rates} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="*", type=Path, help="default: all in HALOGRAPH_DATA/graphs")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--between", default="100Mbit", help="the rate between the sites")
    options = parser.parse_args()
    workers = {site: {"count": 2, "site": site} for site in ("east", "west")}
    links = {"default": {"rate": "1Gbit"}, "east/west": {"rate": options.between}}
    cluster = DeclaredProfile(workers=workers, links=links).cluster()
    folders = options.graphs or sorted(Path(os.environ.get("HALOGRAPH_DATA", "")).glob("graphs/*"))
    if not folders:
        parser.error("name the folders of some graphs, or set HALOGRAPH_DATA")
    print(f"Fetch cost of {options.steps} steps from an empty cache, as a share of that without one.")
    print("The last three columns are of `auto` in the second half of the steps.\n")
    headings = ["graph", "size", *POLICIES[1:], "auto over the optimum", "fewer bytes", "predicted hits", "hits"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for folder in folders:
        with tempfile.TemporaryDirectory() as scratch:
            replay(folder.resolve(), options.steps, cluster, Path(scratch))


if __name__ == "__main__":
    main()
