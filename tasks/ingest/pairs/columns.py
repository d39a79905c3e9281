"""Which column plays which role in a table of pairs, and which keys a task has a use for."""

import re
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from halograph.storage.errors import InputError
from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.storage.settings.data import AUTO, DataSettings, EdgeSettings, TableSettings, TargetSettings
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import (
    EdgeColumns,
    end_columns,
    header_names,
    is_bookkeeping,
    many_columns,
    one_column,
    optional_column,
)
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.sources import Sources

_LABEL_KEYS = ("label", "label_separator", "unlabelled")
_SPLIT_KEYS = ("split", "split_shares")
# Not `label` and `split`, which still keep a column of the node table out of the features.
NODE_EXAMPLE_KEYS = ("label_separator", "unlabelled", "split_time", "split_shares", "stratify")
_LEAVE_OUT = "Leave it out, or change task."
_LINK_ENDS = (("possrc",), ("posdst",))


@dataclass(frozen=True)
class RowColumns(EdgeColumns):
    relation_is_feature: ClassVar[bool] = True

    label: str | None = None
    split: str | None = None
    time: str | None = None
    relation: str | None = None
    features: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()  # among the features
    of_negatives: bool = False
    link_ends: tuple[str, ...] = ()  # of given negatives: the source and destination of the link that each is for

    @property
    def used(self) -> list[str]:
        roles = (*super().used, self.label, self.split, self.time, self.relation, *self.features, *self.link_ends)
        return list(dict.fromkeys(name for name in roles if name is not None))


def goes_by_rows(settings: EdgeSettings, unit: Unit) -> bool:
    return unit != NODES or bool(settings.features or settings.categories) or settings.relation is not None


def settings_for(unit: Unit, data: DataSettings, target: TargetSettings | None) -> EdgeSettings:
    """`data.edges` without the roles that this task does not read. A key that it would ignore is refused."""
    edges = data.edge_table
    if target:
        check_target(unit, target)
    if unit != NODES and data.nodes:
        where = "target" if unit == EDGES and target else "data.edges"
        refuse_keys(
            data.nodes, "data.nodes", NODE_EXAMPLE_KEYS, f"this task is about {unit}, whose keys are under {where}"
        )
    if unit == LINKS:
        refuse_keys(edges, "data.edges", _LABEL_KEYS, "links have no labels: every row is a link that exists")
        return replace(edges, label=None)
    if unit == EDGES and not (target and target.path):
        return edges
    reason = "this task is about nodes" if unit == NODES else "the examples come from target.path"
    refuse_keys(edges, "data.edges", (*_LABEL_KEYS, *_SPLIT_KEYS), reason)
    refuse_keys(edges, "data.edges", ("split_time",), f"{reason}, and each would see all edges whatever their time")
    return replace(edges, label=None, split=None)


def check_target(unit: Unit, target: TargetSettings) -> None:
    if unit == NODES:
        refuse_keys(target, "target", ("src", "dst", "relation"), "this task is about nodes, which target.id names")
    else:
        refuse_keys(target, "target", ("id",), "this task is about pairs, which target.src and target.dst name")
    if unit == LINKS:
        refuse_keys(target, "target", (*_LABEL_KEYS, *_SPLIT_KEYS, "stratify"), "for links target.path is only scored")
    else:
        refuse_keys(target, "target", ("negatives",), "this task ranks no links")


def refuse_keys(
    settings: TableSettings, section: str, keys: tuple[str, ...], reason: str, advice: str = _LEAVE_OUT
) -> None:
    if given := [key for key in settings.keys_set() if key in keys]:
        raise InputError(f"{section}.{given[0]} is set, but {reason}. {advice}")


def edge_row_columns(table: Table, settings: EdgeSettings, passed_over: Sequence[str] = ()) -> RowColumns:
    """`settings` come from `settings_for`. The table need not have the columns in `passed_over`."""
    free = _beside_ends(table, settings)
    time_key = "time" if settings.split_time is None else "split_time"
    never_guessed = ("weight", time_key, "relation")
    weight, time, relation = (optional_column(table, (), getattr(settings, key), key, ()) for key in never_guessed)
    label = optional_column(table, free, settings.label, "label", names.LABELS)
    split = optional_column(table, free, settings.split, "split", names.SPLITS)
    categories = many_columns(table, settings.categories, "categories")
    matched = list(dict.fromkeys(many_columns(table, settings.features, "features") + categories))
    outright = [
        one_column(table, entry, "features")
        for entry in (*settings.features, *settings.categories)
        if isinstance(entry, int) or entry in table.columns or not re.search(r"[*?\[]|\.\.", entry)
    ]
    for role, name in (("label", label), ("split", split), (time_key, time)):
        uses = {"a feature": name in outright, "the weight": name == weight, "the relation": name == relation}
        if name is not None and (use := next((use for use, holds in uses.items() if holds), None)):
            raise InputError(
                f"The column {name!r} of {table.name} is both the {role.removeprefix('split_')} and {use}, so scores "
                f"would be too good. Give it one role: see data.edges.{role}."
            )
    # A label or split that this job does not read is no end, and no pattern makes it a feature.
    unread = [optional_column(table, free, AUTO, "", known) for known in (names.LABELS, names.SPLITS)]
    unread += [table.columns[at] for name in passed_over for at in names.matches(table.columns, name)]
    src, dst = end_columns(table, settings, [weight, time, relation, label, split, *outright, *unread])
    _check_distinct(table, src=src, dst=dst, label=label, split=split, **{time_key: time}, relation=relation)
    # A pattern or a range passes over the columns that have another role.
    taken = (src, dst, weight, time, relation, label, split, *unread)
    features = tuple(name for name in matched if name in outright or name not in taken)
    if matched and not features:
        raise InputError(f"data.edges.features matches only columns of {table.name} with another role. Correct it.")
    return RowColumns(src, dst, weight, label, split, time, relation, features, tuple(categories))


def open_target_tables(
    sources: Sources, edges: tuple[Table, RowColumns], unit: Unit, scratch: Path, pool: Executor
) -> tuple[tuple[Table, RowColumns] | None, tuple[Table, RowColumns] | None]:
    """The tables of pairs in `target.path` and `target.negatives`."""
    columns, target = edges[1], sources.target
    examples = negatives = None
    of_edges = header_names([columns.src, columns.dst] if edges[0].named else [])
    if target and target.path and unit != NODES:
        table = sources.open_target(target, scratch, pool, of_edges)
        examples = table, target_row_columns(table, target, unit, columns)
    if target and target.negatives:
        table = sources.open_negatives(target, scratch, pool, of_edges)
        negatives = table, negative_columns(table, target, columns)
    return examples, negatives


def target_row_columns(table: Table, settings: TargetSettings, unit: Unit, edges: RowColumns) -> RowColumns:
    """Of `target.path`: labelled pairs, or for links those to score."""
    free = _beside_ends(table, settings)
    relation = _relation(table, settings, edges, needed=unit == LINKS)
    time = optional_column(table, free, settings.time, "time", names.TIMES)
    label = split = None
    if unit == EDGES:
        label = optional_column(table, free, settings.label, "label", names.LABELS)
        split = optional_column(table, free, settings.split, "split", names.SPLITS)
    src, dst = end_columns(table, _named_as_edges(table, settings, edges), [relation, time, label, split])
    if unit == EDGES and settings.label == AUTO and label is None:
        others = [name for name in free if name not in (src, dst, relation, time, split)]
        if len(others) > 1:
            raise InputError(f"{table.name} has {names.listing(others)}, and each may be the label. Set target.label.")
        label = others[0] if others else None
    _check_distinct(table, src=src, dst=dst, label=label, split=split, time=time, relation=relation)
    return RowColumns(src, dst, None, label, split, time, relation)


def negative_columns(table: Table, settings: TargetSettings, edges: RowColumns) -> RowColumns:
    relation = _relation(table, settings, edges, needed=True)
    split = optional_column(table, table.columns, AUTO, "split", names.SPLITS)
    found = [optional_column(table, table.columns, AUTO, "negatives", known) for known in _LINK_ENDS]
    link_ends = tuple(name for name in found if name)
    if len(link_ends) == 1:
        raise InputError(f"{table.name} has {link_ends[0]!r}, but a link is named by pos_src and pos_dst. Give both.")
    try:
        usual = _named_as_edges(table, replace(settings, src=AUTO, dst=AUTO), edges)
        src, dst = end_columns(table, usual, [relation, split, *link_ends])
    except InputError:
        raise InputError(
            f"{table.name} has the columns {names.listing(table.columns)}, and it is unclear which hold a pair's ends. "
            "In target.negatives, call them src and dst."
        ) from None
    return RowColumns(src, dst, None, split=split, relation=relation, of_negatives=True, link_ends=link_ends)


def _named_as_edges(table: Table, settings: TargetSettings, edges: RowColumns) -> TargetSettings:
    """A table that has both of the edge table's end columns means the same by them."""
    if (settings.src, settings.dst) == (AUTO, AUTO) and table.named and {edges.src, edges.dst} <= set(table.columns):
        return replace(settings, path=table.name, src=edges.src, dst=edges.dst)
    return settings


def _relation(table: Table, settings: TargetSettings, edges: RowColumns, *, needed: bool) -> str | None:
    if edges.relation is None:
        refuse_keys(settings, "target", ("relation",), "the edges have no relations, as data.edges.relation is not")
        return None
    known = (names.plain(edges.relation), "relation")
    relation = optional_column(table, table.columns, settings.relation, "relation", known)
    if relation is None and needed:
        raise InputError(
            f"The edges have relations, so each pair in {table.name} needs one too. Add a column {edges.relation!r}, "
            "or name one in target.relation."
        )
    return relation


def _beside_ends(table: Table, settings: EdgeSettings | TargetSettings) -> list[str]:
    """The columns among which `auto` looks for other roles. One called `target` may be an end or the label."""
    ends = [one_column(table, given, key) for key in ("src", "dst") if (given := getattr(settings, key)) != AUTO]
    if settings.dst == AUTO and "dst" not in table.columns:
        ends += [name for name in table.columns if names.plain(name) in names.TARGETS]
    return [name for name in table.columns if name not in ends and not is_bookkeeping(table, name)]


def _check_distinct(table: Table, **roles: str | None) -> None:
    role_of: dict[str, str] = {}
    for role, name in roles.items():
        if name is not None and (first := role_of.setdefault(name, role)) != role:
            key = table.key
            raise InputError(
                f"{key}.{first} and {key}.{role} are both the column {name!r} of {table.name}. Change one."
            )
