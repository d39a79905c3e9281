"""The example jobs on real graphs, on two workers, against published accuracies. `pytest -s` prints the figures."""

from pathlib import Path

import numpy as np
import pytest

from support.cli import halograph
from support.jobs import account_of, assign

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parent.parent / "examples"


def tables(folder):
    return {f"data.{name}.path": str(folder / f"{name}.parquet") for name in ("edges", "nodes")}


@pytest.mark.parametrize(
    ("job", "graph", "seeds", "least"),
    [("cora", "cora", 5, 0.805), ("cora", "citeseer", 5, 0.695), ("cora-gat", "cora", 3, 0.82)],
)
def test_full_graph_training_reaches_the_published_accuracy(real_data, tmp_path, job, graph, seeds, least):
    overrides = [{**tables(real_data / "graphs" / graph), "train.seed": seed} for seed in range(seeds)]
    accounts = [account_of(assign(EXAMPLES / f"{job}.yaml", 2, changes, tmp_path), 2) for changes in overrides]
    accuracies = [account.test["accuracy"] for account in accounts]
    print(f"\n{job} on {graph}: {np.mean(accuracies):.2%}, from {np.round(accuracies, 3)}")
    assert np.mean(accuracies) >= least


def test_sampled_graphsage_on_amazon_photo(real_data, prefect, tmp_path):
    paths = [f"--set={key}={path}" for key, path in tables(real_data / "graphs" / "amazon-photo").items()]
    result = halograph("run", EXAMPLES / "amazon-photo.yaml", "--workers", 2, *paths, "--json", cwd=tmp_path).json()
    print(f"\namazon-photo: {result['metrics']['test_accuracy']:.2%}")
    assert result["graph"] == {"nodes": 7650, "edges": 238162, "features": 745, "classes": 8}
    assert result["metrics"]["test_accuracy"] > 0.92
