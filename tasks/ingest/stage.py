"""The steps of ingestion, in order."""

import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.storage.graph import EDGE_TYPE, NODE_TYPE, NODES_FILE, SPLITS, StoredGraph, write_columns
from halograph.storage.settings.data import AUTO, DataSettings, TargetSettings
from halograph.storage.settings.fields import identifying
from halograph.storage.settings.job import Job
from halograph.storage.stages import Stage, StageStore, fingerprint
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.columns import EdgeColumns, NodeColumns, edge_columns, node_columns
from halograph.tasks.ingest.edge_hints import edge_hints
from halograph.tasks.ingest.edges import StoredEdges, named_ids, store_edges
from halograph.tasks.ingest.embedding import embedded_column, model_identity
from halograph.tasks.ingest.features import StoredFeatures, store_degree_features, store_features
from halograph.tasks.ingest.ids import IdIndex, in_user_type, odd_ids, sort_order
from halograph.tasks.ingest.nodes import Nodes, gather_nodes, scan_nodes
from halograph.tasks.ingest.outdated import READERS_VERSION, is_read_right
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.sources import Sources
from halograph.tasks.ingest.target import TargetRows
from halograph.tasks.ingest.values import is_list, is_text
from halograph.tasks.ingest.whole_columns import date_columns, degree_columns
from halograph.tasks.ingest.work import hiding_secrets, release_memory
from halograph.trainer.objectives import label_kinds

ALGORITHM_VERSION = 3


def ingest_job(job: Job, store: StageStore, pool: Executor) -> Stage:
    return ingest(job.data, store, pool, job.task, job.target)


@hiding_secrets()
def ingest(
    data: DataSettings, store: StageStore, pool: Executor, task: str = Job.task, target: TargetSettings | None = None
) -> Stage:
    """Store the job's graph, or find it stored. The pool's workers must reach the files and the workspace."""
    sources, kinds = Sources.find(data, store, target), label_kinds(task)
    states = sources.states(pool)

    def write(folder: Path) -> dict[str, Any]:
        try:
            entries = _write_graph(sources, kinds, folder, store, pool)
        except InputError:
            sources.check_unchanged(states, store, pool)  # a file that is still being written explains most faults
            raise
        sources.check_unchanged(states, store, pool)
        return entries | {"readers_version": READERS_VERSION}

    nodes = sources.node_settings
    if nodes.text_model:
        nodes = replace(nodes, text_model=model_identity(nodes.text_model))
    inputs = {
        "version": ALGORITHM_VERSION,
        "content": sources.content(states),
        "edges": identifying(data.edges) | {"path": None},
        "nodes": identifying(nodes) | {"path": None},
        "dangling": data.dangling,
    }
    # Only where they are not the defaults, so that the stages of the first release keep their names.
    inputs |= {"labels": kinds} if kinds != label_kinds(Job.task) else {}
    inputs |= {"target": identifying(target) | {"path": None}} if target else {}
    inputs |= {"degrees": True} if data.degrees else {}
    inputs |= {"finds_dates": True} if _finds_dates(sources) else {}
    stage = store.build("ingest", inputs, write, lambda folder: is_read_right(folder, sources))
    StoredGraph.open(stage.folder).topology()  # once here, rather than by every worker that next needs it
    release_memory()
    return stage


def _finds_dates(sources: Sources) -> bool:
    """`features: auto` has always passed over dates, so it takes them only in a job with one of the newer scalings."""
    return sources.data.ranks_numbers and sources.node_settings.features == AUTO


def _write_graph(
    sources: Sources, kinds: Sequence[str], folder: Path, store: StageStore, pool: Executor
) -> dict[str, Any]:
    data, scratch = sources.data, folder / "scratch"
    scratch.mkdir()
    edge_table, node_table = sources.open(scratch, pool)
    ends = edge_columns(edge_table, data.edges)
    roles = node_columns(node_table, sources.node_settings, finds_dates=_finds_dates(sources)) if node_table else None
    _check_size(edge_table, ends, node_table, roles, data, folder)

    targets = None
    if settings := sources.target:
        targets = TargetRows.read(sources.open_target(settings, scratch, pool), settings, kinds, scratch, pool)
    if node_table and roles:
        chunks = scan_nodes(node_table, roles, scratch, pool)
        nodes, order = gather_nodes(node_table, roles, sources.node_settings, chunks, kinds)
    else:
        ids, id_types = named_ids(edge_table, ends, scratch, pool)
        if not len(ids):
            raise InputError(f"{edge_table.name} has no edges, and there is no node table. Export it again.")
        if targets:
            ids, id_types = targets.with_edge_ids(ids), id_types | targets.by_id.id_types
        limits.check_size(edge_table.name, folder, nodes=len(ids))
        nodes = Nodes.unlabelled(ids.take(sort_order(ids)), id_types, kinds)
    IdIndex.write(scratch, nodes.ids, nodes.keys)
    if targets:
        nodes = targets.label(nodes, IdIndex.open(scratch), data.dangling, folder)
    release_memory()

    edges = store_edges(edge_table, ends, data, nodes.ids, scratch, folder, pool)
    if node_table and roles and roles.features:
        whole = date_columns(node_table, roles.dates, chunks, order, scratch)
        if model := sources.node_settings.text_model:
            whole += [embedded_column(name, model, chunks, order, store, pool) for name in roles.embedded]
        whole += degree_columns(edges, scratch) if data.degrees else []
        features = store_features(roles.spilled, chunks, whole, order, nodes, scratch, folder, pool)
    else:
        features = store_degree_features(edges.in_degrees, edges.out_degrees, nodes, folder)
    user_ids = in_user_type(nodes.ids, nodes.id_types)
    write_columns(
        folder / NODES_FILE,
        {"id": user_ids, "key": nodes.keys, "label": nodes.labels.as_column(), "split": nodes.splits},
    )
    shutil.rmtree(scratch)

    report = _report(nodes, edges, features)
    report["edges"] |= _table_report(edge_table, ends.used) | {"columns": asdict(ends)} | edge_hints(edge_table, ends)
    report["nodes"] |= _table_report(node_table, roles.used if roles else [])
    report["nodes"]["columns"] = {key: getattr(roles, key, None) for key in ("id", "label", "split", "time")}
    return _manifest(nodes, edges, features, weighted=ends.weight is not None) | {"report": report}


def _check_size(
    edges: Table, ends: EdgeColumns, nodes: Table | None, roles: NodeColumns | None, data: DataSettings, folder: Path
) -> None:
    count = width = id_bytes = 0
    if nodes and roles:
        sample = nodes.sample([roles.id, *roles.features], rows=100)
        count, ids = nodes.rows, sample[roles.id]
        id_bytes = int(pc.mean(pc.binary_length(ids)).as_py() or 0) if is_text(ids.type) else 0
        for values in (sample[name] for name in roles.features):
            width += (pc.max(pc.list_value_length(values)).as_py() or 1) if is_list(values.type) else 1
    name = edges.name if nodes is None or nodes.name == edges.name else f"{nodes.name} with {edges.name}"
    rows = edges.rows * (2 if data.edges.undirected else 1)
    limits.check_size(name, folder, nodes=count, id_bytes=id_bytes, width=width, edges=rows, weights=bool(ends.weight))


def _manifest(nodes: Nodes, edges: StoredEdges, features: StoredFeatures, *, weighted: bool) -> dict[str, Any]:
    def digest(values: Any) -> str:
        return hashlib.sha256(values.data).hexdigest()

    # By their text, so that the integer 7 and the text `7` are one class, as they are one id.
    classes = [str(int(value) if isinstance(value, float) else value) for value in nodes.labels.classes]
    node_entry = {
        "count": len(nodes.ids),
        "label_kind": nodes.label_kind,
        "classes": nodes.labels.classes,
        "label_type": nodes.labels.type,
        "columns": features.columns,
        "feature_pieces": features.pieces,
    }
    edge_entry = {"count": int(edges.in_degrees.sum()), "weighted": weighted, "pieces": edges.pieces}
    return {
        "nodes": {NODE_TYPE: node_entry},
        "edges": {EDGE_TYPE: {"from": NODE_TYPE, "to": NODE_TYPE, **edge_entry}},
        "fingerprints": {
            "topology": fingerprint([digest(nodes.keys), edges.digest]),
            "features": features.digest,
            "labels": fingerprint([classes, digest(nodes.labels.values), digest(nodes.splits)]),
        },
    }


def _table_report(table: Table | None, used: list[str]) -> dict[str, Any]:
    unused = set(table.columns).difference(used) if table else set()
    return {"unused_columns": sorted(unused), "title_lines": table.titles[:5] if table else []}


def _report(nodes: Nodes, edges: StoredEdges, features: StoredFeatures) -> dict[str, Any]:
    """Counts and examples. It names no file, as the stage is reused wherever the same content turns up."""
    isolated = np.flatnonzero((edges.in_degrees == 0) & (edges.out_degrees == 0))
    odd = odd_ids(nodes.ids)
    degrees = {
        side: {
            "min": int(values.min()),
            "median": float(np.median(values)),
            "mean": float(values.mean()),
            "max": int(values.max()),
            "max_at": nodes.ids[int(values.argmax())].as_py(),
        }
        for side, values in (("in", edges.in_degrees), ("out", edges.out_degrees))
    }
    return {
        "nodes": {
            "isolated": len(isolated),
            "isolated_examples": nodes.ids.take(isolated[:5]).to_pylist(),
            "odd_ids": len(odd),
            "odd_id_examples": odd[:5].to_pylist(),
        },
        "edges": dict(edges.report),
        "degrees": degrees,
        "features": features.report,
        "labels": _label_report(nodes),
    }


def _label_report(nodes: Nodes) -> dict[str, Any]:
    labels = nodes.labels
    members = {name: nodes.splits == split for name, split in SPLITS.items()}
    return {
        "labelled": int(labels.labelled.sum()),
        "split_sizes": {name: int(chosen.sum()) for name, chosen in members.items()},
        "counts": labels.count(labels.values[labels.labelled]),  # by class, as are the splits' counts
        "splits": {name: labels.count(labels.values[chosen]) for name, chosen in members.items()},
        **({"summary": labels.summary} if labels.summary else {}),
        **nodes.report,
    }
