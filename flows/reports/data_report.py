"""What ingestion found, for people: `halograph validate` prints it, and each run attaches it to Prefect."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from halograph.flows.reports import markdown
from halograph.flows.reports.count_table import count_table
from halograph.flows.reports.pair_report import link_section, pair_warnings
from halograph.storage.feature_rows import RELATION_COLUMN, EdgeTable, FeatureRows
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import EDGES, LINKS, NODES
from halograph.storage.quoting import for_markdown
from halograph.storage.settings.data import DataSettings
from halograph.storage.settings.fields import size_text
from halograph.tasks.ingest.labels.class_lists import list_separator
from halograph.tasks.ingest.labels.guess import doubt_about_classes
from halograph.tasks.ingest.limits import MAX_CATEGORIES, MAX_TERMS
from halograph.tasks.ingest.names import is_identifier, listing
from halograph.tasks.ingest.values import MISSING

_RARE_SHARE = 0.1  # of the largest class
_MUCH_TEXT = 8e9  # bytes of model input
_HOLDS = {
    "hashed category": f"one of over {MAX_CATEGORIES:,} categories",
    "date": "a date",
    "text": "text, of up to {width:,} terms",
    "tags": "up to {width:,} tags",
    "embedding": "text, as {width:,} numbers from {model}",
}
_SPLIT_RULES = {"column": "the data's own split", "hash": "a hash of the {key}", "time": "time"}
_NOUNS = {NODES: "node", EDGES: "edge", LINKS: "link"}  # for one example


def report_markdown(graph: StoredGraph, more_warnings: Sequence[str] = ()) -> str:
    sections = {
        "Graph": _graph_section(graph),
        "Features": _feature_section(graph),
        "Edge features": _edge_feature_section(graph),
        "Links and splits": link_section(graph) if graph.unit == LINKS else None,
        "Labels and splits": _label_section(graph) if graph.unit != LINKS else None,
        "Warnings": markdown.bullets([*report_warnings(graph), *more_warnings]) or "None.",
    }
    return markdown.sections(sections)


def report_warnings(graph: StoredGraph) -> list[str]:
    """What is allowed but probably not meant, one plain sentence or two each."""
    warnings = [*_edge_warnings(graph), *_feature_warnings(graph)]
    if table := graph.edge_table():
        warnings += _column_warnings(table, graph.report["edge_features"])
    if graph.unit != NODES:
        warnings += pair_warnings(graph)
    return [*warnings, *_label_warnings(graph)]


def size_warnings(graph: StoredGraph, data: DataSettings) -> list[str]:
    text = [column["name"] for column in graph.columns if column["kind"] == "text"]
    size = 4 * graph.num_nodes * data.text_width * len(text)
    if size < _MUCH_TEXT:
        return []
    return [
        f"The text in {listing(text)} becomes up to {data.text_width * len(text):,} inputs a node, which take "
        f"{size_text(size)} of the workers' memory in float32. If that is too much, lower data.text_width."
    ]


def _graph_section(graph: StoredGraph) -> str:
    nodes, edges = graph.report["nodes"], graph.report["edges"]
    direction = "each has its reverse" if edges["symmetric"] else "directed"
    weights = f", weighted by {edges['columns']['weight']!r}" if graph.weighted else ""
    repeats = ", ".join(f"{src!r} to {dst!r}" for src, dst in edges["repeat_examples"][:3])
    if graph.unit != NODES:
        direction = "messages pass both ways along each row"
    if graph.holds_out_edges:
        direction += f"; {graph.num_all_edges:,} with those that training does not see"
    # Rows with labels, times, features or relations keep their identity.
    merged, kept = ("Repeated edges, merged", edges["repeats"]), ("Rows on the same ends, kept", edges.get("parallel"))
    counts = [
        ("Nodes", graph.num_nodes, f"ids from {nodes['columns']['id']!r}" if nodes["columns"]["id"] else "from edges"),
        ("Edges", graph.num_edges, direction + weights),
        ("Edge rows read", edges["rows"], f"from {edges['columns']['src']!r} to {edges['columns']['dst']!r}"),
        (*(kept if graph.has_edge_ids else merged), repeats),
        ("Dangling edges, dropped", edges["dangling"], listing(edges["dangling_examples"])),
        ("Edges without an id, dropped", edges["without_id"], ""),
        ("Reverse edges added", edges["reverses_added"], ""),
        ("Self loops", edges["self_loops"], ""),
        ("Isolated nodes", nodes["isolated"], listing(nodes["isolated_examples"])),
    ]
    if graph.relations:
        counts.append(("Relations", len(graph.relations), listing(graph.relations, 3)))
    sides = graph.report["degrees"] if graph.unit == NODES else {"in and out": graph.report["degrees"]["in"]}
    degrees = [
        (side, found["min"], f"{found['median']:,g}", f"{found['mean']:,.1f}", found["max"], repr(found["max_at"]))
        for side, found in sides.items()
    ]
    parts = [
        count_table(("", "Count", "Notes and examples"), counts),
        count_table(("Degree", "Least", "Median", "Mean", "Most", "At node"), degrees),
    ]
    for table, found in (("edge", edges), ("node", nodes)):
        if found["unused_columns"]:
            parts.append(for_markdown(f"Unused {table} columns: {listing(found['unused_columns'])}."))
    return "\n\n".join(parts)


def _feature_section(graph: StoredGraph) -> str:
    if not graph.report["features"]["from_degrees"]:
        return f"Raw values a node: {graph.raw_width:,}.\n\n{_column_table(graph.columns, 'node')}"
    if graph.unit == LINKS:
        return "The job has no feature columns, so each node gets a learned vector, unless data.nodes.embedding is 0."
    return f"The job has no feature columns, so each node gets {graph.raw_width} features from its degrees."


def _edge_feature_section(graph: StoredGraph) -> str | None:
    table = graph.edge_table()
    columns = _named_columns(table) if table else []
    width = sum(column["width"] for column in columns)
    return f"Raw values an edge: {width:,}.\n\n{_column_table(columns, 'edge')}" if columns else None


def _named_columns(rows: FeatureRows) -> list[dict[str, Any]]:
    return [column for column in rows.columns if column["name"] != RELATION_COLUMN]


def _column_table(columns: list[dict[str, Any]], noun: str) -> str:
    def describe(column: dict[str, Any]) -> Sequence[Any]:
        if column["kind"] == "category":
            values = f"one of {listing(column['categories'], 3)}"
        elif column["kind"] in _HOLDS:
            values = _HOLDS[column["kind"]].format(**column)
        else:
            numbers = f"{column['width']:,} numbers" if column["kind"] == "list" else "a number"
            values = f"{numbers}, up to {column['largest']:g} in size"
        example = _place(column["gap_example"], noun) if column["gaps"] else ""
        return column["name"], values, column["gaps"], example

    columns = sorted(columns, key=lambda column: -column["gaps"])
    return count_table(("Column", "Holds", "Missing or infinite", "Example"), map(describe, columns))


def _place(name: Any, noun: str) -> str:
    """An edge is named by both of its ends."""
    return f"at {noun} {' to '.join(map(repr, name if isinstance(name, list) else [name]))}"


def _label_section(graph: StoredGraph) -> str:
    labels, labelled, noun = graph.report["labels"], graph.num_labelled, _NOUNS[graph.unit]
    if not labelled:
        return for_markdown(
            f"No {noun} has a label. That is enough to plan and to predict, but not to train. "
            "The task link_prediction needs no labels."
        )
    column = (labels.get("own_table") or graph.report[f"{noun}s"])["columns"]["label"]
    sizes = labels["split_sizes"].values()
    if numbers := labels.get("summary"):
        holds = f"Numbers in {column!r}: {labelled:,}."
        figures = [f"{value:,.6g}" for value in numbers.values()]
        table = count_table([*map(str.capitalize, numbers), "Train", "Val", "Test"], [(*figures, *sizes)])
    else:
        counts, splits = labels["counts"], labels["splits"].values()
        rows = [("All", labelled, "100%", *sizes)]
        for at in sorted(range(len(counts)), key=lambda at: -counts[at]):
            share = f"{counts[at] / labelled:.1%}"
            rows.append((repr(graph.classes[at]), counts[at], share, *(split[at] for split in splits)))
        holds = f"Classes in {column!r}: {len(counts):,}."
        holds += "" if sum(counts) == labelled else f" Each {noun} has {sum(counts) / labelled:.2f} of them on average."
        table = count_table(("Class", f"{noun.capitalize()}s", "Share", "Train", "Val", "Test"), rows)
    examples, key = (graph.num_nodes, "id") if graph.unit == NODES else (graph.num_pairs, "pair")
    rule = _SPLIT_RULES[labels["split_by"]].format(key=key)
    summary = f"{holds} Unlabelled {noun}s: {examples - labelled:,}. Split by {rule}."
    return f"{for_markdown(summary)}\n\n{table}"


def _edge_warnings(graph: StoredGraph) -> Iterator[str]:
    edges = graph.report["edges"]
    if edges["dangling"]:
        examples = listing(edges["dangling_examples"])
        yield f"Edges dropped for naming an unknown node: {edges['dangling']:,}, such as those with {examples}."
    if edges["without_id"]:
        yield f"Edges dropped for a null or empty id: {edges['without_id']:,}."
    if edges.get("undirected_by") and not edges["symmetric"]:
        yield (
            f"The column {edges['undirected_by']!r} says that edges are undirected, but they are used one way only. "
            "Set data.edges.undirected to true."
        )
    if edges.get("more_ids_in"):
        yield (
            f"The unused edge column {edges['more_ids_in']!r} seems to hold node ids too. If a row lists several "
            "neighbours, export one edge a row. If it is the other end, set data.edges.dst."
        )
    if not graph.num_edges:
        yield "There are no edges, so no node learns from another."
    elif (isolated := graph.report["nodes"]["isolated"]) > graph.num_nodes / 2:
        yield f"{isolated:,} of {graph.num_nodes:,} nodes have no edge. Check that the edge export is whole."
    if odd := graph.report["nodes"]["odd_ids"]:
        yield (
            f"Ids that may have been spoilt on export: {odd:,}, such as "
            f"{listing(graph.report['nodes']['odd_id_examples'])}. Each is a node of its own, as written."
        )
    for table in ("edges", "nodes"):
        if titles := graph.report[table]["title_lines"]:
            yield (
                f"Taken as a title above the {table} and skipped: {listing([title[:60] for title in titles])}. "
                f"Set data.{table}.skip_rows to confirm or correct that."
            )


def _feature_warnings(graph: StoredGraph) -> Iterator[str]:
    features = graph.report["features"]
    if features["equal_to_label"]:
        yield (
            f"The feature {listing(features['equal_to_label'])} equals the label, value for value, so scores will "
            "be too good. Leave it out of data.nodes.features."
        )
    yield from _column_warnings(graph, features)


def _column_warnings(rows: FeatureRows, report: dict[str, Any]) -> Iterator[str]:
    columns, key = _named_columns(rows), rows.section
    if gappy := [column["name"] for column in columns if column["gaps"]]:
        total = sum(column["gaps"] for column in columns)
        yield f"Missing or infinite feature values: {total:,}, in {listing(gappy)}. data.fill decides what they become."
    for column in columns:
        if alike := _spelt_alike(column.get("categories", ())):
            yield f"In {column['name']!r}, {listing(alike)} are spelt almost alike, and count as different categories."
    if many := [column["name"] for column in columns if column["kind"] == "hashed category"]:
        as_text = "" if isinstance(rows, EdgeTable) else f"If that is free text, list it under {key}.text. "
        yield (
            f"Over {MAX_CATEGORIES:,} different values, so that the rare ones share their inputs: {listing(many)}. "
            f"{as_text}If it only names the {rows.noun}s, leave it out."
        )
    if cut := [column["name"] for column in columns if column["kind"] == "tags" and column["width"] == MAX_TERMS]:
        yield f"Some nodes have {MAX_TERMS} tags or more in {listing(cut)}, and keep the first {MAX_TERMS} by name."
    numbers = [column["name"] for column in columns if column["kind"] == "number" and column["largest"] > 1]
    if identifiers := [name for name in numbers if is_identifier(name)]:
        yield (
            f"Named like an identifier, but used as an amount: {listing(identifiers)}. Leave it out of "
            f"{key}.features, or list it under {key}.categories."
        )
    if constant := [name for name in report["constant"] if name != RELATION_COLUMN]:
        yield f"The same at every {rows.noun}, and so of no use as a feature: {listing(constant)}."


def _spelt_alike(values: Iterable[Any]) -> list[Any]:
    """The first values that differ only in case, outer spaces, a full stop or Unicode form."""
    spellings: dict[str, list[Any]] = {}
    for value in values:
        spellings.setdefault(unicodedata.normalize("NFKC", str(value)).strip(" \t.").casefold(), []).append(value)
    return next((alike for alike in spellings.values() if len(alike) > 1), [])


def _label_warnings(graph: StoredGraph) -> Iterator[str]:
    labels, noun = graph.report["labels"], _NOUNS[graph.unit]
    own_table = labels.get("own_table")
    if own_table and own_table["dangling"]:
        yield (
            f"Rows of target.path dropped for naming an unknown node: {own_table['dangling']:,}, such as "
            f"{listing(own_table['dangling_examples'])}. They get no prediction."
        )
    if own_table and own_table["columns"]["time"] and graph.num_labelled:
        yield (
            "The labels have times, but the graph has none, so every example sees all of it. Unless the tables were "
            "exported as of before those times, scores will be too good."
        )
    if graph.classes and graph.unit != LINKS:
        yield from _class_warnings(graph, "target" if own_table else f"data.{noun}s")
    if graph.num_labelled and (empty := [name for name, size in labels["split_sizes"].items() if not size]):
        yield f"No {'labelled ' * (graph.unit != LINKS)}{noun} is in the {' or '.join(empty)} split."
    if unlabelled := labels["unlabelled_in_split"]:
        yield f"{noun.capitalize()}s that have a split but no label, and so are left out of it: {unlabelled:,}."


def _class_warnings(graph: StoredGraph, key: str) -> Iterator[str]:
    labels, classes, noun = graph.report["labels"], graph.classes, _NOUNS[graph.unit]
    counts, splits = labels["counts"], labels["splits"]
    if doubt := doubt_about_classes(classes, counts, key, noun):
        yield doubt
        return  # any advice on balance would mislead
    if len(classes) == 1 and counts[0] == graph.num_labelled:
        yield f"Every label is {classes[0]!r}, and training needs two classes or more."
    blanks = [value for value in classes if str(value).casefold() in (*MISSING, "unknown")]
    if blanks := blanks + [value for value in classes if value == -1 and 0 in classes]:
        yield f"The label {listing(blanks)} counts as a class. If it means no label, add it to {key}.unlabelled."
    if alike := _spelt_alike(classes):
        yield f"The labels {listing(alike)} are spelt almost alike, and count as different classes."
    if min(counts) < _RARE_SHARE * max(counts):
        rarest = classes[counts.index(min(counts))]
        yield (
            f"Class {rarest!r} has {min(counts):,} {noun}s, against {max(counts):,} in the largest. "
            "Consider train.class_weights: balanced."
        )
    untrained = [value for value, count in zip(classes, splits["train"], strict=True) if not count]
    if untrained and labels["split_sizes"]["train"]:
        yield f"No training {noun} has the class {listing(untrained)}, so the model cannot learn it."
    unchecked = [value for value, count in zip(classes, splits["val"], strict=True) if not count]
    if unchecked and not untrained and labels["split_sizes"]["val"]:
        advice = f" Consider {key}.stratify: true." if labels["split_by"] == "hash" and key != "data.edges" else ""
        yield f"No validation {noun} has the class {listing(unchecked)}, so no score covers it.{advice}"
    if separator := list_separator(classes):
        yield (
            f"Labels such as {next(x for x in classes if separator in x)!r} look like lists, but each counts as one "
            f'class. To predict several classes for each {noun}, set {key}.label_separator to "{separator}".'
        )
