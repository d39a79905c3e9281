"""Links: what is an example, and what training may see."""

import numpy as np
import pytest

from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL, StoredGraph
from halograph.storage.pairs import DESTINATION, EITHER, SOURCE
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest.guard import row_counts
from support.ingesting import Ingester, edges_of, features_of, pairs_of


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path, "link_prediction")


def splits_of(graph):
    return dict(zip(pairs_of(graph, graph.pairs()), graph.splits().tolist(), strict=True))


def crowded_rows(seed, rows=300, nodes=22):
    """So many rows among so few nodes that most pairs have a repeat, a reverse or a twin."""
    draw = np.random.default_rng(seed)
    return {
        "src": draw.integers(nodes, size=rows),
        "dst": draw.integers(nodes, size=rows),
        "kind": draw.choice(["x", "y", "z"], rows),
        "fold": draw.choice(np.array(["train", "val", "test", None]), rows, p=[0.75, 0.1, 0.1, 0.05]),
        "at": draw.integers(40, size=rows),
        "w": draw.integers(1, 5, size=rows).astype(float),
    }


@pytest.mark.parametrize("rule", [{"split": "fold"}, {"split_time": "at"}, {}], ids=["column", "time", "hash"])
@pytest.mark.parametrize("relation", [None, "kind"])
@pytest.mark.parametrize("undirected", [False, True])
def test_nothing_on_a_held_out_pair_is_a_message_or_counts_in_a_degree(load, rule, relation, undirected):
    """Neither a held-out link's reverse, nor a repeat, nor a twin in another relation gives it away."""
    table = crowded_rows(seed=len(str(rule)) + undirected)
    graph = load(table, edge={**rule, "relation": relation, "undirected": undirected, "weight": "w"})
    splits = splits_of(graph)
    held_out = {frozenset(link[:2]) for link, split in splits.items() if split in (VAL, TEST)}
    rows = [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
    for row in rows:
        row["pair"] = frozenset((row["src"], row["dst"]))
    allowed = [row for row in rows if len(row["pair"]) == 2 and row["pair"] not in held_out]
    if "split" in rule:
        marked = {row["pair"] for row in rows if row["fold"] in ("val", "test")}
        assert held_out == {pair for pair in marked if relation or len(pair) == 2}
        allowed = [row for row in allowed if row["fold"] == "train"]
    if "split_time" in rule:
        allowed = [row for row in allowed if row["at"] < min(x["at"] for x in rows if x["pair"] in held_out)]
    assert len(held_out) > 10 and len(allowed) > 100

    def weights(some):
        summed = np.zeros((graph.num_nodes, graph.num_nodes))
        for row in some:
            summed[row["src"], row["dst"]] += row["w"]
        return summed + summed.T

    def stored(topology):
        summed = np.zeros((graph.num_nodes, graph.num_nodes))
        np.add.at(summed, (np.repeat(graph.ids(), topology.in_degrees()), topology.sources), topology.weights)
        return summed

    assert np.array_equal(stored(graph.topology()), weights(allowed))
    assert np.array_equal(stored(graph.topology(all_edges=True)), weights(x for x in rows if len(x["pair"]) == 2))
    counted = [row["pair"] for row in allowed] if relation or "split_time" in rule else {row["pair"] for row in allowed}
    degrees = np.bincount([node for pair in counted for node in pair], minlength=graph.num_nodes)
    assert np.allclose(features_of(graph)[:, :2], np.log1p(degrees)[:, None])
    trained = {frozenset(link[:2]) for link, split in splits.items() if split == TRAIN}
    assert not trained & held_out or (relation and "split" in rule)
    assert graph.split_by_time == ("split_time" in rule)
    assert len(set(graph.pair_keys().tolist())) == len(splits) == graph.num_pairs


def test_a_link_takes_its_most_held_out_split_and_shadows_its_reverse(load):
    rows = "a,b,train\na,b,val\nb,c,val\nb,c,test\nc,d,train\nd,c,test\nd,e,\ne,f,\ne,f,train\nf,f,test\n"
    graph = load(f"src,dst,split\n{rows}")
    expected = {"ab": VAL, "bc": TEST, "cd": NO_SPLIT, "dc": TEST, "de": NO_SPLIT, "ef": TRAIN, "ff": NO_SPLIT}
    assert splits_of(graph) == {tuple(link): split for link, split in expected.items()}
    assert edges_of(graph).keys() == {("e", "f"), ("f", "e")}
    assert (graph.num_labelled, graph.num_edges, graph.num_all_edges) == (4, 2, 10)
    counts = {"distinct": 7, "no_split": 3, "training_links_dropped": 1, "training_rows_on_held_out_pairs": 2}
    assert graph.report["pairs"] == counts | {"late_rows": 0, "message_rows": 1}
    assert graph.report["nodes"]["isolated"] == 0
    assert row_counts(graph) == {"nodes": 6, "edges": 7, "labelled": 4}
    assert graph.feature_splits().tolist() == [NO_SPLIT] * 4 + [TRAIN] * 2


def test_another_triple_on_a_held_out_pair_is_an_example_but_no_message(load):
    table = "head,relation,tail,split\na,2,b,test\na,10,b,train\nb,2,a,train\nc,2,c,train\nb,2,c,train\n"
    graph = load(table, edge={"relation": "relation"})
    assert graph.relations == (2, 10)
    trained = dict.fromkeys([("a", "b", 10), ("b", "a", 2), ("c", "c", 2), ("b", "c", 2)], TRAIN)
    assert splits_of(graph) == {("a", "b", 2): TEST, **trained}
    assert graph.topology().ids.tolist() == [9, 8]
    assert graph.edge_table().feature_splits().tolist().count(TRAIN) == 1


def test_an_undirected_link_is_stored_as_it_was_written(load):
    graph = load("src,dst\nb,a\nc,d\nd,c\nd,e\n", edge={"undirected": True, "split_shares": (1, 0, 0)})
    assert pairs_of(graph, graph.pairs()) == [("b", "a"), ("c", "d"), ("d", "e")]
    assert graph.undirected and not graph.holds_out_edges
    assert np.array_equal(graph.topology().sources, graph.topology(all_edges=True).sources)


def test_by_time_a_pair_goes_by_its_first_row_and_later_rows_stay_unseen(load):
    days = {"ab": 1, "bc": 2, "cd": 2, "de": 5, "ef": 6, "ba": 7, "ed": 8}
    rows = "".join(f"{link[0]},{link[1]},2024-01-0{day}\n" for link, day in days.items())
    graph = load(f"src,dst,day\na,b,2024-01-09\n{rows}", edge={"split_time": "day", "split_shares": (0.4, 0.4, 0.2)})
    expected = {"ab": TRAIN, "bc": TRAIN, "cd": TRAIN, "de": VAL, "ef": TEST, "ba": NO_SPLIT, "ed": VAL}
    assert splits_of(graph) == {tuple(link): split for link, split in expected.items()}
    times = dict(zip(pairs_of(graph, graph.pairs()), graph.pair_times().to_pylist(), strict=True))
    assert times == {tuple(link): f"2024-01-0{day}" for link, day in days.items()}
    assert graph.report["pairs"]["late_rows"] == 2


def test_links_keep_their_split_and_key_as_the_table_grows(load):
    table = crowded_rows(0, rows=2000, nodes=200)
    found = []
    for rows in (slice(1900, None), slice(None)):
        graph = load({name: table[name][rows] for name in ("src", "dst")})
        found.append(set(zip(splits_of(graph).items(), graph.pair_keys().tolist(), strict=True)))
    assert found[0] < found[1]
    assert np.allclose(np.bincount(graph.splits())[1:] / graph.num_pairs, [0.8, 0.1, 0.1], atol=0.03)


@pytest.mark.parametrize("edge", [{}, {"weight": "w"}, {"features": ("w",)}, {"split_time": "w"}])
@pytest.mark.parametrize("split", ["train", "test", ""])
def test_splits_may_be_empty(load, edge, split):
    graph = load(f"src,dst,w,split\na,b,1,{split}\nb,c,2,{split}\n", edge=edge)
    sizes = {name: 2 * (name == split) for name in ("train", "val", "test")}
    assert graph.report["labels"]["split_sizes"] == sizes
    assert (graph.topology().num_edges, graph.topology(all_edges=True).num_edges) == (2 * sizes["train"], 4)


@pytest.mark.parametrize("normalize", ["standard", "piecewise"])
def test_other_held_out_links_change_nothing_that_training_sees(load, normalize):
    """`rare` is constant among the nodes with a training link, so it is fitted on others too."""
    nodes = {"id": range(30), "age": np.arange(30.0) ** 2, "rare": [0.0] * 22 + list(range(50, 850, 100))}
    training = {name: values[:80].tolist() for name, values in crowded_rows(0).items()} | {"fold": ["train"] * 80}
    edge, seen = {"split": "fold", "relation": "kind", "features": ("w",)}, []
    for end, kind, amount in ((22, "x", 1.0), (29, "new", 1e6)):
        row = {"src": 0, "dst": end, "kind": kind, "fold": "test", "at": 0, "w": amount}
        table = {name: [*values, row[name]] for name, values in training.items()}
        data = load.settings(table, nodes, edge=edge, normalize=normalize, degrees=True)
        graph = StoredGraph.open(load.stage(data).folder)
        transforms = [FeatureTransform.fit(rows, data).to_json() for rows in (graph, graph.edge_table())]
        keys = graph.pair_keys()[graph.splits() == TRAIN], graph.edge_table().keys()[graph.topology().ids >> 1]
        seen.append([transforms, features_of(graph).tolist(), graph.topology().sources.tolist(), *map(list, keys)])
    assert seen[0] == seen[1]


@pytest.mark.parametrize("rule", [{"split": "fold"}, {"split_time": "at"}, {}], ids=["column", "time", "hash"])
def test_links_do_not_depend_on_row_order_or_files(load, small_chunks, rule):
    table = crowded_rows(1)
    for at, rows in enumerate(np.array_split(np.random.default_rng(1).permutation(300), 3)):
        load.write(f"parts/{at}.parquet", {name: values[rows] for name, values in table.items()})

    def stored(edges):
        graph = load(edges, edge={**rule, "undirected": True, "weight": "w"})
        topologies = graph.topology(), graph.topology(all_edges=True)
        return graph.fingerprints.labels, [(each.sources.tolist(), each.weights.tolist()) for each in topologies]

    assert stored(table) == stored(load.folder / "parts")


def test_sides_come_from_all_rows(load):
    nodes = "id\nann\nbob\nink\nnew\npen\n"
    graph = load("user,item,split\nann,pen,train\nbob,ink,test\n", nodes)
    assert graph.two_sided and graph.sides().tolist() == [SOURCE, SOURCE, DESTINATION, EITHER, DESTINATION]
    graph = load("user,item,split\nann,pen,train\npen,ink,test\n", nodes)
    assert not graph.two_sided and not graph.sides().any()


def test_the_nodes_labels_and_splits_are_neither_read_nor_features(load):
    graph = load("src,dst\na,b\n", "id,age,label,split\na,1,0.5,2\nb,2,1.5,3\n")
    assert [column["name"] for column in graph.columns] == ["age"]


def test_asked_pairs_keep_their_order_and_may_bring_new_nodes(load):
    asked = "item,user,time\npen,bob,3\nink,ann,\npen,bob,1\n"
    edges = {"user": ["ann"], "item": ["pen"]}
    graph = load(edges, target={"path": asked})
    assert pairs_of(graph, graph.asked_pairs()) == [("bob", "pen"), ("ann", "ink"), ("bob", "pen")]
    assert graph.asked_times()[0].as_py() == "3" and graph.given_negatives(VAL) is None
    message = load.refusal(edges, "id\nann\npen\nink\n", target={"path": asked})
    assert "of 3 pairs" in message and "'bob'" in message


LINKS = "src,dst,split\na,b,train\nb,c,val\nc,d,test\na,d,test\n"


def test_shared_negatives_serve_their_split_or_both(load):
    graph = load(LINKS, target={"negatives": "src,dst,split\na,c,val\na,b,test\nc,a,\nd,b,train\n"})
    found = {split: graph.given_negatives(split) for split in (VAL, TEST)}
    assert pairs_of(graph, found[VAL].pairs) == [("a", "c"), ("c", "a")] and found[VAL].link is None
    assert pairs_of(graph, found[TEST].pairs) == [("a", "b"), ("c", "a")]
    report = graph.report["pairs"]["negatives"]
    assert graph.asked_pairs() is None and (report["unused"], report["known"]) == (1, 1)


def test_a_links_own_negatives_find_it_either_way_round(load):
    negatives = "pos_src,pos_dst,src,dst\nc,b,b,d\nc,d,c,a\na,d,a,c\na,d,b,d\na,b,a,c\nc,d,c,zz\n"
    graph = load(LINKS, edge={"undirected": True}, target={"negatives": negatives}, dangling="drop")
    given = graph.given_negatives(TEST)
    assert pairs_of(graph, graph.pairs()[given.link]) == [("c", "d"), ("a", "d"), ("a", "d")]
    assert pairs_of(graph, given.pairs) == [("c", "a"), ("a", "c"), ("b", "d")]
    assert pairs_of(graph, graph.pairs()[graph.given_negatives(VAL).link]) == [("b", "c")]
    report = graph.report["pairs"]["negatives"]
    assert (report["unused"], report["dangling_examples"]) == (1, ["zz"])


def test_all_that_is_stored_reaches_a_fingerprint(load):
    table = "src,dst,split,at,r,x\na,b,train,1,p,1\nb,c,val,2,q,2\nc,d,test,3,p,3\n"
    edge = {"split_time": "at", "relation": "r", "features": ("x",)}
    tables = [table.replace(*change) for change in (("val", "test"), (",3,p", ",4,p"), (",q,", ",s,"), ("p,3", "p,4"))]
    graphs = [load(each, edge=edge) for each in (table, *tables)] + [load(table, edge=edge | {"undirected": True})]
    for key in ("path", "negatives"):
        graphs += [load(table, edge=edge, target={key: f"src,dst,r\na,{end},p\n"}) for end in "cd"]
    assert len({graph.fingerprints for graph in graphs}) == len(graphs)
    more_held_out = load(f"{table}a,d,test,4,p,4\n", edge=edge)
    assert more_held_out.fingerprints.topology != graphs[0].fingerprints.topology


KINDS = "src,dst,kind\na,b,x\nb,c,y\n"


@pytest.mark.parametrize(
    ("edges", "settings", "said"),
    [
        (LINKS, {"edge": {"label": "split"}}, "data.edges.label is set, but links have no labels"),
        (LINKS, {"target": {"path": "src,dst,y\na,c,1\n", "label": "y"}}, "target.label is set"),
        (LINKS, {"target": {"path": "src,dst\nx,y\n"}}, "Check target.src and target.dst"),
        (LINKS, {"target": {"path": "src,dst,r\na,c,1\n", "relation": "r"}}, "the edges have no relations"),
        (LINKS, {"target": {"negatives": "src,dst\na,c\na,zz\n"}}, "such as 'zz'"),
        (LINKS, {"target": {"negatives": "src,dst,split\na,c,val\n"}}, "no negatives for the test split"),
        (LINKS, {"target": {"negatives": "pos_src,pos_dst,src,dst\nb,c,b,d\n"}}, "for 2 held-out links"),
        (LINKS, {"target": {"negatives": "pos_src,src,dst\nb,b,d\n"}}, "pos_src and pos_dst. Give both"),
        (LINKS, {"target": {"negatives": "src,dst,split\na,c,maybe\n"}}, "Correct it, or remove the column"),
        (LINKS, {"target": {"negatives": LINKS}}, "is a link in the edge table, such as that from 'b' to 'c'"),
        (LINKS.replace("val", "maybe"), {}, "holds 'maybe', but a split is train, val, test or empty"),
        (LINKS, {"nodes": "id,at\na,1\n", "node": {"split_time": "at"}}, "data.nodes.split_time is set"),
        (LINKS, {"nodes": "id\na\n", "node": {"split_shares": (1, 0, 0)}}, "whose keys are under data.edges"),
        (LINKS, {"edge": {"features": ("split",)}}, "both the split and a feature"),
        (
            "src,dst,at\na,b,1\nb,c,\n",
            {"edge": {"split_time": "at"}},
            "no time for 1 examples, such as that from 'b' to 'c'",
        ),
        ("src,dst,at\na,b,1\n", {"edge": {"split_time": "at", "weight": "at"}}, "both the time and the weight"),
        ("src,dst,w\na,b,-1\n", {"edge": {"weight": "w"}}, "negative"),
        ("src,dst,kind\na,b,x\nb,c,\n", {"edge": {"relation": "kind"}}, "no relation in a row from 'b'"),
        (KINDS, {"edge": {"relation": "dst"}}, "data.edges.dst and data.edges.relation are both"),
        (KINDS, {"edge": {"relation": "kind"}, "target": {"path": "src,dst\na,c\n"}}, "Add a column 'kind'"),
        (KINDS, {"edge": {"relation": "kind"}, "target": {"path": "src,dst,kind\na,c,z\n"}}, "'z', which no edge has"),
        ("src,dst\n", {"nodes": "id\na\n"}, "has no rows"),
    ],
)
def test_bad_input_is_refused(load, edges, settings, said):
    assert said in load.refusal(edges, **settings)
