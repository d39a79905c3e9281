"""What a typed job may leave unsaid."""

import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.reports.data_report import job_warnings
from support.tables import read_table, write_shop, write_table
from support.typed_ingesting import ingested, messages_of, refusal


@pytest.mark.parametrize("ends", [("user_id", "item_id"), ("User", "Item"), ("userId", "sku")])
def test_an_edges_ends_are_found_by_their_types_in_any_order(tmp_path, ends):
    job = write_shop(tmp_path)
    expected = messages_of(ingested(job))
    write_table(job, "items", read_table(job, "items").rename_columns({"item_id": "sku"}))
    rated = read_table(job, "rated").select(["item_id", "effort", "user_id", "channel"])
    write_table(job, "rated", rated.rename_columns({"user_id": ends[0], "item_id": ends[1]}))
    unsaid = {"data.edge_types.rated.src": "auto", "data.edge_types.rated.dst": "auto"}
    assert messages_of(ingested(job, unsaid | {"data.node_types.item.id": "sku"})) == expected


def test_a_table_of_only_ids_and_labels_has_no_times_and_is_warned_of(tmp_path):
    job, timeless = write_shop(tmp_path, timed=True), {"data.node_types.user.time": None}
    write_table(job, "labels", read_table(job, "labels")[:60].drop_columns("time"))
    graph = ingested(job, timeless)
    assert not graph.timed
    assert any("Set target.time" in warning for warning in job_warnings(graph, load_job(job, timeless)))


def test_labels_at_several_times_ask_for_the_tables_times(tmp_path):
    job = write_shop(tmp_path, timed=True)
    tables = ("node_types.user", "node_types.order", "edge_types.follows", "edge_types.rated")
    assert "need a `time` on the graph's tables" in refusal(job, {f"data.{name}.time": None for name in tables})
