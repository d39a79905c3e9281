"""The parts of the data report that only typed graphs have, and graphs with times."""

from collections.abc import Iterator
from typing import Any

from halograph.flows.reports import markdown
from halograph.flows.reports.column_report import column_table, column_warnings, named_columns
from halograph.flows.reports.count_table import count_table
from halograph.flows.reports.schema_diagram import diagram, hops_from_target
from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import NODES
from halograph.storage.quoting import for_markdown
from halograph.storage.schema import Schema
from halograph.tasks.ingest.names import listing
from halograph.tasks.ingest.survey.typed_giveaways import typed_giveaways

Report = dict[str, Any]


def typed_sections(graph: StoredGraph, schema: Schema) -> dict[str, str | None]:
    legend = "Each table has its rows in brackets. An arrow follows a key, or runs from src to dst."
    return {
        "Schema": f"{markdown.verbatim(diagram(graph))}\n\n{legend}",
        "Node types": _node_types(graph, schema),
        "Edge types": _edge_types(graph),
        "Features": "\n\n".join(_features(graph, schema)),
    }


def times_section(graph: StoredGraph) -> str | None:
    labels = graph.report["labels"]
    if not graph.timed or not graph.num_labelled:
        return None
    rows = [
        (name.capitalize(), labels["split_sizes"][name], times["first"] or "", times["last"] or "")
        for name, times in labels["times"].items()
    ]
    table = count_table(("Split", "Examples", "First", "Last"), rows)
    return f"Each example sees only the rows from strictly before its time.\n\n{table}"


def learned_key(graph: StoredGraph, schema: Schema) -> str:
    """The job's section for the type that is learned."""
    return (
        schema.nodes[schema.target].key if graph.unit == NODES else _edge_key(schema, schema.edges[schema.target].name)
    )


def is_plain(schema: Schema) -> bool:
    """Whether it is a plain graph with times."""
    return schema.nodes[0].key == "data.nodes"


def _edge_key(schema: Schema, name: str) -> str:
    return "data.edges" if is_plain(schema) else f"data.edge_types.{name}"


def _node_types(graph: StoredGraph, schema: Schema) -> str:
    hops, rows = hops_from_target(graph), []
    for at, kind in enumerate(schema.nodes):
        found = graph.report["node_types"][kind.name]
        ids = repr(found["columns"]["id"]) if found["has_ids"] else "none"
        ids = ids if found["has_table"] else "as others name them"
        rows.append((kind.name, kind.count, ids, hops.get(at, "none"), found["isolated"], *_time_cells(found)))
    headings = ("Type", "Rows", "Ids", "Hops from the target", "Without an edge", "Time", "First", "Last", "Undated")
    return count_table(headings, rows, most=None)


def _edge_types(graph: StoredGraph) -> str:
    types, rows = graph.report["edge_types"], []
    has_times = any(found["time"] for found in types.values())
    for name, found in types.items():
        counts = (found["count"], found["null"] + found["without_id"], found["dangling"], found["repeats"])
        rows.append((name, found["src_type"], found["dst_type"], *counts, *(_time_cells(found) if has_times else ())))
    headings = ("Type", "From", "To", "Rows kept", "Empty keys", "Dangling keys", "Repeats, merged")
    return count_table((*headings, *(("Time", "First", "Last", "Undated") if has_times else ())), rows, most=None)


def _time_cells(found: Report) -> tuple[Any, ...]:
    if (time := found["time"]) is None:
        return "none", "", "", ""
    source = repr(time["column"]) if time["column"] else f"through {listing(time['references'])}"
    return source, time["first"] or "", time["last"] or "", time["undated"]


def _tables(graph: StoredGraph, schema: Schema) -> Iterator[tuple[str, FeatureRows | None, Report]]:
    """Each node type and each table of edges: its name, its features and its report."""
    yield from ((kind.name, kind, graph.report["node_types"][kind.name]) for kind in schema.nodes)
    yield from ((x.name, x.table, graph.report["edge_types"][x.name]) for x in schema.edges if not x.is_reference)


def _features(graph: StoredGraph, schema: Schema) -> Iterator[str]:
    for name, rows, found in _tables(graph, schema):
        columns = named_columns(rows) if rows else []
        unused = f" Unused columns: {listing(found['unused_columns'])}." if found["unused_columns"] else ""
        if rows or unused:
            holds = f"Raw values a row: {sum(column['width'] for column in columns):,}." if columns else "No features."
            yield f"### {for_markdown(name)}\n\n{for_markdown(holds + unused)}"
        if rows and columns:
            yield column_table(columns, rows.noun)


# Warnings


def table_warnings(graph: StoredGraph, schema: Schema) -> Iterator[str]:
    """What a plain graph's report says of its edges and ids, for each table."""
    for name, found in graph.report["edge_types"].items():
        if found["dangling"]:
            yield (
                f"Edges of {name} dropped for naming an unknown node: {found['dangling']:,}, such as those with "
                f"{listing(found['dangling_examples'])}."
            )
        if found["without_id"]:
            yield f"Edges of {name} dropped for a null or empty id: {found['without_id']:,}."
        if not found["count"]:
            yield f"{name} has no edges. Check that the export is whole."
    for name, _, found in _tables(graph, schema):
        if odd := found.get("odd_ids"):
            yield (
                f"Ids of {name} that may have been spoilt on export: {odd:,}, such as "
                f"{listing(found['odd_id_examples'])}. Each is a node of its own, as written."
            )
        if titles := found["title_lines"]:
            yield (
                f"Taken as a title above {name} and skipped: {listing([title[:60] for title in titles])}. Set its "
                "skip_rows to confirm or correct that."
            )
    for kind in dict.fromkeys(each.name for each in graph.end_types or ()):
        if (found := graph.report["node_types"][kind])["isolated"] > found["count"] / 2:
            yield f"{found['isolated']:,} of {found['count']:,} rows of {kind} have no edge. Check the keys."


def typed_warnings(graph: StoredGraph, schema: Schema) -> Iterator[str]:
    hops = hops_from_target(graph)
    if apart := [kind.name for at, kind in enumerate(schema.nodes) if at not in hops]:
        yield (
            f"Not joined to the target by any key or edge, so the model learns nothing from them: {listing(apart)}. "
            "Add the missing reference, or leave them out."
        )
    yield from _giveaway_warnings(graph, schema)
    yield from _time_warnings(graph, schema)
    gaps: dict[str, Any] = {}
    for name, rows, found in _tables(graph, schema):
        if rows:
            yield from (f"{name}: {each}" for each in column_warnings(rows, found["features"], with_gaps=False))
            gaps |= {f"{name}.{column['name']}": column["gaps"] for column in named_columns(rows) if column["gaps"]}
    if gaps:
        yield (
            f"Missing or infinite feature values: {sum(gaps.values()):,}, in {listing(list(gaps), 5)}. data.fill "
            "decides what they become."
        )


def reach_warnings(graph: StoredGraph, schema: Schema, layers: int) -> list[str]:
    """A model without layers is meant to see no other table."""
    hops = hops_from_target(graph)
    needs = {schema.nodes[kind].name: count for kind, count in hops.items()}
    for edge in schema.edges:
        # An edge type that leads to a table beyond reach goes without saying.
        if not edge.is_reference and hops.get(edge.src_type) == hops.get(edge.dst_type) == layers:
            needs[edge.name] = layers + 1
    beyond = {name: count for name, count in needs.items() if count > layers}
    if not beyond or not layers:
        return []
    shown = ", ".join(f"{name} ({count} hops)" for name, count in beyond.items())
    return [
        f"Beyond the reach of the model's {layers} layer{'s' * (layers > 1)}, so that it learns nothing from them: "
        f"{shown}. Set model.layers to {max(beyond.values())}, or leave them out."
    ]


def _giveaway_warnings(graph: StoredGraph, schema: Schema) -> Iterator[str]:
    found = {(each.section, each.column): each.via for each in reversed(typed_giveaways(graph))}
    if graph.unit == NODES:
        found |= {(learned_key(graph, schema), name): None for name in graph.report["features"]["equal_to_label"]}
    for (section, column), via in reversed(found.items()):
        what = f"The column {column!r} of {section}" if column else f"Having a row of {section}"
        seen = f", seen through {via}," if via else ""
        advice = "Leave it out of the features" if column else "Leave that table out"
        advice += ", or give its rows the time at which they became known" if via else ""
        yield (
            f"{what}{seen} gives the label away: on the training rows, one all but decides the other. Scores will be "
            f"too good, unless it is known before the label is. {advice}."
        )


def _time_warnings(graph: StoredGraph, schema: Schema) -> Iterator[str]:
    labels = graph.report["labels"]
    times = {name: found["time"] for name, _, found in _tables(graph, schema) if found["time"]}
    key = "target" if labels.get("own_table") else learned_key(graph, schema)
    if times and not graph.timed and graph.num_labelled:
        yield (
            f"The rows of {listing(list(times))} have times, but the examples have none, so each sees its own future. "
            f"Unless the labels come from after all those rows, scores will be too good. Set {key}.time."
        )
    undated = {name: time["undated"] for name, time in times.items() if time["undated"]}
    if undated and graph.timed:
        shown = ", ".join(f"{count:,} of {name}" for name, count in undated.items())
        yield f"Rows without a time, which no example sees: {shown}. Give them one, if they should count."
    if early := labels.get("not_chronological"):
        yield (
            f"The split column is not in order of time: {early:,} held-out examples come before one of an earlier "
            f"split, so the model has learned from their future. Set {key}.split to null for a split by time."
        )
