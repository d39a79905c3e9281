"""What validation adds to a sampled epoch, where few of many nodes are labelled.

python -m benchmarks.validation
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import halograph
from benchmarks.machine import summary

IN_DEGREE, FEATURES, CLASSES, LABELLED = 12, 64, 8, 0.01
COMMUNITY, NOISE = 2000, 0.1  # nodes; and the share of edges whose source is drawn from the whole graph


def generate(nodes: int, folder: Path, epochs: int = 12) -> Path:
    """Communities with skewed degrees. The splits and the batch size are the defaults."""
    random = np.random.default_rng(0)
    first = random.integers(nodes // COMMUNITY, size=nodes * IN_DEGREE) * COMMUNITY
    src, dst = first + (COMMUNITY * random.random((2, len(first))) ** 1.5).astype(np.int64)
    src = np.where(random.random(len(src)) < NOISE, random.integers(nodes, size=len(src)), src)
    labels = np.arange(nodes) // COMMUNITY % CLASSES
    centres = random.standard_normal((CLASSES, FEATURES), np.float32) / 4
    features = centres[labels] + random.standard_normal((nodes, FEATURES), np.float32)
    columns = {
        "id": np.arange(nodes),
        "features": pa.FixedSizeListArray.from_arrays(features.ravel(), FEATURES),
        "label": pa.array(labels, mask=random.permutation(nodes) >= LABELLED * nodes),
    }
    pq.write_table(pa.table(columns), folder / "nodes.parquet")
    pq.write_table(pa.table({"src": src, "dst": dst}), folder / "edges.parquet")
    job = {
        "data": {name: {"path": f"{name}.parquet"} for name in ("edges", "nodes")},
        "mapping": {"strategy": "equal"},  # so that every worker is used
        "model": {"type": "sage", "layers": 2},
        "train": {"mode": "sampled", "fanouts": [10, 5], "epochs": epochs},
        "baselines": {"trees": False},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=400_000)
    parser.add_argument("--workers", default="2")
    parser.add_argument("--models", nargs="+", default=["sage", "gcn", "gat"])
    options = parser.parse_args()
    if options.nodes < 10 * COMMUNITY:
        parser.error(f"give at least {10 * COMMUNITY:,} nodes")

    print(summary("halograph", "torch"))
    print(f"{'model':8}{'edges':>12}{'steps, ms':>12}{'with validation, ms':>22}{'ratio':>8}{'test accuracy':>16}")
    with tempfile.TemporaryDirectory() as folder:
        job = generate(options.nodes, Path(folder))
        for model in options.models:
            arguments = "--workers", options.workers, "--set", f"model.type={model}", "--json"
            result = json.loads(halograph("run", str(job), *arguments, folder=folder))
            metrics = result["metrics"]
            steps, whole = metrics["epoch_seconds"], metrics["epoch_with_validation_seconds"]
            print(
                f"{model:8}{result['graph']['edges']:12,}{steps * 1e3:12.1f}{whole * 1e3:22.1f}{whole / steps:8.2f}"
                f"{metrics['test_accuracy']:16.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
