"""Opening a typed job's tables, and finding which column plays which role."""

import tempfile
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from halograph.storage.errors import InputError
from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.storage.settings.data import AUTO, EdgeTypeSettings, NodeTypeSettings, TableSettings, TargetSettings
from halograph.storage.settings.graph_types import PLAIN_EDGES, PLAIN_NODES, GraphTypes, naming
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import (
    NO_ID,
    NodeColumns,
    expected_names,
    header_names,
    id_column,
    node_columns,
    one_column,
    target_columns,
)
from halograph.tasks.ingest.pairs import columns as pair_columns
from halograph.tasks.ingest.pairs.columns import RowColumns
from halograph.tasks.ingest.pairs.store import PairTable
from halograph.tasks.ingest.readers import tables as readers
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.sources import Sources
from halograph.tasks.ingest.typed.job_keys import AsOf


@dataclass(frozen=True)
class Request:
    """What is to be ingested, and where."""

    sources: Sources
    types: GraphTypes  # as `types_as_read` gives them
    unit: Unit
    kinds: tuple[str, ...]  # the task's readers of labels
    as_of: AsOf
    folder: Path
    store: StageStore
    pool: Executor

    @cached_property
    def learned(self) -> str:
        return self.types.learned(self.sources.target, of_nodes=self.unit == NODES)

    @property
    def learned_key(self) -> str:
        return self.types.node_key(self.learned) if self.unit == NODES else self.types.edge_key(self.learned)

    @property
    def own_table(self) -> TargetSettings | None:
        """`target`, if the examples are the rows of its table."""
        target = self.sources.target
        return target if target and target.path and self.unit != LINKS else None

    @property
    def splits_at_dates(self) -> bool:
        target = self.sources.target
        return target is not None and (target.val_from, target.test_from) != (None, None)

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    def new_scratch(self) -> Path:
        """Each table needs its own, as the readers' files have fixed names."""
        return Path(tempfile.mkdtemp(dir=self.scratch))


@dataclass(frozen=True)
class TypedRowColumns(RowColumns):
    relation_is_feature: ClassVar[bool] = False  # it is the messages' type


@dataclass(frozen=True)
class Reference:
    name: str  # as the job has it
    column: str
    to: str  # a node type


@dataclass(frozen=True)
class NodeTable:
    table: Table
    roles: NodeColumns  # its `time` is the type's own column, or its `split_time`
    references: tuple[Reference, ...]
    own_time: str | None
    time_from: tuple[Reference, ...]  # where it has no column of its own
    needs_time: bool  # whether the job names that reference, so that a row without it is undated


@dataclass(frozen=True)
class Tables:
    nodes: dict[str, NodeTable]  # of the types that have one
    edges: dict[str, PairTable]
    target: PairTable | None  # in a task on nodes, both ends are the id column
    negatives: PairTable | None

    @classmethod
    def open(cls, request: Request) -> Self:
        types, sources = request.types, request.sources
        node_tables, edge_tables = _open_all(request)
        nodes, edges = {}, {}
        for name, table in node_tables.items():
            with naming(types.node_key(name)):
                nodes[name] = _node_table(request, name, table)
        for name, table in edge_tables.items():
            with naming(types.edge_key(name)):
                settings = _with_ends(table, types.edges[name], nodes)
                columns = pair_columns.edge_row_columns(table, settings, sources.passed_over)
            are_examples = request.unit == EDGES and name == request.learned and not request.own_table
            edges[name] = table, columns if are_examples else TypedRowColumns(**vars(columns))
        with naming(request.learned_key):
            if request.unit == NODES:
                return cls(nodes, edges, _node_target(request, nodes.get(request.learned)), None)
            return cls(nodes, edges, *_pair_targets(request, edges[request.learned]))


def _open_all(request: Request) -> tuple[dict[str, Table], dict[str, Table]]:
    types, sources, scratch, pool = request.types, request.sources, request.scratch, request.pool
    if types.is_plain:
        edge_table, node_table = sources.open(scratch, pool)
        return {PLAIN_NODES: node_table} if node_table else {}, {PLAIN_EDGES: edge_table}

    def opened(key: str, role: str, settings: TableSettings, expected: frozenset[str]) -> Table:
        with naming(key):
            return readers.open_tables(sources.files[key], role, settings, expected, scratch, pool)[role]

    with_tables = {name: each for name, each in types.nodes.items() if each.path is not None}
    return (
        {name: opened(types.node_key(name), readers.NODES, x, expected_names(x)) for name, x in with_tables.items()},
        {name: opened(types.edge_key(name), readers.EDGES, x, expected_names(x)) for name, x in types.edges.items()},
    )


def _named_after(type_name: str) -> set[str]:
    """What a column of a type's ids may be called, as `names.plain` gives it."""
    return {names.plain(f"{each} id") for each in (type_name, type_name.removesuffix("s"))}


def _with_ends(table: Table, settings: EdgeTypeSettings, nodes: dict[str, NodeTable]) -> EdgeTypeSettings:
    """Between two types, an end that is not called as ends are is the column named after its type, or as its ids."""
    if settings.src_type == settings.dst_type or not table.named:
        return settings
    by_plain = {names.plain(column): column for column in table.columns}

    def end(given: str | int, type_name: str, usual: tuple[str, ...]) -> str | int:
        if given != AUTO or by_plain.keys() & set(usual):
            return given
        wanted = _named_after(type_name)
        wanted |= {each.removesuffix("id") for each in wanted}
        wanted |= {names.plain(nodes[type_name].roles.id)} - set(names.IDS) if type_name in nodes else set()
        found = wanted & by_plain.keys()
        return by_plain[found.pop()] if len(found) == 1 else AUTO

    src = end(settings.src, settings.src_type, names.SOURCES)
    dst = end(settings.dst, settings.dst_type, names.TARGETS)
    return settings if src == dst else replace(settings, src=src, dst=dst)


def _node_table(request: Request, name: str, table: Table) -> NodeTable:
    settings = request.types.nodes[name]
    given = sorted((settings.references or {}).items())
    references = tuple(Reference(x, one_column(table, x, "references"), to) for x, to in given)
    referring = tuple(dict.fromkeys(each.column for each in references))
    time = None if settings.time is None or settings.time == AUTO else one_column(table, settings.time, "time")
    own_time = None if time in referring else time
    inherits = settings.time == AUTO and settings.split_time is None
    time_from = tuple(each for each in references if inherits or each.column == time)

    node_id = _id_column(table, name, settings, referring)
    finds_dates = request.sources.data.ranks_numbers and settings.features == AUTO
    reserved = (*referring, *filter(None, [own_time]))
    roles = node_columns(table, settings, finds_dates=finds_dates, node_id=node_id, reserved=reserved)
    is_learned = request.unit == NODES and name == request.learned
    if not is_learned or request.own_table:
        roles = replace(roles, label=None, split=None, masks=(), time=None)
    elif request.splits_at_dates:
        roles = replace(roles, split=None, masks=())
    for column in reserved:
        if column == roles.label or (column in referring and column in roles.features):
            raise InputError(
                f"The column {column!r} of {table.name} is both {'a reference' if column in referring else 'the time'} "
                f"and {'the label' if column == roles.label else 'a feature'}. Give it one role in data.nodes."
            )
    if node_id == NO_ID:
        _check_needs_no_id(request, name, table, is_learned=is_learned)
    roles = replace(roles, time=own_time or roles.time, references=referring)
    return NodeTable(table, roles, references, own_time, time_from, needs_time=time is not None)


def _id_column(table: Table, type_name: str, settings: NodeTypeSettings, referring: tuple[str, ...]) -> str:
    """A foreign key is taken for the id only where the job says so. Rows that have one need no id of their own."""
    if settings.id != AUTO:
        return NO_ID if settings.id is None else one_column(table, settings.id, "id")
    named_after_type = [x for x in table.columns if names.plain(x) in _named_after(type_name) and x not in referring]
    try:
        found = id_column(table)
    except InputError:
        if not (named_after_type or referring):
            raise
        found = NO_ID
    found = NO_ID if found in referring else found
    return named_after_type[0] if named_after_type and names.plain(found) not in names.IDS else found


def _check_needs_no_id(request: Request, name: str, table: Table, *, is_learned: bool) -> None:
    types = request.types
    naming_it = [x for x, each in types.nodes.items() if name in (each.references or {}).values()]
    naming_it += [x for x, each in types.edges.items() if name in (each.src_type, each.dst_type)]
    if is_learned or naming_it:
        reason = "predictions are made under them" if is_learned else f"{naming_it[0]} names its rows"
        raise InputError(
            f"{table.name} needs ids, as {reason}. It has the columns {names.listing(table.columns)}. "
            "Set data.nodes.id."
        )


def _node_target(request: Request, nodes: NodeTable | None) -> PairTable | None:
    if not (target := request.own_table):
        return None
    known = header_names([nodes.roles.id] if nodes and nodes.table.named else [])
    table = request.sources.open_target(target, request.scratch, request.pool, known)
    if target.id == AUTO and nodes and table.named and nodes.roles.id in table.columns:
        target = replace(target, id=nodes.roles.id)
    roles = target_columns(table, target)
    split = None if request.splits_at_dates else roles.split
    return table, TypedRowColumns(roles.id, roles.id, None, roles.label, split, roles.time)


def _pair_targets(request: Request, edges: PairTable) -> tuple[PairTable | None, PairTable | None]:
    found = pair_columns.open_target_tables(request.sources, edges, request.unit, request.scratch, request.pool)
    examples, negatives = found
    if examples and request.splits_at_dates:
        examples = examples[0], replace(examples[1], split=None)
    return examples, negatives
