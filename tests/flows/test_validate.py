"""`halograph validate` from the command line."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.awkward import AWKWARD
from support.cli import halograph
from support.damage import flip_a_bit
from support.jobs import write_job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Each awkward name is a column that the report lists, and warns of as constant."""
    job = write_job(tmp_path_factory.mktemp("validate"))
    nodes = pq.read_table(job.with_name("nodes.parquet")).drop_columns("features")
    columns = {name: nodes[name] for name in nodes.column_names} | dict.fromkeys(AWKWARD, [1.0] * len(nodes))
    pq.write_table(pa.table(columns), job.with_name("nodes.parquet"))
    return job


@pytest.fixture(scope="module")
def first(job):
    return halograph("validate", job, cwd=job.parent)


def test_a_columns_name_sends_the_terminal_no_escape_character(first):
    assert "\x1b" not in first.stdout + first.stderr and "\n# head" not in first.stdout
    assert "x1b" in first.stdout and "# head" in first.stdout


def test_a_damaged_stage_is_named_and_made_again(job, first):
    flip_a_bit(damaged := next(job.parent.glob(".halograph/stages/ingest/*/**/*.parquet")))
    again = halograph("validate", job, cwd=job.parent)
    assert f"Warning: {damaged} has changed" in again.stderr and again.stdout == first.stdout


@pytest.mark.slow
def test_gaps_in_the_edges_features_are_shown_and_then_refused(tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst,amount,label\na,b,1,ok\nb,c,,bad\nc,a,3,ok\n")
    (tmp_path / "job.yaml").write_text(
        "task: edge_classification\ndata: {edges: {path: edges.csv, features: [amount]}}"
    )
    refused = halograph("validate", "job.yaml", cwd=tmp_path, status=2)
    assert "at edge 'b' to 'c'" in refused.stdout and "data.fill" in refused.stderr
