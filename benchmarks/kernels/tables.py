"""The graphs that lie in $HALOGRAPH_DATA/tables as tables, each read as one untyped, undirected graph.

Those with fewer than `LARGE_EDGES` edges in both directions together are left out.
"""

from collections import defaultdict

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

_RACE, _DRIVER, _TEAM = ("raceId", "race"), ("driverId", "driver"), ("constructorId", "constructor")
_FOREIGN_KEYS = {
    "constructor_results": (_RACE, _TEAM),
    "constructor_standings": (_RACE, _TEAM),
    "driver_standings": (_RACE, _DRIVER),
    "pit_stops": (_RACE, _DRIVER),
    "qualifying": (_RACE, _DRIVER, _TEAM),
    "results": (_RACE, _DRIVER, _TEAM, ("statusId", "status")),
    "sprint_results": (_RACE, _DRIVER, _TEAM, ("statusId", "status")),
}

# For each graph its files of edges, with each end as (column, node type). The column None means the row itself.
EDGES = {
    "twitch-de": [("edges.csv.gz", ("from", "user"), ("to", "user"))],
    "facebook-pages": [("edges.csv.gz", ("id_1", "page"), ("id_2", "page"))],
    "hgb-acm": [
        ("paper_cites_paper.parquet", ("src", "paper"), ("dst", "paper")),
        *((f"paper_{kind}.parquet", ("src", "paper"), ("dst", kind)) for kind in ("author", "subject", "term")),
    ],
    "rel-f1": [
        ("races.parquet", _RACE, ("circuitId", "circuit")),
        *((f"{table}.parquet", (None, table), key) for table, keys in _FOREIGN_KEYS.items() for key in keys),
    ],
    "gowalla": [("visited.parquet", ("src", "user"), ("dst", "item"))],
}


def read(folder):
    """Sources and destinations, in both directions and without self loops. A type's nodes are in order of id."""
    ends = []
    for name, *columns in EDGES[folder.name]:
        table = (pq.read_table if name.endswith(".parquet") else pyarrow.csv.read_csv)(folder / name)
        ends += [(kind, np.arange(len(table)) if key is None else table[key].to_numpy()) for key, kind in columns]
    by_type = defaultdict(list)
    for kind, ids in ends:
        by_type[kind].append(ids)
    known = {kind: np.unique(np.concatenate(parts)) for kind, parts in by_type.items()}
    first = dict(zip(known, np.cumsum([0, *map(len, known.values())]), strict=False))
    numbered = [first[kind] + np.searchsorted(known[kind], ids) for kind, ids in ends]
    src, dst = np.concatenate(numbered[0::2]), np.concatenate(numbered[1::2])
    src, dst = src[src != dst], dst[src != dst]
    return np.concatenate([src, dst]), np.concatenate([dst, src])
