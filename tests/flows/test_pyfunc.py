"""What the MLflow model takes and gives, for each kind of example."""

from dataclasses import replace

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import yaml

from halograph.flows.pyfunc import Scorer, package_model
from halograph.storage.errors import InputError
from support.few_nodes import train
from support.jobs import write_job
from support.pair_jobs import write_edge_job, write_link_job
from support.tables import write_shop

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


def test_the_package_is_the_one_that_mlflow_would_write(tmp_path):
    trained, config = train(write_job(tmp_path, **QUICK)), {"top_k": 3}
    ours, theirs, source = tmp_path / "ours", tmp_path / "theirs", tmp_path / f"{trained.job.model.type}.py"
    source.write_text("")
    package_model(trained.model, ours, source, tmp_path, config)
    options = {"model_config": config, "code_paths": [str(source)], "pip_requirements": ["mlflow", "torch"]}
    mlflow.pyfunc.save_model(str(theirs), "halograph.flows.pyfunc", str(trained.model), **options)

    def content(package):
        described = yaml.safe_load((package / "MLmodel").read_text())
        files = {path.relative_to(package) for path in package.rglob("*") if path.name != "checksums.json"}
        lasting = {key: value for key, value in described.items() if key not in ("model_uuid", "utc_time_created")}
        return files, lasting, (package / "requirements.txt").read_text()

    assert content(ours) == content(theirs)
    tables = {name: tmp_path / f"{name}.parquet" for name in ("edges", "nodes")}
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(str(ours)).predict(tables), trained.predictions.to_pandas())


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


def shop_tables(folder):
    files = {"user": "users", "item": "items", "order": "orders", "review": "reviews"}
    files |= {name: name for name in ("follows", "rated", "tagged")}
    return {name: pd.read_parquet(folder / f"{file}.parquet") for name, file in files.items()}


@pytest.mark.parametrize("task", ["node_regression", "edge_regression", "link_prediction"])
def test_a_typed_model_takes_a_table_for_each_type_that_had_one(tmp_path, task):
    trained, tables = train(write_shop(tmp_path, task=task, train={"epochs": 1})), shop_tables(tmp_path)
    pd.testing.assert_frame_equal(served(trained, **tables), trained.predictions.to_pandas(), atol=1e-4)
    del tables["review"]
    with pytest.raises(InputError, match=r"the keys \['follows', 'item', 'order', 'rated', 'review', 'tagged', 'user'"):
        served(trained, **tables)


def test_a_model_of_nodes_in_time_takes_a_date_or_a_table_of_times(tmp_path):
    trained = train(write_shop(tmp_path, task="node_regression", timed=True, train={"epochs": 1}))
    tables, whole = shop_tables(tmp_path), trained.predictions.to_pandas()
    pd.testing.assert_frame_equal(served(trained, **tables, target=whole[["id", "time"]]), whole, atol=1e-4)
    at_date = Scorer(trained.model, replace(trained.job.predict, as_of="2024-02-25")).predict(tables)
    expected = whole[whole.time == "2024-02-25"].sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(at_date.sort_values("id", ignore_index=True), expected, atol=1e-4)
    for target in ({}, {"target": at_date[["id"]]}):
        with pytest.raises(InputError, match="as of a time, and none is given"):
            served(trained, **tables, **target)
