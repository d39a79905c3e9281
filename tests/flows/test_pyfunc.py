"""What the MLflow model takes and gives, for each kind of example."""

import numpy as np
import pandas as pd
import pytest

from halograph.flows.pyfunc import Scorer
from halograph.storage.errors import InputError
from support.few_nodes import train
from support.jobs import write_job
from support.pair_jobs import write_edge_job, write_link_job

pytestmark = pytest.mark.slow

QUICK = {"nodes": 60, "train": {"epochs": 2}}


def served(trained, **tables):
    return Scorer(trained.model, trained.job.predict).predict(tables)


def test_a_model_of_nodes_takes_its_two_tables_and_no_pairs(tmp_path):
    trained = train(write_job(tmp_path, labels="number", **QUICK))
    tables = {name: tmp_path / f"{name}.parquet" for name in ("edges", "nodes")}
    pd.testing.assert_frame_equal(served(trained, **tables), trained.predictions.to_pandas())
    with pytest.raises(InputError, match=r"takes a dict with the keys \['edges', 'nodes'\], each"):
        served(trained, **tables, target=tables["edges"])


def test_a_knowledge_graph_needs_no_node_table_and_no_split(tmp_path):
    job = write_link_job(tmp_path, relations=2, undirected=False, **QUICK)
    trained = train(job, {"data.nodes.path": None, "data.nodes.embedding": 8})
    edges = pd.read_parquet(tmp_path / "edges.parquet").drop(columns="split")
    pd.testing.assert_frame_equal(served(trained, edges=edges), trained.predictions.to_pandas(), atol=1e-5)


def test_edges_whose_labels_had_a_table_of_their_own_are_scored_as_given_pairs(tmp_path):
    options = {"labels": "number", "edge_features": False, "target": {"path": "rated.parquet"}}
    job = write_edge_job(tmp_path, **options, **QUICK)
    edges = pd.read_parquet(tmp_path / "edges.parquet")
    edges[["src", "dst", "label", "split"]][::2].to_parquet(tmp_path / "rated.parquet", index=False)
    trained, ends = train(job), edges[["src", "dst"]]
    asked = served(trained, edges=ends, nodes=tmp_path / "nodes.parquet", target=ends[::2])
    np.testing.assert_allclose(asked.prediction, trained.predictions["prediction"], rtol=1e-5)
    assert len(served(trained, edges=ends, nodes=tmp_path / "nodes.parquet")) == len(edges)
