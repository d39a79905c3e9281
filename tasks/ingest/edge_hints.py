"""Signs that a table holds more edges than its two end columns show."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import EdgeColumns
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.values import is_text

DIRECTION_COLUMNS = ("type", "directed")


@dataclass(frozen=True)
class Direction:
    column: str
    undirected: bool  # some edges at least


def edge_hints(table: Table, ends: EdgeColumns) -> dict[str, str]:
    """Entries for the report, each naming a column that the job does not use. They go by the first rows."""
    unused = [name for name in table.columns if name not in ends.used and table.columns.count(name) == 1]
    if table.named:
        declaring = [name for name in unused if names.plain(name) in DIRECTION_COLUMNS]
        declared = declared_direction(table.sample(declaring)) if declaring else None
        return {"undirected_by": declared.column} if declared and declared.undirected else {}
    if not unused:
        return {}
    sample = table.sample([ends.src, ends.dst, unused[0]])
    src, dst, other = (values.filter(pc.not_equal(values.cast(pa.string()), "")).unique() for values in sample.values())
    ids = pa.concat_arrays([src.cast(pa.string()), dst.cast(pa.string())])
    shared = pc.sum(pc.is_in(other.cast(pa.string()), ids)).as_py() or 0
    # Weights and ratings match small ids by chance, but have far fewer values than an end.
    return {"more_ids_in": unused[0]} if shared >= max(len(src) / 2, len(dst) / 2, len(other) / 2, 4) else {}


def declared_direction(sample: Mapping[str, pa.Array]) -> Direction | None:
    """Gephi writes `Directed` or `Undirected` under `Type`, and Cytoscape true or false under `directed`."""
    for name, values in sample.items():
        if names.plain(name) in DIRECTION_COLUMNS and (is_text(values.type) or pa.types.is_boolean(values.type)):
            said = {str(value).casefold() for value in values.drop_null().unique()[:5].to_pylist()} - {""}
            one_way, both_ways = ("directed", "undirected") if names.plain(name) == "type" else ("true", "false")
            if said and said <= {one_way, both_ways}:
                return Direction(name, both_ways in said)
    return None
