"""The report on a typed graph: each type's entries, and the totals that a plain graph has too."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from halograph.storage.schema import Moments
from halograph.tasks.ingest.columns import NO_ID
from halograph.tasks.ingest.edge_hints import edge_hints
from halograph.tasks.ingest.edges import StoredEdges, encode, imbalance
from halograph.tasks.ingest.features import StoredFeatures
from halograph.tasks.ingest.ids import odd_ids, run_starts
from halograph.tasks.ingest.manifest import table_report
from halograph.tasks.ingest.pairs.columns import RowColumns
from halograph.tasks.ingest.pairs.keys import joined
from halograph.tasks.ingest.typed.edges import TypeEdges
from halograph.tasks.ingest.typed.moments import Clock
from halograph.tasks.ingest.typed.nodes import TypeNodes

Report = dict[str, Any]
_EXAMPLES = 5
_NO_FEATURES: Report = {"from_degrees": False, "constant": [], "equal_to_label": []}
_EDGE_COUNTS = ("rows", "dangling", "without_id", "repeats", "parallel", "self_loops")


def node_type_report(
    nodes: TypeNodes, features: StoredFeatures | None, moments: Mapping[str, Moments], known: StoredEdges, clock: Clock
) -> Report:
    source, ids = nodes.source, nodes.nodes.ids
    isolated = np.flatnonzero((known.in_degrees[nodes.span] == 0) & (known.out_degrees[nodes.span] == 0))
    odd, roles = odd_ids(ids), source.roles if source else None
    time = None
    if source and nodes.name in moments:
        through = [each.name for each in source.time_from if each.to in moments]
        time = {"column": source.own_time, "references": through} | clock.describe(moments[nodes.name])
    return table_report(source.table if source else None, roles.used if roles else []) | {
        "count": len(nodes),
        "has_table": source is not None,
        "has_ids": roles is None or roles.id != NO_ID,
        "columns": {key: getattr(roles, key, None) or None for key in ("id", "label", "split", "time")},
        "references": {each.name: each.to for each in source.references} if source else {},
        "features": features.report if features else _NO_FEATURES,
        "time": time,
        "isolated": len(isolated),
        "isolated_examples": ids.take(isolated[:_EXAMPLES]).to_pylist(),
        "odd_ids": len(odd),
        "odd_id_examples": odd[:_EXAMPLES].to_pylist(),
    }


def edge_type_report(edges: TypeEdges, clock: Clock) -> Report:
    """`rows` leaves out a reference's nulls. Repeats that stay apart count as `parallel`."""
    rows, pairs = edges.rows, edges.pairs
    report = {"null": 0} | edges.report | {"src_type": edges.src.name, "dst_type": edges.dst.name, "count": len(pairs)}
    report |= {"is_reference": rows is None, "relations": len(edges.relations), "undirected": edges.undirected}
    report |= {"features": edges.features.report if edges.features else _NO_FEATURES, "time": None}
    report |= {"self_loops": int(np.count_nonzero(pairs.src == pairs.dst)), "written_both_ways": False}
    report |= {"repeats": 0, "parallel": 0, "repeat_examples": []}
    if rows is None:
        return report | table_report(None, []) | {"columns": asdict(RowColumns("", "", None))}
    hashes = joined(encode(pairs.src, pairs.dst), pairs.relation)
    order = np.argsort(hashes)
    starts = run_starts(hashes[order])
    again, distinct = order[~starts], pairs[order[starts]]
    report["repeats" if edges.merges else "parallel"] = len(again)
    report["repeat_examples"] = [list(rows.name_of(row)) for row in again[run_starts(hashes[again])][:_EXAMPLES]]
    report["written_both_ways"] = imbalance(distinct.src, distinct.dst) % 2**64 == 0
    if edges.moments is not None:
        report["time"] = {"column": rows.columns.time, "references": []} | clock.describe(edges.moments)
    report |= table_report(rows.table, rows.columns.used) | edge_hints(rows.table, rows.columns)
    return report | {"columns": asdict(rows.columns)}


def node_totals(by_type: Mapping[str, Report], learned: str) -> Report:
    """The columns are those of the `learned` type."""
    totals = {key: by_type[learned][key] for key in ("columns", "unused_columns", "title_lines")}
    return totals | _sums(by_type, ("isolated", "odd_ids"), ("isolated_examples", "odd_id_examples"))


def edge_totals(by_type: Mapping[str, Report], learned: TypeEdges, known: StoredEdges) -> Report:
    """The columns are those of the `learned` type."""
    own = by_type[learned.name]
    totals = {key: own[key] for key in ("columns", "unused_columns", "title_lines", "written_both_ways")}
    totals |= _sums(by_type, _EDGE_COUNTS, ("dangling_examples", "repeat_examples"))
    given = sum(each["count"] - each["repeats"] for each in by_type.values())
    symmetric = (
        learned.has_reverse or learned.undirected or own["written_both_ways"]
    )  # only a plain job's may lack them
    return totals | {"reverses_added": max(known.count - given, 0), "symmetric": symmetric}


def _sums(by_type: Mapping[str, Report], counts: Sequence[str], examples: Sequence[str]) -> Report:
    sums: Report = {key: sum(each[key] for each in by_type.values()) for key in counts}
    return sums | {key: [x for each in by_type.values() for x in each[key]][:_EXAMPLES] for key in examples}
