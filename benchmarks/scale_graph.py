"""Write a generated graph and its job file: skewed degrees, planted communities, shuffled ids and rows.

python -m benchmarks.scale_graph 10M /tmp/graph
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EDGES_PER_NODE = 20
FEATURES = 64
CLASSES = 8
NOISE = 0.03  # the share of edges whose source is drawn from the whole graph
EDGES_PER_FILE = 2_500_000
NODES_PER_FILE = EDGES_PER_FILE // EDGES_PER_NODE
THREADS = 2  # each holds about one file's worth of rows
DISK_PER_EDGE = 26  # bytes: 13 for its two ids, and 13 for its share of the features

JOB = """\
name: scale
data:
  edges: {path: edges, src: src, dst: dst}
  nodes: {path: nodes, id: id, features: [features], label: label, split: split}
model: {type: sage, layers: 2, hidden: 64}
train: {mode: sampled, epochs: 1, batch_size: 1024, fanouts: [10, 10]}
baselines: {trees: false}
"""


def count(text):
    """A number such as 250k or 10M."""
    return int(float(text.upper().replace("K", "e3").replace("M", "e6")))


def community_bounds(nodes, generator):
    """Sizes from 200 to 20,000 nodes, evenly spread in the logarithm, and none above a sixteenth of the graph."""
    largest = max(200, min(20_000, nodes // 16))
    sizes = np.exp(generator.uniform(np.log(200), np.log(largest), nodes // 200 + 1)).astype(np.int64)
    ends = np.cumsum(sizes)
    return np.concatenate([[0], ends[ends <= nodes - 200], [nodes]])


def draw_pairs(number, bounds, nodes, generator):
    """Edges into the communities between `bounds`, as dst << 32 | src.

    Squaring a uniform draw gives degrees a power-law tail of exponent 3.
    """
    sizes = np.diff(bounds)
    counts = generator.multinomial(number, sizes / sizes.sum())
    start, size = np.repeat(bounds[:-1], counts), np.repeat(sizes, counts)
    src, dst = (start + (size * generator.random(number) ** 2).astype(np.int64) for _ in range(2))
    noisy = np.flatnonzero(generator.random(number) < NOISE)
    # A fourth power makes a few hubs that reach all over the graph. The factor spreads them among the communities.
    src[noisy] = (nodes * generator.random(len(noisy)) ** 4).astype(np.int64) * 1_000_003 % nodes
    return (dst << 32 | src)[src != dst]


def distinct_pairs(edges, bounds, nodes, generator):
    pairs = np.empty(0, np.int64)
    while len(pairs) < edges:
        pairs = np.concatenate([pairs, draw_pairs(int(1.1 * (edges - len(pairs))) + 100, bounds, nodes, generator)])
        pairs.sort()
        pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
    generator.shuffle(pairs)
    return pairs[:edges]


def write_edges(edges, bounds, ids, folder, threads):
    """Runs of communities have different destinations, so each is drawn alone. A file then takes a slice of each."""
    nodes, files = len(ids), -(-edges // EDGES_PER_FILE)
    cuts = np.unique(np.searchsorted(bounds, np.arange(files + 1) * nodes // files))
    runs = [bounds[first : last + 1] for first, last in pairwise(cuts)]
    sizes = np.diff(bounds[cuts] * edges // nodes).tolist()
    paths = [folder / f"{number}.pairs" for number in range(len(runs))]

    def draw(number):
        distinct_pairs(sizes[number], runs[number], nodes, np.random.default_rng([1, number])).tofile(paths[number])

    def write(number):
        spans = [(size * number // files, size * (number + 1) // files) for size in sizes]
        slices = (np.fromfile(x, np.int64, b - a, offset=8 * a) for x, (a, b) in zip(paths, spans, strict=True))
        pairs = np.concatenate(list(slices))
        np.random.default_rng([2, number]).shuffle(pairs)
        table = pa.table({"src": ids[pairs & 0xFFFFFFFF], "dst": ids[pairs >> 32]})
        pq.write_table(table, folder / f"{number:05}.parquet")

    list(threads.map(draw, range(len(runs))))
    list(threads.map(write, range(files)))
    for path in paths:
        path.unlink()


def write_nodes(bounds, ids, generator, folder, threads):
    centres = generator.standard_normal((CLASSES, FEATURES), np.float32) / 4
    shuffled = generator.permutation(len(ids))

    def write(start):
        rows = shuffled[start : start + NODES_PER_FILE]
        labels = np.searchsorted(bounds, rows, side="right") % CLASSES
        noise = np.random.default_rng([3, start]).standard_normal((len(rows), FEATURES), np.float32)
        place = (start + np.arange(len(rows))) % 200  # 1% train, and 0.5% each to validate and to test
        table = {
            "id": ids[rows],
            "features": pa.FixedSizeListArray.from_arrays((centres[labels] + noise).ravel(), FEATURES),
            "label": labels,
            "split": pa.array(["train", "train", "val", "test", None]).take(np.minimum(place, 4)),
        }
        pq.write_table(pa.table(table), folder / f"{start:010}.parquet", use_dictionary=["split"])

    list(threads.map(write, range(0, len(ids), NODES_PER_FILE)))


def generate(edges, folder):
    """Write exactly `edges` distinct directed edges, and return the job file. That comes last, so it marks the end."""
    generator = np.random.default_rng(0)
    nodes = edges // EDGES_PER_NODE
    if nodes < 1000:
        raise ValueError(f"give at least {1000 * EDGES_PER_NODE:,} edges")
    bounds = community_bounds(nodes, generator)
    ids = generator.permutation(nodes) * 1000 + generator.integers(0, 1000, nodes)
    for name in ("edges", "nodes"):
        if (folder / name).exists():
            raise ValueError(f"{folder / name} exists, perhaps from a run that was cut short. Delete it.")
        (folder / name).mkdir(parents=True)
    with ThreadPoolExecutor(THREADS) as threads:
        write_edges(edges, bounds, ids, folder / "edges", threads)
        write_nodes(bounds, ids, generator, folder / "nodes", threads)
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", type=count)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(generate(arguments.edges, arguments.folder))
