"""Labels in a table of their own. It is read as a node table without features, and then joined to the nodes by id."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import EXAMPLES_FILE, NO_SPLIT
from halograph.storage.settings.data import TargetSettings
from halograph.tasks.ingest.columns import NodeColumns, target_columns
from halograph.tasks.ingest.ids import IdIndex, distinct_ids, read_arrow
from halograph.tasks.ingest.names import listing
from halograph.tasks.ingest.nodes import Chunk, Nodes, gather_nodes, scan_nodes
from halograph.tasks.ingest.readers.tables import Table


@dataclass(frozen=True)
class TargetRows:
    name: str
    columns: NodeColumns
    by_id: Nodes
    order: NDArray[np.int64]  # for each entry of `by_id`, its row in the table
    times: pa.ChunkedArray | None  # as written, in the table's order

    @classmethod
    def read(
        cls, table: Table, settings: TargetSettings, label_kinds: Sequence[str], scratch: Path, pool: Executor
    ) -> Self:
        columns = target_columns(table, settings)
        chunks = scan_nodes(table, columns, scratch, pool)
        times = times_as_written(table, columns.time, chunks) if columns.time else None
        return cls(table.name, columns, *gather_nodes(table, columns, settings, chunks, label_kinds), times)

    def label(self, nodes: Nodes, index: IdIndex, dangling: str, folder: Path, start: int = 0) -> Nodes:
        """The nodes with these rows' labels and splits. It also stores which node each row is about, from `start`."""
        rows, node_of = self.by_id, index.find(self.by_id.ids)
        known = node_of >= 0
        unknown = rows.ids.filter(pa.array(~known))
        if len(unknown) and (dangling == "error" or not known.any()):
            advice = "Add those nodes, or set data.dangling to drop." if known.any() else "Check target.id."
            raise InputError(
                f"{len(unknown):,} of the {len(known):,} rows of {self.name} name a node that the node table lacks, "
                f"such as {listing(unknown[:5].to_pylist())}. {advice}"
            )
        node_by_row = np.empty_like(node_of)
        node_by_row[self.order] = node_of
        examples = pa.table({"node": node_by_row + start} | ({} if self.times is None else {"time": self.times}))
        pq.write_table(examples.filter(pa.array(node_by_row >= 0)), folder / EXAMPLES_FILE)

        entry_of = np.full(len(nodes.ids), -1)
        entry_of[node_of[known]] = np.flatnonzero(known)
        splits = np.where(entry_of >= 0, rows.splits[entry_of], NO_SPLIT).astype(np.int8)
        own_table = {"rows": len(known), "dangling": len(unknown), "dangling_examples": unknown[:5].to_pylist()}
        own_table["columns"] = {key: getattr(self.columns, key) for key in ("id", "label", "split", "time")}
        report = {**rows.report, "own_table": own_table}
        return replace(nodes, label_kind=rows.label_kind, labels=rows.labels.at(entry_of), splits=splits, report=report)


def times_as_written(table: Table, column: str, chunks: Sequence[Chunk]) -> pa.ChunkedArray:
    written = [pa.table({"time": read_arrow(chunk.path.with_suffix(".arrow"))["written_time"]}) for chunk in chunks]
    try:
        return pa.concat_tables(written, promote_options="permissive")["time"]
    except pa.ArrowException as error:
        problem = f"The files of {table.name} disagree on the type of {column!r} ({error})."
        raise InputError(f"{problem} Export them alike.") from None


def with_target_ids(edge_ids: pa.Array, target_ids: pa.Array, name: str, keys: str) -> pa.Array:
    """All nodes, where there is no node table: one that the target table names need not have an edge."""
    joined = distinct_ids([edge_ids, target_ids])
    if len(target_ids) and len(joined) == len(edge_ids) + len(target_ids):
        raise InputError(
            f"No id in {name} is in any edge: it has {target_ids[0].as_py()!r}, for example, and the "
            f"edges have {edge_ids[0].as_py()!r}. Check {keys}."
        )
    return joined
