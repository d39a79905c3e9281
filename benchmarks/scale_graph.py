"""Write a generated graph and its job file: skewed degrees, planted communities, shuffled ids and rows.

python -m benchmarks.scale_graph 10M /tmp/graph
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EDGES_PER_NODE = 20
FEATURES = 64
CLASSES = 8
NOISE = 0.03  # the share of edges whose source is drawn from the whole graph
EDGES_PER_FILE = 2_500_000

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


def draw_pairs(number, bounds, generator):
    """Edges as dst * nodes + src. Squaring a uniform draw gives degrees a power-law tail of exponent 3."""
    nodes = bounds[-1]

    def popular_peer(node):
        community = np.searchsorted(bounds, node, side="right") - 1
        start, size = bounds[community], np.diff(bounds)[community]
        return start + (size * generator.random(len(node)) ** 2).astype(np.int64)

    anchor = np.sort(generator.integers(0, nodes, number))
    src, dst = popular_peer(anchor), popular_peer(anchor)
    noisy = np.flatnonzero(generator.random(number) < NOISE)
    # A fourth power makes a few hubs that reach all over the graph. The factor spreads them among the communities.
    src[noisy] = (nodes * generator.random(len(noisy)) ** 4).astype(np.int64) * 1_000_003 % nodes
    return (dst * nodes + src)[src != dst]


def distinct_pairs(edges, bounds, generator):
    pairs = np.empty(0, np.int64)
    while len(pairs) < edges:
        missing = int(1.1 * (edges - len(pairs))) + 100
        sizes = [min(EDGES_PER_FILE, missing - start) for start in range(0, missing, EDGES_PER_FILE)]
        pairs = np.concatenate([pairs, *(draw_pairs(size, bounds, generator) for size in sizes)])
        pairs.sort()
        pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
    generator.shuffle(pairs)
    return pairs[:edges]


def generate(edges, folder):
    """Write exactly `edges` distinct directed edges, and return the job file."""
    generator = np.random.default_rng(0)
    nodes = edges // EDGES_PER_NODE
    if nodes < 1000:
        raise ValueError(f"give at least {1000 * EDGES_PER_NODE:,} edges")
    bounds = community_bounds(nodes, generator)
    ids = generator.permutation(nodes) * 1000 + generator.integers(0, 1000, nodes)
    for name in ("edges", "nodes"):
        (folder / name).mkdir(parents=True)

    pairs = distinct_pairs(edges, bounds, generator)
    for start in range(0, edges, EDGES_PER_FILE):
        dst, src = np.divmod(pairs[start : start + EDGES_PER_FILE], nodes)
        pq.write_table(pa.table({"src": ids[src], "dst": ids[dst]}), folder / "edges" / f"{start:010}.parquet")

    centres = generator.standard_normal((CLASSES, FEATURES), np.float32) / 4
    shuffled, step = generator.permutation(nodes), EDGES_PER_FILE // EDGES_PER_NODE
    for start in range(0, nodes, step):
        rows = shuffled[start : start + step]
        labels = np.searchsorted(bounds, rows, side="right") % CLASSES
        features = centres[labels] + generator.standard_normal((len(rows), FEATURES), np.float32)
        place = (start + np.arange(len(rows))) % 200  # 1% train, and 0.5% each to validate and to test
        table = {
            "id": ids[rows],
            "features": pa.FixedSizeListArray.from_arrays(features.ravel(), FEATURES),
            "label": labels,
            "split": pa.array(["train", "train", "val", "test", None]).take(np.minimum(place, 4)),
        }
        pq.write_table(pa.table(table), folder / "nodes" / f"{start:010}.parquet", use_dictionary=["split"])
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", type=count)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(generate(arguments.edges, arguments.folder))
