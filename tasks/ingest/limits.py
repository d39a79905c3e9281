"""What ingestion can take, checked before the work starts."""

import os
import shutil
from pathlib import Path

from halograph.storage.errors import InputError
from halograph.storage.transform import MAX_WIDTH

MAX_NODES = 2**31 - 1  # node indices are 32-bit; edge offsets are 64-bit and set no limit
MAX_LINE_BYTES = 16 << 20
MAX_DOCUMENT_BYTES = 256 << 20  # of a file that is parsed in one piece, once unpacked
MAX_CATEGORIES = 1000  # that are listed by name; a column with more is stored as hashes
MAX_TERMS = 512  # of one text, or one list of tags
MAX_CLASSES = 10_000
MAX_RELATIONS = 10_000

# The flow's process holds ids, keys, labels, degrees and the lookup table, and twice the text of any text ids.
_MEMORY_PER_NODE = 100
_MEMORY_PER_ROW = 150  # of a table that is read by rows, while they are sorted as messages
_DISK_PER_NODE = 80
_DISK_PER_EDGE = 16  # sorted runs and the merged Parquet, side by side; weights add half as much again
_DISK_PER_ROW = 140  # of a table that is read by rows: up to four edges and an example, as Parquet and as arrays
_DISK_PER_VALUE = 8  # two float32 copies of the features at any one time


def check_size(
    name: str, folder: Path, *, nodes: int = 0, id_bytes: int = 0, width: int = 0, edges: int = 0, weights: bool = False
) -> None:
    """Refuse a graph that cannot be ingested here. `id_bytes` is the mean length of a text id."""
    if nodes > MAX_NODES:
        raise InputError(f"{name} has about {nodes:,} nodes, and the limit is {MAX_NODES:,}. Train on a subgraph.")
    check_width(name, width)
    check_memory(name, f"about {nodes:,} nodes", nodes * (_MEMORY_PER_NODE + 2 * id_bytes))
    disk = nodes * (_DISK_PER_NODE + 2 * id_bytes + width * _DISK_PER_VALUE)
    disk += int(edges * _DISK_PER_EDGE * (1.5 if weights else 1))
    _check_disk(f"{name} (about {nodes:,} nodes, {width:,} features, {edges:,} edges)", folder, disk)


def check_rows(name: str, folder: Path, rows: int, width: int) -> None:
    """Refuse a table of pairs that cannot be read row by row here. `width` is that of a row's features."""
    check_memory(name, f"about {rows:,} rows", rows * _MEMORY_PER_ROW)
    _check_disk(f"{name} (about {rows:,} rows)", folder, rows * (_DISK_PER_ROW + width * _DISK_PER_VALUE))


def _check_disk(what: str, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"Ingesting {what} needs about {needed / 1e9:,.1f} GB in the workspace, which has "
            f"{free / 1e9:,.1f} GB free. Run `halograph gc`, or choose another --workspace."
        )


def check_width(name: str, width: int) -> None:
    if width > MAX_WIDTH:
        raise InputError(
            f"{name} has {width:,} feature values a node, and the limit is {MAX_WIDTH:,}. "
            "Name fewer columns in data.nodes.features."
        )


def check_memory(name: str, what: str, needed: int) -> None:
    limit = memory_limit()
    if needed > limit:
        raise InputError(
            f"{name} has {what}, for which one process needs about {needed / 1e9:,.1f} GB of memory, and this "
            f"machine has {limit / 1e9:,.1f} GB. Use a larger machine, or a smaller graph."
        )


def memory_limit() -> int:
    """The machine's memory, or its container's share."""
    try:
        from distributed.system import MEMORY_LIMIT
    except ImportError:  # `make gpu-check` runs the stages on machines that have no Dask
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(MEMORY_LIMIT)
