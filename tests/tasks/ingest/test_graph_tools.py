"""What graph tools write gives every edge, or is refused or warned of."""

import io
import json

import networkx as nx
import pytest

from halograph.flows.reports.data_report import report_warnings
from support.ingesting import edges_of, features_of, labels_of

EDGES = {(0, 1): 0.5, (0, 2): 1, (0, 3): 2, (2, 1): 4, (3, 3): 1}
REVERSES = {(dst, src): weight for (src, dst), weight in EDGES.items()}


def example(kind):
    graph = kind()
    graph.add_nodes_from((at, {"score": at / 2, "team": "ab"[at % 2]}) for at in range(5))
    graph.add_edges_from((*pair, {} if weight == 1 else {"weight": weight}) for pair, weight in EDGES.items())
    return graph


def written(write):
    def content(graph):
        stream = io.BytesIO()
        write(graph, stream)
        return stream.getvalue()

    return content


WITH_ATTRIBUTES = {
    "graphml": written(nx.write_graphml),
    "gexf": written(nx.write_gexf),
    "gml": written(nx.write_gml),
    "node-link": lambda graph: json.dumps(nx.node_link_data(graph, edges="edges")),
    "node-link, indented": lambda graph: json.dumps(nx.node_link_data(graph, edges="links"), indent=2),
    "adjacency": lambda graph: json.dumps(nx.adjacency_data(graph)),
    "cytoscape": lambda graph: json.dumps(nx.cytoscape_data(graph)),
}


@pytest.mark.parametrize("form", WITH_ATTRIBUTES)
@pytest.mark.parametrize("kind", [nx.DiGraph, nx.Graph])
def test_a_graph_file_brings_its_nodes_weights_and_direction(load, form, kind):
    content = WITH_ATTRIBUTES[form](example(kind))
    graph = load(content, content, edge={"weight": "weight"}, node={"label": "team", "features": ("score",)})
    assert edges_of(graph) == (EDGES if kind is nx.DiGraph else EDGES | REVERSES)
    assert (labels_of(graph), features_of(graph)[:, 0].tolist()) == (list("ababa"), [0, 0.5, 1, 1.5, 2])


@pytest.mark.parametrize("form", WITH_ATTRIBUTES)
def test_parallel_edges_add_up_a_display_name_is_no_label_and_a_cut_file_is_named(load, form):
    content = WITH_ATTRIBUTES[form](nx.MultiDiGraph([("a", "b", {"weight": 2}), ("a", "b", {"weight": 3})]))
    graph = load(content, edge={"weight": "weight"})
    assert (edges_of(graph), graph.classes) == ({("a", "b"): 5}, ())
    assert "edges.data" in load.refusal(content[: len(content) * 2 // 3])


@pytest.mark.parametrize(
    ("write", "nodes"),
    [(nx.write_adjlist, 5), (nx.write_multiline_adjlist, 5), (nx.write_edgelist, 4), (nx.write_pajek, 5)],
)
@pytest.mark.filterwarnings("ignore:.* attribute .* is not processed")
def test_the_lists_of_networkx(load, write, nodes):
    weighted = write is not nx.write_adjlist
    graph = load(written(write)(example(nx.DiGraph)), edge={"weight": "weight" if weighted else None})
    assert (edges_of(graph), graph.num_nodes) == (EDGES if weighted else dict.fromkeys(EDGES), nodes)


def test_an_adjacency_list_whose_lines_are_all_as_long(load):
    graph = nx.circulant_graph(9, [1, 2]).to_directed()
    assert set(edges_of(load(written(nx.write_adjlist)(graph)))) == set(graph.edges)
    (warning,) = report_warnings(load("\n".join(nx.generate_adjlist(graph))))
    assert "'column_2' seems to hold node ids too" in warning


@pytest.mark.parametrize("write", [nx.write_graph6, nx.write_sparse6])
def test_graph6(load, write):
    assert set(edges_of(load(written(write)(nx.path_graph(3))))) == {(0, 1), (1, 0), (1, 2), (2, 1)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('*Vertices 3\n1 "a b"\n2 "c"\n3 "d"\n*Arcs\n1 2\n*Edges\n2 3\n', {("a b", "c"), ("c", "d"), ("d", "c")}),
        ("% note\n*Vertices 3\n*Arcslist\n1 2 3\n2 3\n", {(1, 2), (1, 3), (2, 3)}),
        ('*Network x\n*Vertices 2\n1 "same"\n2 "same"\n*Matrix\n0 1\n0 0\n', {(1, 2)}),
        ("LEDA.GRAPH\nstring\nint\n-1\n2\n|{a}|\n|{b}|\n1\n1 2 0 |{4}|\n", {("a", "b")}),
        (
            'Creator "x"\ngraph\n[ directed 1 node [ id 7 ] node [ id 8 ]' + " edge [ source 7 target 8 ]" * 2 + "]",
            {(7, 8)},
        ),
        ('{"nodes": [{"name": "a"}, {"name": "b"}], "links": [{"source": 1, "target": 0}]}', {(1, 0)}),
        ("a b {}\nb c {'kind': 'x, y', 'weight': np.float64(2.0)}\n", {("a", "b"), ("b", "c")}),
        ("ORCID,coauthor\n1,2\n", {(1, 2)}),
    ],
)
def test_the_files_of_other_tools(load, text, expected):
    assert set(edges_of(load(text))) == expected


def graphml(body, prologue=""):
    return f'{prologue}<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{body}</graphml>'


NODES = '<node id="a"/><node id="b"/>'
EDGE = '<edge source="a" target="b"/>'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (graphml(f"<graph>{NODES}{EDGE}</graph>" * 2), "2 edges, of which only 1 can be read"),
        (graphml(f'<graph><node id="c"><graph>{NODES}{EDGE}</graph></node></graph>'), "nests graphs"),
        (graphml(f"<graph>{NODES}<hyperedge/></graph>"), "hyperedges"),
        (graphml("", '<?xml version="1.0"?><!DOCTYPE x [<!ENTITY a "b">]>'), "XML entities"),
        ('{"nodes": [{"id": "a"}, {"id": "b"}], "links": [{"source": 0, "target": 1}]}', "not among the nodes"),
        ('{"nodes": [{"id": 1}], "edges": [{"from": 1, "to": 1}]}', "It lacks 'source'"),
        ("*Vertices 2\n*Arcs\n1 3\n", "line 3"),
        ("*Vertices 99999999999\n", "99,999,999,999 nodes"),
        ("digraph G {\n a -> b;\n}\n", "DOT"),
        ("nodedef>name VARCHAR\na\nedgedef>node1,node2\na,a\n", "GDF"),
        ("DL N=2\nformat = edgelist1\ndata:\n1 2\n", "UCINET"),
        ("c note\np edge 2 1\ne 1 2\n", "DIMACS"),
        ("1 ann\n2 bo\n#\n1 2\n", "Trivial Graph Format"),
        ("# a\nb 0.5\nc 1.0\n# b\nc 2.0\n# c\na 1.5\n", "LGL"),
        ('{"id":1,"label":"person","outE":{"knows":[{"inV":2}]}}\n', "GraphSON"),
        ("0 1 0 0 1\n" * 5, "adjacency matrix"),
    ],
    ids=lambda value: value[:20],
)
def test_what_would_lose_edges_is_named(load, text, expected):
    message = load.refusal(text)
    assert "edges.data" in message and expected in message


def test_undirected_edges_of_gephi_are_not_used_one_way_unremarked(load):
    text = "Source,Target,Type\n1,2,Undirected\n"
    (warning,) = report_warnings(load(text))
    assert "Set data.edges.undirected to true" in warning
    assert not report_warnings(load(text, edge={"undirected": True}))
    assert not report_warnings(load(text.replace("Undirected", "Directed")))


def test_ratings_are_not_taken_for_ids_but_the_objects_of_triples_are(load):
    assert not report_warnings(load("".join(f"{at} {at + 1} {at % 5}\n" for at in range(40))))
    (warning,) = report_warnings(load("".join(f"n{at} pp n{at + 1}\n" for at in range(40))))
    assert "set data.edges.dst" in warning
