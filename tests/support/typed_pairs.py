"""The output of jobs on links and edges, and small tables of events."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from halograph.storage.graph import StoredGraph
from halograph.tasks.predict import EMBEDDINGS, gather_predictions
from halograph.tasks.train.model_card import check_scorable
from support.jobs import account_here, assign, losses
from support.pair_jobs import merged


def output_of(assignment):
    """The predictions, and the embeddings or None. The ranks' files are used up."""
    path = assignment.scores.with_name("predictions.parquet")
    with ThreadPoolExecutor(1) as pool:
        gather_predictions(assignment, path, pool)
    return pq.read_table(path), pq.read_table(path.with_name(EMBEDDINGS)) if assignment.embeddings else None


def scored_again(trained, job_file, overrides):
    """The account and the predictions of a trained assignment's model, for the job's tables as they are now."""
    assignment = replace(assign(job_file, 1, overrides), model=trained.model, train=None, cache=None)
    check_scorable(assignment.card(), StoredGraph.open(assignment.graph))
    return account_here(assignment), output_of(assignment)[0].to_pandas()


def assert_same(account, output, expected, wanted):
    """Of two runs in float64."""
    np.testing.assert_allclose(losses(account), losses(expected), rtol=1e-9)
    assert account.test == pytest.approx(expected.test, rel=1e-9) and account.ranking == expected.ranking
    for name, by_split in expected.baselines.items():
        assert account.baselines[name]["test"] == pytest.approx(by_split["test"], rel=1e-9)
    for found, table in zip(output, wanted, strict=True):
        for field in table.schema:
            if pa.types.is_floating(field.type) or pa.types.is_fixed_size_list(field.type):
                np.testing.assert_allclose(found[field.name].to_pylist(), table[field.name].to_pylist(), atol=1e-6)
            else:
                assert found[field.name].equals(table[field.name])


def write_events(folder, *, nodes=40, events=400, repeats=0.5, seed=0, task="link_prediction", **sections):
    """`events.parquet`, a plain graph whose times are whole numbers below 100, with `split` by time, and its job.

    A share of `repeats` go over an earlier event's pair again, half of them backwards. The rest are random.
    `kind` can serve as a relation, and `label`, which only an edge task has, follows the source.
    """
    draw = np.random.default_rng(seed)
    ends = np.array([draw.choice(nodes, 2, replace=False) for _ in range(events)])
    for row in np.flatnonzero(draw.random(events - 1) < repeats) + 1:
        ends[row] = draw.permutation(ends[draw.integers(row)])
    time = np.sort(draw.integers(100, size=events))
    split = np.array(["train", "val", "test"])[np.digitize(time, [60, 80])]
    table = {"src": ends[:, 0], "dst": ends[:, 1], "time": time, "split": split, "kind": draw.integers(2, size=events)}
    table |= {} if task == "link_prediction" else {"label": ends[:, 0] % 3 + 0.3 * draw.normal(size=events)}
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(table).to_parquet(folder / "events.parquet")
    job = {"name": "events", "task": task, "data": {"edges": {"path": "events.parquet", "time": "time"}}}
    job |= {"model": {"hidden": 8, "layers": 1}, "train": {"epochs": 2, "batch_size": 128}}
    (folder / "job.yaml").write_text(yaml.safe_dump(merged(job, sections)))
    return folder / "job.yaml"
