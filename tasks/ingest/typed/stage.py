"""The steps of ingesting a typed graph, in order."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import EDGE_ROWS_FILE
from halograph.storage.graph import ALL_EDGES, EDGE_TYPE, NODE_TYPE, PAIRS_FILE, TEST, TRAIN, write_columns
from halograph.storage.pairs import EDGES, LINKS, NODES
from halograph.storage.schema import ALWAYS, EdgeType, Moments, NodeType, Schema, Times
from halograph.storage.settings.graph_types import naming
from halograph.storage.stages import fingerprint
from halograph.tasks.ingest.edges import StoredEdges
from halograph.tasks.ingest.features import StoredFeatures
from halograph.tasks.ingest.manifest import array_digest, degree_report, label_parts, label_report
from halograph.tasks.ingest.nodes import Nodes
from halograph.tasks.ingest.pairs.examples import PairExamples
from halograph.tasks.ingest.pairs.keys import made_distinct, row_hashes
from halograph.tasks.ingest.pairs.store import write_examples
from halograph.tasks.ingest.typed import node_examples, report
from halograph.tasks.ingest.typed.edges import TypeEdges, read_edge_types, with_features
from halograph.tasks.ingest.typed.job_keys import DATE_KEYS
from halograph.tasks.ingest.typed.messages import MessageWriter, first_rows, message_types
from halograph.tasks.ingest.typed.moments import Clock, node_moments
from halograph.tasks.ingest.typed.node_rows import NodeWriter, splits_in_time
from halograph.tasks.ingest.typed.nodes import Numbering, read_nodes
from halograph.tasks.ingest.typed.pair_examples import PairReader, PairTask, pairs_are_timed
from halograph.tasks.ingest.typed.references import follow_references
from halograph.tasks.ingest.typed.splits import as_of
from halograph.tasks.ingest.typed.tables import Request, Tables
from halograph.tasks.ingest.work import release_memory


@dataclass(frozen=True)
class _Graph:
    """All that has been read, but the features."""

    numbering: Numbering
    moments: dict[str, Moments]  # of the node types that have times
    edges: dict[str, TypeEdges]
    clock: Clock


@dataclass(frozen=True)
class _Learned:
    examples: Nodes | PairExamples  # those are the target type's nodes
    task: PairTask | None = None  # on edges and links
    times: Times | None = None
    last_training: float | None = None  # where examples have times


def write_typed_graph(request: Request) -> dict[str, Any]:
    """Write the stage's files, and return its manifest."""
    request.scratch.mkdir()
    tables, clock = Tables.open(request), Clock()
    numbering = read_nodes(request, tables)
    referred = follow_references(numbering, request.sources.data.dangling)
    moments = node_moments(numbering, referred, clock)
    graph = _Graph(numbering, moments, read_edge_types(request, tables, numbering, referred, clock), clock)
    del referred
    with naming(request.learned_key):
        learned = _read_examples(request, tables, graph)
    task, digests = learned.task, dict(learned.task.digests) if learned.task else {}
    if isinstance(learned.examples, PairExamples):
        digests[PAIRS_FILE] = write_examples(request.folder / PAIRS_FILE, learned.examples)

    of_task = task.learned if task else None
    nodes = NodeWriter(request, numbering, moments, learned.examples, of_task, learned.last_training).write()
    edge_types = graph.edges | ({of_task.name: of_task} if of_task else {})
    graph = replace(graph, edges={x: _store_rows(request, each, numbering, learned) for x, each in edge_types.items()})
    edges, all_edges = _store_messages(request, graph, learned)
    shutil.rmtree(request.scratch)

    schema = _schema(request, graph, [each for each, _ in nodes], learned.times)
    features = [each for _, each in nodes]
    manifest = _sizes(request, graph, learned, edges, all_edges) | {"schema": schema.to_json()}
    manifest["fingerprints"] = _fingerprints(manifest, graph, learned, features, [edges, all_edges], digests)
    return manifest | {"report": _report(request, graph, learned, features, edges, all_edges or edges)}


def _read_examples(request: Request, tables: Tables, graph: _Graph) -> _Learned:
    numbering, clock, task, first_published = graph.numbering, graph.clock, None, 0
    if request.unit == NODES:
        nodes, own = numbering.types[request.learned], graph.moments.get(request.learned)
        timed = node_examples.are_timed(request, tables.target, own, nodes.nodes)
        _check_suits_time(request, graph, timed=timed)
        if not timed:
            return _Learned(node_examples.untimed_examples(request, tables.target, nodes))
        examples, first_published = node_examples.timed_examples(request, tables.target, numbering, own, clock)
    else:
        timed = pairs_are_timed(request, tables, graph.edges[request.learned])
        _check_suits_time(request, graph, timed=timed)
        task = PairReader(request, tables, numbering, clock if timed else None).read(graph.edges)
        examples = task.examples
    if not timed or examples.moments is None:
        return _Learned(examples, task)
    now, training = as_of(request, clock), examples.splits == TRAIN
    last = float(examples.moments.max(where=training, initial=ALWAYS)) if training.any() else now
    span = last - clock.earliest if last > clock.earliest else 1.0
    return _Learned(examples, task, Times(clock.are_dates, span, now, first_published), last)


def _check_suits_time(request: Request, graph: _Graph, *, timed: bool) -> None:
    weighted = [each for each in graph.edges.values() if each.weights is not None]
    if timed and weighted:
        raise InputError(
            f"{weighted[0].key}.weight is set, but where examples have times, edges take no weights. Name that column "
            f"in {weighted[0].key}.features instead."
        )
    asking = ["predict.as_of"] * (request.as_of is not None)
    asking += [f"target.{key}" for key in DATE_KEYS if getattr(request.sources.target, key, None) is not None]
    if asking and not timed:
        key = "target" if request.own_table else request.learned_key
        raise InputError(f"{asking[0]} is set, but the examples have no times. Set {key}.time, or leave it out.")


def _store_rows(request: Request, edges: TypeEdges, numbering: Numbering, learned: _Learned) -> TypeEdges:
    """Its features, and the keys that put its parallel edges in order."""
    edges = with_features(request, edges)
    if edges.rows is None or edges.merges or (edges.table is None and edges.weights is None):
        return replace(edges, row_keys=None)
    are_examples = edges.row_keys is not None
    splits = np.full(len(edges.rows), TRAIN, np.int8)
    if learned.last_training is not None:
        splits = splits if edges.moments is None else splits_in_time(edges.moments, learned.last_training)
        splits[are_examples and learned.examples.splits == TRAIN] = TRAIN
    elif are_examples:
        splits = learned.examples.splits
    elif learned.task and edges.name in learned.task.in_training:
        splits[~learned.task.in_training[edges.name]] = TEST
    if not are_examples:
        edges = replace(edges, row_keys=made_distinct(row_hashes(edges.rows, numbering.keys, edges.table), splits))
    if edges.table:
        write_columns(edges.table.folder / EDGE_ROWS_FILE, {"key": edges.row_keys, "split": splits})
    return edges


def _store_messages(request: Request, graph: _Graph, learned: _Learned) -> tuple[StoredEdges, StoredEdges | None]:
    """The edges that training may see, and all of them if there are more."""
    release_memory()
    message_types(list(graph.edges.values()))  # refuses too many
    writer = MessageWriter(graph.numbering, list(graph.edges.values()), graph.moments if learned.times else None)
    in_training, known = (learned.task.in_training, learned.task.known) if learned.task else ({}, {})
    edges = writer.write(in_training, request.new_scratch(), request.folder)
    if all((rows == known.get(name, True)).all() for name, rows in in_training.items()):
        return edges, None
    return edges, writer.write(known, request.new_scratch(), request.folder / ALL_EDGES)


def _schema(request: Request, graph: _Graph, nodes: list[NodeType], times: Times | None) -> Schema:
    edges, place = list(graph.edges.values()), graph.numbering.place
    edge_types = tuple(
        EdgeType(
            name=each.name,
            src_type=place(each.src.name),
            dst_type=place(each.dst.name),
            count=len(each.pairs),
            is_reference=each.rows is None,
            has_times=each.moments is not None,
            table=each.table,
            first_row=first_row,
        )
        for each, first_row in zip(edges, first_rows(edges), strict=True)
    )
    target = place(request.learned) if request.unit == NODES else graph.edges[request.learned].number
    return Schema(tuple(nodes), edge_types, message_types(edges), target, times)


def _sizes(
    request: Request, graph: _Graph, learned: _Learned, edges: StoredEdges, all_edges: StoredEdges | None
) -> dict[str, Any]:
    """The entries that a plain graph's manifest has too."""
    examples, of_task = learned.examples, learned.task.learned if learned.task else None
    node_entry = {"count": len(graph.numbering), "columns": [], "feature_pieces": []}
    node_entry |= {"label_kind": examples.label_kind, "classes": examples.labels.classes}
    node_entry |= {"label_type": examples.labels.type}
    edge_entry: dict[str, Any] = {"from": NODE_TYPE, "to": NODE_TYPE, "count": edges.count, "pieces": edges.pieces}
    edge_entry["weighted"] = any(each.weights is not None for each in graph.edges.values())
    edge_entry["identified"] = any(each.table for each in graph.edges.values())
    edge_entry["relations"] = of_task.relations if of_task else ()
    edge_entry |= {"all": {"count": all_edges.count, "pieces": all_edges.pieces}} if all_edges else {}
    manifest: dict[str, Any] = {"nodes": {NODE_TYPE: node_entry}, "edges": {EDGE_TYPE: edge_entry}}
    if isinstance(examples, PairExamples):
        two_sided = request.unit == LINKS and of_task is not None and of_task.src is not of_task.dst
        manifest["pairs"] = {"unit": request.unit, "count": len(examples.splits), "two_sided": two_sided}
        manifest["pairs"]["undirected"] = of_task is not None and of_task.undirected
    return manifest


def _fingerprints(
    manifest: dict[str, Any],
    graph: _Graph,
    learned: _Learned,
    features: list[StoredFeatures | None],
    stored: list[StoredEdges | None],
    digests: dict[str, str],
) -> dict[str, str]:
    """Messages' moments are part of the topology, nodes' of the features, and examples' of the labels."""
    schema, types = manifest["schema"], graph.numbering.types
    sizes = {name: len(each) for name, each in types.items()}
    ends = [(each.name, each.src.name, each.dst.name, each.moments is not None) for each in graph.edges.values()]
    topology = [sizes, ends, schema["messages"], array_digest(graph.numbering.keys), [x and x.digest for x in stored]]
    of_rows = [each and each.digest for each in (*features, *(edges.features for edges in graph.edges.values()))]
    moments = {name: array_digest(graph.moments[name]) for name in types if name in graph.moments}
    labels = [*label_parts(learned.examples), digests, manifest.get("pairs"), learned.examples.report["split_by"]]
    return {
        "topology": fingerprint(topology),
        "features": fingerprint([list(types), of_rows, moments]),
        "labels": fingerprint([*labels, schema["target"], schema["times"]]),
    }


def _report(
    request: Request,
    graph: _Graph,
    learned: _Learned,
    features: list[StoredFeatures | None],
    edges: StoredEdges,
    known: StoredEdges,
) -> dict[str, Any]:
    node_types = {
        name: report.node_type_report(nodes, stored, graph.moments, known, graph.clock)
        for (name, nodes), stored in zip(graph.numbering.types.items(), features, strict=True)
    }
    edge_types = {name: report.edge_type_report(each, graph.clock) for name, each in graph.edges.items()}
    main_edges = next(iter(graph.edges.values())) if request.unit == NODES else graph.edges[request.learned]
    main_nodes = request.learned if request.unit == NODES else main_edges.src.name
    of_edges = request.unit == EDGES and main_edges.features
    return {
        "nodes": report.node_totals(node_types, main_nodes),
        "edges": report.edge_totals(edge_types, main_edges, known),
        "degrees": degree_report(edges, graph.numbering),
        "features": node_types[main_nodes]["features"],
        "labels": label_report(learned.examples),
        **({"edge_features": edge_types[main_edges.name]["features"]} if of_edges else {}),
        **({"pairs": learned.task.report} if learned.task and learned.task.report else {}),
        "node_types": node_types,
        "edge_types": edge_types,
    }
