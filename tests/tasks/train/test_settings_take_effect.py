"""A warm start, a resumed run and `predict` heed each setting and column, or say that they do not."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import CARD
from halograph.storage.settings.job import ModelSettings, TrainSettings
from halograph.tasks.train import adoption
from halograph.tasks.train.model_card import check_code, draft_card, ready_to_score
from halograph.tasks.train.stage import SPEED_ONLY, training_identity
from support.ingesting import features_of
from support.jobs import account_here, assign, change_nodes, write_job

NODES = 240
GAPPY = [None if number % 7 == 0 else 5.0 + number % 2 for number in range(NODES)]


def warm_started(job, earlier, overrides=None):
    assignment = assign(job, 1, overrides, warm_start=earlier.model)
    with ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(assignment.graph)
        draft_card(load_job(job, overrides), graph, pool, earlier.card()).save(assignment.model)
    return assignment


@pytest.mark.parametrize("model", [{"type": "sage"}, {"type": "gin", "residual": True}, {"type": "gat", "heads": 2}])
def test_a_warm_start_begins_as_its_model_and_learns_a_new_column_and_a_new_category(tmp_path, model):
    job = write_job(tmp_path, model={**model, "dropout": 0})
    settings = {"data.normalize": "standard", "data.nodes.features": ["shop", "features"]}
    change_nodes(job, shop=["m", "n"] * (NODES // 2))
    earlier = assign(job, 1, settings)
    account_here(earlier)

    label = pq.read_table(tmp_path / "nodes.parquet")["label"].to_pylist()
    shop = ["a" if x == "ant" else "mn"[number % 2] for number, x in enumerate(label)]
    change_nodes(job, shop=shop, is_bee=[1000.0 * (x == "bee") for x in label])
    settings["data.nodes.features"] = ["is_bee", "shop", "features"]
    untrained = warm_started(job, earlier, settings | {"train.epochs": 1, "train.lr": 1e-12})
    start = account_here(replace(untrained, champion=earlier.model))
    assert start.val == pytest.approx(start.champion_val, rel=1e-5)
    columns = [(column.name, column.categories) for column in untrained.card().transform.columns]
    assert columns == [("shop", ("m", "n", "a")), ("features", None), ("is_bee", None)]
    if model["type"] == "sage":  # the others drown a node's own features in its neighbours'
        longer = {"train.epochs": 80, "train.lr": 0.03, "train.weight_decay": 0.05}
        trained = account_here(warm_started(job, earlier, settings | longer))
        assert trained.val["accuracy"] > 0.95 > 0.9 > start.val["accuracy"]


@pytest.mark.parametrize(("then", "now", "filled"), [("zero", "mean", 5.5), ("mean", "zero", 0)])
def test_a_warm_start_fills_gaps_as_the_job_says(tmp_path, then, now, filled):
    job = write_job(tmp_path)
    change_nodes(job, age=GAPPY)
    settings = {"data.nodes.features": ["age"]}
    later = warm_started(job, assign(job, 1, settings | {"data.fill": then}), settings | {"data.fill": now})
    graph = StoredGraph.open(later.graph)
    raw = features_of(graph)
    np.testing.assert_allclose(later.card().transform.bind(graph)(raw)[np.isnan(raw)], filled, atol=0.1)


@pytest.mark.parametrize(("fill", "filled"), [("zero", 0), ("mean", 5.5)])
def test_the_advice_to_set_data_fill_works_when_scoring(tmp_path, fill, filled):
    job, settings = write_job(tmp_path), {"data.nodes.features": ["age"]}
    change_nodes(job, age=[1.0] * NODES)
    model = assign(job, 1, settings)
    change_nodes(job, age=GAPPY)
    graph = StoredGraph.open(assign(job, 1, settings | {"data.fill": fill}).graph)
    with pytest.raises(InputError, match=r"set data\.fill"):
        ready_to_score(model.model, graph, "error")
    ready_to_score(model.model, graph, fill)
    raw = features_of(graph)
    np.testing.assert_allclose(model.card().transform.bind(graph)(raw)[np.isnan(raw)], filled, atol=0.1)


def test_scoring_says_which_settings_and_columns_the_model_overrules(tmp_path):
    job = write_job(tmp_path, model={"type": "sage", "layers": 3})
    trained = {"data.fill": "zero", "data.normalize": "row"}
    card = assign(job, 1, trained).card()
    assert adoption.setting_warnings(card, load_job(job, trained)) == []
    assert adoption.setting_warnings(card, load_job(job, {"model": {}})) == []

    changed = {"model.type": "gin", "model.layers": 1, "train.fanouts": [3], "train.precision": "float64"}
    changed |= {"data.fill": "mean", "data.normalize": "standard", "task": "node_regression"}
    other = load_job(job, changed | {"data.edges.undirected": True})
    overruled, direction = adoption.setting_warnings(card, other)
    assert [key for key in changed if key not in overruled] == ["train.fanouts"]
    assert "data.edges.undirected: false" in direction
    used = adoption.with_settings_of(card, other)
    assert (used.model, used.data.fill, used.train.precision) == (card.settings, "zero", "float32")

    change_nodes(job, age=[1.0] * NODES)
    graph = StoredGraph.open(assign(job, 1, {"data.nodes.features": ["features", "age"]}).graph)
    assert "without the feature 'age'" in adoption.column_warnings(card, graph)[0]


OTHER_VALUES = {
    "model": {
        "type": "gin",
        "layers": 3,
        "hidden": 9,
        "dropout": 0.1,
        "aggr": "max",
        "layer_norm": True,
        "residual": True,
    },
    "train": {"mode": "sampled", "epochs": 3, "patience": 3, "lr": 0.5, "weight_decay": 0, "seed": 1, "batch_size": 7}
    | {"fanouts": [2, 2], "class_weights": "balanced", "loss": "l1", "precision": "float64", "warm_start": "a/1"},
    "data": {"normalize": "row", "fill": "zero", "edges.undirected": True, "nodes.unlabelled": ["cat"]},
}


def identity(job, overrides=None):
    assignment = assign(job, 1, overrides)
    check_code(assignment.card(), "native", [str(job.parent)])
    return training_identity(load_job(job, overrides), StoredGraph.open(assignment.graph), assignment.card(), None)


def test_no_run_continues_a_checkpoint_of_other_settings(tmp_path):
    job = write_job(tmp_path, model={"type": "sage"})
    changes = [{f"{section}.{key}": v} for section, values in OTHER_VALUES.items() for key, v in values.items()]
    changes += [{"model.type": "gat"}, {"model.type": "gat", "model.heads": 2}]
    assert len({identity(job, change) for change in [{}, *changes]}) == len(changes) + 1
    assert {each.name for each in fields(ModelSettings)} >= {*OTHER_VALUES["model"], "heads"}
    assert {each.name for each in fields(TrainSettings)} >= {*OTHER_VALUES["train"], *SPEED_ONLY}


OWN_MODEL = """
from torch import nn
from own_package.layers import Layer

class Net(nn.Module):
    def __init__(self, inputs, outputs, settings):
        super().__init__()
        self.layers = nn.ModuleList([Layer(inputs, 4), Layer(4, outputs)])
"""


def test_nor_one_of_other_code_in_the_models_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (package := tmp_path / "own_package").mkdir()
    (package / "layers.py").write_text("from torch.nn import Linear as Layer")
    (package / "net.py").write_text(OWN_MODEL)
    job = write_job(tmp_path, model={"type": "own_package.net:Net"})
    before = identity(job)
    assert identity(job) == before
    (package / "layers.py").write_text("from halograph.kernels.nn import GCNConv as Layer")
    assert identity(job) != before


def test_the_card_holds_no_password(tmp_path):
    job = write_job(tmp_path)
    graph = StoredGraph.open(assign(job, 1).graph)
    urls = {
        "data.edges.path": "ftp://me:hunter2@127.0.0.1/e.csv",
        "data.nodes.path": "http://127.0.0.1/n?token=hunter2",
    }
    with ThreadPoolExecutor(1) as pool:
        draft_card(load_job(job, urls), graph, pool).save(tmp_path)
    text = (tmp_path / CARD).read_text()
    assert "hunter2" not in text and json.loads(text)["data"]["edges"]["path"] == "ftp://me:***@127.0.0.1/e.csv"
