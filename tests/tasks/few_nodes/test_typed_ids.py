"""A few nodes of related tables, and as of a time: their rows are a whole run's, and their causes lie in their past."""

from dataclasses import replace

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.reports.explanation import print_explanation
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.few_nodes.explain import explain
from halograph.tasks.few_nodes.predict import predict_rows
from support.few_nodes import VERSION, assert_same_rows, train
from support.jobs import AS_AUTO, assign
from support.tables import add_rows, change_table, day, read_table, write_shop

IDS = ["u41", "u7", "u0"]
AS_OF = "2024-03-01"  # day 60
ALL_COLUMNS = {"embeddings": True, "columns": ["label", "split", "model_version"]}
SLOW = pytest.mark.slow


def rows_of(trained, ids=IDS, **changes):
    trained = replace(trained, **changes)
    return predict_rows(trained.job, trained.graph, trained.model, VERSION, ids)


def reread(job_file, overrides=None):
    return {"job": load_job(job_file, overrides), "graph": StoredGraph.open(assign(job_file, 1, overrides).graph)}


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    settings = {"train": {"epochs": 6, "fanouts": [4, 2], "neighbours": "uniform"}, "data": {"degrees": True}}
    folder, predict = tmp_path_factory.mktemp("nightly"), ALL_COLUMNS | {"as_of": AS_OF}
    job_file = write_shop(folder, timed=True, model=AS_AUTO, predict=predict, **settings)
    return job_file, train(job_file)


@pytest.mark.parametrize(
    ("timed", "model"),
    [
        (False, AS_AUTO),
        pytest.param(False, {"type": "gat", "heads": 2}, marks=SLOW),
        pytest.param(False, {"type": "gcn"}, marks=SLOW),
        pytest.param(False, {"layers": 0}, marks=SLOW),
        pytest.param(True, {"type": "gat", "heads": 2}, marks=SLOW),
        pytest.param(True, {"type": "gcn"}, marks=SLOW),
        pytest.param(True, {"layers": 0}, marks=SLOW),
    ],
)
def test_rows_are_those_of_a_whole_run_and_effects_add_up_to_them(tmp_path, timed, model):
    predict = ALL_COLUMNS | ({"as_of": AS_OF} if timed else {})
    job_file = write_shop(tmp_path, timed=timed, model=model, predict=predict, train={"epochs": 3})
    ignores_edges = model.get("type") == "gcn" or model.get("layers") == 0
    trained = train(job_file, {"data.edge_types.rated.features": []} if ignores_edges else None)
    rows = rows_of(trained)
    assert_same_rows(rows, trained.predictions, IDS)
    found = explain(trained.graph, trained.model, IDS[0], has_as_of=timed)
    assert found.score == pytest.approx(max(rows["probabilities"][0].as_py()), abs=1e-6)
    assert abs(found.totals.unexplained) < 0.005 and found.features[0].column.startswith("user.")


def test_a_sampled_past_is_the_same_alone_as_in_a_whole_run(nightly):
    _, trained = nightly
    assert_same_rows(rows_of(trained), trained.predictions, IDS)
    with pytest.raises(InputError, match=r"no user with the id '7'\. .* such as 'u0'"):  # which an item has
        rows_of(trained, ["7"])


def test_without_a_date_nodes_are_scored_after_all_rows(nightly):
    job_file, trained = nightly
    rows = rows_of(trained, **reread(job_file, {"predict.as_of": None}))
    [moment] = set(rows["time"].to_pylist())
    assert np.datetime64(moment) == day(99) + np.timedelta64(1, "us") and rows["label"].null_count == len(IDS)
    assert rows == rows_of(trained, **reread(job_file, {"predict.as_of": moment.isoformat()}))
    with pytest.raises(InputError, match=r"is after predict\.as_of"):
        rows_of(trained, [f"u{number}" for number in range(60)], **reread(job_file, {"predict.as_of": "2024-01-05"}))


def test_a_row_that_is_its_own_example_is_scored_at_its_own_time(tmp_path):
    job_file = write_shop(tmp_path, timed=True, predict=ALL_COLUMNS, train={"epochs": 2})
    change_table(job_file, "orders", label=read_table(job_file, "orders")["amount"].to_numpy() > 1)
    trained, ids = train(job_file, {"target": {"type": "order"}}), ["7", "399", "20"]
    assert_same_rows(rows_of(trained, ids), trained.predictions, ids)


def test_causes_have_their_types_and_own_ids_and_lie_in_the_past(nightly, tmp_path, capsys):
    job_file, trained = nightly
    found = explain(trained.graph, trained.model, "u7", top=1000, has_as_of=True)
    assert (found.type, found.id, found.time) == ("user", "u7", f"{AS_OF}T00:00:00")
    assert abs(found.totals.unexplained) < 0.01 and found.totals.labels
    orders = read_table(job_file, "orders").to_pandas().set_index("order_id")
    causes = [each for each in found.neighbours if each.type == "order"]
    assert {each.hops for each in causes} == {1, 2}
    for each in causes:
        row = orders.loc[each.id]
        assert (each.column, each.value) == ("order.amount", pytest.approx(row.amount)) and row.ordered_at < day(60)
        assert (row.user_id == "u7") == (each.hops == 1)
    print_explanation(found, "shop", "why.png")
    assert f"order {causes[0].id} (hop" in capsys.readouterr().out and found.to_json()["causes"][0]["effect"]

    later = write_shop(tmp_path, timed=True, predict={"as_of": AS_OF})
    add_rows(later, "orders", order_id=[900, 901], user_id=["u7"] * 2, amount=[1e3] * 2, ordered_at=day([60, 61]))
    assert explain(reread(later)["graph"], trained.model, "u7", top=1000, has_as_of=True) == found


@SLOW
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("task", ["link_prediction", "edge_regression"])
def test_between_two_types_the_ids_are_those_of_sources(tmp_path, task, timed):
    trained = train(write_shop(tmp_path, task=task, timed=timed, train={"epochs": 1}))
    rows, whole = rows_of(trained).to_pandas(), trained.predictions.to_pandas()
    expected = whole[whole.src.isin(IDS)]
    assert len(rows) and rows[["src", "dst"]].values.tolist() == expected[["src", "dst"]].values.tolist()
    np.testing.assert_allclose(rows.iloc[:, -1], expected.iloc[:, -1], atol=1e-4)
