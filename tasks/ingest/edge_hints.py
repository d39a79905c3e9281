"""Signs that a table holds more edges than its two end columns show."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from halograph.tasks.ingest import names
from halograph.tasks.ingest.values import is_text

DIRECTION_COLUMNS = ("type", "directed")


@dataclass(frozen=True)
class Direction:
    column: str
    undirected: bool  # some edges at least


def declared_direction(sample: Mapping[str, pa.Array]) -> Direction | None:
    """Gephi writes `Directed` or `Undirected` under `Type`, and Cytoscape true or false under `directed`."""
    for name, values in sample.items():
        if names.plain(name) in DIRECTION_COLUMNS and (is_text(values.type) or pa.types.is_boolean(values.type)):
            said = {str(value).casefold() for value in values.drop_null().unique()[:5].to_pylist()} - {""}
            one_way, both_ways = ("directed", "undirected") if names.plain(name) == "type" else ("true", "false")
            if said and said <= {one_way, both_ways}:
                return Direction(name, both_ways in said)
    return None
