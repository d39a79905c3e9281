"""Ranked numbers, text, tags, dates and many categories, from a table to the model's input."""

import datetime
import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import norm, rankdata
from sklearn.feature_extraction.text import TfidfVectorizer

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.inputs import passes
from halograph.storage.inputs.terms import term_hashes
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest import features, nodes
from halograph.tasks.train.as_trained import without_labels
from support.ingesting import Ingester, features_of

EDGE = "src,dst\n0,1\n"
RANDOM = np.random.default_rng(0)
COUNT = 400
MIXED = {
    "id": np.arange(COUNT),
    "views": np.where(np.arange(COUNT) % 9 == 0, np.nan, RANDOM.lognormal(5, 3, COUNT)),
    "bio": [" ".join(RANDOM.choice(list("abcdefghijkl"), RANDOM.integers(9))) for _ in range(COUNT)],
    "kinds": [RANDOM.choice(9, RANDOM.integers(4)).tolist() for _ in range(COUNT)],
    "joined": pa.array(RANDOM.integers(1.5e9, 1.7e9, COUNT), pa.timestamp("s")),
    "label": np.arange(COUNT) % 2,
    "split": np.array(["train", "train", "train", "test"] * (COUNT // 4)),
}
KINDS = {"text": ("bio",), "tags": ("kinds",)}


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


def fit(load, table, node=None, **data):
    table = {"id": range(len(next(iter(table.values()))))} | table
    settings = load.settings(EDGE, table, node=node, **data)
    graph = load(EDGE, table, node=node, **data)
    return graph, FeatureTransform.fit(graph, settings)


def inputs(graph, transform):
    """By column."""
    rows = transform.bind(graph)(features_of(graph))
    assert (rows.shape[1], rows.dtype) == (transform.width, np.float32) and np.isfinite(rows).all()
    blocks = np.split(rows, np.cumsum([column.width for column in transform.columns])[:-1], axis=1)
    return {column.name: block for column, block in zip(transform.columns, blocks, strict=True)}


def test_a_skewed_number_becomes_its_normal_score_and_eight_ramps(load):
    values = RANDOM.lognormal(0, 4, 2000)
    [score] = inputs(*fit(load, {"x": values}, normalize="quantile"))["x"].T
    np.testing.assert_allclose(score, norm.ppf((rankdata(values) - 0.5) / 2000), atol=0.15)
    coded = inputs(*fit(load, {"x": values}, normalize="piecewise"))["x"]
    assert np.array_equal(coded[:, 0], score)
    np.testing.assert_allclose((coded[:, 1:] == 1).mean(axis=0), np.arange(7, -1, -1) / 8, atol=0.002)


def test_each_kind_of_number_gets_the_code_that_suits_it(load):
    table = {
        "flag": np.arange(100) % 2,
        "gappy_flag": [None, 0, 1, 1] * 25,
        "stars": np.arange(100) % 3 + 1,
        "same": [7] * 100,
        "short": np.column_stack([np.arange(100.0), np.arange(100) % 2]).tolist(),
        "words": (RANDOM.random((100, 40)) < 0.1).astype(float).tolist(),
        "counts": ((RANDOM.random((100, 40)) < 0.1) * 999.0).tolist(),
        "vector": RANDOM.normal(50, 9, (100, 40)).tolist(),
    }
    found = inputs(*fit(load, table, normalize="piecewise", fill="mean"))
    assert [block.shape[1] for block in found.values()] == [1, 2, 3, 1, 10, 40, 40, 40]
    assert found["flag"][:, 0].tolist() == found["short"][:, 9].tolist() == table["flag"].tolist()
    np.testing.assert_allclose(found["gappy_flag"][:3], [[2 / 3, 1], [0, 0], [1, 0]])
    assert found["words"].tolist() == table["words"] and not found["same"].any()
    np.testing.assert_allclose(found["counts"], np.log1p(table["counts"]), rtol=1e-6)
    np.testing.assert_allclose([found["vector"].mean(0), found["vector"].std(0)], [[0] * 40, [1] * 40], atol=1e-5)


def test_a_few_signed_amounts_in_a_list_of_words_do_not_make_rare_words_huge(load):
    values = np.column_stack([RANDOM.normal(size=(100, 2)), RANDOM.random((100, 40)) < 0.02])
    found = inputs(*fit(load, {"mixed": values.tolist()}, normalize="piecewise"))["mixed"]
    np.testing.assert_allclose(found, np.sign(values) * np.log1p(np.abs(values)), rtol=1e-6)


def test_very_many_numbers_get_fewer_bins(load):
    table = {f"x{at}": RANDOM.random((20, 32)).tolist() for at in range(8)}
    assert fit(load, table, normalize="piecewise")[1].width == 256 * (1 + 4)


def test_the_fit_depends_on_no_held_out_row_file_order_or_piece(load, monkeypatch):
    monkeypatch.setattr(passes, "_SAMPLE_ROWS", 100)
    settings = {"normalize": "piecewise", "fill": "mean"}
    graph, transform = fit(load, MIXED, KINDS, **settings)
    assert [column.holds for column in transform.columns] == ["numbers", "tags", "text", "dates"]
    assert FeatureTransform.from_json(json.loads(json.dumps(transform.to_json()))) == transform
    assert transform.bind(graph)(features_of(graph)[:0]).shape == (0, transform.width)

    monkeypatch.setattr(features, "PIECE_BYTES", 4000)
    monkeypatch.setattr(nodes, "_TERMS_A_CHUNK", 40_000)
    shuffled = pa.table(MIXED).take(RANDOM.permutation(COUNT)).to_pydict()
    again, refitted = fit(load, shuffled, KINDS, **settings)
    assert len(again.feature_pieces) > 3 and refitted == transform
    assert np.array_equal(features_of(again), features_of(graph), equal_nan=True)

    held_out = MIXED["split"] == "test"
    changed = {"views": np.where(held_out, 1e9, MIXED["views"]), "bio": np.where(held_out, "new", MIXED["bio"])}
    assert fit(load, MIXED | changed, KINDS, **settings)[1] == transform


def test_a_transform_without_codes_is_written_as_in_the_first_release(load):
    stored = fit(load, {"x": [1, 2]}, normalize="standard")[1].to_json()
    column = {"name": "x", "width": 1, "categories": None}
    rest = {"normalize": "standard", "fill": "error", "mean": (1.5,), "deviation": (0.5,)}
    assert stored == {"format_version": 1, "columns": [column], **rest}
    assert fit(load, {"x": [0, 1]}, normalize="quantile")[1].to_json()["format_version"] == 2


@pytest.mark.parametrize("normalize", ["none", "standard", "piecewise"])
def test_text_is_tf_idf_as_scikit_learn_has_it(load, normalize):
    graph, transform = fit(load, {"bio": MIXED["bio"]}, {"text": ("bio",)}, normalize=normalize)
    reference = TfidfVectorizer(analyzer=str.split, sublinear_tf=True).fit(MIXED["bio"])
    hashes = term_hashes(pa.array(reference.get_feature_names_out().tolist())).tolist()
    order = [hashes.index(term) for term in transform.columns[0].code.hashes]
    expected = reference.transform(MIXED["bio"]).toarray()[:, order]
    np.testing.assert_allclose(inputs(graph, transform)["bio"], expected, atol=1e-4)


def test_text_keeps_its_most_frequent_terms(load):
    table = {"bio": ["a b c", "a b d", "a c b", "a e", None]}
    kept = inputs(*fit(load, table, {"text": ("bio",)}, text_width=2))["bio"]
    assert (kept > 0).sum(axis=0).tolist() == [4, 3]
    assert inputs(*fit(load, {"bio": ["", None]}, {"text": ("bio",)}))["bio"].tolist() == [[0], [0]]


def test_a_date_is_a_trend_and_cycles_to_the_second(load):
    start = datetime.datetime(2024, 1, 1, 6)
    steps = [datetime.timedelta(seconds=seconds) for seconds in (0, 1, 7 * 86_400, 43_200)]
    table = {"at": [start + step for step in steps] + [None]}
    found = inputs(*fit(load, table, {"features": ("at",)}, fill="zero"))["at"]
    trend, gap, week, day = found[:, 0], found[:, 1], found[:, 4:6], found[:, 6:]
    assert trend[:4].argsort().tolist() == [0, 1, 3, 2] and gap.tolist() == [0, 0, 0, 0, 1]
    np.testing.assert_allclose(week[0], week[2], atol=1e-6)
    np.testing.assert_allclose(day[[0, 3, 4]], [[1, 0], [-1, 0], [0, 0]], atol=1e-6)


def test_categories_keep_their_places_as_their_number_crosses_the_limit(load):
    few = ["a", "a", "b", "b"]
    many = [*few, *(f"rare{at}" for at in range(1500))]
    node = {"features": ("shop",)}
    (small, one_hot), (large, hashed) = fit(load, {"shop": few}, node), fit(load, {"shop": many}, node)
    assert (one_hot.width, hashed.width) == (2, 256 + 2)
    rows = inputs(large, hashed)["shop"]
    assert (rows.sum(axis=1) == 1).all() and rows[:4, 256:].sum() == 4 and rows[4:, :256].any(axis=0).sum() > 240
    assert np.array_equal(inputs(small, hashed)["shop"], rows[:4])
    assert inputs(large, one_hot)["shop"].tolist() == inputs(small, one_hot)["shop"].tolist() + [[0, 0]] * 1500


def test_a_warm_start_keeps_every_input_and_adds_new_tags_and_terms(load):
    settings = {"normalize": "piecewise", "fill": "mean"}
    graph, earlier = fit(load, MIXED, KINDS, **settings)
    today = MIXED | {"views": MIXED["views"] * 3, "bio": ["new a"] * COUNT, "kinds": [[1, 77]] * COUNT}
    later = earlier.extended(fit(load, today, KINDS, **settings)[0], load.settings(EDGE, **settings))
    assert later.width == earlier.width + 2
    raw = features_of(graph)
    assert np.array_equal(later.bind(graph)(raw)[:, later.places_of(earlier)], earlier.bind(graph)(raw))


@pytest.mark.parametrize(
    ("node", "data", "expected"),
    [
        ({"features": ("bio",)}, {"degrees": True}, "held text in training and holds categories now.*data.nodes.text"),
        ({"features": ("x",)}, {"degrees": True}, "'bio', which this data lacks.*data.nodes.text"),
        ({"text": ("bio",)}, {}, "Set data.degrees to true"),
    ],
)
def test_columns_that_are_read_otherwise_than_in_training_are_refused(load, node, data, expected):
    table = {"id": [0, 1], "bio": ["a b", "a c"], "x": [1, 2]}
    transform = fit(load, table, {"features": (), "text": ("bio",)}, degrees=True)[1]
    with pytest.raises(InputError, match=expected):
        transform.bind(load(EDGE, table, node=node, **data))


def test_a_job_that_scores_reads_its_columns_as_the_model_did(load):
    node = {"features": ("views", "joined"), **KINDS}
    graph, transform = fit(load, MIXED, node, normalize="piecewise", fill="mean", degrees=True)
    target, data = SimpleNamespace(task="node_classification"), {"edges": {"undirected": False}}
    card = SimpleNamespace(transform=transform, edge_transform=None, types=None, target=target, data=data)
    table = {name: MIXED[name] for name in ("kinds", "id", "bio", "views")} | {"joined": MIXED["joined"].cast("string")}
    asked = load.settings(EDGE, table, node={"label": "label", "categories": ("bio",), "text": ("views",)})
    scored = StoredGraph.open(load.stage(without_labels(asked, card)).folder)
    assert np.array_equal(transform.bind(scored)(features_of(scored)), transform.bind(graph)(features_of(graph)))
