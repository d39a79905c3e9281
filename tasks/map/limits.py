"""Refuse a step at its start, with the estimate, rather than let it die of a full memory or disk much later."""

import shutil
import socket
from pathlib import Path

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest.limits import memory_limit


def require_memory(step: str, graph: StoredGraph, needed: int) -> None:
    """Call this on the worker. `needed` leaves out mapped files, which the system can drop and read again."""
    limit = memory_limit()  # the machine's, or its container's
    if needed > limit:
        raise InputError(
            f"{_describe(step, graph, needed)} of memory on one worker, and {socket.gethostname()} has "
            f"{limit / 1e9:,.1f} GB. Use workers with more memory, or a graph with fewer nodes."
        )


def require_disk(step: str, graph: StoredGraph, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{_describe(step, graph, needed)} of disk, and {free / 1e9:,.1f} GB is free under {folder.parent}. "
            "Free old stages with `halograph gc`, or give a --workspace on a larger disk."
        )


def _describe(step: str, graph: StoredGraph, needed: int) -> str:
    return f"{step} for {graph.num_nodes:,} nodes and {graph.num_edges:,} edges needs about {needed / 1e9:,.1f} GB"
