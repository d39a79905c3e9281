"""The peer of benchmarks.scale_partition: from the generated files to partitions, with pandas and DGL.

python -m benchmarks.scale_dgl GRAPH_FOLDER PARTS OUTPUT_FOLDER
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["DGLBACKEND"] = "pytorch"

import dgl
import numpy as np
import pandas as pd
import pyarrow as pa
import torch


def read_graph(folder):
    """No Python object for a row, and each table is dropped as soon as it has been used."""
    nodes = pd.read_parquet(folder / "nodes", dtype_backend="pyarrow")
    index = pd.Index(nodes["id"].to_numpy())
    data = {
        "features": torch.tensor(nodes["features"].list.flatten().to_numpy()).reshape(len(nodes), -1),
        "label": torch.tensor(nodes["label"].to_numpy()),
        "train_mask": torch.tensor((nodes["split"] == "train").fillna(False).to_numpy(bool)),
    }
    del nodes
    ends = [index.get_indexer(pd.read_parquet(folder / "edges", columns=[name])[name]) for name in ("src", "dst")]
    pa.default_memory_pool().release_unused()
    graph = dgl.graph(tuple(map(torch.from_numpy, ends)), num_nodes=len(index))
    graph.ndata.update(data)
    return graph


def main(folder, parts, output):
    started = time.time()
    graph = read_graph(folder)
    # Neither repeated edges are merged nor seeds balanced, as Halograph does: both would only cost the peer more.
    nodes, _ = dgl.distributed.partition_graph(graph, "scale", parts, str(output), return_mapping=True)
    ended = time.time()
    owner = np.empty(len(nodes), np.int32)
    for part, (start, stop) in enumerate(json.loads((output / "scale.json").read_text())["node_map"]["_N"]):
        owner[nodes[start:stop]] = part
    np.save(output / "owner.npy", owner)
    (output / "span.json").write_text(json.dumps([started, ended]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
