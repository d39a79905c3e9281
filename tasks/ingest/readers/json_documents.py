"""A file that is one JSON value: a graph, or a table."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.storage.text import decode_text
from halograph.tasks.ingest import limits, names
from halograph.tasks.ingest.readers.arrays import write_tables
from halograph.tasks.ingest.readers.documents import GraphDocument, id_column, read_whole
from halograph.tasks.ingest.readers.files import InputFile
from halograph.tasks.ingest.readers.json_lines import as_column

_INDEX = "__index_level_0__"  # as pandas calls it in Parquet
_MISSHAPEN = (KeyError, TypeError, AttributeError, ValueError, IndexError)


def _load(file: InputFile) -> Any:
    text = decode_text(read_whole(file), file.name)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{file.name} is neither one JSON value nor one object a line: {error}. Export it again."
        ) from None


def unpack_graph(file: InputFile, folder: Path, for_nodes: bool) -> None:
    """networkx's node-link and adjacency forms, the first of which D3 uses too, and Cytoscape's."""
    tree = _load(file)
    try:
        document = _graph(tree)
    except _MISSHAPEN as error:
        lacks = f" It lacks {error}." if isinstance(error, KeyError) else ""
        raise InputError(
            f"{file.name} is JSON, but not a graph as networkx, D3 or Cytoscape write one: `nodes` with an `id` each, "
            f"and `edges` or `links` with `source` and `target`.{lacks} Export it so, or as tables in CSV."
        ) from None
    document.write(folder)


def _graph(tree: dict[str, Any]) -> GraphDocument:
    directed = bool(tree.get("directed", True))
    if "elements" in tree:
        tree = {key: [element["data"] for element in tree["elements"].get(key, [])] for key in ("nodes", "edges")}
    document = GraphDocument([(node.get("id", at), node) for at, node in enumerate(tree["nodes"])])
    if "adjacency" in tree:  # which lists an undirected edge at both its ends
        for (src, _), neighbours in zip(document.nodes, tree["adjacency"], strict=True):
            document.edges += [(src, edge["id"], _without(edge, "id", "key")) for edge in neighbours]
        return document
    for edge in tree["links" if "links" in tree else "edges"]:
        document.add_edge(edge["source"], edge["target"], _without(edge, "source", "target", "key"), directed=directed)
    return document


def _without(row: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in keys}


def rewrite_table(file: InputFile, target: Path) -> Path:
    """A list of rows, or a frame in any of the ways that pandas lays one out, as Parquet."""
    tree = _load(file)
    try:
        table = pa.table(_table(tree, file.name))
    except InputError:
        raise
    except _MISSHAPEN:
        raise InputError(
            f"{file.name} is JSON, but neither a list of rows nor a table of columns. Write one object a line."
        ) from None
    write_tables(target, [table])
    return target


def _table(tree: Any, name: str) -> dict[str, pa.Array]:
    if isinstance(tree, list) and isinstance(tree[0], list):
        return _table({"columns": [names.positional(at) for at in range(len(tree[0]))], "data": tree}, name)
    if isinstance(tree, list):
        keys = dict.fromkeys(key for row in tree for key in row)
        limits.check_memory(name, f"{len(keys):,} columns of {len(tree):,} rows", 16 * len(keys) * len(tree))
        return {key: as_column([row.get(key) for row in tree]) for key in keys}
    if {"schema", "data"} <= tree.keys():
        return _table(tree["data"], name)
    if {"columns", "data"} <= tree.keys():
        index = {_INDEX: id_column(tree["index"])} if "index" in tree else {}
        rows = [dict(zip(map(str, tree["columns"]), row, strict=True)) for row in tree["data"]]
        return index | _table(rows, name)
    if not all(isinstance(values, list | dict) for values in tree.values()):  # JSON Lines of a single row
        return _table([tree], name)
    if all(isinstance(values, list) for values in tree.values()) and not _are_numbers(tree):
        return {key: as_column(values) for key, values in tree.items()}
    inner = dict.fromkeys(key for values in tree.values() for key, _ in values.items())
    if _are_row_names(inner, tree):
        tree = {row: {column: values.get(row) for column, values in tree.items()} for row in inner}
    return {_INDEX: id_column(list(tree))} | _table(list(tree.values()), name)


def _are_numbers(keys: dict[str, Any]) -> bool:
    return all(key.lstrip("-").isdigit() for key in keys)


def _are_row_names(inner: dict[str, Any], outer: dict[str, Any]) -> bool:
    """pandas nests rows in columns, or columns in rows. Rows are those that are numbered, or else the more numerous."""
    return _are_numbers(inner) if _are_numbers(inner) != _are_numbers(outer) else len(inner) >= len(outer)
