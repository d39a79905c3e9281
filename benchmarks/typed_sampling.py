"""Typed sampling in time against pyg-lib's, on the same graphs, seeds, times and fanouts, with equal threads.

python -m benchmarks.typed_sampling --pyg-python ENVIRONMENT/bin/python [--orders 1M] [--threads 1 2]

rel-f1 is read from $HALOGRAPH_DATA. It exits 1 if the two pick different first hops, or if pyg-lib is ever faster.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from benchmarks import typed_sampling_pyg
from benchmarks.machine import summary
from benchmarks.scale_graph import count
from halograph.storage.keys import mix
from halograph.storage.schema import ALWAYS
from halograph.storage.topology import Topology
from halograph.trainer.sampled.typed_sampler import TypedSampler

BATCH_SIZE = 512
FANOUTS = ([128, 64], [16, 16, 16])  # RelBench's; and a third hop, which comes back through the busiest rows
CHECKED_FANOUT = 4  # small, so that most seeds must choose
DAY = 86_400 * 10**6  # in microseconds
F1_KEYS = {"circuits": "circuitId", "constructors": "constructorId", "drivers": "driverId", "races": "raceId"}


@dataclass(frozen=True)
class Case:
    """Tables joined by references, and batches of examples on one of them. Each table counts its rows from 0."""

    name: str
    sizes: dict[str, int]
    times: dict[str, np.ndarray]  # of the tables that have them
    references: dict[tuple[str, str], np.ndarray]  # for each row of the first table, its row of the second
    target: str
    seeds: np.ndarray  # [batches, BATCH_SIZE]
    moments: np.ndarray  # [batches, BATCH_SIZE]

    def start(self, table):
        """Of its rows, in the one numbering of all nodes."""
        return sum(size for name, size in self.sizes.items() if name < table)

    def relations(self):
        """Both ways along each reference: the (source table, name, destination table), sources and destinations."""
        for (child, parent), parents in self.references.items():
            children = np.arange(len(parents))
            yield (child, f"{child}-{parent}", parent), children, parents
            yield (parent, f"{parent}-{child}", child), parents, children


def shop_cases(orders, batches):
    """Two years of orders. Some users buy far more than others, and a few items are hubs."""
    random, users, items = np.random.default_rng(0), orders // 20, orders // 100
    references = {
        ("orders", "users"): (random.random(orders) ** 2 * users).astype(np.int64),
        ("orders", "items"): (random.random(orders) ** 3 * items).astype(np.int64),
    }
    sizes, times = (
        {"items": items, "orders": orders, "users": users},
        {"orders": random.integers(730 * DAY, size=orders)},
    )
    seeds = np.stack([random.choice(users, BATCH_SIZE, replace=False) for _ in range(batches)])
    moments = random.integers(365 * DAY, 730 * DAY, seeds.shape)
    case = Case("shop, distinct times", sizes, times, references, "users", seeds, moments)
    return [case, replace(case, name="shop, 4 dates", moments=random.choice([450, 540, 630, 720], seeds.shape) * DAY)]


def f1_case(folder, batches):
    """RelBench's view of the tables, with the training examples of driver-dnf."""
    tables = {path.stem: pq.read_table(path) for path in sorted((folder / "relbench_view").glob("*.parquet"))}

    def rows_of(parent, table):
        return pc.index_in(table[F1_KEYS[parent]], tables[parent][F1_KEYS[parent]]).to_numpy().astype(np.int64)

    references = {
        (child, parent): rows_of(parent, table)
        for child, table in tables.items()
        for parent, key in F1_KEYS.items()
        if key in table.column_names and child != parent
    }
    times = {name: x["date"].cast("int64").to_numpy() for name, x in tables.items() if "date" in x.column_names}
    examples = pq.read_table(folder / "tasks" / "driver-dnf.parquet", filters=[("split", "=", "train")])
    random = np.random.default_rng(0)
    chosen = np.stack([random.choice(len(examples), BATCH_SIZE, replace=False) for _ in range(batches)])
    seeds, moments = rows_of("drivers", examples)[chosen], examples["time"].cast("int64").to_numpy()[chosen]
    return Case("rel-f1", {name: len(x) for name, x in tables.items()}, times, references, "drivers", seeds, moments)


def both_layouts(case):
    """Our topology with its keys, and pyg-lib's arrays. Edges with one time are in the same order in both."""
    keys = mix(np.arange(sum(case.sizes.values()), dtype=np.uint64)).view(np.int64)
    arrays = {"seeds": case.seeds, "moments": case.moments} | {f"node_times.{k}": x for k, x in case.times.items()}
    columns = []
    for number, ((source, name, destination), src, dst) in enumerate(case.relations()):
        moments = case.times[source][src] if source in case.times else np.full(len(src), ALWAYS)
        order = np.lexsort((keys[src + case.start(source)], moments, dst))
        src, dst, moments = src[order], dst[order], moments[order]
        arrays[f"offsets.{name}"] = np.searchsorted(dst, np.arange(case.sizes[destination] + 1))
        arrays[f"sources.{name}"] = src
        if source in case.times:
            arrays[f"edge_times.{name}"] = moments
        columns.append((src + case.start(source), dst + case.start(destination), np.full(len(src), number), moments))
    src, dst, types, moments = map(np.concatenate, zip(*columns, strict=True))
    order = np.argsort(dst, kind="stable")
    offsets = np.searchsorted(dst[order], np.arange(len(keys) + 1))
    src, types, moments = src[order].astype(np.int32), types[order].astype(np.int16), moments[order].astype(float)
    return Topology(offsets, src, types=types, moments=moments), keys, arrays


def run_pyg(python, arrays, request):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "arrays.npz", **arrays)
        (folder / "request.json").write_text(json.dumps(request))
        subprocess.run([python, "-I", typed_sampling_pyg.__file__, folder], check=True)
        return np.load(folder / "first_hop.npy"), json.loads((folder / "result.json").read_text())


def compare(case, settings, options):
    """Prints a row for each of the settings. Returns pyg-lib's versions, and our smallest speed-up."""
    topology, keys, arrays = both_layouts(case)
    relations = [relation for relation, _, _ in case.relations()]
    request = {"relations": relations, "target": case.target, "settings": settings, "repeats": options.repeats}
    first_hops, theirs = run_pyg(options.pyg_python, arrays, request | {"checked_fanout": CHECKED_FANOUT})
    samplers = {way: TypedSampler(topology, keys, np.arange(len(relations)), way) for way in ("latest", "uniform")}
    seeds, moments = (case.seeds + case.start(case.target)).astype(np.int32), case.moments.astype(float)

    block = samplers["latest"].block(seeds[0], CHECKED_FANOUT, 0, moments[0])
    starts = np.array([case.start(source) for source, _, _ in relations])
    rows, sources = np.repeat(np.arange(BATCH_SIZE), np.diff(block.offsets)), block.nodes[block.sources]
    ours = sorted(np.column_stack([rows, block.types, sources - starts[block.types]]).tolist())
    if any(sorted(first_hop.tolist()) != ours for first_hop in first_hops):
        sys.exit(f"{case.name}: the two samplers pick different first hops.")

    def measure(fanouts, neighbours):
        def edges_of(batch):
            blocks = samplers[neighbours].blocks(seeds[batch], fanouts, 0, batch, moments[batch])
            return sum(len(block.sources) for block in blocks)

        return typed_sampling_pyg.seconds_and_edges(edges_of, len(seeds), options.repeats)

    speed_ups = []
    for (threads, fanouts, neighbours), (their_seconds, their_edges) in zip(settings, theirs["results"], strict=True):
        torch.set_num_threads(threads)
        seconds, edges = measure(fanouts, neighbours)
        speed_ups.append(their_seconds / seconds)
        print(
            f"| {case.name} | {threads} | {', '.join(map(str, fanouts))} | {neighbours} | {their_seconds:.5f} "
            f"| {seconds:.5f} | {speed_ups[-1]:.1f} | {their_edges:,.0f} | {edges:,.0f} |",
            flush=True,
        )
    return theirs["versions"], min(speed_ups)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pyg-python", type=Path, required=True, help="a Python that has pyg-lib")
    parser.add_argument("--orders", type=count, default=10**6)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--batches", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not options.pyg_python.is_file():
        parser.error(f"There is no {options.pyg_python}. docs/benchmarks/tables.md says how to install pyg-lib.")
    if min(options.batches, options.repeats, *options.threads) < 1 or options.orders < 20 * BATCH_SIZE:
        parser.error(f"--orders must be at least {20 * BATCH_SIZE}, and the other numbers at least 1")
    if not os.environ.get("HALOGRAPH_DATA"):
        parser.error("Set HALOGRAPH_DATA to the folder of real graphs.")
    f1 = f1_case(Path(os.environ["HALOGRAPH_DATA"]) / "tables" / "rel-f1", options.batches)

    print(summary("halograph", "torch"))
    print(
        "\n| graph | threads | fanouts | neighbours | pyg-lib (s) | Halograph (s) | speed-up "
        f"| pyg-lib (edges) | Halograph (edges) |\n{'|---' * 9}|"
    )
    settings = list(itertools.product(options.threads, FANOUTS, ("latest", "uniform")))
    results = [compare(case, settings, options) for case in (*shop_cases(options.orders, options.batches), f1)]
    versions, least = min(results)
    print(f"\nBoth pick the same first hops. Against {versions}, the smallest speed-up is {least:.1f} (at least 1).")
    sys.exit(0 if least >= 1 else 1)


if __name__ == "__main__":
    main()
