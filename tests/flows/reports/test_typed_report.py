"""The data report on typed graphs, and on graphs with times."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.reports.data_report import job_warnings, report_markdown
from halograph.flows.reports.schema_diagram import diagram
from halograph.flows.run.result import GraphCounts
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.ingest.guard import check_shrinkage, row_counts
from support.cli import halograph
from support.tables import change_table, day, keep_rows, read_table, write_shop, write_table

USERS = [f"u{number}" for number in range(60)]


def read(job_file, **overrides):
    """The graph, and the warnings as one text."""
    job = load_job(job_file, overrides)
    with StageStore(job_file.parent / "work") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
    return graph, "\n".join(job_warnings(graph, job))


def with_nodes(**types):
    return {"data": {"node_types": types}}


def test_the_schema_is_drawn_and_each_table_reported(tmp_path):
    graph, warnings = read(write_shop(tmp_path, timed=True))
    assert diagram(graph) == [
        "user (60): the target",
        "+-- follows (180) --> user",
        "+<-- user_id -- order (400)",
        "|   +-- item_id --> item",
        "|   +<-- order_id -- review (100)",
        "+-- rated (360) --> item (30)",
        "    +-- tagged (30) --> tag (6)",
    ]
    report = report_markdown(graph).replace("\\", "")
    assert "| review | 100 | 'review_id' | 2 | 0 | through 'order_id' | 2024-" in report
    assert "| order.user_id | order | user | 379 | 21 | 0 |" in report
    assert "| looks | 5 numbers" in report and "| channel | one of 'app', 'web' |" in report
    assert "| Test | 56 | 2024-04-10 | 2024-04-10 |" in report and "Unlabelled examples: 20." in report
    assert warnings == ""
    assert GraphCounts.of(graph) == GraphCounts(596, 180 + 360 + 30 + 100 + 379 + 382, 12, 3)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("task", ["node_regression", "edge_classification", "link_prediction"])
def test_every_task_has_a_report_without_false_alarms(tmp_path, task, timed):
    graph, warnings = read(write_shop(tmp_path, task=task, timed=timed))
    report = report_markdown(graph)
    assert ("## Examples in time" in report, "## Links and splits" in report) == (timed, task == "link_prediction")
    assert "data.edges" not in warnings and "label away" not in warnings and "future" not in warnings


def test_tables_beyond_reach_or_apart_are_named(tmp_path):
    job = write_shop(tmp_path, **with_nodes(shelf={"path": "shelves.parquet"}))
    write_table(job, "shelves", {"id": [1, 2]})
    graph, warnings = read(job, **{"model.layers": 1})
    assert "model's 1 layer, so that it learns nothing from them: review (2 hops), tag (2 hops)" in warnings
    assert "Set model.layers to 2" in warnings and "learns nothing from them: 'shelf'" in warnings
    assert diagram(graph)[-1] == "shelf (2): not joined to the target"
    assert "Beyond" not in read(job, **{"model.type": "auto"})[1]


def test_a_giveaway_is_found_in_the_own_row_and_in_related_rows(tmp_path):
    left = {"path": "left.parquet", "id": None, "references": {"user_id": "user"}}
    job = write_shop(tmp_path, users=300, orders=900, **with_nodes(left=left))
    group = np.arange(300) % 3
    change_table(job, "users", label=group == 0, code=7.0 * group, closed=pa.array(np.arange(300.0), mask=group > 0))
    buyers = read_table(job, "orders")["user_id"].fill_null("u0").to_pylist()
    change_table(job, "orders", amount=None, refund=[float(int(user[1:]) % 3 == 0) for user in buyers])
    write_table(job, "left", {"user_id": [f"u{number}" for number in range(0, 300, 3)]})
    warnings = read(job)[1]
    assert "'code' of data.node_types.user gives" in warnings and "'closed' of data.node_types.user gives" in warnings
    assert "'refund' of data.node_types.order, seen through order.user_id, gives" in warnings
    assert "Having a row of data.node_types.left" in warnings and warnings.count("label away") == 4


def test_only_training_rows_and_their_past_can_give_the_label_away(tmp_path):
    notes = {"path": "notes.parquet", "id": None, "references": {"user_id": "user"}, "time": "at"}
    job = write_shop(tmp_path, timed=True, **with_nodes(note=notes))
    for written, leaks in ((39, True), (70, False)):  # the last training examples are of day 70
        write_table(job, "notes", {"user_id": USERS, "says": np.arange(60.0) % 3, "at": day([written] * 60)})
        assert ("'says' of data.node_types.note" in read(job)[1]) == leaks


def test_times_that_would_leak_or_hide_rows_are_named(tmp_path):
    job = write_shop(tmp_path, timed=True)
    ordered = read_table(job, "orders")["ordered_at"].to_numpy()
    change_table(job, "orders", ordered_at=pa.array(ordered, mask=np.arange(400) < 3))
    change_table(job, "labels", split=["train", "val", "train", "test"] * 75)
    warnings = read(job)[1]
    assert "which no example sees: 3 of order" in warnings and "not in order of time" in warnings
    write_table(job, "labels", {"user_id": USERS, "label": np.arange(60) % 2})
    assert "so each sees its own future" in read(job, **{"target.time": None})[1]


def test_each_table_is_guarded_against_shrinking(tmp_path):
    job = write_shop(tmp_path)
    before = row_counts(read(job)[0])
    keep_rows(job, "reviews", np.arange(50))
    with pytest.raises(InputError, match=r"run, the rows of review fell from 100 to 50 \(50%\) and the edges of"):
        check_shrinkage(read(job)[0], before, load_job(job, {"data.max_shrink": 0.2}).data)


def test_large_numbers_are_pointed_out_unless_they_are_scaled(tmp_path):
    job = write_shop(tmp_path)
    change_table(job, "items", price=np.arange(30) * 100.0)
    assert "The numbers in 'item.price' reach 100" in read(job)[1]
    assert "unscaled" not in read(job, **{"model.type": "auto"})[1]


@pytest.mark.slow
def test_validate_prints_the_schema_and_refuses_a_gap_in_any_table(tmp_path):
    job = write_shop(tmp_path, timed=True)
    assert "user (60): the target" in halograph("validate", job, cwd=tmp_path).stdout
    change_table(job, "items", price=[None] + [1.0] * 29)
    failed = halograph("validate", job, cwd=tmp_path, status=2)
    assert "'item.price'" in failed.stdout and "data.fill" in failed.stderr


@pytest.mark.slow
def test_validate_refuses_what_cannot_honour_time(tmp_path):
    job = write_shop(tmp_path, timed=True, train={"mode": "full"})
    assert "train.mode is full" in halograph("validate", job, cwd=tmp_path, status=2).stderr
