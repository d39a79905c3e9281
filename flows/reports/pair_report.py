"""The parts of the data report that only tasks on links and edges have."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.flows.reports.count_table import count_table
from halograph.flows.reports.typed_report import learned_key
from halograph.storage.graph import SPLITS, TRAIN, VAL, StoredGraph
from halograph.storage.pairs import DESTINATION, LINKS, SOURCE
from halograph.storage.quoting import for_markdown
from halograph.storage.settings.graph_types import under_key
from halograph.tasks.ingest import names
from halograph.tasks.ingest.survey.giveaways import edge_giveaways
from halograph.tasks.ingest.survey.id_spaces import find_collision

_MANY_UNSEEN = 0.2  # of the held-out links
_MANY_LOST = 0.1  # of the rows
_LINK_RULES = {
    "column": "the column {split!r}",
    "time": "{time!r}: each pair goes by its first time, and the oldest train",
    "hash": "a hash of the pair",
}


def link_section(graph: StoredGraph) -> str:
    labels, found = graph.report["labels"], graph.report["pairs"]
    direction = "(a, b) and (b, a) are one link" if graph.undirected else "(a, b) and (b, a) are different links"
    rules = _LINK_RULES | {"time": "{time!r}"} if graph.timed else _LINK_RULES
    rule = rules[labels["split_by"] or "hash"].format(**graph.report["edges"]["columns"])
    summary = f"Distinct links: {found['distinct']:,}, where {direction}. Split by {rule}. {_sides(graph)}"
    summary += f" Each of the {found['events']:,} rows is an event of its own." if graph.timed else ""
    total = found.get("events", found["distinct"])
    sizes, unseen = labels["split_sizes"], _with_an_unseen_end(graph)
    splits = [(name.capitalize(), size, f"{size / total:.1%}", unseen[name]) for name, size in sizes.items()]
    parts = [
        for_markdown(summary),
        count_table(("Split", "Links", "Share", "With a node that training never links"), splits),
        count_table(("", "Count", "Notes and examples"), _link_counts(graph)),
    ]
    if graph.relations:
        counts = _relation_counts(graph)
        rows = [(repr(graph.relations[at]), *counts[at].tolist()) for at in np.argsort(-counts.sum(1), kind="stable")]
        parts.append(count_table(("Relation", "Train", "Val", "Test"), rows))
    return "\n\n".join(parts)


def _sides(graph: StoredGraph) -> str:
    if not graph.two_sided:
        return "Some nodes stand at both ends, so any node can be offered."
    if graph.end_types:
        return f"Each of {graph.end_types[0].name} is offered those of {graph.end_types[1].name}."
    sources, destinations = np.bincount(graph.sides(), minlength=3)[[SOURCE, DESTINATION]]
    return f"The graph has two sides, {sources:,} sources and {destinations:,} destinations, which alone are offered."


def _link_counts(graph: StoredGraph) -> Iterator[tuple[str, int, str]]:
    found, sizes = graph.report["pairs"], graph.report["labels"]["split_sizes"]
    unseen = np.flatnonzero(_unseen_nodes(graph))
    carry = "only later examples see them" if graph.timed else "they carry no message until the final predictions"
    yield "Held-out links", sizes["val"] + sizes["test"], carry
    yield "Nodes that only held-out links touch", len(unseen), names.listing(graph.ids().take(unseen[:5]).to_pylist())
    if not graph.timed:
        yield "Rows that carry messages in training", found["message_rows"], ""
    rare = [
        ("Training rows on a held-out pair", found["training_rows_on_held_out_pairs"], "they carry no message either"),
        ("Other types' rows on a held-out pair", found.get("other_rows_on_held_out_pairs", 0), "nor do they"),
        ("Later rows of a training pair", found["late_rows"], "from the held-out period, so they carry no message"),
        ("Links in no split", found["no_split"], "self loops, those on a held-out pair, or with an empty split"),
    ]
    yield from (row for row in rare if row[1])
    if given := found.get("negatives"):
        whose = "each for one held-out link" if given["per_link"] else "each for all held-out links of its split"
        yield "Given negatives", _kept(given) - given["unused"], whose
    if asked := found.get("asked"):
        yield "Pairs to score", _kept(asked), "from target.path"


def _kept(table: dict[str, Any]) -> int:
    return int(table["rows"] - table["dangling"] - table["without_id"])


def _unseen_nodes(graph: StoredGraph) -> NDArray[np.bool_]:
    """For each node, whether held-out links name it, and no training link does."""
    pairs, splits, is_unseen = graph.pairs(), graph.splits(), np.zeros(graph.num_nodes, bool)
    for chosen, mark in ((splits >= VAL, True), (splits == TRAIN, False)):
        is_unseen[pairs.src[chosen]] = is_unseen[pairs.dst[chosen]] = mark
    return is_unseen


def _with_an_unseen_end(graph: StoredGraph) -> dict[str, int]:
    """By split, the links that name a node which no training link does."""
    is_unseen, pairs = _unseen_nodes(graph), graph.pairs()
    splits = graph.splits()[is_unseen[pairs.src] | is_unseen[pairs.dst]]
    return {name: int(np.count_nonzero(splits == split)) for name, split in SPLITS.items()}


def _relation_counts(graph: StoredGraph) -> NDArray[np.int64]:
    """[relations, 3]: the links of each split."""
    relation, splits = graph.pairs().relation, graph.splits()
    counts = [np.bincount(relation[splits == split], minlength=len(graph.relations)) for split in SPLITS.values()]
    return np.column_stack(counts)


def pair_warnings(graph: StoredGraph) -> Iterator[str]:
    key = learned_key(graph, graph.schema) if graph.schema else "data.edges"
    return (under_key(warning, key) for warning in _pair_warnings(graph))


def _pair_warnings(graph: StoredGraph) -> Iterator[str]:
    columns = (graph.report["labels"].get("own_table") or graph.report["edges"])["columns"]
    pairs, ends = graph.pairs(), (columns["src"], columns["dst"])
    if len(graph.node_tables) == 1 and (collision := find_collision(pairs.src, pairs.dst, graph.ids(), ends)):
        yield (
            f"{ends[0]!r} and {ends[1]!r} seem to be different kinds of node, such as users and items, as "
            f"{collision.sign}. But {collision.shared:,} ids stand in both, and each is taken for one node. To tell "
            f"them apart, name their types under data.edge_types, or {collision.advice}."
        )
    if leaks := edge_giveaways(graph):
        key = "data.edges.relation" if leaks == [columns["relation"]] else "data.edges.features"
        yield (
            f"The edge feature {names.listing(leaks)} gives the label away: on the training rows, one all but decides "
            f"the other. Scores will be too good, unless it is known before the label is. Leave it out of {key}."
        )
    if graph.unit == LINKS:
        yield from _link_warnings(graph)
    elif graph.split_by_time and graph.pairs_are_edge_rows and not graph.timed:
        yield (
            "The split goes by time, but only labels are held out: later rows still carry messages to earlier ones. "
            "Scores may be better than they will be on rows that have only their past."
        )


def _link_warnings(graph: StoredGraph) -> Iterator[str]:
    edges, found, sizes = graph.report["edges"], graph.report["pairs"], graph.report["labels"]["split_sizes"]
    if labels := [name for name in edges["unused_columns"] if names.plain(name) in names.LABELS]:
        yield (
            f"Every row counts as a link that exists, whatever its {labels[0]!r}. Remove any rows that say the "
            "opposite, or predict that column with the task edge_classification."
        )
    if edges["written_both_ways"] and not graph.undirected and not graph.relations:
        yield "Every link has its reverse, and counts as two. If they are one, set data.edges.undirected to true."
    if (lost := found["training_rows_on_held_out_pairs"]) > _MANY_LOST * edges["rows"] and not graph.relations:
        yield (
            f"{lost:,} of {edges['rows']:,} rows are marked for training, but repeat or reverse a held-out link, and "
            "so are left out. Set data.edges.split to null for a split that keeps each pair's rows together."
        )
    held_out, unseen = sizes["val"] + sizes["test"], sum(_with_an_unseen_end(graph).values())
    are_bare = graph.report["features"]["from_degrees"] or not all(each.columns for each in graph.end_types or ())
    if unseen > _MANY_UNSEEN * held_out and are_bare and not graph.timed:
        yield (
            f"{unseen:,} of {held_out:,} held-out links have a node that no training link touches. Without features, "
            "the model knows nothing of such a node. Add a node table with features if you can."
        )
    if graph.relations and sizes["train"]:
        counts = _relation_counts(graph)
        if untrained := [value for value, row in zip(graph.relations, counts, strict=True) if not row[0]]:
            yield f"No training link has the relation {names.listing(untrained)}, so the model cannot learn it."
    if known := found.get("negatives", {}).get("known"):
        yield f"Rows of target.negatives that are links in the edge table: {known:,}. Check that they belong there."
    for key, path in (("asked", "target.path"), ("negatives", "target.negatives")):
        if (table := found.get(key)) and (dropped := table["rows"] - _kept(table)):
            examples = f", such as {names.listing(table['dangling_examples'])}" if table["dangling"] else ""
            yield f"Rows of {path} dropped for naming an unknown node, or none: {dropped:,}{examples}."
