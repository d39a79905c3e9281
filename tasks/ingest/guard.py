"""The guard against an export that silently lost rows."""

from collections.abc import Mapping

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings


def row_counts(graph: StoredGraph) -> dict[str, int]:
    """Edges count as the files gave them, so that changing `undirected` is no fall."""
    report = graph.report
    counts = {"nodes": graph.num_nodes, "edges": _kept(report["edges"]), "labelled": report["labels"]["labelled"]}
    if len(report.get("node_types", ())) + len(report.get("edge_types", ())) > 2:  # a total hides a small table's loss
        counts |= {f"the rows of {name}": found["count"] for name, found in report["node_types"].items()}
        counts |= {f"the edges of {name}": _kept(found) for name, found in report["edge_types"].items()}
    return counts


def _kept(edges: Mapping[str, int]) -> int:
    return edges["rows"] - edges["dangling"] - edges["without_id"] - edges["repeats"]


def check_shrinkage(graph: StoredGraph, last_good: Mapping[str, int] | None, data: DataSettings) -> None:
    """Stop if a count fell by more than `data.max_shrink` since the run that gave `last_good`."""
    if data.max_shrink is None or last_good is None:
        return
    nouns = {"labelled": f"labelled {graph.unit}"}
    falls = [
        f"{nouns.get(key, key)} fell from {last_good[key]:,} to {count:,} ({1 - count / last_good[key]:.0%})"
        for key, count in row_counts(graph).items()
        if last_good.get(key) and (last_good[key] - count) / last_good[key] > data.max_shrink
    ]
    if falls:
        raise InputError(
            f"Since the last good run, {' and '.join(falls)}, which is more than data.max_shrink "
            f"({data.max_shrink:g}). Check the export. If the fall is real, run once with --set data.max_shrink=null."
        )
