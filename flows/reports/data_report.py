"""What ingestion found, for people: `halograph validate` prints it, and each run attaches it to Prefect."""

from collections.abc import Iterator, Sequence

from halograph.flows.reports import markdown, typed_report
from halograph.flows.reports.column_report import column_table, column_warnings, named_columns, spelt_alike
from halograph.flows.reports.count_table import count_table
from halograph.flows.reports.pair_report import link_section, pair_warnings
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import EDGES, LINKS, NODES
from halograph.storage.quoting import for_markdown
from halograph.storage.schema import Schema
from halograph.storage.settings.data import DataSettings
from halograph.storage.settings.fields import size_text
from halograph.storage.settings.job import Job
from halograph.tasks.ingest.labels.class_lists import list_separator
from halograph.tasks.ingest.labels.guess import doubt_about_classes
from halograph.tasks.ingest.names import listing
from halograph.tasks.ingest.values import MISSING
from halograph.tasks.train.recipe import settled

_RARE_SHARE = 0.1  # of the largest class
_LARGE_NUMBER = 100
_MUCH_TEXT = 8e9  # bytes of model input
_SPLIT_RULES = {"column": "the data's own split", "hash": "a hash of the {key}", "time": "time"}
_NOUNS = {NODES: "node", EDGES: "edge", LINKS: "link"}  # for one example


def report_markdown(graph: StoredGraph, warnings: Sequence[str] | None = None) -> str:
    """The `warnings` are by default those that need no job."""
    sections = typed_report.typed_sections(graph, graph.schema) if graph.schema else _plain_sections(graph)
    sections |= {
        "Links and splits": link_section(graph) if graph.unit == LINKS else None,
        "Labels and splits": _label_section(graph) if graph.unit != LINKS else None,
        "Examples in time": typed_report.times_section(graph),
        "Warnings": markdown.bullets(report_warnings(graph) if warnings is None else warnings) or "None.",
    }
    return markdown.sections(sections)


def job_warnings(graph: StoredGraph, job: Job, layers: int | None = None) -> list[str]:
    """All that there are. `layers` are those of a model that has been trained already."""
    warnings = [*report_warnings(graph), *size_warnings(graph, job.data)]
    if graph.schema is None:
        return warnings
    if layers is None:
        layers = settled(job, graph)[0].model.layers
        warnings += _scale_warnings(graph.schema, job.data)
    return [*typed_report.reach_warnings(graph, graph.schema, layers), *warnings]


def report_warnings(graph: StoredGraph) -> list[str]:
    """What is allowed but probably not meant, one plain sentence or two each."""
    if schema := graph.schema:
        of_tables = (
            _edge_warnings(graph) if typed_report.is_plain(schema) else typed_report.table_warnings(graph, schema)
        )
        warnings = [*of_tables, *typed_report.typed_warnings(graph, schema)]
    else:
        warnings = [*_edge_warnings(graph), *_feature_warnings(graph)]
        if table := graph.edge_table():
            warnings += column_warnings(table, graph.report["edge_features"])
    if graph.unit != NODES:
        warnings += pair_warnings(graph)
    return [*warnings, *_label_warnings(graph)]


def size_warnings(graph: StoredGraph, data: DataSettings) -> list[str]:
    warnings = []
    for table in graph.node_tables:
        text = [column["name"] for column in table.columns if column["kind"] == "text"]
        if text and (size := 4 * table.feature_pieces[-1][1] * data.text_width * len(text)) >= _MUCH_TEXT:
            warnings.append(
                f"The text in {listing(text)} becomes up to {data.text_width * len(text):,} inputs a node, which take "
                f"{size_text(size)} in float32 wherever they are unpacked, as on a GPU in full mode. If that is too "
                "much, lower data.text_width."
            )
    return warnings


def _scale_warnings(schema: Schema, data: DataSettings) -> list[str]:
    """A database's columns come in their own units, and the layers add up those of every edge type."""
    tables = [*((each.name, each) for each in schema.nodes), *((x.name, x.table) for x in schema.edges if x.table)]
    large = [
        f"{name}.{column['name']}"
        for name, table in tables
        for column in table.columns
        if column.get("largest", 0) >= _LARGE_NUMBER
    ]
    if data.normalize != "none" or not large:
        return []
    return [
        f"The numbers in {listing(large)} reach {_LARGE_NUMBER} or more, and unscaled they may keep the model from "
        "learning. Set data.normalize to piecewise, or model.type to auto."
    ]


def _plain_sections(graph: StoredGraph) -> dict[str, str | None]:
    return {
        "Graph": _graph_section(graph),
        "Features": _feature_section(graph),
        "Edge features": _edge_feature_section(graph),
    }


def _noun(graph: StoredGraph) -> str:
    """For one example. In time, a node can be many."""
    return "example" if graph.timed and graph.unit == NODES else _NOUNS[graph.unit]


def _num_examples(graph: StoredGraph) -> int:
    """Without those that `predict.as_of` adds."""
    if graph.examples_are_nodes:
        return graph.end_types[0].count if graph.end_types else graph.num_nodes
    times = graph.schema and graph.schema.times
    return times.first_published if times and times.first_published else graph.num_pairs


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
        return f"Raw values a node: {graph.raw_width:,}.\n\n{column_table(graph.columns, 'node')}"
    if graph.unit == LINKS:
        return "The job has no feature columns, so each node gets a learned vector, unless data.nodes.embedding is 0."
    return f"The job has no feature columns, so each node gets {graph.raw_width} features from its degrees."


def _edge_feature_section(graph: StoredGraph) -> str | None:
    table = graph.edge_table()
    columns = named_columns(table) if table else []
    width = sum(column["width"] for column in columns)
    return f"Raw values an edge: {width:,}.\n\n{column_table(columns, 'edge')}" if columns else None


def _label_section(graph: StoredGraph) -> str:
    labels, labelled, noun = graph.report["labels"], graph.num_labelled, _noun(graph)
    if not labelled:
        return for_markdown(
            f"No {noun} has a label. That is enough to plan and to predict, but not to train. "
            "The task link_prediction needs no labels."
        )
    column = (labels.get("own_table") or graph.report[graph.unit])["columns"]["label"]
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
    examples, key = _num_examples(graph), "id" if graph.unit == NODES else "pair"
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
    yield from column_warnings(graph, features)


def _label_warnings(graph: StoredGraph) -> Iterator[str]:
    labels, noun = graph.report["labels"], _noun(graph)
    key = typed_report.learned_key(graph, graph.schema) if graph.schema else f"data.{graph.unit}"
    own_table = labels.get("own_table")
    if own_table and own_table["dangling"]:
        yield (
            f"Rows of target.path dropped for naming an unknown node: {own_table['dangling']:,}, such as "
            f"{listing(own_table['dangling_examples'])}. They get no prediction."
        )
    if own_table and own_table["columns"]["time"] and graph.num_labelled and not graph.timed:
        yield (
            "The labels have times, but the graph has none, so every example sees all of it. Unless the tables were "
            "exported as of before those times, scores will be too good."
        )
    if graph.classes and graph.unit != LINKS:
        yield from _class_warnings(graph, "target" if own_table else key)
    if graph.num_labelled and (empty := [name for name, size in labels["split_sizes"].items() if not size]):
        yield f"No {'labelled ' * (graph.unit != LINKS)}{noun} is in the {' or '.join(empty)} split."
    if unlabelled := labels["unlabelled_in_split"]:
        yield f"{noun.capitalize()}s that have a split but no label, and so are left out of it: {unlabelled:,}."


def _class_warnings(graph: StoredGraph, key: str) -> Iterator[str]:
    labels, classes, noun = graph.report["labels"], graph.classes, _noun(graph)
    counts, splits = labels["counts"], labels["splits"]
    if doubt := doubt_about_classes(classes, counts, key, _NOUNS[graph.unit]):
        yield doubt
        return  # any advice on balance would mislead
    if len(classes) == 1 and counts[0] == graph.num_labelled:
        yield f"Every label is {classes[0]!r}, and training needs two classes or more."
    blanks = [value for value in classes if str(value).casefold() in (*MISSING, "unknown")]
    if blanks := blanks + [value for value in classes if value == -1 and 0 in classes]:
        yield f"The label {listing(blanks)} counts as a class. If it means no label, add it to {key}.unlabelled."
    if alike := spelt_alike(classes):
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
        advice = (
            f" Consider {key}.stratify: true."
            if labels["split_by"] == "hash" and not key.startswith("data.edge")
            else ""
        )
        yield f"No validation {noun} has the class {listing(unchecked)}, so no score covers it.{advice}"
    if separator := list_separator(classes):
        yield (
            f"Labels such as {next(x for x in classes if separator in x)!r} look like lists, but each counts as one "
            f'class. To predict several classes for each {noun}, set {key}.label_separator to "{separator}".'
        )
