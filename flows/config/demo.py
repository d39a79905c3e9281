"""A generated graph and a job for it, so that the whole pipeline can be tried with no data and no network."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halograph.storage.files import replacing

SEGMENTS = ("books", "games", "garden", "music", "sports")
JOB = """\
name: demo
data:
  edges: {path: edges.parquet, undirected: true}
  nodes: {path: nodes.parquet, features: [features], label: segment}
model: {type: sage, layers: 2, hidden: 64, dropout: 0.2}
train: {mode: sampled, batch_size: 512, fanouts: [10, 5], epochs: 8}
"""


def write_demo(folder: Path, nodes: int = 10_000, edges: int = 60_000, width: int = 32) -> Path:
    """Customers whose own features say little of their segment, and whose friends mostly share it."""
    random = np.random.default_rng(0)
    segment = np.arange(nodes) % len(SEGMENTS)
    features = random.normal(size=(len(SEGMENTS), width))[segment] * 0.2 + random.normal(size=(nodes, width))
    src = random.integers(nodes, size=edges)
    popular = (random.random(edges) ** 2 * (nodes // len(SEGMENTS))).astype(np.int64)
    their_segment = np.where(random.random(edges) < 0.7, segment[src], random.integers(len(SEGMENTS), size=edges))
    dst = popular * len(SEGMENTS) + their_segment

    ids = pa.array([f"customer-{number}" for number in range(nodes)])
    tables = {
        "edges.parquet": {"src": ids.take(src[src != dst]), "dst": ids.take(dst[src != dst])},
        "nodes.parquet": {
            "id": ids,
            "features": pa.FixedSizeListArray.from_arrays(features.astype(np.float32).ravel(), width),
            "segment": pa.array(SEGMENTS).take(segment),
        },
    }
    for name, columns in tables.items():
        with replacing(folder / name) as scratch:
            pq.write_table(pa.table(columns), scratch)
    with replacing(folder / "demo.yaml") as scratch:
        scratch.write_text(JOB, encoding="utf-8")
    return folder / "demo.yaml"
