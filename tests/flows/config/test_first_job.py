from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from halograph.flows.config.first_job import write_job
from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import DEGREE_COLUMNS, StoredGraph
from halograph.storage.stages import StageStore
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest import ingest_job, survey
from halograph.tasks.ingest.survey import node_settings
from halograph.tasks.ingest.survey.proposal import Choices
from support.cli import halograph
from support.ingesting import Ingester, edges_of

EDGES = "src,dst\n1,2\n2,3\n"
IDS = np.arange(60)
RING = {"src": IDS, "dst": (IDS + 1) % 60}
TEAMS = ["red", "blue"] * 30
SIZES = IDS % 7 + 0.5
BIOS = [f"I am number {at} and like {'abcdefg'[at % 7]}" for at in IDS]
VIEWS = IDS**2 // 9 * 13


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


def init(load, *tables, **choices):
    """The job that `init` writes, and the graph that it ingests."""
    (load.folder / "job.yaml").unlink(missing_ok=True)
    names = ("shop/first #1.csv", "shop/second.csv", "shop/third.csv")
    paths = [str(load.write(name, table)) for name, table in zip(names, tables, strict=False)]
    job = load_job(write_job(paths, load.folder / "job.yaml", Choices(**choices)))
    with StageStore(load.workspace) as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
    FeatureTransform.fit(graph, job.data)
    return job, graph


def refusal(load, *tables, **choices):
    with pytest.raises(InputError) as raised:
        init(load, *tables, **choices)
    assert not (load.folder / "job.yaml").exists()
    return str(raised.value)


def csv(header=True, **columns):
    rows = [columns] * header + list(zip(*columns.values(), strict=True))
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def feature_names(graph):
    names = [column["name"] for column in graph.columns]
    return [] if graph.report["features"]["from_degrees"] else [name for name in names if name not in DEGREE_COLUMNS]


def test_an_untidy_export_gets_a_job_that_ingests(load):
    rows = [f"{at};n{at};{'' if at == 2 else at * 100};{'ab'[at % 2]};{at // 5};{at},5\n" for at in range(10)]
    edges = "payer;payee;weight\n1;2;0,5\n2;99;2\n"
    job, graph = init(load, edges, "account;name;income;no;is_fraud;a: b\n" + "".join(rows))
    assert edges_of(graph) == {(1, 2): 0.5}
    assert feature_names(graph) == ["income", "no", "a: b"]
    assert (job.data.nodes.id, job.data.nodes.label, graph.classes) == ("account", "is_fraud", (0, 1))
    assert (job.data.dangling, job.data.fill, job.data.normalize) == ("drop", "mean", "piecewise")
    text = (load.folder / "job.yaml").read_text()
    assert "1 of 2 edges name an unknown node" in text and str(load.folder) not in text


def test_clean_data_gets_no_policy_and_no_invented_label(load):
    job, graph = init(load, EDGES, "id,a,b\n1,0.5,0.1\n2,0.5,0.2\n3,1.5,0.1\n")
    assert (job.data.dangling, job.data.fill, job.data.degrees, job.model.type) == ("error", "error", True, "auto")
    assert (graph.classes, feature_names(graph)) == ((), ["a", "b"])
    assert "train:" not in (load.folder / "job.yaml").read_text()


def test_without_a_header_columns_go_by_position(load):
    nodes = "".join(f"{at} {at % 2} 1 0 1 {'xy'[at % 2]}\n" for at in range(1, 5))
    job, graph = init(load, "1 2\n2 3\n", nodes)
    assert (job.data.nodes.features, job.data.nodes.label, graph.classes) == (("1..4",), 5, ("x", "y"))


def test_an_unclear_header_is_a_written_guess(load):
    job, graph = init(load, "follower,followed\nann,bo\n")
    assert (job.data.edges.header, list(edges_of(graph))) == (True, [("ann", "bo")])
    assert "header: true  # a guess" in (load.folder / "job.yaml").read_text()


def test_large_input_is_only_sampled_and_gets_narrower_text(load, monkeypatch):
    monkeypatch.setattr(survey, "ingest", None)
    monkeypatch.setattr(survey, "_TRIAL_BYTES", 0)
    monkeypatch.setattr(node_settings, "_TEXT_VALUES", 60 * 600)
    job, _ = init(load, RING, {"id": IDS, "bio": BIOS, "size": [None, *SIZES[1:]], "label": TEAMS})
    assert (job.data.fill, job.data.text_width) == ("mean", 512)


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("bio", BIOS, "text"),
        ("title", [chr(0x4E00 + at % 7) + chr(0x4E10 + at % 11) + "好" for at in IDS], "text"),
        ("place", [f"Town{at} County, S{at % 9}" for at in IDS], "text"),
        ("skills", [["a"], ["a", "b"], []] * 20, "tags"),
        ("items", [[1], [5, 2], [7, 1, 3]] * 20, "tags"),
        ("skills", ["a;b", "b", "c;a"] * 20, "tags"),
        ("skills", ["a, b", "b", "c, a, b"] * 20, "tags"),
        ("items", ["[1]", "[5, 2]", "[]"] * 20, "tags"),
        ("joined", np.datetime64("2024-01-01") + IDS, "dates"),
        ("joined", [f"{at % 28 + 1}/03/2024" for at in IDS], "dates"),
        ("created_at", 1_700_000_000 + IDS**3, "dates"),
        ("response_time", SIZES, "features"),
        ("pair", ["1;2", "3;4", "5;6"] * 20, "features"),
        ("city", ["Paris, France", "Lyon, France", "Rome, Italy"] * 20, "features"),
        ("room", ["A1", "B2", "12"] * 20, "categories"),
        ("joined", [f"{at % 9 + 1}/03/2024" for at in IDS], None),
        ("email", [f"user{at}@example.org" for at in IDS], None),
    ],
)
def test_the_values_decide_how_a_column_is_read(load, name, values, key):
    job, graph = init(load, RING, {"id": IDS, name: values, "label": TEAMS})
    assert feature_names(graph) == [name] * bool(key)
    assert key is None or getattr(job.data.nodes, key) == (name,)


def test_words_with_many_values_are_categories(load):
    ids = np.arange(3300)
    _, graph = init(load, RING, {"id": ids, "shop": [f"shop {at % 1100}" for at in ids], "label": ids % 2})
    assert graph.columns[0]["kind"] == "hashed category"


def test_nothing_is_overwritten(load):
    job = load.write("job.yaml", "mine")
    with pytest.raises(InputError, match="already exists"):
        write_job([str(load.write("edges", EDGES))], job)
    assert job.read_text() == "mine"


def test_a_job_is_left_only_where_a_setting_would_help(load):
    job = load.folder / "job.yaml"
    with pytest.raises(InputError, match="no such file"):
        write_job([str(load.folder / "absent.csv")], job)
    assert not job.exists()
    with pytest.raises(InputError, match=r"data\.edges\.comment.*job\.yaml"):
        write_job([str(load.write("edges", "src,dst\n#a,b\n"))], job)
    assert load.stage(load_job(job, {"data.edges.comment": ""}).data).manifest["report"]["edges"]["rows"] == 1


def test_a_display_name_is_no_class_and_gephi_says_whether_edges_have_a_direction(load):
    nodes = csv(Id=IDS, Label=[f"Member {at}" for at in IDS], timeset=[""] * 60, score=SIZES, team=TEAMS)
    for kind, count in (("Undirected", 120), ("Directed", 60)):
        job, graph = init(load, csv(Source=IDS, Target=RING["dst"], Type=[kind] * 60, Id=IDS), nodes)
        assert (job.data.nodes.label, feature_names(graph), graph.num_edges) == ("team", ["score"], count)
    assert "neither classes" in refusal(load, RING, nodes, label="Label")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("facebook_id", IDS**2 * 977),
        ("ownerId", IDS // 2),
        ("account", 4_000_000_000 + IDS**3),
        ("row", IDS[::-1] + 1),
        ("branch", [f"{at * 7:06}" for at in IDS]),
    ],
)
def test_an_identifier_is_neither_feature_nor_label(load, name, values):
    job, graph = init(load, RING, csv(id=IDS, paid=SIZES, **{name: values}))
    assert (feature_names(graph), job.data.nodes.label) == (["paid"], None)
    assert f"left out as identifiers: '{name}'" in (load.folder / "job.yaml").read_text()


def test_postcodes_are_categories(load):
    _, graph = init(load, RING, csv(id=IDS, zip=10115 + IDS % 3, label=TEAMS))
    assert graph.columns[0]["categories"] == ["10115", "10116", "10117"]


@pytest.mark.parametrize("other", [IDS * 1000 + 77, IDS + 1], ids=["unrelated", "nearly the same"])
def test_the_id_is_the_column_that_the_edges_name(load, other):
    job, graph = init(load, RING, csv(id=other, size=SIZES, label=TEAMS, new_id=IDS[::-1]))
    assert (job.data.nodes.id, job.data.dangling, feature_names(graph)) == ("new_id", "error", ["size"])


def test_the_ends_are_the_columns_that_name_nodes(load):
    edges = csv(txn_id=IDS, stars=IDS % 5, payer=IDS[::-1], payee=IDS * 7 % 60)
    job, _ = init(load, edges, csv(id=IDS, label=TEAMS))
    assert (job.data.edges.src, job.data.edges.dst) == ("payer", "payee")


def test_no_job_is_written_that_drops_most_edges(load):
    drivers, rows = csv(driverId=IDS, label=TEAMS), np.arange(600)
    results = csv(resultId=rows, raceId=rows // 8, driverId=rows % 60, teamId=rows % 9, grid=rows % 20)
    assert "found in 'driverId'. Those of 'raceId', 'teamId', 'grid'" in refusal(load, results, drivers)
    nodes = csv(id=IDS[:20], size=SIZES[:20], label=TEAMS[:20])
    assert "would drop 68% of the edges" in refusal(load, RING, nodes)
    assert "would drop 100%" in refusal(load, RING, csv(id=IDS, size=SIZES, other=IDS + 99), id="other")


def test_edges_that_mostly_lack_a_reverse_become_undirected(load):
    assert init(load, RING)[1].num_edges == 120
    assert init(load, "user,friend\n1,2\n2,3\n")[1].num_edges == 4
    assert init(load, csv(**RING) + "1,0\n")[1].num_edges == 120
    assert init(load, csv(**RING) + csv(False, src=RING["dst"][:40], dst=IDS[:40]))[1].num_edges == 100


@pytest.mark.parametrize(
    ("column", "choices", "task", "kind", "classes"),
    [
        ({"label": SIZES}, {}, "node_regression", "numbers", 0),
        ({"target": VIEWS}, {}, "node_regression", "numbers", 0),
        ({"views": VIEWS}, {"label": "views"}, "node_regression", "numbers", 0),
        ({"stars": IDS % 5}, {"label": "stars"}, "node_classification", "classes", 5),
        ({"stars": IDS % 5}, {"label": "2", "task": "node_regression"}, "node_regression", "numbers", 0),
        ({"label": IDS % 30}, {}, "node_classification", "classes", 30),
        ({"label": IDS % 4 - 1}, {}, "node_classification", "classes", 3),
        ({"genres": [["a"], ["a", "b"], ["c", "b"]] * 20}, {}, "node_classification", "class_lists", 3),
        ({"labels": [[0, 1], [1, 1], [0, 0]] * 20}, {}, "node_classification", "class_lists", 2),
        ({"tags": ["a|b", "b", "c|a"] * 20}, {}, "node_classification", "class_lists", 3),
        ({"city": ["Paris, France", "Lyon, France"] * 30}, {}, "node_classification", "classes", 2),
    ],
)
def test_the_labels_values_decide_the_task(load, column, choices, task, kind, classes):
    job, graph = init(load, RING, {"id": IDS, "size": IDS % 11 / 4, **column}, **choices)
    assert (job.task, graph.label_kind, len(graph.classes), feature_names(graph)) == (task, kind, classes, ["size"])
    assert job.data.nodes.stratify == (classes > 0)


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"label": "teem"}, "Did you mean 'team'? Correct --label."),
        ({"id": "key"}, "Correct --id."),
        ({"label": "id"}, "holds the node ids"),
        ({"task": "regression"}, "node_classification, node_regression"),
        ({"task": "node_regression"}, "Name one with --label, such as 'size', 'views'"),
        ({"task": "node_regression", "label": "team"}, "holds 2 classes"),
        ({"task": "node_classification", "label": "views"}, "holds numbers from 0 to 5,018"),
    ],
)
def test_options_are_checked_against_the_data(load, choices, expected):
    assert expected in refusal(load, RING, csv(id=IDS, size=SIZES, views=VIEWS, team=TEAMS), **choices)


def test_labels_in_a_table_of_their_own_in_any_order_or_as_a_folder(load):
    ids = IDS * 13 + 230_000
    edges, features = csv(txId1=ids[:-1], txId2=ids[1:]), csv(False, id=ids, step=IDS // 4, size=SIZES)
    classes = csv(txId=ids, **{"class": ["unknown", 1, 2] * 20})
    for tables in (
        (edges, features, classes),
        (edges, classes, features),
        (classes, edges, features),
        [load.folder / "shop"],
    ):
        job, graph = init(load, *tables)
        assert (job.target.label, graph.classes, graph.num_labelled, graph.raw_width) == ("class", (1, 2), 40, 4)
    assert "name no node of the graph" in refusal(load, edges, features, csv(id=IDS, label=TEAMS))


def test_labels_for_a_few_nodes_cost_no_edge(load):
    job, graph = init(load, RING, csv(id=IDS[:10], churned=IDS[:10] % 2))
    assert (job.data.nodes, job.target.label, graph.num_nodes, graph.num_labelled) == (None, "churned", 60, 10)


def test_triples_join_their_subjects_and_objects(load):
    job, graph = init(load, "".join(f"n{at} likes n{at + 1}\n" for at in range(9)))
    assert (job.data.edges.dst, graph.num_nodes) == (2, 10)


def test_a_folder_of_parts_is_one_table_and_all_its_classes_count(load):
    for team in ("red", "blue"):
        load.write(f"nodes/label={team}/part-0.csv", csv(id=IDS[team == "red" :: 2], size=SIZES[:30]))
    load.write("edges/monday.csv", csv(src=IDS[:5], dst=IDS[1:6]))
    load.write("edges/tuesday.csv", csv(dst=IDS[:5], src=IDS[2:7]))
    assert init(load, load.folder / "edges")[1].num_edges == 10
    assert init(load, load.folder / "edges", load.folder / "nodes")[1].classes == ("blue", "red")


def test_the_command_takes_the_options_and_shows_its_guesses(load):
    tables = load.write("e.csv", csv(**RING)), load.write("n.csv", csv(key=IDS, views=VIEWS, team=TEAMS))
    shown = halograph("init", *tables, "--id", "key", "--label", "views", cwd=load.folder).stdout
    assert "task: node_regression  # a guess" in shown
    assert load_job(load.folder / "job.yaml").data.nodes.features == ("team",)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("facebook-pages", ("id", "page_type", (), ("page_name",))),
        ("twitch-de", ("new_id", None, ("days..partner",), ())),
    ],
)
def test_published_friendships(tmp_path, real_data, monkeypatch, folder, expected):
    monkeypatch.setattr(survey, "_TRIAL_BYTES", 0)
    data = load_job(write_job([str(real_data / "tables" / folder)], tmp_path / "job.yaml")).data
    assert ((data.nodes.id, data.nodes.label, data.nodes.features, data.nodes.text), data.edges.undirected) == (
        expected,
        True,
    )


@pytest.mark.parametrize("table", ["results", "pit_stops", "qualifying"])
def test_a_published_table_that_is_no_edge_table_is_refused(load, real_data, table):
    folder = real_data / "tables/rel-f1"
    assert "no job was written" in refusal(load, folder / f"{table}.parquet", folder / "drivers.parquet")


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        ("linqs-cora/cora.cites", "linqs-cora/cora.content"),
        ("npz-csr-cora/cora.npz",),
        ("neo4j-gds-cora/cora_rels.parquet.gzip", "neo4j-gds-cora/cora_nodes.parquet.gzip"),
    ],
    ids=lambda files: files[0].partition("/")[0],
)
def test_init_then_run_trains_on_published_files(tmp_path, real_data, prefect, files):
    halograph("init", *(real_data / "as-published" / name for name in files), cwd=tmp_path)
    result = halograph("run", "job.yaml", "--set", "train.epochs=40", "--json", cwd=tmp_path).json()
    assert result["graph"] == {"nodes": 2708, "edges": 10556, "features": 1435, "classes": 7}
    assert result["metrics"]["test_accuracy"] > 0.65  # the largest class alone gives 0.30
