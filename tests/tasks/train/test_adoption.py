"""How new tables are read for a model of links or edges."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import TEST, TRAIN, VAL, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.data import TargetSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train import adoption
from halograph.tasks.train.model_card import check_scorable, draft_card
from support.ingesting import pairs_of

# No name tells which columns are the ends. The job says what all the others are.
COLUMNS = {
    "payer": "aabcd",
    "payee": "bbcda",
    "at": "12345",
    "amount": "13579",
    "shop": "77887",
    "fraud": "01010",
    "fold": ["train", "train", "train", "val", "test"],
}
EDGE_JOB = {"label": "fraud", "split": "fold", "split_time": "at", "features": ["amount"], "categories": ["shop"]}
LINK_JOB = {"split": "fold", "split_time": "at", "relation": "shop", "undirected": True}


class Scoring:
    """Drafts a model on the whole table, and then reads other tables for it."""

    def __init__(self, folder, store, pool):
        self.folder, self.store, self.pool, self.warnings = folder, store, pool, []

    def write(self, without=(), **changed):
        columns = {name: values for name, values in (COLUMNS | changed).items() if name not in without}
        rows = [columns, *zip(*columns.values(), strict=True)]
        (self.folder / "edges.csv").write_text("".join(",".join(row) + "\n" for row in rows))

    def job(self, edges, nodes=None, **sections):
        data = {"edges": {"path": "edges.csv", **edges}, "nodes": nodes}
        (self.folder / "job.yaml").write_text(yaml.safe_dump({"data": data, **sections}))
        return load_job(self.folder / "job.yaml")

    def train(self, task, edges, without=(), nodes=None):
        self.write(without)
        job = self.job(edges, nodes, task=task)
        self.trained_on = StoredGraph.open(ingest_job(job, self.store, self.pool).folder)
        card = draft_card(job, self.trained_on, self.pool)
        self.card = ModelCard.from_json(json.loads(json.dumps(card.to_json())))
        return job

    def predict(self, job):
        """As `halograph predict` reads them."""
        self.warnings = adoption.setting_warnings(self.card, job)
        job = adoption.with_settings_of(self.card, job)
        return self._opened(adoption.ingest_to_score(job, self.card, self.store, self.pool, self.warnings.append))

    def serve(self, job, target=None):
        """As the MLflow model reads them."""
        return self._opened(adoption.ingest_new_tables(job.data, self.card, self.store, self.pool, target))

    def _opened(self, stage):
        graph = StoredGraph.open(stage.folder)
        check_scorable(self.card, graph)
        return graph


@pytest.fixture
def scoring(tmp_path):
    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(1) as pool:
        yield Scoring(tmp_path, store, pool)


def train_on_links(scoring):
    return scoring.train("link_prediction", LINK_JOB, without=("amount", "fraud"), nodes={"embedding": 4})


@pytest.mark.parametrize("read", [Scoring.predict, Scoring.serve])
@pytest.mark.parametrize("task", ["links", "edges"])
def test_the_tables_of_training_are_read_as_they_were(scoring, read, task):
    job = train_on_links(scoring) if task == "links" else scoring.train("edge_classification", EDGE_JOB)
    assert read(scoring, job).fingerprints == scoring.trained_on.fingerprints
    assert scoring.warnings == []


@pytest.mark.parametrize("read", [Scoring.predict, Scoring.serve])
@pytest.mark.parametrize(
    ("change", "has_times"),
    [
        ({"without": ("fraud", "fold")}, True),
        ({"without": ("fold",)}, True),
        ({"fold": ["later"] * 5}, True),
        ({"without": ("at",)}, False),
    ],
)
def test_new_edges_need_no_label_split_or_time(scoring, read, change, has_times):
    job = scoring.train("edge_classification", EDGE_JOB | {"unlabelled": ["?"], "split_shares": [0.5, 0.5, 0]})
    scoring.write(**change)
    graph, trained_on = read(scoring, job), scoring.trained_on
    assert graph.num_labelled == 0 and (graph.pair_times() is not None) == has_times
    assert pairs_of(graph, graph.pairs()) == pairs_of(trained_on, trained_on.pairs())
    assert np.array_equal(graph.topology().sources, trained_on.topology().sources)
    assert np.array_equal(graph.edge_table().rows(), trained_on.edge_table().rows())
    assert ["without labels" in warning for warning in scoring.warnings] == [True] * (read is Scoring.predict)


@pytest.mark.parametrize("read", [Scoring.predict, Scoring.serve])
def test_links_without_their_split_are_all_known(scoring, read):
    job = train_on_links(scoring)
    assert set(scoring.trained_on.splits()) == {TRAIN, VAL, TEST}
    scoring.write(without=("amount", "fraud", "fold"))
    graph = read(scoring, job)
    assert set(graph.splits()) == {TRAIN} and not graph.holds_out_edges
    assert np.array_equal(graph.topology().sources, scoring.trained_on.topology(all_edges=True).sources)


def test_the_model_says_how_edges_are_read_and_the_job_hears_where_it_differs(scoring):
    train_on_links(scoring)
    scoring.write()
    graph = scoring.predict(scoring.job({"src": "payer", "dst": "payee", "features": ["amount"]}))
    assert graph.unit == "links" and graph.undirected and graph.relations == (7, 8)
    assert [column["name"] for column in graph.edge_table().columns] == ["(relation)"]
    features, time = scoring.warnings
    assert "without data.edges.features" in features and "with data.edges.split_time" in time


@pytest.mark.parametrize("task", ["link_prediction", "edge_classification"])
def test_given_pairs_are_scored_whatever_the_training_job_said_of_labels(scoring, task):
    labels = {"label": "fraud", "unlabelled": ["?"]} if task == "edge_classification" else {}
    job = scoring.train(task, {"src": "payer", "dst": "payee", "split": "fold", "split_time": "at", **labels})
    (scoring.folder / "pairs.csv").write_text("payee,payer\nc,a\nb,new\n")
    graph = scoring.serve(job, TargetSettings(path=str(scoring.folder / "pairs.csv"), label=None, split=None))
    assert pairs_of(graph, graph.pairs() if labels else graph.asked_pairs()) == [("a", "c"), ("new", "b")]


@pytest.mark.parametrize("read", [Scoring.predict, Scoring.serve])
@pytest.mark.parametrize(
    ("change", "said"), [({"without": ("amount",)}, "no column 'amount'"), ({"payee": ["", *"bcda"]}, "empty id")]
)
def test_a_fault_that_scoring_cannot_do_without_is_named(scoring, read, change, said):
    job = scoring.train("edge_classification", EDGE_JOB)
    scoring.write(**change)
    with pytest.raises(InputError, match=said):
        read(scoring, job)


def test_categories_that_no_layer_would_read_are_refused(scoring):
    with pytest.raises(InputError, match=r"data\.edges\.categories is set, but gcn would ignore it"):
        scoring.train("link_prediction", {"src": "payer", "dst": "payee", "categories": ["shop"]})


def test_given_negatives_leave_the_nodes_label_column_free(scoring):
    nodes, target = {"path": "nodes.csv", "label": "group"}, {"negatives": "negatives.csv"}
    job = scoring.job({}, nodes, task="link_prediction", target=target)
    assert job.data.nodes.label == "group"
