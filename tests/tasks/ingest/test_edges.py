import uuid
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from halograph.storage import keys
from halograph.tasks.ingest import edges, ids
from support.ingesting import edges_of

AB = {"id": ["a", "b"]}


def test_a_node_hears_from_its_sources(load):
    topology = load("src,dst\na,b\nb,c\n").topology()
    assert topology.offsets.tolist() == [0, 0, 1, 2]
    assert topology.sources.tolist() == [0, 1]
    assert (topology.offsets.dtype, topology.sources.dtype) == (np.int64, np.int32)


def test_repeats_add_and_undirected_adds_only_missing_reverses(load):
    text = "src,dst,w\na,b,1\na,b,2\nb,a,5\nb,c,0.5\nb,c,0.25\nc,c,7\n"
    directed = load(text, edge={"weight": "w"})
    both = load(text, edge={"weight": "w", "undirected": True})
    assert edges_of(directed) == {("a", "b"): 3, ("b", "a"): 5, ("b", "c"): 0.75, ("c", "c"): 7}
    assert edges_of(both) == edges_of(directed) | {("c", "b"): 0.75}
    assert both.fingerprints.topology != directed.fingerprints.topology
    facts = ("repeats", "self_loops", "reverses_added", "symmetric")
    assert [directed.report["edges"][fact] for fact in facts] == [2, 1, 0, False]
    assert [both.report["edges"][fact] for fact in facts] == [2, 1, 1, True]
    assert both.report["edges"]["repeat_examples"] == [["a", "b"], ["b", "c"]]


def test_a_dangling_edge_stops_ingestion_or_is_dropped_with_its_weight(load):
    table = {"src": ["a", "a"], "dst": ["z", "b"], "weight": [9.0, 2.0]}
    message = load.refusal(table, AB)
    assert all(part in message for part in ("edges.data", "1 with an id", "'z'", "data.dangling"))
    graph = load(table, AB, edge={"weight": "weight"}, dangling="drop")
    assert edges_of(graph) == {("a", "b"): 2.0}
    assert (graph.report["edges"]["dangling"], graph.report["edges"]["dangling_examples"]) == (1, ["z"])


@pytest.mark.parametrize(
    "table",
    [
        {"src": [None, "", "1"], "dst": ["2"] * 3},
        {"src": [np.nan, None, 1.0], "dst": [2] * 3},
        'src,dst\n,2\n"",2\n1,2',
    ],
)
def test_null_and_empty_ids_never_become_nodes(load, table):
    assert "2 with a null or empty id" in load.refusal(table)
    graph = load(table, dangling="drop")
    assert [str(node) for node in graph.ids().to_pylist()] == ["1", "2"]
    assert graph.report["edges"]["without_id"] == 2


def test_dropping_never_leaves_a_graph_without_edges(load):
    assert "leaves none" in load.refusal("src,dst\nu1,u2\n", {"id": [1, 2]}, dangling="drop")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["9007199254740993", "9007199254740992"], [9007199254740992, 9007199254740993]),
        (["10", "9", "-3"], [-3, 9, 10]),
        (["7", "007", "NA"], ["007", "7", "NA"]),
        (["0x1F", "31", "-0", "0", "+1"], ["+1", "-0", "0", "0x1F", "31"]),
        (["100000000000000000000", "9"], ["9", "100000000000000000000"]),
        (["1e3", "1000", "1000.0", "null", "nan"], ["1000", "1000.0", "1e3", "nan", "null"]),
    ],
)
def test_ids_come_back_unchanged_and_sorted(load, written, expected):
    graph = load("src,dst\n" + "".join(f"{node},{written[0]}\n" for node in written))
    assert graph.ids().to_pylist() == expected
    assert {str(src) for src, _ in edges_of(graph)} == set(written)


@pytest.mark.parametrize(
    "nodes", [pa.array([2, 10], pa.int32()), pa.array(["2", "10"]), pa.array([2, 2**64 - 1], pa.uint64())]
)
def test_the_node_table_types_the_ids_and_text_matches_them(load, nodes):
    graph = load({"src": ["2"], "dst": [str(nodes[1])]}, {"id": nodes[::-1]})
    assert graph.ids().equals(nodes)
    assert list(edges_of(graph)) == [tuple(nodes.to_pylist())]


def test_uuids_become_their_text(load):
    ends = [uuid.UUID(int=1), uuid.UUID(int=2**100)]
    graph = load({name: pa.array([end.bytes], pa.uuid()) for name, end in zip(("src", "dst"), ends, strict=True)})
    assert list(edges_of(graph)) == [tuple(map(str, ends))]


@pytest.mark.parametrize("form", ["{}.0", "{}.00", "{}.000000000", "{:.18e}", '"{},0"'])
@pytest.mark.parametrize("nodes", [None, "integers", "floats"])
def test_ids_that_were_printed_as_floats_are_the_same_nodes(load, form, nodes):
    ring = {(at, (at + 1) % 20) for at in range(20)}
    table = nodes and "id,x\n" + "".join(f"{form.format(at) if nodes == 'floats' else at},1\n" for at in range(20))
    graph = load("src,dst\n" + "".join(f"{src},{form.format(dst)}\n" for src, dst in ring), table)
    assert (graph.ids().to_pylist(), set(edges_of(graph))) == (list(range(20)), ring)


def test_ids_as_spark_r_and_warehouses_print_them(load):
    graph = load("src,dst\n100000,2.30000013E8\n230000013,1e+05\n0.0,NaN\n", dangling="drop")
    assert (graph.ids().to_pylist(), graph.num_edges) == ([0, 100_000, 230_000_013], 2)
    numeric = pa.array([0, 7]).cast(pa.decimal128(38, 9))
    assert set(edges_of(load({"src": numeric, "dst": [7, 0]}))) == {(0, 7), (7, 0)}
    assert "last digits are lost" in load.refusal("src,dst\n1,1.2345678901234568e+17\n")


@pytest.mark.parametrize("written", [["1.0", "1.1"], ["1.0", "a"], ["1.000", "999"], ["1.23457E+11", "5"]])
def test_ids_that_only_resemble_floats_stay_text(load, written):
    load.write("edges/a.csv", f"src,dst\n{written[0]},{written[0]}\n")
    load.write("edges/b.csv", f"src,dst\n{written[1]},{written[1]}\n")
    assert load(load.folder / "edges").ids().to_pylist() == written


def test_text_that_only_resembles_an_integer_id_dangles(load):
    graph = load("src,dst\n7,8\n007,8\n18446744073709551623,8\nx,8\n", {"id": [7, 8]}, dangling="drop")
    assert (list(edges_of(graph)), graph.report["edges"]["dangling"]) == ([(7, 8)], 3)


@pytest.mark.parametrize("bad", [[1.5], [2.0**53], pa.array([2.0**24], pa.float32()), [True], [[1]], [b"\xff"]])
def test_what_cannot_be_an_id_is_refused(load, bad):
    assert "column 'src'" in load.refusal({"src": bad, "dst": [1]})


@pytest.mark.parametrize("bad", ["", "-1", "inf", "1e39", "heavy"])
def test_bad_weights_are_refused(load, bad):
    assert "edges.data, column 'w'" in load.refusal(f"src,dst,w\n1,2,1\n2,3,{bad}\n", edge={"weight": "w"})


def test_a_graph_may_have_no_edges_if_it_has_nodes(load):
    assert load("src,dst\n", AB).topology().offsets.tolist() == [0, 0, 0]
    assert "no edges" in load.refusal("src,dst\n")


def test_codes_are_exact_and_ordered_up_to_the_last_node():
    src, dst = np.array([[99_999, 0, 2**31 - 1, 2**31 - 2], [99_999, 100_000, 100_000, 2**31 - 2]], np.int32)
    codes = edges.encode(src, dst)
    assert (np.diff(codes) > 1).all()
    assert np.array_equal(edges.decode(codes | 1), (src, dst))


def test_a_hub_is_spread_over_pieces(load, small_chunks):
    random = np.random.default_rng(0)
    src = random.integers(0, 3000, 6000)
    dst = np.where(random.random(6000) < 0.7, 5, random.integers(0, 40, 6000))
    graph = load({"src": src, "dst": dst, "w": np.ones(6000)}, edge={"weight": "w"})
    assert edges_of(graph) == Counter(zip(src.tolist(), dst.tolist(), strict=True))
    largest = max(pa.parquet.read_metadata(path).num_rows for path in graph.folder.glob("edges/*"))
    assert largest <= edges.RUN_EDGES < graph.topology().in_degrees().max()


def test_key_collisions_are_refused_among_nodes_and_dangle_among_edges(load, monkeypatch):
    monkeypatch.setattr(keys, "_hash_text", lambda text: np.array([len(t) for t in text.to_pylist()], np.uint64))
    assert "'a' and 'b' have the same 64-bit hash" in load.refusal("src,dst\na,b\n")
    assert "'z'" in load.refusal("src,dst\nz,bb\na,bb\n", {"id": ["a", "bb"]})


def test_the_index_finds_every_id_and_no_other(tmp_path):
    values = np.unique(np.random.default_rng(0).integers(-(2**63), 2**63, 200_000) >> 20 << 20)
    ids.IdIndex.write(tmp_path, pa.array(values), keys.node_keys(pa.array(values)))
    index = ids.IdIndex.open(tmp_path)
    assert np.array_equal(index.find(pa.array(values)), np.arange(len(values)))
    assert (index.find(pa.array(values + 1)) == -1).all()
