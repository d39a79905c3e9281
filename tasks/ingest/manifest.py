"""What the ingest stage's manifest says: sizes, fingerprints, and the report."""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np

from halograph.storage.graph import EDGE_TYPE, NODE_TYPE, SPLITS
from halograph.storage.pairs import Unit
from halograph.storage.settings.data import EdgeSettings
from halograph.storage.stages import fingerprint
from halograph.tasks.ingest.columns import EdgeColumns, NodeColumns
from halograph.tasks.ingest.edge_hints import edge_hints
from halograph.tasks.ingest.edges import StoredEdges
from halograph.tasks.ingest.features import StoredFeatures
from halograph.tasks.ingest.ids import IdsByIndex, odd_ids
from halograph.tasks.ingest.nodes import Nodes
from halograph.tasks.ingest.pairs.examples import PairExamples
from halograph.tasks.ingest.pairs.store import StoredRows
from halograph.tasks.ingest.readers.tables import Table


def manifest_of(
    nodes: Nodes, stored: StoredRows, features: StoredFeatures, unit: Unit, settings: EdgeSettings
) -> dict[str, Any]:
    examples = stored.examples or nodes
    node_entry = {
        "count": len(nodes.ids),
        "label_kind": examples.label_kind,
        "classes": examples.labels.classes,
        "label_type": examples.labels.type,
        "columns": features.columns,
        "feature_pieces": features.pieces,
    }
    edge_entry: dict[str, Any] = {"from": NODE_TYPE, "to": NODE_TYPE, "weighted": settings.weight is not None}
    edge_entry |= {"count": stored.edges.count, "pieces": stored.edges.pieces}
    if stored.all_edges:
        edge_entry["all"] = {"count": stored.all_edges.count, "pieces": stored.all_edges.pieces}
    if stored.identified:
        edge_entry["identified"] = True
    if stored.features:
        edge_entry["table"] = {"columns": stored.features.columns, "pieces": stored.features.pieces}
        edge_entry["relations"] = stored.relations
    manifest: dict[str, Any] = {"nodes": {NODE_TYPE: node_entry}, "edges": {EDGE_TYPE: edge_entry}}
    if stored.examples:
        manifest["pairs"] = {"unit": unit, "count": len(examples.splits)}
        manifest["pairs"] |= {"undirected": settings.undirected, "two_sided": stored.sides is not None}
    return manifest | {"fingerprints": _fingerprints(nodes, stored, features, manifest.get("pairs"))}


def _fingerprints(
    nodes: Nodes, stored: StoredRows, features: StoredFeatures, pairs: dict[str, Any] | None
) -> dict[str, str]:
    """What only pair tasks and edges' features add counts only there, so that other graphs keep their stages."""
    examples = stored.examples or nodes
    topology = [array_digest(nodes.keys), stored.edges.digest, *([stored.all_edges.digest] if stored.all_edges else [])]
    labels = label_parts(examples)
    if stored.digests:
        labels += [stored.digests, pairs, list(map(str, stored.relations)), examples.report["split_by"]]
    return {
        "topology": fingerprint(topology),
        "features": fingerprint([features.digest, stored.features.digest]) if stored.features else features.digest,
        "labels": fingerprint(labels),
    }


def array_digest(values: Any) -> str:
    return hashlib.sha256(values.data).hexdigest()


def label_parts(examples: Nodes | PairExamples) -> list[Any]:
    """What the fingerprint of the labels starts from."""
    # By their text, so that the integer 7 and the text `7` are one class, as they are one id.
    classes = [str(int(value) if isinstance(value, float) else value) for value in examples.labels.classes]
    return [classes, array_digest(examples.labels.values), array_digest(examples.splits)]


def column_report(
    edges: Table, ends: EdgeColumns, nodes: Table | None, roles: NodeColumns | None
) -> dict[str, dict[str, Any]]:
    """More entries for two sections of the report: which columns were read, and which were not."""
    node_columns = {key: getattr(roles, key, None) for key in ("id", "label", "split", "time")}
    return {
        "edges": table_report(edges, ends.used) | {"columns": asdict(ends)} | edge_hints(edges, ends),
        "nodes": table_report(nodes, roles.used if roles else []) | {"columns": node_columns},
    }


def table_report(table: Table | None, used: list[str]) -> dict[str, Any]:
    unused = set(table.columns).difference(used) if table else set()
    return {"unused_columns": sorted(unused), "title_lines": table.titles[:5] if table else []}


def report_of(nodes: Nodes, stored: StoredRows, features: StoredFeatures) -> dict[str, Any]:
    """Counts and examples. It names no file, as the stage is reused wherever the same content turns up."""
    edges, known = stored.edges, stored.all_edges or stored.edges
    isolated = np.flatnonzero((known.in_degrees == 0) & (known.out_degrees == 0))
    odd = odd_ids(nodes.ids)
    return {
        "nodes": {
            "isolated": len(isolated),
            "isolated_examples": nodes.ids.take(isolated[:5]).to_pylist(),
            "odd_ids": len(odd),
            "odd_id_examples": odd[:5].to_pylist(),
        },
        "edges": dict(edges.report),
        "degrees": degree_report(edges, nodes.ids),
        "features": features.report,
        "labels": label_report(stored.examples or nodes),
        **({"edge_features": stored.features.report} if stored.features else {}),
        **({"pairs": stored.report} if stored.report else {}),
    }


def degree_report(edges: StoredEdges, ids: IdsByIndex) -> dict[str, Any]:
    return {
        side: {
            "min": int(values.min()),
            "median": float(np.median(values)),
            "mean": float(values.mean()),
            "max": int(values.max()),
            "max_at": ids[int(values.argmax())].as_py(),
        }
        for side, values in (("in", edges.in_degrees), ("out", edges.out_degrees))
    }


def label_report(examples: Nodes | PairExamples) -> dict[str, Any]:
    labels = examples.labels
    members = {name: examples.splits == split for name, split in SPLITS.items()}
    return {
        "labelled": int(labels.labelled.sum()),
        "split_sizes": {name: int(chosen.sum()) for name, chosen in members.items()},
        "counts": labels.count(labels.values[labels.labelled]),  # by class, as are the splits' counts
        "splits": {name: labels.count(labels.values[chosen]) for name, chosen in members.items()},
        **({"summary": labels.summary} if labels.summary else {}),
        **examples.report,
    }
