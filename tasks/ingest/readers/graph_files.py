"""The files of graph tools, read by networkx and rewritten as an edge table and a node table."""

import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from halograph.storage.errors import InputError
from halograph.storage.text import decode_text
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.readers.documents import GraphDocument, read_whole
from halograph.tasks.ingest.readers.files import InputFile

_MEMORY_PER_NODE = 1000


def unpack(kind: str, file: InputFile, folder: Path, for_nodes: bool) -> None:
    import networkx

    title, read = READERS[kind]
    content = read_whole(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = read(networkx, content, file.name)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the parsers fail on bad input with errors of every kind
        reason = str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise InputError(
            f"{file.name} is {title}, but cannot be read: {reason}. Export it again, or as tables in CSV."
        ) from None
    node_default, edge_default = (_defaults(graph, key) for key in ("node_default", "edge_default"))
    document = GraphDocument([(node, node_default | attributes) for node, attributes in graph.nodes(data=True)])
    for src, dst, attributes in graph.edges(data=True):
        document.add_edge(src, dst, edge_default | attributes, directed=graph.is_directed())
    document.write(folder)


def _defaults(graph: Any, key: str) -> dict[str, Any]:
    given = graph.graph.get(key)
    return given if isinstance(given, dict) else {}


def _graphml(networkx: Any, content: bytes, name: str) -> Any:
    content = _checked_xml(content, name)
    return _with_every_element(networkx.read_graphml(io.BytesIO(content), force_multigraph=True), content, name)


def _gexf(networkx: Any, content: bytes, name: str) -> Any:
    content = _checked_xml(content, name)
    return _with_every_element(networkx.read_gexf(io.BytesIO(content)), content, name)


def _checked_xml(content: bytes, name: str) -> bytes:
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise InputError(f"{name} declares XML entities, which can expand without bound. Export it without them.")
    return content.lstrip(b" \t\r\n") if b"\0" not in content[:100] else content


def _with_every_element(graph: Any, content: bytes, name: str) -> Any:
    """networkx passes over nested graphs, all graphs but the first, and edges whose id repeats."""
    tags = [element.tag.rpartition("}")[2] for _, element in ElementTree.iterparse(io.BytesIO(content))]
    for tag, read in (("edge", graph.number_of_edges()), ("node", graph.number_of_nodes())):
        if read < tags.count(tag):
            raise InputError(
                f"{name} has {tags.count(tag):,} {tag}s, of which only {read:,} can be read: it nests graphs, holds "
                "several, or repeats ids. Export one flat graph."
            )
    return graph


def _gml(networkx: Any, content: bytes, name: str) -> Any:
    """Nodes go by their labels, as in networkx, unless some lack one or share it."""
    text = decode_text(content, name)
    if not re.search(r"\bmultigraph\s+1", text):  # other tools repeat edges without saying so
        text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", re.sub(r"\bmultigraph\s+0", "", text), count=1)
    graph = networkx.parse_gml(text, label=None)
    labels = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    return networkx.relabel_nodes(graph, labels) if len(set(labels.values())) == len(graph) else graph


def _leda(networkx: Any, content: bytes, name: str) -> Any:
    text = decode_text(content, name)
    graph, listed = networkx.parse_leda(text), len(re.findall(r"(?m)^\d+ \d+ \d+ \|", text))
    if graph.number_of_edges() * (1 if graph.is_directed() else 2) < listed:
        raise InputError(f"{name} is a LEDA graph that repeats edges or node labels. Export it as GraphML.")
    return graph


def _graph6(networkx: Any, content: bytes, name: str) -> Any:
    header, _, rest = content.strip().partition(b"<<")
    if len(rest.split()) != 1:
        raise InputError(f"{name} holds {len(rest.split()):,} graphs, and Halograph trains on one.")
    count, _ = networkx.readwrite.graph6.data_to_n([byte - 63 for byte in rest.lstrip(b":")[:8]])
    limits.check_memory(name, f"{count:,} nodes", _MEMORY_PER_NODE * count)
    return networkx.from_sparse6_bytes(rest) if b"sparse" in header else networkx.from_graph6_bytes(rest)


def _adjacency_list(networkx: Any, content: bytes, name: str) -> Any:
    """The file does not say whether edges have a direction, so they are taken as listed."""
    lines = [line for line in decode_text(content, name).strip().split("\n")[3:] if line.strip()]
    first = "".join(lines[:100])
    delimiter = next((mark for mark in "\t;|," if mark in first.partition("{")[0]), None)
    parse = networkx.parse_multiline_adjlist if "{" in "".join(lines) else networkx.parse_adjlist
    return parse(iter(lines), comments="\0", delimiter=delimiter, create_using=networkx.MultiDiGraph)


READERS: dict[str, tuple[str, Callable[[Any, bytes, str], Any]]] = {
    "graphml": ("GraphML", _graphml),
    "gexf": ("GEXF", _gexf),
    "gml": ("GML", _gml),
    "leda": ("a LEDA graph", _leda),
    "graph6": ("in graph6 or sparse6", _graph6),
    "adjacency list": ("an adjacency list of networkx", _adjacency_list),
}
