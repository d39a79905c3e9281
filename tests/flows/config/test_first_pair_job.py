"""`halograph init --task`, for links and edges."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from halograph.flows.config.first_job import write_job
from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job, survey
from halograph.tasks.ingest.survey.proposal import Choices
from halograph.tasks.train import model_card, recipe
from support.ingesting import Ingester

LINKS, CLASSES, AMOUNTS = "link_prediction", "edge_classification", "edge_regression"
DRAW = np.random.default_rng(0)
ROWS = 600
SRC, DST = DRAW.integers(80, size=(2, ROWS))
PAIRS = {"src": SRC, "dst": DST}
ONCE = {"src": np.minimum(SRC, DST), "dst": np.maximum(SRC, DST)}
VISITS = {"src": SRC % 40, "dst": DRAW.integers(150, size=ROWS)}
RATING = DRAW.choice([-9, -4, -1, 1, 2, 3, 5, 10], ROWS)
RATED = PAIRS | {"rating": RATING, "label": np.where(RATING > 0, "trust", "distrust")}
KINDS = DRAW.choice(["likes", "owns", "knows"], ROWS)
NODES = {"id": range(80), "age": np.arange(80) % 9 + 0.5}


class Folder:
    def __init__(self, path):
        self.path, self.files = path, Ingester(path)

    def init(self, task, *, as_folder=False, label=None, **tables):
        """The job that `init` writes, and its graph. A run would accept both."""
        paths = [str(self.files.write(f"data/{name}.table", table)) for name, table in tables.items()]
        paths = [str(self.path / "data")] if as_folder else paths
        job = load_job(write_job(paths, self.path / "job.yaml", Choices(task, label=label)))
        with StageStore(self.files.workspace) as store, ThreadPoolExecutor(1) as pool:
            graph = StoredGraph.open(ingest_job(job, store, pool).folder)
            settled = recipe.settled(job, graph)[0]
            model_card.check_trainable(settled, graph)
            model_card.draft_card(settled, graph, pool)
        return job, graph

    def line(self, key):
        lines = (self.path / "job.yaml").read_text().splitlines()
        return next(line for line in lines if line.strip().startswith(f"{key}:"))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def text(*columns, header=""):
    return header + "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


@pytest.mark.parametrize(
    ("edges", "undirected"),
    [
        (ONCE, True),
        ({"src": [*SRC, *DST], "dst": [*DST, *SRC]}, True),
        (PAIRS, False),
        ({"src": SRC, "dst": DST + 100}, False),
        (ONCE | {"relation": KINDS}, False),
        (PAIRS | {"Type": ["Undirected"] * ROWS}, True),
    ],
)
def test_links_are_undirected_where_each_is_written_once_or_both_ways(folder, edges, undirected):
    job, graph = folder.init(LINKS, edges=edges)
    assert (job.model.type, graph.undirected, bool(graph.relations)) == ("auto", undirected, "relation" in edges)
    assert "a hash of the pair" in folder.line("split_shares") and "prefix" not in folder.line("dst")


@pytest.mark.parametrize("header", ["", "subject,verb,object\n", "head,relation,tail\n"])
def test_the_middle_of_triples_is_their_relation(folder, header):
    _, graph = folder.init(LINKS, triples=text([f"e{x}" for x in SRC], KINDS, [f"e{x}" for x in DST], header=header))
    assert graph.relations == ("knows", "likes", "owns") and graph.num_nodes == 80


def test_a_log_of_ratings_is_split_by_time_and_its_ids_are_questioned(folder):
    times = 1_700_000_000 + 1000 * np.arange(ROWS)
    job, graph = folder.init(LINKS, log=text(SRC, DST, RATING, times, header="userId,movieId,stars,timestamp\n"))
    assert (job.data.edges.src, job.data.edges.dst, job.data.edges.features) == ("userId", "movieId", ())
    assert job.data.edges.split_time == "timestamp"
    assert graph.split_by_time and "'stars'" in folder.line("features") and "'u" in folder.line("dst")


def test_links_that_recur_are_events_which_see_only_their_past(folder):
    job, graph = folder.init(LINKS, log={"src": SRC % 12, "dst": DST % 12, "time": range(ROWS), "weight": RATING**2})
    assert graph.timed and (job.data.edges.time, job.data.edges.weight) == ("time", None)


@pytest.mark.parametrize(("split", "timed"), [(["train"] * 500 + ["val"] * 100, True), (["train", "val"] * 300, False)])
def test_labelled_edges_see_only_their_past_unless_their_split_ignores_time(folder, split, timed):
    assert folder.init(CLASSES, log=RATED | {"time": range(ROWS), "split": split})[1].timed == timed


def test_a_time_with_gaps_does_not_decide_the_split(folder):
    _, graph = folder.init(LINKS, edges=PAIRS | {"time": [None, *range(1, ROWS)]})
    assert not graph.split_by_time


def test_a_table_of_bare_user_ids_is_left_out(folder):
    split = np.where(np.arange(ROWS) % 5, "train", "test")
    tables = {"user": {"id": range(40)}, "visited": VISITS | {"split": split}}
    job, graph = folder.init(LINKS, as_folder=True, **tables)
    assert job.data.nodes is None and graph.report["edges"]["dangling"] == 0
    shared = len(np.intersect1d(VISITS["src"], VISITS["dst"]))
    assert f"{shared} ids are in src too" in folder.line("dst") and "no row is `val`" in folder.line("split")


@pytest.mark.parametrize("nodes", [{}, {"paper": NODES}])
def test_negatives_in_the_folder_are_never_taken_for_links(folder, nodes):
    against = {"src": ONCE["dst"][:50], "dst": ONCE["dst"][50:100]}
    _, graph = folder.init(LINKS, as_folder=True, cites=ONCE, negatives=against, **nodes)
    assert graph.report["edges"]["rows"] == ROWS and graph.report["pairs"]["negatives"]["rows"] == 50
    assert graph.report["features"]["from_degrees"] == (not nodes)
    assert folder.line("negatives").startswith("  negatives: data/negatives.table")


@pytest.mark.parametrize("is_large", [False, True])
def test_edge_features_are_proposed_without_those_that_give_the_label_away(folder, monkeypatch, is_large):
    monkeypatch.setattr(survey, "_TRIAL_BYTES", 0 if is_large else 1e9)
    more = {"amount": [None, *DRAW.normal(size=ROWS - 1)], "kind": KINDS, "tx_id": range(ROWS), "zip": SRC % 5 + 1000}
    job, graph = folder.init(CLASSES, nodes=NODES, rates=RATED | more)
    assert [column["name"] for column in graph.edge_table().columns] == ["amount", "kind", "zip"]
    assert (job.data.edges.label, job.data.edges.categories, job.data.fill) == ("label", ("zip",), "mean")
    assert "for giving the label away: 'rating'" in folder.line("features") and "'tx_id'" in folder.line("features")


def test_a_chosen_label_is_no_end_and_its_sign_is_no_feature(folder):
    edges = {"stars": RATING, "payer": SRC, "payee": DST, "liked": RATING > 0}
    job, graph = folder.init(AMOUNTS, edges=edges, label="stars")
    assert (job.data.edges.src, job.data.edges.dst, job.data.edges.label) == ("payer", "payee", "stars")
    assert graph.edge_table() is None and "away: 'liked'" in folder.line("features")


@pytest.mark.parametrize(
    "ends",
    [{"payer": [f"a{x}" for x in SRC], "payee": [f"a{x}" for x in DST]}, {"card_id": SRC, "shop_id": DST + 100}],
)
def test_the_ends_of_a_log_are_found_behind_its_other_columns(folder, ends):
    days = [f"2024-01-{13 + at % 15}" for at in range(ROWS)]
    log = {"tx_id": range(ROWS), "day": days, "channel": KINDS, "cents": SRC * DST} | ends | {"fraud": RATING < 0}
    edges = folder.init(CLASSES, log=log)[0].data.edges
    assert (edges.src, edges.dst, edges.time, edges.features) == (*ends, "day", ("channel", "cents"))


def test_labelled_pairs_beside_the_edges_are_the_target(folder):
    cases = {"src": SRC[:200], "dst": DST[:200], "fraud": RATING[:200] < 0}
    job, graph = folder.init(CLASSES, cases=cases, edges=PAIRS | {"amount": RATING})
    assert (job.target.label, graph.num_pairs, graph.report["edges"]["rows"]) == ("fraud", 200, ROWS)


@pytest.mark.parametrize(
    ("task", "label", "tables", "message"),
    [
        (None, "label", {"edges": RATED}, "holds only edges. To predict a column of the edges, give --task"),
        (None, "rating", {"edges": RATED, "nodes": NODES}, "a column of the edges in .* give --task edge_class"),
        (LINKS, "label", {"edges": RATED}, "links have no labels.*--task edge_classification"),
        (CLASSES, None, {"edges": PAIRS}, "which column .* holds the labels.*--task link_prediction"),
        (CLASSES, None, {"edges": "src,dst,label\n"}, "has no rows"),
        (CLASSES, "ratin", {"edges": RATED}, "Did you mean 'rating'"),
        (CLASSES, "src", {"edges": RATED, "nodes": NODES}, "an edge's end"),
        (AMOUNTS, None, {"edges": RATED}, "Name one with --label, such as 'rating'"),
        (AMOUNTS, "label", {"edges": RATED}, "2 classes.*Give --task edge_classification"),
        (LINKS, None, {"edges": VISITS, "users": NODES, "items": NODES}, "a job reads one such table"),
        (LINKS, None, {"edges": VISITS, "users": NODES}, "different kinds of node.*give each kind a prefix"),
        (LINKS, None, {"train": PAIRS, "val": PAIRS, "test": PAIRS}, "give them a column `split`"),
    ],
)
def test_what_cannot_be_a_job_is_refused_with_the_way_out(folder, task, label, tables, message):
    with pytest.raises(InputError, match=message):
        folder.init(task, label=label, **tables)
    assert not (folder.path / "job.yaml").exists()


def test_edges_alone_without_a_task_get_a_job_that_names_the_others(folder):
    written = write_job([str(folder.files.write("edges.parquet", PAIRS))], folder.path / "job.yaml")
    assert load_job(written).task == "node_classification" and "--task link_prediction" in written.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "key", "expected"),
    [
        ("heart-citeseer", LINKS, "negatives", "/negatives.parquet"),
        ("umls", LINKS, "relation", "relation: relation"),
        ("bitcoin-alpha", CLASSES, "features", "[]  # left out for giving the label away: 'rating'"),
        ("uci-messages", LINKS, "time", "time: time"),
        ("gowalla", LINKS, "dst_type", "dst_type: item"),
    ],
)
def test_published_tables_get_a_job_that_a_run_accepts(folder, real_data, name, task, key, expected):
    _, graph = folder.init(task, tables=real_data / "tables" / name)
    assert expected in folder.line(key) and graph.undirected == (name == "heart-citeseer")
    assert "prefix" not in folder.line("dst")
