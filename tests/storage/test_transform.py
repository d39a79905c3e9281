import json

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest import features
from support.ingesting import Ingester, features_of

EDGE = "src,dst\n0,1\n"
TODAY = {
    "id": [0, 1, 2],
    "age": [10, 30, 1000],
    "city": ["b", "c", "a"],
    "v": [[7, 1], [7, -3], [8, 0]],
    "label": [0, 1, 0],
    "split": ["train", "train", "test"],
}
COLUMNS = {"features": ("age", "city", "v")}


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


def fit(load, nodes, node=COLUMNS, **data):
    graph = load(EDGE, nodes, node=node)
    return graph, FeatureTransform.fit(graph, load.settings(EDGE, **data))


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        ("none", [[10, 1, 0, 7, 1], [30, 0, 1, 7, -3], [1000, 0, 0, 8, 0]]),
        ("row", np.array([[10, 1, 0, 7, 1], [30, 0, 1, 7, -3], [1000, 0, 0, 8, 0]]) / [[19], [41], [1008]]),
        ("standard", [[-1, 1, 0, 0, 1], [1, 0, 1, 0, -1], [98, 0, 0, 1, 0.5]]),
    ],
)
def test_statistics_and_categories_come_from_training_nodes(load, normalize, expected):
    graph, transform = fit(load, TODAY, normalize=normalize)
    raw = features_of(graph)
    rows = transform.bind(graph)(raw)
    assert (transform.width, rows.dtype) == (5, np.float32)
    np.testing.assert_allclose(rows, expected, rtol=1e-6)
    assert np.array_equal(raw, features_of(graph))
    assert transform.bind(graph)(raw[:0]).shape == (0, 5)


def test_tomorrows_graph_gets_todays_transform(load):
    _, transform = fit(load, TODAY, normalize="standard")
    saved = FeatureTransform.from_json(json.loads(json.dumps(transform.to_json())))
    assert saved == transform
    tomorrow = {"id": [0, 1], "new": [1, None], "v": [[7, 1], [9, -1]], "CITY": ["c", "z"], "age": [20, 50]}
    graph = load(EDGE, tomorrow, node={"features": ("new", "v", "city", "age")})
    assert saved.bind(graph)(features_of(graph)).tolist() == [[0, 0, 1, 0, 1], [3, 0, 0, 2, 0]]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"age": None}, "'age', which this data lacks"),
        ({"v": [[1, 2, 3]] * 3}, "'v' had 2 values a node in training and has 3"),
        ({"city": [1, 2, 3]}, "'city' held categories"),
        ({"age": [1, None, 3]}, "1 in 'age'"),
    ],
)
def test_a_graph_that_does_not_fit_the_model_is_refused(load, change, expected):
    _, transform = fit(load, TODAY)
    table = {name: values for name, values in (TODAY | change).items() if values is not None}
    with pytest.raises(InputError, match=expected):
        transform.bind(load(EDGE, table, node={"features": ("*",)}))


def test_gaps_need_a_policy(load):
    table = {"id": range(4), "a": [2, np.nan, np.inf, 4], "b": [1e39, 1, 1, 1], "c": ["x", "x", None, "y"]}
    node = {"features": ("a", "b", "c")}
    with pytest.raises(InputError, match=r"2 in 'a' \(as at node 1\), 1 in 'b'.*1 in 'c'.*data.fill"):
        fit(load, table, node)
    for fill, expected in (("zero", [0, 1, 0, 0]), ("mean", [3, 1, 2 / 3, 1 / 3])):
        graph, transform = fit(load, table, node, fill=fill)
        rows = transform.bind(graph)(features_of(graph))
        assert np.isfinite(rows).all()
        np.testing.assert_allclose(rows[2], expected, rtol=1e-6)


def test_a_row_of_zeros_stays_finite(load):
    graph, transform = fit(load, {"id": [0, 1], "a": [0, 2]}, {}, normalize="row")
    assert transform.bind(graph)(features_of(graph)).tolist() == [[0], [1]]


def test_a_large_mean_does_not_swamp_the_spread_over_pieces(load, monkeypatch):
    monkeypatch.setattr(features, "PIECE_BYTES", 800)
    values = (1e7 + np.arange(1000) // 100).astype(np.float32)
    graph, transform = fit(load, {"id": range(1000), "a": values, "same": [0.1] * 1000}, {}, normalize="standard")
    assert len(graph.feature_pieces) == 10
    np.testing.assert_allclose(transform.deviation, [values.std(dtype=np.float64), 1], rtol=1e-9)


def test_values_beyond_float16_are_refused_unless_scaled(load):
    table = {"id": [0, 1], "small": [1, 2], "big": [1e6, 0]}
    graph, transform = fit(load, table, {})
    transform.check_precision(graph, "bfloat16")
    with pytest.raises(InputError, match="'big' has 1 values beyond 65,504"):
        transform.check_precision(graph, "float16")
    fit(load, table, {}, normalize="standard")[1].check_precision(graph, "float16")


@pytest.mark.parametrize("others", [None, "test"])
def test_columns_that_no_training_node_has_are_fitted_on_the_nodes_that_do(load, others):
    table = {"id": range(4), "price": [None, None, 1e6, 3e6], "brand": [None, None, "x", "y"]}
    table |= {"label": [0, 1, *[0 if others else None] * 2], "split": ["train", "train", others, others]}
    graph, transform = fit(load, table, {"features": ("price", "brand")}, normalize="standard", fill="mean")
    assert transform.bind(graph)(features_of(graph)).tolist() == [[0, 0.5, 0.5], [0, 0.5, 0.5], [-1, 1, 0], [1, 0, 1]]


def test_a_column_that_is_constant_in_training_is_scaled_down_by_the_unlabelled_nodes_and_never_up(load):
    table = {"id": range(5), "price": [0, 0, 1e6, 1e6, 9e6], "flag": [0, 0, 0, 1, 0]}
    table |= {"label": [0, 1, None, None, 0], "split": ["train", "train", None, None, "test"]}
    graph, transform = fit(load, table, {}, normalize="standard")
    assert transform.bind(graph)(features_of(graph)).tolist() == [[0, 0], [0, 0], [2, 0], [2, 1], [18, 0]]
