"""A generated graph whose features have no compact form: the case in which the most bytes must cross."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NAME = "dense"
NODES, FEATURES, CLASSES = 200_000, 128, 16
PAIRS_PER_NODE = 6  # each pair is an edge both ways
COMMUNITY_NODES = 500
FAR_SHARE = 0.15  # of the pairs join two nodes from anywhere, so that no partition is nearly free
SIGNAL = 0.08  # a class's centre beside the noise: too weak for a node's own features to tell its class well
SPLIT_NODES = {"train": 2048, "val": 2000, "test": 2000}


def dense_graph(parent: Path) -> Path:
    """The folder of its edges.parquet and nodes.parquet, which are written unless they are there."""
    folder = parent / NAME
    if not (folder / "nodes.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(0)
        ids = generator.permutation(NODES)  # by place; a community is a run of places
        pq.write_table(_edges(ids, generator), folder / "edges.parquet")
        pq.write_table(_nodes(ids, generator), folder / "nodes.parquet", use_dictionary=["split"])
    return folder


def _edges(ids: np.ndarray, generator: np.random.Generator) -> pa.Table:
    first = np.repeat(np.arange(NODES), PAIRS_PER_NODE)
    popular = (COMMUNITY_NODES * generator.random(len(first)) ** 2).astype(np.int64)  # the square skews the degrees
    near, far = first - first % COMMUNITY_NODES + popular, generator.integers(NODES, size=len(first))
    second = np.where(generator.random(len(first)) < FAR_SHARE, far, near)
    first, second = ids[first[first != second]], ids[second[first != second]]
    src, dst = np.divmod(np.unique(np.concatenate([first * NODES + second, second * NODES + first])), NODES)
    return pa.table({"src": src, "dst": dst})


def _nodes(ids: np.ndarray, generator: np.random.Generator) -> pa.Table:
    labels = np.arange(NODES) // COMMUNITY_NODES % CLASSES
    centres = SIGNAL * generator.standard_normal((CLASSES, FEATURES), np.float32)
    features = centres[labels] + generator.standard_normal((NODES, FEATURES), np.float32)
    which = np.searchsorted(np.cumsum(list(SPLIT_NODES.values())), generator.permutation(NODES), "right")
    return pa.table(
        {
            "id": ids,
            "features": pa.FixedSizeListArray.from_arrays(features.ravel(), FEATURES),
            "label": labels,
            "split": pa.array([*SPLIT_NODES, None]).take(which),
        }
    )
