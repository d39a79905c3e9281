"""The plan covers what a rank holds of features in each compact form."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.jobs import account_here
from support.planned import job_on, plan, write_tables

NODES, WIDTH = 3000, 1000
FORMS = {
    "bits": lambda draws: draws < 0.3,
    "sparse": lambda draws: draws * (draws < 0.15),
    "small integers": lambda draws: np.floor(5 * draws),
}


@pytest.fixture(scope="module", params=FORMS)
def data(request, tmp_path_factory):
    data = write_tables(tmp_path_factory.mktemp("tables"), NODES, 5, 1)
    values = FORMS[request.param](np.random.default_rng(0).random(NODES * WIDTH)).astype(np.float32)
    nodes = pq.read_table(data.nodes.path).drop_columns("features")
    pq.write_table(nodes.append_column("features", pa.FixedSizeListArray.from_arrays(values, WIDTH)), data.nodes.path)
    return data


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("mode", "kind"), [("full", "gcn"), ("sampled", "gat")])
def test_the_plan_covers_the_memory(data, tmp_path, mode, kind, precision):
    from benchmarks.clusters.ranks import peak_during

    train = {"mode": mode, "epochs": 1, "precision": precision, "batch_size": 750}
    # With so little memory validation takes small chunks, and a step is the peak.
    planned = plan(job_on(data, {"type": kind, "hidden": 16}, train), tmp_path, 1, "48MB", gpu=False)
    share = peak_during(lambda: account_here(planned.assignment)) / planned.memory_bytes[0]
    assert 0.1 < share <= 1  # the plan cannot tell bits from sparse rows, which take several times as much
