"""Which columns join the tables: an edge's two ends, and the ids that they name. Names suggest, and values decide."""

import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.storage.settings.data import EdgeSettings
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import edge_columns, id_column, is_square, one_column
from halograph.tasks.ingest.ids import TEXT, as_whole_numbers
from halograph.tasks.ingest.survey.column_kinds import DATES, kind_of
from halograph.tasks.ingest.survey.samples import Sample, found_in, is_unique, share
from halograph.tasks.ingest.values import fits

_MOST_CANDIDATES = 8
_FEWEST_ENDS = 6  # different values; fewer make a flag or a category
_ENDS = names.SOURCES + names.TARGETS
_NEARLY_ALL = 0.95
_FRACTION = r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?"


@dataclass(frozen=True)
class Link:
    src: str
    dst: str
    id: str | None  # of the node table
    kept: float  # the share of sampled edges whose ends are both nodes
    checked: bool  # false where the node table was too long to read


def find_link(edges: Sample, nodes: Sample | None, chosen_id: str | None) -> Link:
    """The columns under which the most edges join two nodes. The caller decides whether that is enough."""
    pair = _ends_by_name(edges)
    candidates = list(pair) if pair else _end_candidates(edges)
    if nodes is None:
        return Link(candidates[0], candidates[1] if pair else _other_end(edges, candidates), None, 1.0, True)
    ends = {name: edges.ids(name) for name in candidates}
    links = []
    for name in id_candidates(nodes, chosen_id):
        ids, checked = nodes.all_ids(name)
        found = {end: found_in(values, ids) for end, values in ends.items() if values is not None}
        if len(found) < 2:  # ingestion says what is wrong with such columns
            return Link(candidates[0], candidates[1], name, 1.0, False)
        src, dst = _ends_by_value(edges, found, nodes, name) if checked else candidates[:2]
        links.append(Link(src, dst, name, share(pc.and_(found[src], found[dst])), checked))
    return links[best_id([(str(link.id), link.kept) for link in links])]


def possible_ends(edges: Sample, taken: Collection[str], *, by_values: bool) -> Sample:
    """The table without the columns that are unlikely ends, for logs such as `id, day, amount, payer, payee`.

    Without a node table to check them against, their own values must tell. Each rule yields if it would leave no pair.
    """

    def share_their_words(name: str) -> bool:
        words = {other: ids.unique() for other in kept if (ids := edges.ids(other)) is not None and ids.type == TEXT}
        return name in words and any(share(found_in(words[name], words[x])) > 0.5 for x in words if x != name)

    rules: list[Callable[[str], bool]] = [lambda name: name not in taken or names.plain(name) in _ENDS]
    if by_values and edges.table.named:
        rules += [
            lambda name: may_be_ids(edges, name) and kind_of(edges, name) != DATES,
            lambda name: _FEWEST_ENDS <= len(edges.values[name].unique()) < len(edges.values[name]),
            names.is_identifier,
            share_their_words,
        ]
    kept = list(edges.values)
    for rule in rules:
        passing = [name for name in kept if rule(name)]
        kept = passing if len(passing) > 1 else kept
    return edges.without(set(edges.values).difference(kept))


def id_candidates(sample: Sample, chosen: str | None) -> list[str]:
    """The column that is named like the id, and then the others in which no value repeats."""
    if chosen is not None:
        return [one_column(sample.table, chosen, "id", "Correct --id.")]
    try:
        by_name = [id_column(sample.table)]
    except InputError:
        by_name = []
    others = [name for name in dict.fromkeys([*sample.free, *sample.values]) if name not in by_name]
    others.sort(key=lambda name: not names.is_identifier(name))
    unique = (name for name in others if may_be_ids(sample, name) and is_unique(sample.ids(name)))
    return by_name + list(itertools.islice(unique, _MOST_CANDIDATES)) or (sample.free or list(sample.table.columns))[:1]


def best_id(shares: list[tuple[str, float]]) -> int:
    """Which candidate to take, given the share of references that each resolves.

    Row numbers and counts match small ids by chance. So they are taken only where no column named as an id fits.
    """
    named = [at for at, (name, kept) in enumerate(shares) if (at == 0 or names.is_identifier(name)) and kept >= 0.5]
    return max(named or range(len(shares)), key=lambda at: shares[at][1])


def mismatch(edges: Sample, nodes: Sample, link: Link) -> InputError:
    ids = nodes.all_ids(str(link.id))[0]
    ends = [end for name in (link.src, link.dst) if (end := edges.ids(name)) is not None]
    unknown = [value for end in ends for value in end.filter(pc.invert(found_in(end, ids))).unique()[:2].to_pylist()]
    return InputError(
        f"A job for these tables would drop {1 - link.kept:.0%} of the edges, so none was written. The best match is "
        f"{link.src!r} and {link.dst!r} of {edges.table.name} with {link.id!r} of {nodes.table.name}, which has ids "
        f"such as {names.listing(ids[:3].to_pylist())}, but not {names.listing(unknown)}. Both ends of an edge must be "
        "in the node table. Export all the nodes, name their column with --id, or leave out the node table."
    )


def _ends_by_name(edges: Sample) -> tuple[str, str] | None:
    table = edges.table
    try:
        ends = edge_columns(table, EdgeSettings(path=table.name))
    except InputError:
        if (
            is_square(table)
            or len(_end_candidates(edges)) < 2
            or (edges.named(names.SOURCES) and edges.named(names.TARGETS))
        ):
            raise
        return None
    return (ends.src, ends.dst) if table.named or len(_end_candidates(edges)) < 3 else None


def _end_candidates(edges: Sample) -> list[str]:
    """In the table's order, without the column that numbers the edges themselves."""
    found = [name for name in edges.free if names.plain(name) not in ("id", *names.WEIGHTS, *names.TIMES)]
    found = list(itertools.islice((name for name in found if may_be_ids(edges, name)), 4 * _MOST_CANDIDATES))
    if len(found) > 2 and names.is_identifier(found[0]) and is_unique(edges.ids(found[0])):
        numbered = re.search(r"\d$", found[0])  # as in `id1` and `id2`
        return found if numbered or len(edges.values[found[0]]) < 20 else found[1:]
    return found


def _other_end(edges: Sample, candidates: list[str]) -> str:
    """The second column, unless it is the relation of triples such as `ann likes bo`."""
    first, *others = (ids for name in candidates[:3] if (ids := edges.ids(name)) is not None)
    if len(others) == 2 and others[0].type == TEXT:
        second, third = (share(found_in(values.unique(), first)) for values in others)
        if second == 0 < third and len(others[0].unique()) < len(others[1].unique()):
            return candidates[2]
    return candidates[1]


def may_be_ids(sample: Sample, name: str) -> bool:
    ids = sample.ids(name)
    if ids is None or (len(ids) and ids.null_count == len(ids)):
        return False
    return bool(ids.type != TEXT or share(fits(ids.drop_null(), _FRACTION)) < 0.5)


def _ends_by_value(edges: Sample, found: dict[str, pa.Array], nodes: Sample, node_id: str) -> tuple[str, str]:
    """The two columns whose values are nodes. Where none are, the first two, of which the caller then complains."""
    columns, shares = list(found), {name: share(flags) for name, flags in found.items()}
    matching = [name for name in columns if shares[name] >= 0.5]
    if len(columns) == 2 or len(matching) < 2:
        return columns[0], columns[1]
    ids = nodes.all_ids(node_id)[0]
    likely = [name for name in matching if _reaches_far(edges.ids(name), ids)]
    if len(likely) < 2 and matching[:2] == columns[:2] and set(likely) <= set(columns[:2]):
        likely = columns[:2]  # users before items in one numbering, or edges into a few hubs
    # Beside a `driver_id` that nearly always matches, a `race_id` that only often does is the key of another table.
    if any(names.plain(name) == names.plain(node_id) and shares[name] >= _NEARLY_ALL for name in likely):
        likely = [name for name in likely if shares[name] >= _NEARLY_ALL or not names.is_identifier(name)]
    if len(likely) == 2 or likely[:2] == columns[:2]:
        return likely[0], likely[1]
    others = [name for name in matching if name not in likely]
    chance = f" Those of {names.listing(others, 4)} seem to match only by chance." if others else ""
    raise InputError(
        f"It is unclear which two columns of {edges.table.name} hold an edge's ends, so no job was written. The ids "
        f"in {node_id!r} of {nodes.table.name} are found in {names.listing(likely) or 'none'}.{chance} "
        "Both ends of an edge must be in the node table. If two columns are such ends, name them src and dst."
    )


def _reaches_far(values: pa.Array, ids: pa.Array) -> bool:
    """Ratings, ranks and counts match ids that count up, but only the lowest ones."""
    if ids.type == TEXT:
        return True
    return share(pc.less_equal(ids, pc.max(as_whole_numbers(values) if values.type == TEXT else values))) > 0.5
