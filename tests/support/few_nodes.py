"""A model that is trained in this process, with the predictions that its run would publish."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.job import Job
from halograph.tasks.predict import gather_predictions
from support.jobs import account_here, assign

VERSION = 3


@dataclass(frozen=True)
class Trained:
    job: Job
    graph: StoredGraph
    model: Path
    predictions: pa.Table


def train(job_file, overrides=None):
    job, assignment = load_job(job_file, overrides), assign(job_file, 1, overrides)
    account_here(assignment)
    path = assignment.model.with_name("predictions.parquet")
    with ThreadPoolExecutor(1) as pool:
        gather_predictions(assignment, path, pool, job.predict.columns, VERSION)
    return Trained(job, StoredGraph.open(assignment.graph), assignment.model, pq.read_table(path))


def assert_same_rows(found, whole, ids, tolerance=1e-5):
    """`found` has the rows of `whole` for these ids, in their order."""
    known = [str(value) for value in whole["id"].to_pylist()]
    expected = whole.take([known.index(text) for text in ids])
    assert found.schema.types == expected.schema.types and found.column_names == expected.column_names
    assert found.schema.metadata == expected.schema.metadata
    for name in found.column_names:
        kind = found[name].type
        if pa.types.is_floating(kind) or pa.types.is_fixed_size_list(kind):
            ours, theirs = (np.array(table[name].to_pylist(), float) for table in (found, expected))
            spread = np.nanstd(np.array(whole[name].to_pylist(), float))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(spread, 1), err_msg=name)
        else:
            assert found[name].to_pylist() == expected[name].to_pylist(), name
