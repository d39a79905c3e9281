"""The guard against an export that silently lost rows."""

from collections.abc import Mapping

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings

_NOUNS = {"nodes": "nodes", "edges": "edges", "labelled": "labelled {}"}


def row_counts(graph: StoredGraph) -> dict[str, int]:
    """Edges count as the files gave them, so that changing `undirected` is no fall."""
    counted = graph.report["edges"]
    edges = counted["rows"] - counted["dangling"] - counted["without_id"] - counted["repeats"]
    return {"nodes": graph.num_nodes, "edges": edges, "labelled": graph.report["labels"]["labelled"]}


def check_shrinkage(graph: StoredGraph, last_good: Mapping[str, int] | None, data: DataSettings) -> None:
    """Stop if a count fell by more than `data.max_shrink` since the run that gave `last_good`."""
    if data.max_shrink is None or last_good is None:
        return
    falls = [
        f"{_NOUNS[key].format(graph.unit)} fell from {last_good[key]:,} to {count:,} ({1 - count / last_good[key]:.0%})"
        for key, count in row_counts(graph).items()
        if last_good.get(key) and (last_good[key] - count) / last_good[key] > data.max_shrink
    ]
    if falls:
        raise InputError(
            f"Since the last good run, {' and '.join(falls)}, which is more than data.max_shrink "
            f"({data.max_shrink:g}). Check the export. If the fall is real, run once with --set data.max_shrink=null."
        )
